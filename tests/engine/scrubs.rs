//! A scrub finds damage behind every cache, and never mistakes a change for damage.

use std::io::{IoSlice, IoSliceMut};
use std::num::NonZeroU64;
use std::ops::ControlFlow::{Break, Continue};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use wsb_core::simulator::Simulator;
use wsb_core::{CheckReport, Volume};

use crate::harness::*;

fn scrub(volume: &Volume) -> CheckReport {
    volume.scrub(None, &mut |_, _| Continue(())).unwrap()
}

/// Damages each block that holds `needle`, behind the back of an open volume.
fn spoil(simulator: &Simulator, needle: &[u8]) {
    let (device, mut image) = (simulator.devices().remove(0), vec![0; SMALL_DEVICE as usize]);
    device.read(0, &mut [IoSliceMut::new(&mut image)]).unwrap();
    for (block, offset) in image.chunks_mut(BLOCK as usize).zip((0..).step_by(BLOCK as usize)) {
        if let Some(at) = block.windows(needle.len()).position(|bytes| bytes == needle) {
            block[at] ^= 1;
            device.write(offset, &[IoSlice::new(block)], true).unwrap();
        }
    }
}

#[test]
fn damage_to_cached_data_is_found_as_the_check_finds_it() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, 16 * MIB);
    volume.create_dir("deep").unwrap();
    volume.write("deep/hurt", pattern(1, MIB)).unwrap();
    volume.write("spared", pattern(2, 5 * MIB)).unwrap();
    let clean = scrub(&volume);
    assert!(clean.is_clean());
    assert_eq!((clean.files, clean.directories, clean.data_bytes), (2, 2, 6 * MIB));

    volume.read("deep/hurt").unwrap();
    spoil(&simulator, &pattern(1, MIB)[8192..][..32]);
    assert_eq!(volume.read("deep/hurt").unwrap(), pattern(1, MIB), "it is not cached");
    let report = scrub(&volume);
    assert_eq!(report.damaged_files, [PathBuf::from("/deep/hurt")]);
    assert!(report.problems[0].contains("offset 8192"), "{report:?}");
    volume.close().unwrap();
    assert_eq!(report.problems, Volume::check_on(simulator.devices()).unwrap().problems);
}

#[test]
fn damage_to_a_cached_catalog_node_names_the_files_in_it() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, 16 * MIB);
    for number in 0..1000 {
        volume.write(format!("{number}"), pattern(number, 100)).unwrap();
    }
    volume.wait_idle().unwrap();
    spoil(&simulator, &pattern(500, 100));
    let report = scrub(&volume);
    assert!(report.problems[0].contains("a catalog node fails its checksum"), "{report:?}");
    assert!(report.damaged_files.contains(&"/500".into()), "{report:?}");
    assert!(report.damaged_files.len() < 200, "{report:?}");
}

#[test]
fn blocks_and_nodes_that_are_reused_during_a_scrub_are_not_damage() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, 16 * MIB);
    let file = volume.create_file("churned").unwrap();
    let mut seed = 0;
    // Enough rewrites to go round the device.
    let mut churn = || {
        for _ in 0..5 {
            seed += 1;
            file.write_all_at(&pattern(seed, 3 * MIB), 0).unwrap();
            volume.wait_idle().unwrap();
        }
    };
    churn();
    let report = volume.scrub(None, &mut |_, _| {
        churn();
        Continue(())
    });
    assert_eq!(report.unwrap().problems, [""; 0]);
}

#[test]
fn a_scrub_keeps_under_its_rate_and_can_be_stopped() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, 16 * MIB);
    volume.write("file", pattern(1, 6 * MIB)).unwrap();
    let (start, mut last) = (Instant::now(), (0, 0));
    let mut remember = |done_bytes, total_bytes| {
        last = (done_bytes, total_bytes);
        Continue(())
    };
    volume.scrub(NonZeroU64::new(60 * MIB), &mut remember).unwrap();
    // Only a lower bound, which no slow machine can break.
    assert!(start.elapsed() >= Duration::from_millis(100));
    assert_eq!(last, (6 * MIB, 6 * MIB));

    let stopped = volume.scrub(NonZeroU64::new(1), &mut |_, _| Break(())).unwrap_err();
    assert_eq!(stopped.errno(), libc::ECANCELED);
    let mut close = |_, _| volume.close().map(Continue).unwrap();
    assert_eq!(volume.scrub(NonZeroU64::new(1), &mut close).unwrap_err().errno(), libc::ECANCELED);
}
