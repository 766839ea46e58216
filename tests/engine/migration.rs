//! Migration and discard make a volume tidy, change nothing that a file shows, and then stop.

use std::time::{Duration, Instant};

use wsb_core::Step::*;
use wsb_core::simulator::Simulator;
use wsb_core::{OpenOptions, Options, Stats, Volume};

use crate::harness::explore::Explorer;
use crate::harness::workload::Operation::{self, *};
use crate::harness::*;

const MEMORY: u64 = 32 * MIB;

fn total(stats: &Stats, figure: fn(&wsb_core::DeviceStats) -> u64) -> u64 {
    stats.devices.iter().map(figure).sum()
}

/// Stores a file of 4 MiB, and then overwrites `len` bytes at every eighth block, up to an fsync.
fn scatter(volume: &Volume, len: u64) -> Vec<u8> {
    let mut content = pattern(1, 4 * MIB);
    volume.write("file", &content).unwrap();
    volume.sync().unwrap();
    volume.step(Evict).unwrap();
    let file = OpenOptions::new().write(true).open(volume, "file").unwrap();
    for offset in (0..4 * MIB).step_by(8 * BLOCK as usize) {
        let bytes = pattern(offset, len);
        file.write_all_at(&bytes, offset).unwrap();
        content[offset as usize..][..len as usize].copy_from_slice(&bytes);
    }
    file.sync_all().unwrap();
    content
}

/// Reads the file cold, and returns how many requests that took.
fn reads_for(simulator: &Simulator, content: &[u8]) -> u64 {
    let volume = open_stepped(&simulator.snapshot().start(0), MEMORY);
    let before = total(&volume.stats(), |device| device.reads);
    assert!(volume.read("file").unwrap() == content);
    total(&volume.stats(), |device| device.reads) - before
}

#[test]
fn what_an_earlier_mount_scattered_or_patched_becomes_whole_pages() {
    for len in [BLOCK, 100] {
        let simulator = formatted(&[64 * MIB], 0);
        let volume = open_stepped(&simulator, MEMORY);
        let content = scatter(&volume, len);
        let before = volume.metadata("file").unwrap();
        drop(volume);
        let simulator = simulator.snapshot().cut_power(0).start(0);
        assert!(len < BLOCK || reads_for(&simulator, &content) > 200);

        let volume = open_stepped(&simulator, MEMORY);
        migrate_fully(&volume);
        assert_eq!(volume.stats().migrated_bytes, 4 * MIB, "each page moves once");
        volume.close().unwrap();
        assert!(reads_for(&simulator, &content) <= 24);
        assert_clean(&simulator);

        let volume = open_stepped(&simulator, MEMORY);
        let after = volume.metadata("file").unwrap();
        assert_eq!(format!("{after:?}"), format!("{before:?}"));
        migrate_fully(&volume);
        assert_eq!((volume.stats().migrated_bytes, volume.stats().log_commits), (0, 0));
    }
}

#[test]
fn single_patches_of_an_earlier_mount_are_merged_without_a_read_by_anyone() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, MEMORY);
    for number in 0..200 {
        let file = OpenOptions::new().write(true).create(true).open(&volume, number.to_string());
        let file = file.unwrap();
        // The shorter ones are meant to stay in the catalog.
        file.write_all_at(&pattern(number, [3000, 500][number as usize % 2]), 0).unwrap();
        file.sync_all().unwrap();
    }
    volume.close().unwrap();
    let volume = open_stepped(&simulator, MEMORY);
    migrate_fully(&volume);
    assert_eq!(volume.stats().migrated_bytes, 100 * BLOCK);
    assert_eq!(volume.read("198").unwrap(), pattern(198, 3000));
}

#[test]
fn a_tidy_volume_is_not_searched() {
    let simulator = formatted(&[256 * MIB], 0);
    let volume = open_stepped(&simulator, MEMORY);
    (0..10_000).for_each(|number| volume.write(number.to_string(), [1; 900]).unwrap());
    volume.close().unwrap();
    let volume = open_stepped(&simulator, MEMORY);
    migrate_fully(&volume);
    assert!(total(&volume.stats(), |device| device.read_bytes) < MIB);
}

#[test]
fn emptying_slots_gives_a_stream_whole_ones() {
    let simulator = formatted(&[64 * MIB], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let count = volume.space().available_bytes * 9 / 10 / (4 * BLOCK);
    (0..count)
        .for_each(|number| volume.write(number.to_string(), pattern(number, 4 * BLOCK)).unwrap());
    volume.sync().unwrap();
    (0..count).step_by(2).for_each(|number| volume.remove_file(number.to_string()).unwrap());
    volume.close().unwrap();
    let writes_for_stream = |simulator: &Simulator| {
        let volume = open_stepped(&simulator.snapshot().start(0), MEMORY);
        volume.write("stream", vec![0; 20 * MIB as usize]).unwrap();
        volume.sync().unwrap();
        total(&volume.stats(), |device| device.writes)
    };
    assert!(writes_for_stream(&simulator) > 500);

    let volume = open_stepped(&simulator, MEMORY);
    migrate_fully(&volume);
    for number in (1..count).step_by(2) {
        assert!(volume.read(number.to_string()).unwrap() == pattern(number, 4 * BLOCK));
    }
    volume.close().unwrap();
    assert_clean(&simulator);
    assert!(writes_for_stream(&simulator) < 100);
}

#[test]
fn a_pass_whose_gain_a_writer_took_is_followed_by_another() {
    let volume = open_stepped(&formatted(&[64 * MIB], 0), MEMORY);
    let count = volume.space().available_bytes * 9 / 10 / (4 * BLOCK);
    let content = pattern(0, 4 * BLOCK);
    (0..count).for_each(|number| volume.write(number.to_string(), &content).unwrap());
    volume.sync().unwrap();
    let remove = |number: u64| volume.remove_file(number.to_string()).unwrap();
    // The first pass is chosen while only a few slots are worth emptying.
    (0..count / 8).step_by(2).for_each(remove);
    volume.wait_idle().unwrap();
    [Urge, Migrate].into_iter().for_each(|step| volume.step(step).unwrap());
    (count / 8..count).filter(|number| number % 2 == 0).for_each(remove);
    volume.write("taker", vec![0; 6 * MIB as usize]).and_then(|()| volume.wait_idle()).unwrap();
    migrate_fully(&volume);
    assert!(volume.stats().migrated_bytes > 5 * MIB);
}

#[test]
fn a_damaged_block_stays_damaged_and_does_not_keep_migration_going() {
    let simulator = formatted(&[64 * MIB], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let content = scatter(&volume, BLOCK);
    volume.close().unwrap();
    let (snapshot, wanted) = (simulator.snapshot(), &content[BLOCK as usize..][..BLOCK as usize]);
    let (block, _) = snapshot.contents(0).blocks().find(|(_, bytes)| *bytes == wanted).unwrap();
    let volume = open_stepped(&snapshot.flip_bit(0, block * BLOCK * 8).start(0), MEMORY);
    migrate_fully(&volume);
    let file = OpenOptions::new().read(true).open(&volume, "file").unwrap();
    let mut rest = vec![0; content.len() - 2 * BLOCK as usize];
    assert_eq!(file.read_at(&mut rest[..1], BLOCK).unwrap_err().errno(), libc::EIO);
    file.read_exact_at(&mut rest, 2 * BLOCK).unwrap();
    assert!(rest == content[2 * BLOCK as usize..]);
}

#[test]
fn the_background_migrates_by_itself() {
    let simulator = formatted(&[64 * MIB], 0);
    let volume = open_stepped(&simulator, MEMORY);
    scatter(&volume, BLOCK);
    volume.close().unwrap();
    let volume = Volume::open_on(simulator.devices(), &with_memory(MEMORY)).unwrap();
    let deadline = Instant::now() + Duration::from_secs(120);
    while volume.stats().migrated_bytes < 4 * MIB {
        assert!(Instant::now() < deadline, "migration never ran");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Six pages of `a`, which are more than one step moves, in many runs, with patches, beside a small file.
fn untidy() -> Vec<Operation> {
    let overwrites = (0..48).map(|turn| Write(0, turn * 8 * BLOCK, BLOCK + turn % 2 * 100));
    let start = [Open(0, "a"), Open(1, "b"), Write(0, 0, 6 * PAGE + 9000), Append(1, 9000), Sync];
    start.into_iter().chain([Background(Evict)]).chain(overwrites).collect()
}

#[test]
fn crashes_in_migration_beside_writes_truncates_and_deletes() {
    let migrate = [Background(Migrate), Background(Migrate), Background(Urge), Background(Migrate)];
    #[rustfmt::skip]
    let rivals: [&[Operation]; 4] = [
        &[Background(Checkpoint)],
        &[Write(0, 100, 3 * BLOCK), Append(0, PAGE), Background(Migrate), Fsync(0)],
        &[SetLen(0, PAGE + 100), Background(Migrate), SetLen(0, 3 * PAGE), Fsync(0)],
        &[Unlink("a"), Close(0), Append(1, PAGE), Fsync(1)],
    ];
    for (seed, rival) in (0..).zip(rivals) {
        let mut explorer = Explorer::new(&vec![SMALL_DEVICE; 1 + seed as usize % 2], seed);
        explorer.prepare(&untidy());
        let start = [Open(0, "a"), Open(1, "b"), Background(Migrate)];
        let reuse = [Background(Discard), Open(2, "c"), Write(2, 0, 3 * PAGE), Fsync(2)];
        let stats = explorer.explore(&[&start, rival, &migrate.repeat(2), &reuse].concat());
        assert!(stats.migrated_bytes > 0);
    }
}

#[test]
fn crashes_around_discards_of_slots_that_are_freed_and_used_again() {
    #[rustfmt::skip]
    let round = [
        Write(0, 0, 2 * PAGE), Fsync(0), Background(Discard), Background(Checkpoint), Write(1, 0, PAGE),
        Background(Submit), Background(Reap), Background(Discard), Fsync(1), SetLen(0, 0), Background(Discard),
        Background(Checkpoint), Background(Discard),
    ];
    let mut explorer = Explorer::new(&[SMALL_DEVICE], 0);
    let stats = explorer.explore(&[&[Open(0, "a"), Open(1, "b")], &round.repeat(3)[..]].concat());
    assert!(total(&stats, |device| device.discarded_bytes) >= 6 * PAGE);
}

#[test]
fn a_discard_spares_the_older_superblock() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, MEMORY);
    for seed in 0..2 {
        volume.write("file", pattern(seed, MIB)).unwrap();
        volume.wait_idle().unwrap();
    }
    volume.step(Discard).unwrap();
    assert!(total(&volume.stats(), |device| device.discarded_bytes) >= MIB);
    // Whichever generation is lost, the other has the catalog that is not discarded.
    let snapshot = simulator.snapshot();
    let root = |block: u64| snapshot.contents(0).block(block)[160..200].to_vec();
    assert_eq!(root(0), root(1));
}

#[test]
fn discards_skip_what_is_in_use_again_and_can_be_turned_off() {
    for discard in [true, false] {
        let options = Options { discard, ..with_memory(MEMORY) };
        let volume = Volume::open_stepped(formatted(&[64 * MIB], 0).devices(), &options).unwrap();
        volume.write("gone", pattern(0, 8 * MIB)).and_then(|()| volume.sync()).unwrap();
        volume.remove_file("gone").and_then(|()| volume.wait_idle()).unwrap();
        volume.write("kept", pattern(1, 6 * MIB)).and_then(|()| volume.sync()).unwrap();
        (0..2).for_each(|_| volume.step(Discard).unwrap());
        let discarded = total(&volume.stats(), |device| device.discarded_bytes);
        assert_eq!(discarded, if discard { 2 * MIB } else { 0 });
        assert!(volume.read("kept").unwrap() == pattern(1, 6 * MIB));
    }
}
