//! What the kernel knows of this machine: its counters, its memory and its description.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};
use serde::{Deserialize, Serialize};

fn read(path: &str) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("reading {path}"))
}

/// The value on the `name: value` line of a file in /proc.
fn field(path: &str, name: &str) -> Result<String> {
    let text = read(path)?;
    let line = text.lines().filter_map(|line| line.split_once(':')).find(|l| l.0.trim() == name);
    Ok(line.with_context(|| format!("{path} has no {name}"))?.1.trim().to_owned())
}

fn field_bytes(path: &str, name: &str) -> Result<u64> {
    Ok(field(path, name)?.trim_end_matches(" kB").parse::<u64>()? * 1024)
}

/// CPU time spent by the whole machine, so that the kernel's flusher threads count as ours do.
pub fn cpu_seconds() -> Result<f64> {
    const USER_NICE_SYSTEM_IRQ_SOFTIRQ: [usize; 5] = [1, 2, 3, 6, 7];
    let text = read("/proc/stat")?;
    let columns: Vec<&str> = text.split_whitespace().take(8).collect();
    let mut ticks = 0;
    for column in USER_NICE_SYSTEM_IRQ_SOFTIRQ {
        ticks += columns.get(column).context("/proc/stat is too short")?.parse::<u64>()?;
    }
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

/// Bytes read from and written to the block device that `path` is, or is on, so far.
pub fn device_bytes(path: &Path) -> Option<[u64; 2]> {
    let metadata = fs::metadata(path).ok()?;
    let id = if metadata.file_type().is_block_device() { metadata.rdev() } else { metadata.dev() };
    let (major, minor) = (rustix::fs::major(id), rustix::fs::minor(id));
    let text = read(&format!("/sys/dev/block/{major}:{minor}/stat")).ok()?;
    let bytes = |column| Some(text.split_whitespace().nth(column)?.parse::<u64>().ok()? * 512);
    Some([bytes(2)?, bytes(6)?])
}

pub fn page_cache_bytes() -> Result<u64> {
    Ok(field_bytes("/proc/meminfo", "Cached")? + field_bytes("/proc/meminfo", "Buffers")?)
}

pub fn resident_bytes() -> Result<u64> {
    field_bytes("/proc/self/status", "VmRSS")
}

pub fn peak_resident_bytes(pid: u32) -> Result<u64> {
    field_bytes(&format!("/proc/{pid}/status"), "VmHWM")
}

/// Faults in and frees `bytes` of memory, and leaves that out of this process's peak.
///
/// A virtual machine may hand free memory back to its host, after which the first touch is many
/// times slower. That would punish whichever contender uses the most memory.
pub fn warm_memory(bytes: u64) -> Result<()> {
    let bytes = bytes.min(field_bytes("/proc/meminfo", "MemAvailable")? / 2);
    // A slow first pass lasts long enough for the host to take more; the second one is quick.
    for _ in 0..2 {
        let mut memory = MmapMut::map_anon(bytes as usize)?;
        // Without huge pages this is only slower.
        memory.advise(Advice::HugePage).ok();
        memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    }
    fs::write("/proc/self/clear_refs", "5").context("resetting the peak resident size")
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    kernel: String,
    processor: Option<String>,
    cores: usize,
    memory_bytes: u64,
}

pub fn describe() -> Result<Description> {
    Ok(Description {
        kernel: read("/proc/sys/kernel/osrelease")?.trim().to_owned(),
        processor: field("/proc/cpuinfo", "model name").ok(),
        cores: std::thread::available_parallelism()?.get(),
        memory_bytes: field_bytes("/proc/meminfo", "MemTotal")?,
    })
}
