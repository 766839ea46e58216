//! Without crashes or faults, the engine behaves as the model does, across remounts.

use proptest::prelude::*;
use proptest::test_runner::{Config, TestRunner};
use wsb_core::{Allocate, InodeId, Volume};

use crate::harness::driver::Driver;
use crate::harness::model::Model;
use crate::harness::workload::{HANDLES, Operation, Reach, seeded, workloads};
use crate::harness::*;

/// Runs each session in a mount of its own, then deletes everything.
fn run_sessions(sizes_bytes: &[u64], memory_bytes: u64, sessions: &[impl AsRef<[Operation]>]) {
    let simulator = formatted(sizes_bytes, 0);
    let empty = open_stepped(&simulator, memory_bytes).space();
    let mut model = Model::default();
    for (index, session) in sessions.iter().enumerate() {
        let _context = Context(|| format!("session {index}"));
        let volume = open_stepped(&simulator, memory_bytes);
        let mut driver = Driver::new(&simulator, &volume, InodeId::ROOT, model, index as u64);
        driver.verify().unwrap();
        driver.run(session.as_ref()).unwrap();
        driver.verify().unwrap();
        let stats = volume.stats();
        assert!(
            stats.peak_buffer_bytes <= stats.memory_limit_bytes,
            "{} bytes",
            stats.peak_buffer_bytes
        );
        volume.sync().unwrap();
        assert_allocation_is_sane(&driver);
        model = driver.history.latest().clone();
        model.close_all();
        // Files that are open at an unmount are left to the next mount, the others are deleted now.
        if index % 2 == 0 {
            drop(driver);
        }
        volume.close().unwrap();
        assert_clean(&simulator);
    }
    let volume = open_stepped(&simulator, memory_bytes);
    Driver::new(&simulator, &volume, InodeId::ROOT, model, 0).verify().unwrap();
    assert_nothing_leaks(&simulator, &volume, &empty);
}

fn assert_allocation_is_sane(driver: &Driver) {
    for handle in 0..HANDLES {
        let Some(file) = driver.file(handle) else { continue };
        let data_bytes = driver.history.latest().content(handle).unwrap().data_blocks() * BLOCK;
        let allocated_bytes = file.metadata().allocated_bytes;
        assert!(
            allocated_bytes >= data_bytes,
            "{allocated_bytes} allocated for {data_bytes} of data"
        );
        assert!(
            allocated_bytes < 64 * MIB,
            "{allocated_bytes} allocated, more than was ever written"
        );
    }
}

fn hold_to_model(reach: Reach, sizes_bytes: &[u64], memory_bytes: u64, cases: u32) {
    let cases = cases * setting("WSB_REPEAT", 1) as u32;
    let config = Config { cases, max_shrink_iters: 4000, ..seeded(setting("WSB_SEED", 0)) };
    let sessions = prop::collection::vec(workloads(reach, 0, 150), 1..4);
    let outcome = TestRunner::new(config).run(&sessions, |sessions| {
        run_sessions(sizes_bytes, memory_bytes, &sessions);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure:?}"));
}

#[test]
fn overlapping_small_writes() {
    hold_to_model(Reach::Blocks, &[SMALL_DEVICE], TINY_MEMORY, 200);
}

#[test]
fn writes_across_page_boundaries() {
    hold_to_model(Reach::Boundaries, &[32 * MIB], TINY_MEMORY, 150);
}

#[test]
fn large_writes_in_tiny_memory() {
    hold_to_model(Reach::Pages, &[128 * MIB], TINY_MEMORY, 60);
}

#[test]
fn sparse_terabytes_on_three_devices() {
    hold_to_model(Reach::Terabytes, &[64 * MIB, SMALL_DEVICE, 48 * MIB], 16 * MIB, 60);
}

#[test]
fn holes_are_found_and_take_no_space() {
    let volume: &Volume = &open_stepped(&formatted(&[SMALL_DEVICE], 0), TINY_MEMORY);
    let file = volume.create_file("sparse").unwrap();
    file.write_all_at(&pattern(1, 3 * PAGE), GIB).unwrap();
    file.allocate(GIB + PAGE, PAGE, Allocate::Punch).unwrap();
    file.set_len(2 * GIB).unwrap();
    for _ in ["dirty", "on the device"] {
        assert_eq!(file.seek_data(0).unwrap(), GIB);
        assert_eq!(file.seek_hole(GIB).unwrap(), GIB + PAGE);
        assert_eq!(file.seek_data(GIB + PAGE).unwrap(), GIB + 2 * PAGE);
        assert_eq!(file.seek_hole(GIB + 2 * PAGE).unwrap(), GIB + 3 * PAGE);
        assert_eq!(file.metadata().allocated_bytes, 2 * PAGE);
        volume.wait_idle().unwrap();
    }
    file.set_len(0).unwrap();
    assert_eq!(file.metadata().allocated_bytes, 0);
}
