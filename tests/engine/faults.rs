//! Promises 3 and 4: a device that fails or lies causes errors, never wrong bytes or lost syncs.

use std::sync::Arc;

use libc::{EIO, EROFS, EUCLEAN};
use wsb_core::Step::*;
use wsb_core::simulator::{Fault, Simulator, Snapshot};
use wsb_core::{Error, InodeId, Result, Volume, XattrMode};

use crate::harness::driver::{Driver, check_read};
use crate::harness::explore::Explorer;
use crate::harness::model::Model;
use crate::harness::observe::{assert_same_tree, observe};
use crate::harness::workload::Operation::{self, *};
use crate::harness::workload::{Reach, random_workload};
use crate::harness::*;

/// Stores something in each way the engine has: whole pages, packed blocks, patches and attributes.
#[rustfmt::skip]
const MIXED: &[Operation] = &[
    Open(0, "large"), Write(0, 0, PAGE + 20_000), Fsync(0), MakeDirectory("d"), Open(1, "d/small"),
    Append(1, 10_000), Open(2, "d/tiny"), Append(2, 50), Symlink("link", 2000), Background(Commit),
    Background(Checkpoint), SetXattr("large", "user.one", 6000, XattrMode::Any), Write(0, 5000, 100), Fsync(0),
    Background(Evict), Write(0, 30_000, 9000), Background(Fill), Write(1, 4000, 200), Background(Reap), Sync,
    Background(Merge), Background(Checkpoint), Append(1, 3000), Fsync(1), Write(0, PAGE, 3 * BLOCK), Sync,
];

/// Reads and rewrites parts of what `MIXED` left, so that the engine has to read blocks to change them.
#[rustfmt::skip]
const REWRITE: &[Operation] = &[
    Open(0, "large"), Open(1, "d/small"), Write(0, 100, PAGE - 5000), Write(0, PAGE + 13_000, 10),
    Write(1, 10, 10), Background(Fill), Background(Reap), Sync, Background(Merge), SetLen(0, PAGE + 17_000),
    SetLen(0, 2 * PAGE), Sync, Background(Merge), Background(Checkpoint), Background(Evict),
];

fn mount(simulator: &Simulator, durable: &Model) -> Result<(Arc<Volume>, Driver)> {
    let volume = Arc::new(Volume::open_stepped(simulator.devices(), &with_memory(8 * MIB))?);
    let driver = Driver::new(simulator, &volume, InodeId::ROOT, durable.clone(), 0);
    Ok((volume, driver))
}

/// A closed volume on two devices, and what it holds.
fn mixed_volume() -> (Snapshot, Model) {
    let simulator = formatted(&[SMALL_DEVICE; 2], 0);
    let (_volume, mut driver) = mount(&simulator, &Model::default()).unwrap();
    driver.run(&[MIXED, &[Close(0), Close(1), Close(2), Unmount]].concat()).unwrap();
    (simulator.snapshot(), driver.history.latest().clone())
}

/// Runs `attempt` with `fault` at the first request of its kind, then at the second, and so on.
/// It must arm the fault with the function given, and return the simulator that it armed.
fn at_every_request(fault: Fault, mut attempt: impl FnMut(&dyn Fn(&Simulator)) -> Simulator) {
    let strikes = (0..).take_while(|&spared| {
        let _context = Context(|| format!("{fault:?} after {spared} requests"));
        attempt(&|simulator| simulator.inject(fault, spared)).struck().is_some()
    });
    assert!(strikes.count() > 3, "too few requests for {fault:?} to strike");
}

/// One copy of the volume for each block that holds anything, with a bit of that block flipped.
fn each_block_damaged(snapshot: &Snapshot, devices: usize, mut test: impl FnMut(&Snapshot, &str)) {
    let mut random = fastrand::Rng::with_seed(setting("WSB_SEED", 0));
    for device in 0..devices {
        for (number, block) in snapshot.contents(device).blocks() {
            // Aim at the part in use, not at padding.
            let used = block.iter().rposition(|&byte| byte != 0).unwrap() as u64 + 1;
            let bit = number * BLOCK * 8 + random.u64(..used * 8);
            let _context = Context(|| format!("bit {bit} of device {device}, in block {number}"));
            test(&snapshot.flip_bit(device, bit), &format!("simulated-{device}"));
        }
    }
}

#[track_caller]
fn assert_blames(error: &Error, device: &str) {
    assert!([EIO, EUCLEAN, EROFS].contains(&error.errno()), "errno {}: {error}", error.errno());
    assert!(error.to_string().contains(device), "\"{error}\" does not name {device}");
}

#[track_caller]
fn assert_check_objects(simulator: &Simulator) {
    let clean = Volume::check_on(simulator.devices()).is_ok_and(|report| report.is_clean());
    assert!(!clean, "check missed damage that a read found");
}

fn assert_stays_failed(volume: &Volume, driver: &Driver, device: &str) {
    for _ in 0..2 {
        assert_blames(&volume.sync().unwrap_err(), device);
        assert_blames(&volume.inodes().sync(InodeId::ROOT).unwrap_err(), device);
        assert_blames(&volume.create_dir("later").unwrap_err(), device);
        if let Some(file) = driver.file(0) {
            assert_blames(&file.sync_all().unwrap_err(), device);
            assert_blames(&file.write_at(b"later", 0).unwrap_err(), device);
        }
    }
    assert!(volume.stats().failure.is_some_and(|failure| failure.contains(device)));
}

fn failure_is_never_forgotten(fault: Fault) {
    let random =
        [Reach::Blocks, Reach::Boundaries, Reach::Pages].map(|reach| random_workload(reach, 60, 7));
    for workload in random.iter().map(Vec::as_slice).chain([MIXED]) {
        at_every_request(fault, |arm| {
            let mut explorer = Explorer::new(&[SMALL_DEVICE; 2], 0);
            let simulator = explorer.simulator.clone();
            let (volume, mut driver) = explorer.mount();
            arm(&simulator);
            let outcome = driver.run(&[workload, &[Sync]].concat());
            let Some(device) = simulator.struck() else {
                outcome.unwrap();
                return simulator;
            };
            assert_blames(&outcome.unwrap_err(), &device);
            assert_stays_failed(&volume, &driver, &device);
            // Still mounted, it shows nothing older than it acknowledged.
            let shown = observe(&volume, volume.metadata("work-0").unwrap().id).unwrap();
            driver
                .history
                .judge(&shown, u64::MAX)
                .unwrap_or_else(|complaint| panic!("{complaint}"));
            assert_blames(&volume.close().unwrap_err(), &device);
            explorer.cuts = 2;
            explorer.judge_points(&[simulator.snapshot()], &[&driver.history]);
            simulator
        });
    }
}

#[test]
fn a_failed_write_is_never_forgotten() {
    failure_is_never_forgotten(Fault::WriteError);
}

#[test]
fn a_failed_flush_is_never_forgotten() {
    failure_is_never_forgotten(Fault::FlushError);
}

#[test]
fn a_failure_in_a_background_thread_reaches_fsync() {
    for fault in [Fault::WriteError, Fault::FlushError] {
        let mut explorer = Explorer::new(&[SMALL_DEVICE], 0);
        let volume = open_racing(&explorer.simulator);
        let mut driver = explorer.drivers(&volume).remove(0);
        driver.run(&[Open(0, "a"), Append(0, 9000), Fsync(0)]).unwrap();
        volume.wait_idle().unwrap();
        explorer.simulator.inject(fault, 0);
        driver.run(&[Append(0, 9000)]).unwrap();
        // Nothing but the timer can write this out.
        let waits = (0..60_000).take_while(|_| {
            std::thread::sleep(std::time::Duration::from_millis(1));
            explorer.simulator.struck().is_none()
        });
        assert!(waits.count() < 60_000, "the append was never written");
        assert_stays_failed(&volume, &driver, "simulated-0");
        explorer.judge_points(&[explorer.simulator.snapshot()], &[&driver.history]);
    }
}

#[test]
fn a_bad_read_is_an_error_that_passes() {
    let (snapshot, model) = mixed_volume();
    for fault in [Fault::ReadError, Fault::FlippedRead] {
        at_every_request(fault, |arm| {
            let simulator = snapshot.start(0);
            arm(&simulator);
            let blame = |error: &Error| assert_blames(error, &simulator.struck().expect("a cause"));
            let (_volume, driver) = mount(&simulator, &model)
                .inspect_err(blame)
                .or_else(|_| mount(&simulator, &model))
                .unwrap();
            driver.verify().inspect_err(blame).or_else(|_| driver.verify()).unwrap();
            simulator
        });
    }
}

#[test]
fn a_recovery_that_meets_an_error_loses_nothing() {
    let simulator = formatted(&[SMALL_DEVICE; 2], 0);
    let (_volume, mut driver) = mount(&simulator, &Model::default()).unwrap();
    driver.run(MIXED).unwrap();
    let crashed = simulator.snapshot().cut_power(0);
    for fault in [Fault::ReadError, Fault::WriteError, Fault::FlushError] {
        at_every_request(fault, |arm| {
            let simulator = crashed.start(0);
            arm(&simulator);
            let read = |simulator: &Simulator| {
                observe(&mount(simulator, &Model::default())?.0, InodeId::ROOT)
            };
            match read(&simulator) {
                Ok(found) => assert_same_tree(&found, driver.history.latest()),
                Err(error) => assert_blames(&error, &simulator.struck().expect("a cause")),
            }
            let rebooted = simulator.snapshot().cut_power(simulator.clock()).start(0);
            assert_same_tree(&read(&rebooted).unwrap(), driver.history.latest());
            simulator
        });
    }
}

#[test]
fn a_flipped_bit_in_any_block_is_harmless_or_reported() {
    let (snapshot, model) = mixed_volume();
    let mut reported = 0;
    each_block_damaged(&snapshot, 2, |damaged, device| {
        if let Err(error) = mount(&damaged.start(0), &model).and_then(|(_, driver)| driver.verify())
        {
            assert_blames(&error, device);
            assert_check_objects(&damaged.start(0));
            reported += 1;
        }
    });
    assert!(reported > PAGE / BLOCK, "only {reported} flips were noticed");
}

#[test]
fn damage_to_one_superblock_copy_is_harmless() {
    let (snapshot, model) = mixed_volume();
    for device in 0..2 {
        let blocks = snapshot.contents(device).blocks();
        let copies = blocks.filter(|(_, block)| block.starts_with(b"WSBuffer"));
        let offsets: Vec<_> = copies.map(|(number, _)| number * BLOCK).collect();
        assert!(offsets.len() > 1, "one copy is not enough");
        for byte in offsets.into_iter().flat_map(|start| (start..start + 400).step_by(4)) {
            let _context = Context(|| format!("byte {byte} of device {device}"));
            let damaged = snapshot.flip_bit(device, byte * 8).start(0);
            mount(&damaged, &model).and_then(|(_, driver)| driver.verify()).unwrap();
            assert_clean(&damaged);
        }
    }
}

#[test]
fn damage_to_data_names_the_file_and_spares_the_rest() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, TINY_MEMORY);
    let (victim, other) = (pattern(1, PAGE), pattern(2, PAGE));
    volume.create_dir("d").unwrap();
    volume.write("d/victim", &victim).unwrap();
    volume.write("other", &other).unwrap();
    volume.close().unwrap();
    let snapshot = simulator.snapshot();
    let first =
        snapshot.contents(0).blocks().find(|(_, block)| victim.starts_with(*block)).unwrap().0;

    let simulator = snapshot.flip_bit(0, first * BLOCK * 8).start(0);
    let report = Volume::check_on(simulator.devices()).unwrap();
    std::assert_matches!(&report.damaged_files[..], [path] if path.ends_with("d/victim"));
    let volume = open_stepped(&simulator, TINY_MEMORY);
    let error = volume.read("d/victim").unwrap_err();
    assert_eq!(error.errno(), EIO);
    assert_blames(&error, "simulated-0");
    assert!(error.to_string().contains("victim"), "\"{error}\" does not name the file");
    assert!(volume.read("other").unwrap() == other);
    // Overwriting the bad block repairs the file.
    volume
        .open_file("d/victim")
        .and_then(|file| {
            volume.inodes().open(file.id())?.write_all_at(&victim[..BLOCK as usize], 0)
        })
        .unwrap();
    assert!(volume.read("d/victim").unwrap() == victim);
    volume.close().unwrap();
    assert_clean(&simulator);
}

/// Each block of each open file is right or an error.
fn verify_block_by_block(driver: &Driver, device: &str) {
    for handle in 0..2 {
        let Some((file, content)) =
            driver.file(handle).zip(driver.history.latest().content(handle))
        else {
            continue;
        };
        for offset in (0..content.len).step_by(BLOCK as usize) {
            check_read(file, content, offset, BLOCK)
                .unwrap_or_else(|error| assert_blames(&error, device));
        }
    }
}

#[test]
fn rewriting_a_damaged_block_does_not_give_it_a_good_checksum() {
    let (snapshot, model) = mixed_volume();
    each_block_damaged(&snapshot, 2, |damaged, device| {
        let Ok((_volume, mut driver)) = mount(&damaged.start(0), &model) else { return };
        for operation in REWRITE {
            match driver.run(&[*operation]) {
                // Nothing says how much of a failed change was made.
                Err(error) if !matches!(operation, Background(_)) => {
                    return assert_blames(&error, device);
                }
                _ => {}
            }
        }
        verify_block_by_block(&driver, device);
    });
}

#[test]
fn damage_inside_the_log_is_not_taken_for_a_torn_tail() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let (_volume, mut driver) = mount(&simulator, &Model::default()).unwrap();
    driver.run(&[&[Open(0, "a")], &[Append(0, 3000), Fsync(0)].repeat(8)[..]].concat()).unwrap();
    let before_last_commit = simulator.snapshot().clock();
    driver.run(&[Append(0, 100), Fsync(0)]).unwrap();
    let mut refused = 0;
    each_block_damaged(&simulator.snapshot().cut_power(0), 1, |damaged, device| {
        match mount(&damaged.start(0), &Model::default())
            .and_then(|(volume, _)| observe(&volume, InodeId::ROOT))
        {
            Ok(found) => {
                driver.history.judge_between(&found, before_last_commit, u64::MAX).unwrap()
            }
            Err(error) => {
                assert_blames(&error, device);
                assert_check_objects(&damaged.start(0));
                refused += 1;
            }
        }
    });
    assert!(refused >= 8, "only {refused} flips were noticed");
}

#[test]
fn a_write_that_goes_wrong_in_silence_never_gives_wrong_bytes() {
    for (fault, seed) in
        [Fault::FlippedWrite, Fault::MisdirectedWrite].into_iter().cycle().zip(0..8)
    {
        let mut noticed = 0;
        at_every_request(fault, |arm| {
            let simulator = formatted(&[SMALL_DEVICE; 2], seed);
            let (_volume, mut driver) = mount(&simulator, &Model::default()).unwrap();
            arm(&simulator);
            let closing = [Close(0), Close(1), Close(2), Unmount];
            let outcome = driver.run(&[MIXED, REWRITE, &closing].concat()).and_then(|()| {
                let remounted = simulator.snapshot().start(0);
                let outcome = mount(&remounted, driver.history.latest())
                    .and_then(|(_, driver)| driver.verify());
                outcome.inspect_err(|_| assert_check_objects(&simulator.snapshot().start(0)))
            });
            if let Err(error) = outcome {
                assert_blames(&error, &simulator.struck().expect("a cause"));
                noticed += 1;
            }
            simulator
        });
        assert!(noticed > 0, "no {fault:?} mattered");
    }
}
