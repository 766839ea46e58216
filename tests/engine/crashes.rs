//! Promises 1 and 2: whenever the power goes, `check` is clean and the oracle accepts what is left.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use wsb_core::Allocate::{Punch, Reserve, Zero};
use wsb_core::RenameMode::{Exchange, Replace};
use wsb_core::Step::*;
use wsb_core::simulator::Simulator;
use wsb_core::{FormatOptions, Options, Stats, Volume, XattrMode};

use crate::harness::explore::Explorer;
use crate::harness::observe::{assert_same_tree, observe};
use crate::harness::workload::Operation::{self, *};
use crate::harness::workload::{Reach, random_workload};
use crate::harness::*;

/// Cuts the power at every device operation of `workload`, on one device and on two, on a volume
/// where `before` has run. Returns the statistics of the last run.
fn every_crash_point(before: &[Operation], workload: &[Operation]) -> Stats {
    let run = |sizes_bytes: &[u64]| {
        let _context = Context(|| format!("the run on {} devices", sizes_bytes.len()));
        let mut explorer = Explorer::new(sizes_bytes, setting("WSB_SEED", 0));
        explorer.cuts = 8;
        explorer.prepare(before);
        explorer.explore(workload)
    };
    run(&[SMALL_DEVICE]);
    run(&[SMALL_DEVICE; 2])
}

/// File `a`, on the device: one whole page and part of another.
const COLD_FILE: &[Operation] = &[Open(0, "a"), Write(0, 0, PAGE + 30_000)];

#[test]
fn fsync_saves_the_data_and_the_name() {
    #[rustfmt::skip]
    every_crash_point(&[], &[
        MakeDirectory("d"), MakeDirectory("d/e"), Open(0, "d/e/a"), Fsync(0), Write(0, 0, 100), Fsync(0),
        Write(0, 50, 3 * BLOCK), Fdatasync(0), Rename("d", "e", Replace), Fsync(0), Link(0, "b"),
        Write(0, PAGE - 10, PAGE + 20), Fsync(0), Symlink("c", 3000), Chmod("b", 0o600),
        SetXattr("b", "user.one", 9000, XattrMode::Any), Fsync(0), Unlink("e/e/a"), SyncPath("e/e"), Unmount,
    ]);
}

#[test]
fn an_appended_file_is_a_prefix_of_its_appends() {
    #[rustfmt::skip]
    every_crash_point(&[], &[
        Open(0, "a"), Open(1, "b"), Append(0, 1000), Background(Submit), Append(0, 5000), Fsync(0),
        Append(0, 100), Append(0, MIB + 1), Background(Reap), Append(1, 10), Fsync(1), Background(Checkpoint),
        Append(0, 7), Background(Submit), Append(0, PAGE), Fsync(0), Append(0, 300), Sync,
    ]);
}

#[test]
fn a_rename_leaves_the_old_or_the_whole_new_content() {
    #[rustfmt::skip]
    every_crash_point(COLD_FILE, &[
        Open(0, "b"), Append(0, 200), Rename("b", "a", Replace), SyncPath("a"),
        Open(0, "b"), Append(0, 2 * PAGE + 5), Close(0), Rename("b", "a", Replace), Background(Checkpoint),
        Open(0, "c"), Append(0, 9000), Background(Submit), Append(0, 10), Rename("c", "a", Replace),
        Open(1, "b"), Rename("a", "b", Exchange), Fsync(1), Sync,
    ]);
}

#[test]
fn a_write_inside_a_page_is_never_torn() {
    #[rustfmt::skip]
    every_crash_point(COLD_FILE, &[
        Open(0, "a"), Write(0, 100, PAGE - 200), Fsync(0), Write(0, 4000, 20_000), Fsync(0),
        Write(0, PAGE + 20_000, 100_000), Background(Submit), Background(Reap), Background(Checkpoint), Sync,
    ]);
}

#[test]
fn both_stages_race_with_writes() {
    #[rustfmt::skip]
    let stats = every_crash_point(COLD_FILE, &[
        Open(0, "a"), Write(0, 1000, 10_000), Background(Fill), Write(0, 500, 1000), Fsync(0),
        Write(0, 10, 200_000), Background(Fill), Write(0, 9000, 10), Background(Reap), Background(Checkpoint),
        Fsync(0), Write(0, 8000, 9000), Background(Submit), Write(0, 8100, 50), Fsync(0), Background(Evict),
        Write(0, 8120, 50), Background(Merge), Write(0, 8140, 50), Background(Commit), Background(Merge),
        Read(0, 0, PAGE), Sync,
    ]);
    assert!(stats.fills > 0 && stats.patches > 0, "the workload missed a stage");
}

#[test]
fn truncated_and_punched_bytes_never_come_back() {
    #[rustfmt::skip]
    every_crash_point(COLD_FILE, &[
        Open(0, "a"), Write(0, PAGE - 5000, 10_000), Background(Submit), SetLen(0, 10_000), Background(Reap),
        SetLen(0, 2 * PAGE), Fsync(0), Write(0, 0, 2 * PAGE), Fsync(0), Fallocate(0, 100, PAGE + 9000, Punch),
        Background(Checkpoint), Fsync(0), Fallocate(0, PAGE, 2 * PAGE, Reserve { keep_size: false }),
        Fallocate(0, PAGE + 9500, 5000, Zero { keep_size: true }), Fsync(0), SetLen(0, 0), Append(0, 6000),
        Background(Checkpoint), SetLen(0, 5000), SyncPath("a"), Sync,
    ]);
}

#[test]
fn a_truncate_does_not_save_a_length_ahead_of_its_data() {
    #[rustfmt::skip]
    every_crash_point(COLD_FILE, &[
        Open(0, "a"), Append(0, 20_000), SetLen(0, PAGE + 40_000), Open(1, "b"), Fsync(1),
        Append(0, PAGE), Chmod("a", 0o600), Link(0, "c"), Append(1, 1), Fsync(1), Background(Checkpoint),
    ]);
}

/// With so little memory, each of these jobs takes several log commits and checkpoints.
#[test]
fn long_commits_truncates_and_deletes_are_cut_short() {
    let scatter = |shift: u64| (0..300).map(move |index| Write(0, index * 30_011 + shift, 900));
    let mut workload = vec![Open(0, "a"), Open(1, "b")];
    workload.extend(scatter(0).chain([Fsync(0), SetLen(0, 100), Fsync(1)]));
    workload.extend(scatter(7).chain([Rename("a", "b", Replace), SyncPath("b")]));
    workload.extend(scatter(500).chain([Sync, Fallocate(0, 9000, 6 * MIB, Punch), Fsync(0)]));
    workload.extend([Unlink("b"), Close(0), Sync]);
    let mut explorer = Explorer::new(&[SMALL_DEVICE], 0);
    (explorer.options, explorer.recovery_memory_bytes) = (with_memory(TINY_MEMORY), TINY_MEMORY);
    explorer.cuts = 1;
    explorer.explore(&workload);
}

#[test]
fn open_unlinked_files_are_reclaimed() {
    #[rustfmt::skip]
    every_crash_point(COLD_FILE, &[
        Open(0, "a"), Unlink("a"), Append(0, PAGE), Fsync(0), OpenUnnamed(1), Append(1, PAGE + 1), Sync,
        Background(Checkpoint), Link(1, "b"), Fsync(1), Open(2, "c"), Rename("c", "b", Replace), Sync,
        Close(0), Background(Checkpoint), Unmount,
    ]);
}

#[test]
fn blocks_are_not_reused_while_a_crash_could_need_them() {
    let round =
        [Write(0, 0, PAGE), Background(Submit), Background(Reap), Write(0, PAGE, 2 * BLOCK)];
    let other = [Open(1, "b"), Write(1, 0, PAGE), Fsync(1), SetLen(1, 0), Unlink("b"), Close(1)];
    let mut explorer = Explorer::new(&[SMALL_DEVICE], 0);
    explorer.prepare(COLD_FILE);
    explorer.explore(
        &[&[Open(0, "a")], &[&round[..], &round, &other].concat().repeat(24)[..]].concat(),
    );
}

/// A killed checkpoint is visible before it is durable. Recovery must not reuse what it freed.
#[test]
fn a_kill_in_a_checkpoint_and_then_a_power_cut() {
    let round = [Write(0, 0, PAGE), Fsync(0), Background(Checkpoint), Append(1, 1), Fsync(1)];
    let cleanup = [OpenUnnamed(2), Sync, Write(0, 0, PAGE), Sync, Background(Checkpoint)];
    every_crash_point(COLD_FILE, &[&[Open(0, "a"), Open(1, "b")], &round[..], &cleanup].concat());
}

#[test]
fn what_is_seen_after_a_kill_survives_a_power_cut() {
    let mut explorer = Explorer::new(&[SMALL_DEVICE; 2], 0);
    let (_volume, mut driver) = explorer.mount();
    explorer.simulator.record(1);
    driver.run(&random_workload(Reach::Blocks, 100, 3)).unwrap();
    let read_only = Options { read_only: true, ..with_memory(TINY_MEMORY) };
    let contents = |simulator: &Simulator| {
        let volume = Volume::open_stepped(simulator.devices(), &read_only).unwrap();
        observe(&volume, volume.metadata("work-0").unwrap().id).unwrap()
    };
    for point in explorer.simulator.take_recorded() {
        let restarted = point.start(0);
        let seen = contents(&restarted);
        let rebooted = restarted.snapshot().cut_power(point.clock()).start(0);
        assert_same_tree(&contents(&rebooted), &seen);
    }
}

#[test]
fn the_log_wraps() {
    let mut explorer = Explorer::new(&[SMALL_DEVICE], 0);
    (explorer.one_in, explorer.cuts) = (6, 2);
    let commit = |index: u64| [Write(0, index * 3001 % 60_000, 3000), Fsync(0)];
    let workload: Vec<_> = [Open(0, "a")].into_iter().chain((0..1200).flat_map(commit)).collect();
    assert!(explorer.explore(&workload).log_bytes > 4 * MIB, "the log did not wrap twice");
}

#[test]
fn the_catalog_grows_and_shrinks() {
    let names: Vec<&str> = (0..150).map(|index| &*format!("{index:x<240}").leak()).collect();
    let mut workload = Vec::new();
    for batch in names.chunks(25) {
        workload.extend(batch.iter().flat_map(|name| [Open(0, name), Append(0, 900)]));
        workload.extend([Sync, Background(Checkpoint)]);
    }
    for batch in names.chunks(50) {
        workload.extend(batch.iter().map(|name| Unlink(name)));
        workload.push(Background(Checkpoint));
    }
    Explorer::new(&[SMALL_DEVICE], 0).explore(&workload);
}

#[test]
fn recovery_needs_less_memory_than_the_writer_had() {
    let mut explorer = Explorer::new(&[4 * GIB], 0);
    (explorer.options, explorer.recovery_memory_bytes) = (with_memory(GIB), TINY_MEMORY);
    (explorer.one_in, explorer.cuts) = (500, 1);
    let commit = |index: u64| [Write(0, index * BLOCK + 1, 2000), Fsync(0)];
    let workload: Vec<_> = [Open(0, "a")].into_iter().chain((0..1500).flat_map(commit)).collect();
    let stats = explorer.explore(&workload);
    assert!(
        stats.checkpoints <= 1 && stats.log_bytes > TINY_MEMORY,
        "recovery had little to replay"
    );
    explorer.explore(&[Open(0, "a"), Append(0, 10), Fsync(0)]);
}

#[test]
fn the_log_of_an_earlier_volume_is_not_replayed() {
    let mut earlier = Explorer::new(&[SMALL_DEVICE], 0);
    earlier.prepare(&random_workload(Reach::Blocks, 300, 1));
    let options = FormatOptions { force: true, ..FormatOptions::default() };
    Volume::format_on(earlier.simulator.devices(), &options).unwrap();
    let mut explorer = Explorer::on(earlier.simulator.snapshot().cut_power(0).start(0), 1, 0);
    explorer.explore(&random_workload(Reach::Blocks, 60, 2));
}

#[test]
fn a_nearly_full_volume() {
    let mut explorer = Explorer::new(&[SMALL_DEVICE], 0);
    explorer.fill_all_but(MIB);
    (explorer.one_in, explorer.cuts) = (12, 1);
    for seed in 0..4 {
        explorer.explore(&random_workload(Reach::Pages, 250, seed));
    }
    assert!(explorer.refused_for_space > 0, "the volume never filled");
}

/// To free superseded blocks, the engine logs pages of files that nobody has synced.
#[test]
fn reclaiming_space_logs_no_half_made_change() {
    #[rustfmt::skip]
    let cut_tail = vec![
        Open(0, "a"), Append(0, 100), Fsync(0), Append(0, 2900), Background(Submit), Background(Reap),
        SetLen(0, 2000), OverwriteBallast,
    ];
    #[rustfmt::skip]
    let punched_page = vec![
        Open(0, "a"), Append(0, 3 * PAGE), Background(Reap), Fallocate(0, 2 * PAGE, PAGE, Punch),
        OverwriteBallast,
    ];
    let random = (0..8 * setting("WSB_REPEAT", 1)).map(|seed| {
        let workload =
            random_workload([Reach::Blocks, Reach::Boundaries][seed as usize % 2], 80, seed);
        workload.chunks(10).flat_map(|chunk| [chunk, &[OverwriteBallast]].concat()).collect()
    });
    for (seed, workload) in (0..).zip([cut_tail, punched_page].into_iter().chain(random)) {
        let _context = Context(|| format!("workload {seed}"));
        let mut explorer = Explorer::new(&[SMALL_DEVICE], seed);
        explorer.fill_all_but(MIB);
        (explorer.one_in, explorer.cuts) = (8, 1);
        let checkpoints = explorer.explore(&workload).checkpoints;
        assert!(checkpoints > 1, "nothing was reclaimed");
    }
}

#[test]
fn real_threads_on_slow_devices() {
    for seed in 0..4 * setting("WSB_REPEAT", 1) {
        let _context = Context(|| format!("the run with seed {seed}"));
        let format = if seed % 4 == 1 { formatted_with_fast } else { formatted };
        let mut explorer = Explorer::on(format(&[SMALL_DEVICE; 2], seed), 3, seed);
        if seed % 4 == 3 {
            explorer.fill_all_but(2 * MIB);
        }
        explorer.cuts = 1;
        let volume = open_racing(&explorer.simulator);
        let mut drivers = explorer.drivers(&volume);
        explorer.simulator.record(10);
        thread::scope(|scope| {
            for (driver, reach) in
                drivers.iter_mut().zip([Reach::Blocks, Reach::Boundaries, Reach::Pages])
            {
                let workload = random_workload(reach, 300, seed);
                scope.spawn(move || driver.run(&workload).and_then(|()| driver.verify()).unwrap());
            }
        });
        volume.close().unwrap();
        let histories: Vec<_> = drivers.iter().map(|driver| &driver.history).collect();
        explorer.judge_points(&explorer.simulator.take_recorded(), &histories);
    }
}

/// Takes one volume through several crashes, and returns how many states were judged.
fn random_life(seed: u64) -> u64 {
    let _context = Context(|| format!("the life that WSB_SEED={seed} starts with"));
    let mut random = fastrand::Rng::with_seed(seed);
    let (reach, len, one_in, device_bytes) = match seed % 8 {
        0..4 => (Reach::Blocks, 50, 1, SMALL_DEVICE),
        4 | 5 => (Reach::Boundaries, 50, 1, SMALL_DEVICE),
        6 => (Reach::Boundaries, 500, 20, SMALL_DEVICE),
        _ => (Reach::Pages, 60, 3, 64 * MIB),
    };
    let format = if random.u8(..3) == 0 { formatted_with_fast } else { formatted };
    let mut explorer =
        Explorer::on(format(&vec![device_bytes; random.usize(1..=3)], seed), 1, seed);
    (explorer.one_in, explorer.cuts, explorer.recovery_memory_bytes) = (one_in, 3, TINY_MEMORY);
    if seed % 64 == 14 {
        explorer.fill_all_but(random.u64(..PAGE));
    }
    for _ in 0..3 {
        explorer.options = with_memory(TINY_MEMORY << random.u8(..4));
        let tuning = &mut explorer.options.tuning;
        tuning.fill_whole_pages = random.u8(..8) == 0;
        tuning.pack_blocks = random.u8(..8) != 0;
        tuning.direct_threshold_bytes = PAGE << random.u8(..3);
        explorer.explore(&random_workload(reach, len, random.u64(..)));
    }
    explorer.states
}

#[test]
fn random_workloads() {
    let wanted = setting("WSB_CRASH_STATES", 20_000);
    let first_seed = setting("WSB_SEED", 0);
    let (lives, states, failures) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while states.load(Relaxed) < wanted && failures.load(Relaxed) == 0 {
                    let seed = first_seed + lives.fetch_add(1, Relaxed);
                    let Ok(judged) = std::panic::catch_unwind(|| random_life(seed)) else {
                        failures.fetch_add(1, Relaxed);
                        break;
                    };
                    let before = states.fetch_add(judged, Relaxed);
                    if before / 50_000 < (before + judged) / 50_000 {
                        println!("{} crash states so far", before + judged);
                    }
                }
            });
        }
    });
    println!("judged {states:?} crash states of {lives:?} volumes");
    assert_eq!(failures.into_inner(), 0);
}
