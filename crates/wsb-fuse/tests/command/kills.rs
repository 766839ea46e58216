//! Kills the daemon under load: each remount must work at once and have every synced byte.
//!
//! `WSB_KILLS=100 cargo test -p wsb-fuse kills` runs more rounds than the default.

use std::fs::{self, File};
use std::io::{Result, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustix::process::Signal;

use crate::harness::{MIB, Scratch, end_daemon, noise, wait_until};

/// Unaligned, and small enough that all slots lie in one page, where writes are never torn.
const SLOT_BYTES: usize = 3001;
const SLOTS: u64 = 80;

/// One way of writing. Step `n` is repeatable, and is acknowledged when `write` returns.
struct Workload {
    name: &'static str,
    write: fn(&Path, u64) -> Result<()>,
    /// Is given how many steps were acknowledged. The next may have been under way.
    verify: fn(&Path, u64),
}

const WORKLOADS: [Workload; 4] = [
    Workload { name: "journal", write: append_and_sync, verify: verify_journal },
    Workload { name: "table", write: overwrite_slot, verify: verify_slots },
    Workload { name: "document", write: replace_by_rename, verify: verify_document },
    Workload { name: "unsynced", write: append_without_sync, verify: verify_unsynced },
];

fn record(step: u64) -> Vec<u8> {
    noise(step, if step % 16 == 9 { MIB + 77 } else { 1 + step as usize * 997 % 9000 })
}

fn append(path: &Path, step: u64) -> Result<File> {
    let mut file = File::options().append(true).create(true).open(path)?;
    file.write_all(&record(step))?;
    Ok(file)
}

fn append_and_sync(path: &Path, step: u64) -> Result<()> {
    append(path, step)?.sync_data()
}

fn append_without_sync(path: &Path, step: u64) -> Result<()> {
    // Slow enough not to fill the volume.
    std::thread::sleep(std::time::Duration::from_millis(2));
    append(path, step).map(drop)
}

/// Requires a prefix of the appends that holds at least the first `synced_steps`.
fn verify_prefix(path: &Path, synced_steps: u64, steps: u64) {
    let found = if path.exists() { fs::read(path).unwrap() } else { Vec::new() };
    let mut expected: Vec<u8> = (0..synced_steps).map(record).collect::<Vec<_>>().concat();
    assert!(found.len() >= expected.len(), "{path:?} lost synced bytes");
    (synced_steps..=steps).for_each(|step| expected.extend(record(step)));
    assert!(expected.starts_with(&found), "{path:?} is no prefix of its appends");
}

fn verify_journal(path: &Path, steps: u64) {
    verify_prefix(path, steps, steps);
}

fn verify_unsynced(path: &Path, steps: u64) {
    verify_prefix(path, 0, steps);
}

fn overwrite_slot(path: &Path, step: u64) -> Result<()> {
    let file = File::options().write(true).create(true).custom_flags(libc::O_DSYNC).open(path)?;
    file.write_all_at(&noise(step, SLOT_BYTES), step % SLOTS * SLOT_BYTES as u64)
}

fn verify_slots(path: &Path, steps: u64) {
    let table = fs::read(path).unwrap();
    for step in steps.saturating_sub(SLOTS)..steps {
        let found = &table[(step % SLOTS) as usize * SLOT_BYTES..][..SLOT_BYTES];
        let synced = noise(step, SLOT_BYTES);
        // A kernel that writes through its cache may cut the write under way into two requests.
        let next = if step + SLOTS == steps { noise(steps, SLOT_BYTES) } else { synced.clone() };
        let cut = found.iter().zip(&next).take_while(|(found, next)| found == next).count();
        assert!(found[cut..] == synced[cut..], "{path:?} lost the synced write of step {step}");
    }
}

fn replace_by_rename(path: &Path, step: u64) -> Result<()> {
    let draft = path.with_extension("draft");
    let mut file = File::create(&draft)?;
    file.write_all(&record(step))?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(path.parent().unwrap())?.sync_all()
}

fn verify_document(path: &Path, steps: u64) {
    let found = fs::read(path).unwrap();
    assert!(found == record(steps - 1) || found == record(steps), "{path:?} is no whole version");
}

/// Runs every workload in `directory` until each has made some steps, then kills the daemon.
fn write_until_killed(scratch: &Scratch, directory: &Path, steps_min: u64) -> [u64; 4] {
    let acknowledged = [const { AtomicU64::new(0) }; 4];
    let (daemon, is_killed) = (scratch.daemon(), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let start = |(workload, steps): (&'static Workload, _)| {
            let (path, steps): (_, &AtomicU64) = (directory.join(workload.name), steps);
            scope.spawn(move || {
                let error = loop {
                    match (workload.write)(&path, steps.load(Relaxed)) {
                        Ok(()) => steps.fetch_add(1, Relaxed),
                        Err(error) => break error,
                    };
                };
                // The kill itself gives EIO to a request that the daemon was just receiving.
                assert!(is_killed.load(Relaxed), "{path:?} failed before the kill: {error}");
            })
        };
        let writers: Vec<_> = WORKLOADS.iter().zip(&acknowledged).map(start).collect();
        wait_until("the writers", || {
            acknowledged.iter().all(|steps| steps.load(Relaxed) >= steps_min)
                || writers.iter().any(|writer| writer.is_finished())
        });
        is_killed.store(true, Relaxed);
        end_daemon(daemon, Signal::KILL);
    });
    acknowledged.map(AtomicU64::into_inner)
}

#[test]
fn every_synced_byte_survives_sigkill() {
    need!(Fuse);
    let kills = std::env::var("WSB_KILLS").map_or(6, |count| count.parse().unwrap());
    let scratch = Scratch::new();
    let mut random = fastrand::Rng::with_seed(3);
    let mut rounds: Vec<(PathBuf, [u64; 4])> = Vec::new();
    scratch.succeeds("mount --create 2G --memory 32M a.img mnt");
    for round in 0..kills {
        let directory = scratch.file(&format!("round-{round}"));
        fs::create_dir(&directory).unwrap();
        let steps = write_until_killed(&scratch, &directory, random.u64(1..120));
        rounds.push((directory, steps));

        if round % 2 == 0 {
            scratch.succeeds("umount mnt");
            scratch.succeeds("check a.img");
        }
        let kernel = if round % 3 == 1 { "kernel=5.15" } else { "defaults" };
        scratch.succeeds(&format!("mount --memory 32M -o {kernel} a.img mnt"));
        for (directory, steps) in &rounds {
            for (workload, steps) in WORKLOADS.iter().zip(steps) {
                (workload.verify)(&directory.join(workload.name), *steps);
            }
        }
        if rounds.len() > 1 {
            fs::remove_dir_all(rounds.remove(0).0).unwrap();
        }
    }
    scratch.remount();
}
