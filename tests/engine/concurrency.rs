//! Many threads on one file or one directory, with little memory and slow devices.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, RwLock};
use std::thread;

use fastrand::Rng;
use libc::{EEXIST, EINVAL, EISDIR, ENOENT, ENOSPC, ENOTDIR, ENOTEMPTY, ESTALE};
use wsb_core::{Allocate, FileType, OpenOptions, Volume};

use crate::harness::content::Content;
use crate::harness::driver::check_read;
use crate::harness::observe::{assert_same_content, read_content};
use crate::harness::workload::STEPS;
use crate::harness::*;

const THREADS: u64 = 4;

/// Runs `step` on every thread `count` times, with the thread's number and its random numbers.
fn in_parallel(count: u64, step: impl Fn(u64, &mut Rng) + Sync) {
    thread::scope(|scope| {
        for index in 0..THREADS {
            let step = &step;
            scope.spawn(move || {
                let mut random = Rng::with_seed(setting("WSB_SEED", 0) * THREADS + index);
                (0..count).for_each(|_| step(index, &mut random));
            });
        }
    });
}

/// Background work from the callers' threads makes races likelier than the timer alone would.
fn any_step(volume: &Volume, random: &mut Rng) {
    volume.step(STEPS[random.usize(..STEPS.len())]).unwrap();
}

/// The model's locks keep overlapping requests apart, but the stripes that they guard share blocks
/// and pages, and the file is larger than memory.
#[test]
fn one_file_matches_the_model() {
    const STRIPES: u64 = 96;
    const STRIPE: u64 = PAGE + 1234;
    let simulator = formatted(&[96 * MIB; 2], 0);
    let volume = open_racing(&simulator);
    let file = volume.create_file("shared").unwrap();
    file.set_len(STRIPES * STRIPE).unwrap();
    let model = Mutex::new(Content::default());
    model.lock().unwrap().set_len(STRIPES * STRIPE);
    let stripes: Vec<_> = (0..STRIPES).map(|_| RwLock::new(())).collect();
    let tail = Mutex::new(());

    in_parallel(2500 * setting("WSB_REPEAT", 1), |_, random| {
        let len = match random.u8(..20) {
            0 => random.u64(1..5 * PAGE),
            1..5 => random.u64(1..PAGE),
            _ => random.u64(1..3 * BLOCK),
        };
        let offset = match random.bool() {
            true => random.u64(..STRIPES * STRIPE - len),
            false => random.u64(1..3) * STRIPE - random.u64(..3 * BLOCK),
        };
        let covered =
            stripes[(offset / STRIPE) as usize..=((offset + len - 1) / STRIPE) as usize].iter();
        let exclude = || covered.clone().map(|stripe| stripe.write().unwrap()).collect::<Vec<_>>();
        match random.u8(..100) {
            0..45 => {
                let (bytes, _held) = (pattern(random.u64(..), len), exclude());
                file.write_all_at(&bytes, offset).unwrap();
                model.lock().unwrap().write(offset, &bytes);
            }
            45..48 => {
                let _held = exclude();
                file.allocate(offset, len, Allocate::Punch).unwrap();
                model.lock().unwrap().zero(offset..offset + len);
            }
            48..85 => {
                let _held: Vec<_> = covered.map(|stripe| stripe.read().unwrap()).collect();
                let expected = model.lock().unwrap().clone();
                check_read(&file, &expected, offset, len).unwrap();
            }
            85..93 => {
                let (bytes, _held) = (pattern(random.u64(..), len), tail.lock().unwrap());
                assert_eq!(file.append(&bytes).unwrap(), bytes.len());
                let mut model = model.lock().unwrap();
                let end = model.len;
                model.write(end, &bytes);
            }
            93..97 => {
                let _held = tail.lock().unwrap();
                let expected = model.lock().unwrap().clone();
                check_read(&file, &expected, STRIPES * STRIPE, 8 * MIB).unwrap();
                file.set_len(STRIPES * STRIPE + len).unwrap();
                model.lock().unwrap().set_len(STRIPES * STRIPE + len);
            }
            97 => any_step(&volume, random),
            _ => file.sync_data().unwrap(),
        }
    });

    let model = model.into_inner().unwrap();
    assert_same_content(&read_content(&file).unwrap(), &model, "before unmounting");
    let stats = volume.stats();
    assert!(
        stats.peak_buffer_bytes <= stats.memory_limit_bytes,
        "{} bytes",
        stats.peak_buffer_bytes
    );
    volume.close().unwrap();
    assert_clean(&simulator);
    let file = open_stepped(&simulator.snapshot().start(0), TINY_MEMORY).read("shared").unwrap();
    assert!(file == model.read(0, model.len), "after unmounting");
}

/// Each write covers the same range of one page with one repeated number, so a mix is a torn write.
#[test]
fn writes_to_one_range_are_whole_and_never_go_back() {
    const START: u64 = 1000;
    const WORDS: usize = 3000;
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_racing(&simulator);
    let file = volume.create_file("shared").unwrap();
    let number_in = |bytes: &[u8]| {
        assert!(bytes == bytes[..8].repeat(WORDS), "a torn write");
        u64::from_le_bytes(bytes[..8].try_into().unwrap())
    };
    file.write_all_at(&[0; 8 * WORDS], START).unwrap();
    file.sync_all().unwrap();
    let (latest, writing, synced) = (AtomicU64::new(0), Mutex::new(()), Mutex::new(Vec::new()));
    simulator.record(8);

    in_parallel(1500, |_, random| {
        let known = latest.load(SeqCst);
        match random.u8(..10) {
            0..4 => {
                let _held = writing.lock().unwrap();
                let number = latest.load(SeqCst) + 1;
                file.write_all_at(&number.to_le_bytes().repeat(WORDS), START).unwrap();
                latest.store(number, SeqCst);
            }
            4 => any_step(&volume, random),
            5..9 => {
                let mut bytes = [0; 8 * WORDS];
                file.read_exact_at(&mut bytes, START).unwrap();
                assert!(number_in(&bytes) >= known, "a read went back in time");
            }
            _ => {
                file.sync_data().unwrap();
                synced.lock().unwrap().push((simulator.clock(), known));
            }
        }
    });

    let synced = synced.into_inner().unwrap();
    after_each_crash(&simulator, &synced, |bytes, promised| {
        assert!(number_in(&bytes[START as usize..]) >= promised, "a synced write was lost");
    });
}

/// Passes `judge` the file `shared` after a power cut at each recorded point, and the largest
/// value that `synced`, a list of clocks and values, had promised by then.
fn after_each_crash(
    simulator: &wsb_core::simulator::Simulator,
    synced: &[(u64, u64)],
    judge: impl Fn(&[u8], u64),
) {
    let points = simulator.take_recorded();
    assert!(!points.is_empty());
    for point in points {
        let rebooted = point.cut_power(point.clock()).start(0);
        assert_clean(&rebooted);
        let promised =
            synced.iter().filter(|(clock, _)| *clock < point.clock()).map(|&(_, value)| value);
        judge(
            &open_stepped(&rebooted, TINY_MEMORY).read("shared").unwrap(),
            promised.max().unwrap_or(0),
        );
    }
}

#[test]
fn appends_never_interleave_and_a_crash_leaves_a_prefix() {
    const APPENDS: u64 = 300;
    let simulator = formatted(&[64 * MIB; 2], 0);
    let volume = open_racing(&simulator);
    volume.create_file("shared").unwrap().sync_all().unwrap();
    // A record is its seed, then bytes that the seed determines.
    let record = |seed: u64| {
        let len = if seed.is_multiple_of(100) { 2 * PAGE } else { seed % 5000 };
        [&seed.to_le_bytes()[..], &pattern(seed, len)].concat()
    };
    let (appended_bytes, synced) = (AtomicU64::new(0), Mutex::new(Vec::new()));
    simulator.record(6);

    in_parallel(APPENDS, |_, random| {
        let file = OpenOptions::new().append(true).open(&volume, "shared").unwrap();
        let bytes = record(random.u64(..));
        assert_eq!(file.append(&bytes).unwrap(), bytes.len());
        let known = appended_bytes.fetch_add(bytes.len() as u64, SeqCst) + bytes.len() as u64;
        if random.u8(..8) == 0 {
            any_step(&volume, random);
        } else if random.u8(..8) == 0 {
            file.sync_data().unwrap();
            synced.lock().unwrap().push((simulator.clock(), known));
        }
    });

    let whole = volume.read("shared").unwrap();
    let (mut rest, mut seeds) = (&whole[..], BTreeSet::new());
    while let Some(seed) = rest.first_chunk().copied().map(u64::from_le_bytes) {
        rest = rest.strip_prefix(&record(seed)[..]).expect("a whole record");
        seeds.insert(seed);
    }
    assert_eq!((seeds.len() as u64, rest.len()), (THREADS * APPENDS, 0));
    after_each_crash(&simulator, &synced.into_inner().unwrap(), |bytes, promised| {
        assert!(whole.starts_with(bytes), "{} bytes that are no prefix", bytes.len());
        assert!(bytes.len() as u64 >= promised, "{} bytes of {promised} synced", bytes.len());
    });
}

/// Nothing orders the calls here. A byte's value depends on its offset alone, so any order must
/// leave that value or zero.
#[test]
fn truncates_race_with_everything() {
    let simulator = formatted(&[64 * MIB], 0);
    let volume = open_racing(&simulator);
    let empty = volume.space();
    let file = volume.create_file("shared").unwrap();
    file.sync_all().unwrap();
    let whole = pattern(0, 6 * PAGE);
    let assert_written_or_zero = |bytes: &[u8], offset: usize| {
        assert!(
            bytes
                .iter()
                .zip(&whole[offset..])
                .all(|(&byte, &written)| byte == 0 || byte == written)
        );
    };
    simulator.record(20);

    in_parallel(1000 * setting("WSB_REPEAT", 1), |_, random| {
        let offset = random.usize(..whole.len());
        let len = random.usize(1..=(whole.len() - offset).min(100 << random.clone().u8(..15)));
        match random.u8(..20) {
            0..9 => file.write_all_at(&whole[offset..][..len], offset as u64).unwrap(),
            9..12 => file.set_len(offset as u64).unwrap(),
            12 => file.allocate(offset as u64, len as u64, Allocate::Punch).unwrap(),
            13 => file
                .allocate(offset as u64, len as u64, Allocate::Reserve { keep_size: false })
                .unwrap(),
            14 => file.sync_all().unwrap(),
            15 | 16 => any_step(&volume, random),
            _ => {
                let mut bytes = vec![0xEE; len];
                let count = file.read_at(&mut bytes, offset as u64).unwrap();
                assert_written_or_zero(&bytes[..count], offset);
            }
        }
    });

    let last = volume.read("shared").unwrap();
    volume.sync().unwrap();
    after_each_crash(&simulator, &[], |bytes, _| assert_written_or_zero(bytes, 0));
    let rebooted = simulator.snapshot().cut_power(0).start(0);
    assert!(open_stepped(&rebooted, TINY_MEMORY).read("shared").unwrap() == last);
    drop(file);
    assert_nothing_leaks(&simulator, &volume, &empty);
}

#[test]
fn deleting_a_file_during_its_commit_leaks_nothing() {
    let simulator = formatted(&[64 * MIB], 0);
    let volume = open_racing(&simulator);
    let empty = volume.space();
    in_parallel(200, |thread, random| {
        if thread == 0 {
            return volume.sync().unwrap();
        }
        volume.write(thread.to_string(), pattern(thread, 3 * BLOCK)).unwrap();
        thread::sleep(std::time::Duration::from_micros(random.u64(..300)));
        volume.remove_file(thread.to_string()).unwrap();
    });
    assert_nothing_leaks(&simulator, &volume, &empty);
}

/// One thread takes every block that comes free, while the others overwrite what they have.
#[test]
fn overwrites_work_while_the_volume_is_kept_full() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_racing(&simulator);
    let empty = volume.space();
    let whole = pattern(0, 2 * MIB);
    let create = |thread: u64| volume.create_file(thread.to_string()).unwrap();
    let files: Vec<_> = (0..THREADS).map(create).collect();
    files.iter().for_each(|file| file.write_all_at(&whole, 0).unwrap());
    let refusals = AtomicU64::new(0);

    in_parallel(400 * setting("WSB_REPEAT", 1), |thread, random| {
        let file = &files[thread as usize];
        let len_max = 100 << random.u8(..14);
        let (offset, len) = (random.usize(..MIB as usize), random.usize(1..len_max));
        match (thread, random.u8(..20)) {
            (_, 0 | 1) => file.sync_all().unwrap(),
            (_, 2) => any_step(&volume, random),
            (0, 3) => file.set_len(file.len() / 10 * 9).unwrap(),
            (0, _) => {
                if let Err(error) = file.append(&whole[..len]) {
                    assert_eq!(error.errno(), ENOSPC, "{error}");
                    refusals.fetch_add(1, SeqCst);
                }
            }
            _ => file.write_all_at(&whole[offset..][..len], offset as u64).unwrap(),
        }
    });

    assert!(refusals.into_inner() > 0, "the volume never filled");
    (1..THREADS).for_each(|thread| assert!(volume.read(thread.to_string()).unwrap() == whole));
    drop(files);
    assert_nothing_leaks(&simulator, &volume, &empty);
}

/// A loser that finds the file under both names, before and after the move, must not take them
/// for two links to it.
#[test]
fn only_one_of_several_equal_renames_succeeds() {
    const ROUNDS: u64 = 20_000;
    let volume = open_racing(&formatted(&[64 * MIB], 0));
    let (calls, wins) = (AtomicU64::new(0), AtomicU64::new(0));
    let round_end = std::sync::Barrier::new(THREADS as usize);
    volume.create_file("0").unwrap();
    in_parallel(ROUNDS, |_, _| {
        let round = calls.fetch_add(1, SeqCst) / THREADS;
        let outcome = volume.rename(round.to_string(), (round + 1).to_string());
        wins.fetch_add(outcome.is_ok().into(), SeqCst);
        round_end.wait();
    });
    assert_eq!(wins.into_inner(), ROUNDS);
}

#[test]
fn one_thread_wins_each_name() {
    const NAMES: u64 = 300;
    let volume = open_racing(&formatted(&[64 * MIB], 0));
    let next: [AtomicU64; THREADS as usize] = Default::default();
    let race = |refusal: i32, attempt: &(dyn Fn(String) -> wsb_core::Result<()> + Sync)| {
        let wins = AtomicU64::new(0);
        in_parallel(NAMES, |thread, _| {
            match attempt((next[thread as usize].fetch_add(1, SeqCst) % NAMES).to_string()) {
                Ok(()) => _ = wins.fetch_add(1, SeqCst),
                Err(error) => assert_eq!(error.errno(), refusal, "{error}"),
            }
        });
        assert_eq!(wins.into_inner(), NAMES);
    };
    race(EEXIST, &|name| {
        OpenOptions::new().write(true).create_new(true).open(&volume, name).map(drop)
    });
    race(ENOENT, &|name| volume.rename(&name, format!("moved-{name}")));
    assert_eq!(volume.read_dir("/").unwrap().count() as u64, NAMES);
    race(ENOENT, &|name| volume.remove_file(format!("moved-{name}")));
    assert_eq!(volume.read_dir("/").unwrap().count(), 0);
}

#[test]
fn a_name_that_is_renamed_over_is_always_there_and_whole() {
    let volume = open_racing(&formatted(&[64 * MIB], 0));
    volume.write("current", [1; 9000]).unwrap();
    in_parallel(300, |thread, random| {
        if thread % 2 == 0 {
            volume.write(format!("new-{thread}"), [random.u8(1..); 9000]).unwrap();
            volume.rename(format!("new-{thread}"), "current").unwrap();
            return;
        }
        for _ in 0..30 {
            let bytes = volume.read("current").unwrap();
            assert!(bytes == [bytes[0]; 9000]);
        }
    });
}

fn count_directories(volume: &Volume, path: &str) -> u64 {
    let entries = volume.read_dir(path).unwrap().map(Result::unwrap);
    let directories = entries.filter(|entry| entry.file_type == FileType::Directory);
    directories
        .map(|entry| 1 + count_directories(volume, &format!("{path}/{}", entry.name.display())))
        .sum()
}

/// Renames that cross could make a cycle, which would cut directories off from the root.
#[test]
fn colliding_namespace_changes_keep_a_tree() {
    let simulator = formatted(&[64 * MIB], 0);
    let volume = open_racing(&simulator);
    let empty = volume.space();
    let (made, removed) = (AtomicU64::new(0), AtomicU64::new(0));
    simulator.record(4);

    in_parallel(5000 * setting("WSB_REPEAT", 1), |thread, random| {
        let mut directory =
            || (0..random.u8(1..=3)).map(|_| ["/a", "/b"][random.usize(..2)]).collect::<String>();
        let (one, other) = (directory(), directory());
        let (file, other_file) = (format!("{one}/file"), format!("{other}/file"));
        let outcome = match random.u8(..9) {
            0 => volume.create_dir(&one).map(|()| _ = made.fetch_add(1, SeqCst)),
            1 => volume.remove_dir(&one).map(|()| _ = removed.fetch_add(1, SeqCst)),
            2 | 3 => exchange_or_move(&volume, &one, &other, thread % 2 == 0),
            4 => volume.write(&file, pattern(thread, random.u64(..9000))),
            5 => volume.hard_link(&file, &other_file),
            6 => volume.rename(&file, &other_file),
            7 => volume.remove_file(&file),
            _ => volume
                .read_dir(&one)
                .and_then(|mut entries| entries.try_for_each(|entry| entry.map(drop))),
        };
        let lost_a_race = [ENOENT, EEXIST, ENOTEMPTY, EINVAL, ENOTDIR, EISDIR, ESTALE];
        outcome.unwrap_or_else(|error| assert!(lost_a_race.contains(&error.errno()), "{error}"));
    });

    assert_eq!(count_directories(&volume, "/"), made.into_inner() - removed.into_inner());
    for point in simulator.take_recorded() {
        assert_clean(&point.cut_power(point.clock()).start(0));
    }
    assert_nothing_leaks(&simulator, &volume, &empty);
}

/// Moves a directory without ever replacing one.
fn exchange_or_move(volume: &Volume, from: &str, to: &str, exchange: bool) -> wsb_core::Result<()> {
    let locate = |path: &str| {
        let (parent, name) = path.rsplit_once('/').unwrap();
        volume
            .metadata(format!("{parent}/"))
            .map(|parent| (parent.id, std::ffi::OsString::from(name)))
    };
    let (from, to) = (locate(from)?, locate(to)?);
    let mode =
        if exchange { wsb_core::RenameMode::Exchange } else { wsb_core::RenameMode::NoReplace };
    volume.inodes().rename(from.0, &from.1, to.0, &to.1, mode).map(drop)
}
