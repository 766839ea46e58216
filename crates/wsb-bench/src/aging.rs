//! The rows of `targets` that hold the engine against its own fresh state: a scan after scattered
//! overwrites, a stream on an aged volume, and the space of a small file.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use wsb_core::{File, OpenOptions, Volume};

use crate::contender::EMBEDDED;
use crate::figures::Metric;
use crate::goals::Verdict;
use crate::plan::{GIB, KIB, MIB, pieces};
use crate::process::check_interrupt;
use crate::scratch::Scratch;
use crate::target::Embedded;
use crate::{machine, report};

pub struct Row {
    pub name: &'static str,
    pub summary: &'static str,
    pub run: fn(&Scratch) -> Result<Vec<Verdict>>,
}

pub const ROWS: [Row; 3] = [
    Row {
        name: SCAN,
        summary: "Only in `targets`: a scan once migration has tidied a file",
        run: scan_after_overwrites,
    },
    Row {
        name: AGED,
        summary: "Only in `targets`: a stream on an aged volume that is 80% full",
        run: aged_stream,
    },
    Row {
        name: SPACE,
        summary: "Only in `targets`: the space of a 3,000-byte file",
        run: small_file_space,
    },
];
const SCAN: &str = "scan-after-overwrites";
const AGED: &str = "aged-stream";
const SPACE: &str = "small-file-space";

const MEMORY_BYTES: u64 = GIB;
const ROUNDS: usize = 5;
const OVERWRITES: u64 = 60_000;
const SCAN_IDLE: Duration = Duration::from_secs(30);
const AGED_IDLE: Duration = Duration::from_secs(10);
const SMALL_FILES: u64 = 20_000;

fn open(scratch: &Scratch) -> Result<Volume> {
    Ok(Embedded::open(&scratch.path, MEMORY_BYTES, None)?.0)
}

pub fn noise(seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; MIB as usize];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A new file that repeats `payload`.
pub fn write_file(volume: &Volume, name: &str, len: u64, payload: &[u8]) -> Result<File> {
    let file = OpenOptions::new().write(true).create_new(true).open(volume, name)?;
    for (offset, len) in pieces(len, payload.len() as u64) {
        file.write_all_at(&payload[..len as usize], offset)?;
    }
    Ok(file)
}

/// Reads a file 1 MiB at a time, and returns the MiB/s.
pub fn scan(
    volume: &Volume,
    name: &str,
    mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
) -> Result<f64> {
    let (file, mut buffer) = (OpenOptions::new().read(true).open(volume, name)?, noise(0));
    let start = Instant::now();
    for (offset, len) in pieces(file.len(), MIB) {
        file.read_exact_at(&mut buffer[..len as usize], offset)?;
        visit(offset, &buffer[..len as usize])?;
    }
    Ok(speed(file.len(), start))
}

/// The MiB/s of `bytes` since `start`.
pub fn speed(bytes: u64, start: Instant) -> f64 {
    bytes as f64 / MIB as f64 / start.elapsed().as_secs_f64()
}

fn best_of_rounds(mut round: impl FnMut() -> Result<f64>) -> Result<f64> {
    (0..ROUNDS).try_fold(0.0, |best, _| Ok(round()?.max(best)))
}

/// Leaves the volume alone, and says how much of the time migration needed.
fn idle(workload: &str, volume: &Volume, time: Duration) -> Result<()> {
    let progress = report::progress(time.as_secs());
    progress.set_message("leaving the volume idle");
    let before = volume.stats().migrated_bytes;
    let (mut migrated, mut seconds) = (before, 0);
    for second in progress.wrap_iter(1..=time.as_secs()) {
        std::thread::sleep(Duration::from_secs(1));
        check_interrupt()?;
        if std::mem::replace(&mut migrated, volume.stats().migrated_bytes) != migrated {
            seconds = second;
        }
    }
    let mebibytes = (migrated - before) / MIB;
    report::say(format!(
        "{workload}: migration moved {mebibytes} MiB in {seconds} s of {time:?} idle\n"
    ))
}

fn against_fresh(workload: &str, ours: f64, fresh: f64, target: f64) -> Verdict {
    Verdict::new(workload, Metric::Bandwidth, ours, ("fresh", fresh), target)
}

fn scan_after_overwrites(scratch: &Scratch) -> Result<Vec<Verdict>> {
    let (old, new, mut rng) = (noise(1), noise(2), Rng::with_seed(1));
    let cold_scan = || {
        machine::warm_memory(MEMORY_BYTES / 4)?;
        scan(&open(scratch)?, "file", |_, _| Ok(()))
    };
    EMBEDDED.format(scratch)?;
    let volume = open(scratch)?;
    let len = GIB.min(volume.space().available_bytes / 2 / MIB * MIB);
    write_file(&volume, "file", len, &old)?;
    volume.close()?;
    drop(volume);
    let fresh = best_of_rounds(cold_scan)?;

    let volume = open(scratch)?;
    let file = OpenOptions::new().write(true).open(&volume, "file")?;
    let mut changed = vec![Vec::new(); (len / MIB) as usize];
    for _ in 0..OVERWRITES * len / GIB {
        let (mebibyte, bytes) = (rng.usize(..changed.len()), rng.usize(3700..4500));
        let start = rng.usize(..=new.len() - bytes);
        file.write_all_at(&new[start..start + bytes], mebibyte as u64 * MIB + start as u64)?;
        changed[mebibyte].push(start..start + bytes);
    }
    idle(SCAN, &volume, SCAN_IDLE)?;
    volume.close()?;
    drop((file, volume));
    let after = best_of_rounds(cold_scan)?;
    scan(&open(scratch)?, "file", |offset, found| {
        let mut expected = old.clone();
        for range in &changed[(offset / MIB) as usize] {
            expected[range.clone()].copy_from_slice(&new[range.clone()]);
        }
        ensure!(found == expected, "the file has wrong bytes in the MiB at {offset}");
        Ok(())
    })?;
    Ok(vec![against_fresh(SCAN, after, fresh, 0.8)])
}

/// Every power of two in the range is as likely as any other.
fn any_size(rng: &mut Rng, least: u64, most: u64) -> u64 {
    (least as f64 * (most as f64 / least as f64).powf(rng.f64())) as u64
}

/// Fills the volume to 80%, and then writes twice its size: half as overwrites of 4 KiB to 1 MiB
/// at any offset, and half as files of 16 KiB to 16 MiB that replace deleted ones.
fn age(volume: &Volume, payload: &[u8]) -> Result<()> {
    let (total_bytes, mut rng) = (volume.space().total_bytes, Rng::with_seed(2));
    let (mut files, mut next_name) = (Vec::<(String, File)>::new(), 0u64);
    let (mut created_bytes, mut overwritten_bytes) = (0, 0);
    let progress = report::progress(total_bytes / MIB);
    progress.set_message("ageing the volume");
    while overwritten_bytes < total_bytes {
        check_interrupt()?;
        progress.set_position(overwritten_bytes / MIB);
        while volume.space().available_bytes > total_bytes / 5 {
            let (name, len) = (next_name.to_string(), any_size(&mut rng, 16 * KIB, 16 * MIB));
            files.push((name.clone(), write_file(volume, &name, len, payload)?));
            (next_name, created_bytes) = (next_name + 1, created_bytes + len);
        }
        while overwritten_bytes + total_bytes * 4 / 5 < created_bytes {
            let (_, file) = &files[rng.usize(..files.len())];
            let len = any_size(&mut rng, 4 * KIB, MIB).min(file.len());
            file.write_all_at(&payload[..len as usize], rng.u64(..=file.len() - len))?;
            overwritten_bytes += len;
        }
        if overwritten_bytes < total_bytes {
            volume.remove_file(files.swap_remove(rng.usize(..files.len())).0)?;
        }
    }
    Ok(volume.sync()?)
}

/// Writes a tenth of the volume, which is half of what is free once it is aged, and deletes that.
fn stream(volume: &Volume, payload: &[u8]) -> Result<f64> {
    let (len, start) = (volume.space().total_bytes / 10, Instant::now());
    write_file(volume, "stream", len, payload)?.sync_all()?;
    let speed = speed(len, start);
    volume.remove_file("stream")?;
    volume.wait_idle()?;
    Ok(speed)
}

fn aged_stream(scratch: &Scratch) -> Result<Vec<Verdict>> {
    EMBEDDED.format(scratch)?;
    let (volume, payload) = (open(scratch)?, noise(1));
    age(&volume, &payload)?;
    let at_once = stream(&volume, &payload)?;
    idle(AGED, &volume, AGED_IDLE)?;
    let after_idle = best_of_rounds(|| stream(&volume, &payload))?;
    volume.close()?;
    drop(volume);
    let problems = Volume::check(&[&scratch.path], &mut |_, _| {})?.problems;
    ensure!(problems.is_empty(), "the aged volume is damaged: {}", problems.join("; "));
    // Afterwards, which is close in time and finds the device itself as worn.
    EMBEDDED.format(scratch)?;
    let volume = open(scratch)?;
    let fresh = best_of_rounds(|| stream(&volume, &payload))?;
    Ok(vec![
        against_fresh(AGED, after_idle, fresh, 0.7),
        Verdict { met: None, ..against_fresh("aged-stream, no idle time", at_once, fresh, 0.7) },
    ])
}

/// Counts the device's blocks, so the catalog's share is included.
fn small_file_space(scratch: &Scratch) -> Result<Vec<Verdict>> {
    EMBEDDED.format(scratch)?;
    let (volume, payload) = (open(scratch)?, noise(1));
    let free_bytes = || volume.stats().devices[0].free_bytes;
    let before = free_bytes();
    for file in 0..SMALL_FILES {
        write_file(&volume, &format!("file-{file:06}"), 3000, &payload)?;
    }
    volume.wait_idle()?;
    let (bytes, limit) = ((before - free_bytes()) as f64 / SMALL_FILES as f64, 5000.0);
    volume.close()?;
    let verdict = Verdict::new(SPACE, Metric::Memory, bytes, ("limit", limit), 1.0);
    Ok(vec![Verdict { metric: "bytes", ..verdict }])
}
