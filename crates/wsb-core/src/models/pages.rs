//! Models of the hand-offs of a page: between writers, flushes, readers, truncates, eviction and
//! commits. Each racing call stays within one page, where it must be atomic.

use fastrand::Rng;
use shuttle::rand::{RngCore, thread_rng};
use shuttle::thread::scope;

use super::explore;
use super::history::Call::{self, Append, Background, Fsync, Punch, Read, Truncate, Write};
use super::history::{CELL_BYTES, judge};
use super::scene::Scene;
use crate::Step;
use crate::units::PAGE_BYTES;

const SCHEDULES: usize = 400;
const PAGE: usize = PAGE_BYTES / CELL_BYTES;
const SUBMIT: Call = Background(Step::Submit);
const FILL: Call = Background(Step::Fill);
const REAP: Call = Background(Step::Reap);
const MERGE: Call = Background(Step::Merge);
const COMMIT: Call = Background(Step::Commit);
const CHECKPOINT: Call = Background(Step::Checkpoint);
const EVICT: Call = Background(Step::Evict);

/// Makes the calls of `before`, and then those of each racer on a thread of its own. What they see
/// must be linearizable, as must the file afterwards, in memory and on the device.
fn race_once(before: &[Call], racers: &[impl AsRef<[Call]> + Sync]) {
    let scene = &Scene::new();
    let mut events = scene.play(before);
    scope(|threads| {
        let running: Vec<_> =
            racers.iter().map(|calls| threads.spawn(move || scene.play(calls.as_ref()))).collect();
        events.extend(running.into_iter().flat_map(|racer| racer.join().unwrap()));
    });
    // Growing the file would show any bytes that a truncate left behind.
    events.extend(scene.play(&[Read(0..2 * PAGE), Truncate(PAGE + 16), Fsync]));
    judge(&events);
    scene.delete_file();
    scene.assert_nothing_leaked();
}

fn race(before: &'static [Call], racers: &'static [&'static [Call]]) {
    explore(SCHEDULES, move || race_once(before, racers));
}

/// A call on the first page. Truncates come only without `Fsync`, since one is logged ahead of
/// earlier writes, and spare what is read, since a read looks at the size and the page separately.
fn random_call(random: &mut Rng, truncates: bool) -> Call {
    const READ_END: usize = 6;
    let start = random.usize(..12);
    let (cells, byte) = (start..start + random.usize(1..=8), random.u8(2..));
    match random.u8(..16) {
        0..3 => Write(cells, byte),
        3 => Write(0..PAGE, byte),
        4..6 => Read(start % READ_END..READ_END),
        6..8 if truncates => Truncate(READ_END + start),
        8 if truncates => Punch(cells),
        6..9 => Fsync,
        _ => random.choice([SUBMIT, FILL, REAP, MERGE, COMMIT, CHECKPOINT, EVICT]).unwrap(),
    }
}

#[test]
fn random_calls_are_linearizable() {
    explore(4 * SCHEDULES, || {
        let mut random = Rng::with_seed(thread_rng().next_u64());
        let truncates = random.bool();
        let mut calls = || [(); 3].map(|()| random_call(&mut random, truncates));
        let before = [&[Write(0..12, 1), COMMIT][..], &calls()].concat();
        race_once(&before, &[calls(), calls(), calls()]);
    });
}

#[test]
fn writes_go_on_while_their_page_is_filled_and_flushed() {
    race(
        &[Write(0..12, 1), COMMIT, EVICT, Write(1..6, 2)],
        &[&[Write(3..9, 3), Read(0..12)], &[FILL, REAP], &[Write(5..7, 4), SUBMIT, Read(0..12)]],
    );
}

#[test]
fn a_read_never_caches_a_superseded_block() {
    race(
        &[Write(0..8, 1), COMMIT, EVICT],
        &[&[Read(0..8), Read(0..8)], &[Write(0..4, 2), SUBMIT, REAP]],
    );
}

#[test]
fn a_page_that_is_read_ahead_may_change_or_go() {
    race(
        &[Write(0..8, 1), Write(PAGE..PAGE + 8, 1), COMMIT, EVICT, Read(0..4)],
        &[&[Read(4..8), Read(PAGE..PAGE + 8)], &[Write(PAGE..PAGE + 4, 2), SUBMIT, REAP], &[EVICT]],
    );
}

#[test]
fn eviction_loses_no_write() {
    race(
        &[Write(0..8, 1), COMMIT],
        &[&[Write(2..6, 2), Read(0..8)], &[EVICT, EVICT], &[Read(0..8), COMMIT]],
    );
}

#[test]
fn a_whole_page_replaces_a_map_that_is_being_read() {
    race(
        &[Write(0..8, 1), COMMIT, EVICT],
        &[&[Write(0..PAGE, 2), SUBMIT, COMMIT], &[Read(0..8), Read(0..8)], &[EVICT]],
    );
}

#[test]
fn an_overwrite_extends_the_file_if_a_truncate_came_first() {
    race(
        &[Write(0..8, 1), Write(PAGE..PAGE + 8, 1), COMMIT],
        &[&[Write(PAGE + 2..PAGE + 6, 2), Fsync], &[Truncate(3)]],
    );
}

#[test]
fn a_flush_never_brings_truncated_bytes_back() {
    race(
        &[Write(0..12, 1), Write(PAGE..PAGE + 8, 1)],
        &[&[Truncate(5)], &[SUBMIT, COMMIT], &[Read(0..12)]],
    );
}

#[test]
fn merging_patches_keeps_newer_writes_and_holes() {
    race(
        &[Write(0..12, 1), COMMIT, EVICT, Write(3..9, 2), Fsync],
        &[&[MERGE, COMMIT], &[Punch(2..8), Read(0..12)], &[Write(7..10, 3), EVICT]],
    );
}

#[test]
fn fsync_covers_a_write_made_during_a_flush() {
    race(&[Write(0..8, 1)], &[&[Write(4..12, 2), Fsync], &[SUBMIT, COMMIT], &[CHECKPOINT]]);
}

#[test]
fn a_commit_logs_a_prefix_of_the_appends() {
    race(
        &[Truncate(PAGE - 8), Append(4, 1)],
        &[&[Append(4, 2), Append(4, 3)], &[Fsync], &[SUBMIT, REAP]],
    );
}

#[test]
fn an_append_lands_at_the_end_that_a_truncate_left() {
    race(&[Append(8, 1)], &[&[Append(2, 2)], &[Append(3, 3)], &[Truncate(1)]]);
}

#[test]
fn a_delete_during_a_commit_frees_everything() {
    explore(SCHEDULES, || {
        let scene = Scene::new();
        scene.play(&[Write(0..8, 1), COMMIT, Write(2..12, 2), Write(PAGE..PAGE + 8, 3)]);
        scope(|threads| {
            threads.spawn(|| scene.play(&[COMMIT]));
            threads.spawn(|| scene.play(&[FILL, EVICT]));
            scene.delete_file();
        });
        scene.assert_nothing_leaked();
    });
}
