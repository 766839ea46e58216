//! How the engine shares work between devices, shown on simulated ones: memory behind a latency and
//! a rate limit. The figures say nothing of any real device.

use std::io::{self, IoSlice, IoSliceMut};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use wsb_core::{Device, FormatOptions, OpenOptions, Volume};

use crate::aging::{noise, scan, speed, write_file};
use crate::figures::Metric;
use crate::goals::Verdict;
use crate::plan::{GIB, KIB, MIB};
use crate::process::check_interrupt;
use crate::{machine, report};

const DEVICE_BYTES: u64 = 192 * MIB;
/// What a stream writes for each device.
const STREAM_BYTES: u64 = 128 * MIB;
const SYNCED_WRITES: u64 = 1000;
const WAITING_READS: u64 = 200;

/// Slow enough that one core keeps eight of them busy.
const PLAIN: Speed = Speed { mebibytes_per_second: 64.0, latency: Duration::from_micros(1000) };
/// For comparing latencies. At the plain rate, moving one commit takes longer than the short latency.
const SYNCING: Speed = Speed { mebibytes_per_second: 1024.0, ..PLAIN };

#[derive(clap::Args)]
pub struct Options {
    /// Write devices.json into this directory
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy)]
struct Speed {
    mebibytes_per_second: f64,
    latency: Duration,
}

impl Speed {
    fn times(self, factor: f64) -> Self {
        let mebibytes_per_second = self.mebibytes_per_second * factor;
        Self { mebibytes_per_second, latency: self.latency.div_f64(factor) }
    }
}

/// Transfers take turns in order of arrival, and their latencies overlap.
struct Simulated {
    speed: Speed,
    bytes: Mutex<Vec<u8>>,
    free_at: Mutex<Instant>,
}

impl Device for Simulated {
    fn name(&self) -> &str {
        "simulated"
    }

    fn size_bytes(&self) -> u64 {
        DEVICE_BYTES
    }

    fn read(&self, offset: u64, buffers: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        let bytes = self.bytes.lock().expect("no holder panics");
        io::Read::read_vectored(&mut &bytes[offset as usize..], buffers).map(drop)
    }

    fn write(&self, offset: u64, buffers: &[IoSlice<'_>], _durable: bool) -> io::Result<()> {
        let mut bytes = self.bytes.lock().expect("no holder panics");
        io::Write::write_vectored(&mut &mut bytes[offset as usize..], buffers).map(drop)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    fn due(&self, bytes: usize) -> Option<Instant> {
        let seconds = bytes as f64 / MIB as f64 / self.speed.mebibytes_per_second;
        let mut free_at = self.free_at.lock().expect("no holder panics");
        *free_at = Instant::now().max(*free_at) + Duration::from_secs_f64(seconds);
        Some(*free_at + self.speed.latency)
    }
}

struct Machine(Vec<Arc<dyn Device>>);

impl Machine {
    fn formatted(speeds: &[Speed], first_is_fast: bool) -> Result<Self> {
        check_interrupt()?;
        let device = |&speed: &Speed| -> Arc<dyn Device> {
            // Not zeros, so that the memory is faulted in before the clock starts.
            let bytes = vec![1; DEVICE_BYTES as usize].into();
            Arc::new(Simulated { speed, bytes, free_at: Instant::now().into() })
        };
        let devices: Vec<_> = speeds.iter().map(device).collect();
        let options = FormatOptions { first_is_fast, ..FormatOptions::default() };
        Volume::format_on(devices.clone(), &options)?;
        Ok(Self(devices))
    }

    fn open(&self) -> Result<Volume> {
        machine::warm_memory(GIB / 4)?;
        let options = wsb_core::Options { memory_bytes: Some(4 * GIB), ..Default::default() };
        Ok(Volume::open_on(self.0.clone(), &options)?)
    }
}

/// The MiB/s of writing one file up to its fsync, and of reading it back cold.
fn stream(speeds: &[Speed]) -> Result<(f64, f64)> {
    let (machine, payload) = (Machine::formatted(speeds, false)?, noise(1));
    let (volume, len) = (machine.open()?, STREAM_BYTES * speeds.len() as u64);
    let start = Instant::now();
    write_file(&volume, "stream", len, &payload)?.sync_all()?;
    let writing = speed(len, start);
    volume.close()?;
    let reading = scan(&machine.open()?, "stream", |offset, found| {
        ensure!(found == payload, "the file has wrong bytes in the MiB at {offset}");
        Ok(())
    })?;
    Ok((writing, reading))
}

/// The calls a second of 4 KiB appends, each with an fsync.
fn synced_writes(speeds: &[Speed], first_is_fast: bool) -> Result<f64> {
    let (volume, payload) = (Machine::formatted(speeds, first_is_fast)?.open()?, noise(1));
    let (file, start) = (write_file(&volume, "journal", 0, &payload)?, Instant::now());
    for _ in 0..SYNCED_WRITES {
        file.append(&payload[..4 * KIB as usize])?;
        file.sync_all()?;
    }
    Ok(SYNCED_WRITES as f64 / start.elapsed().as_secs_f64())
}

/// Overwrites scattered blocks at half the device's speed, which the background flushes in bursts.
/// Returns the longest waits of cold reads meanwhile, as their 95th percentile in ms.
fn reads_beside_flushing() -> Result<f64> {
    let (machine, payload) = (Machine::formatted(&[PLAIN], false)?, noise(1));
    let (volume, len) = (machine.open()?, 64 * MIB);
    write_file(&volume, "read", len, &payload)?;
    volume.close()?;
    let (volume, is_done) = (machine.open()?, AtomicBool::new(false));
    let (reader, writer) = (
        OpenOptions::new().read(true).open(&volume, "read")?,
        write_file(&volume, "written", 0, &payload)?,
    );
    let write = || -> Result<()> {
        while !is_done.load(Relaxed) {
            // Whole pages would go to the device at once, on the writer's own behalf.
            writer
                .write_all_at(&payload[..128 * KIB as usize], fastrand::u64(..256) * 256 * KIB)?;
            std::thread::sleep(Duration::from_millis(4));
        }
        Ok(())
    };
    let read = |turn: u64| {
        std::thread::sleep(Duration::from_millis(10));
        let start = Instant::now();
        reader.read_exact_at(&mut [0; 4096], (turn * 97 % 256) * 256 * KIB + 4 * KIB)?;
        Ok(start.elapsed())
    };
    let mut waits = std::thread::scope(|scope| {
        let writing = scope.spawn(write);
        let waits: Result<Vec<_>> = (0..WAITING_READS).map(read).collect();
        is_done.store(true, Relaxed);
        writing.join().expect("the writer does not panic").and(waits)
    })?;
    waits.sort();
    Ok(waits[waits.len() * 95 / 100].as_secs_f64() * 1e3)
}

/// Returns whether every target is met.
pub fn run(options: &Options) -> Result<bool> {
    options.output.as_deref().map(report::make_directory).transpose()?;
    let mut lopsided = [PLAIN; 8];
    lopsided[7] = PLAIN.times(0.1);
    let (one, eight, with_slow) = (stream(&[PLAIN])?, stream(&[PLAIN; 8])?, stream(&lopsided)?);
    let quick = Speed { latency: SYNCING.latency / 10, ..SYNCING };
    let (plain, fast) =
        (synced_writes(&[SYNCING; 2], false)?, synced_writes(&[quick, SYNCING], true)?);
    let (wait_ms, two_jobs_ms) = (reads_beside_flushing()?, 2e3 / PLAIN.mebibytes_per_second);

    let row = |name: &str, metric, ours, against, target| {
        Verdict::new(&format!("simulated: {name}"), metric, ours, against, target)
    };
    let (bandwidth, calls) = (Metric::Bandwidth, Metric::Calls);
    let verdicts = [
        row("write, 8 devices", bandwidth, eight.0, ("1 device", one.0), 7.0),
        row("read, 8 devices", bandwidth, eight.1, ("1 device", one.1), 7.0),
        row("write, 1 of 8 slow", bandwidth, with_slow.0, ("8 devices", eight.0), 0.875),
        row("read, 1 of 8 slow", bandwidth, with_slow.1, ("8 devices", eight.1), 0.875),
        row("fsync-4k, fast device", calls, fast, ("none", plain), 5.0),
        Verdict {
            metric: "p95 ms",
            ..row(
                "read beside flushing",
                Metric::P99,
                wait_ms,
                ("2 MiB of queue", two_jobs_ms),
                1.0,
            )
        },
    ];
    let Speed { mebibytes_per_second, latency } = PLAIN;
    report::say(format!(
        "SIMULATED devices of {mebibytes_per_second} MiB/s and {latency:?}. The slow one is ten \
         times worse in both; for fsync-4k all move {} MiB/s, and the fast one has a \
         tenth of the latency.\n",
        SYNCING.mebibytes_per_second
    ))?;
    report::say(report::verdicts(&verdicts))?;
    if let Some(directory) = &options.output {
        report::save(&directory.join("devices.json"), &verdicts)?;
    }
    Ok(verdicts.iter().all(|verdict| verdict.met == Some(true)))
}
