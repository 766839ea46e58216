//! What a volume reports about its work and its space.

use serde::{Deserialize, Serialize};

/// Counts since the volume was opened, and its memory now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// How the devices are driven: `io_uring` or `pread/pwrite`.
    pub backend: String,
    /// The fault that turned the volume read-only.
    pub failure: Option<String>,
    /// Bytes written as whole pages and sent to the devices at once.
    pub direct_bytes: u64,
    /// Bytes written to the scrap buffer.
    pub scrap_bytes: u64,
    /// Bytes read by callers.
    pub read_bytes: u64,
    /// The part of `read_bytes` that needed no device.
    pub cache_hit_bytes: u64,
    /// Pages that stage 1 filled from a device.
    pub fills: u64,
    /// Bytes that stage 1 read.
    pub fill_bytes: u64,
    /// Pages that stage 2 wrote, whole or in part.
    pub flushes: u64,
    /// Bytes that stage 2 wrote.
    pub flush_bytes: u64,
    /// Times that a writer found the dirty budget spent and flushed.
    pub writer_flushes: u64,
    /// Blocks that left the scrap buffer as patches.
    pub patches: u64,
    /// Bytes that migration has written again in a better place.
    pub migrated_bytes: u64,
    /// Commits written to the log.
    pub log_commits: u64,
    /// Bytes written to the log.
    pub log_bytes: u64,
    /// Checkpoints of the catalog.
    pub checkpoints: u64,
    /// The limit on all the memory below.
    pub memory_limit_bytes: u64,
    /// Memory in scrap pages, including those being written.
    pub dirty_bytes: u64,
    /// Memory in the read cache.
    pub cached_bytes: u64,
    /// Memory in inodes, page maps, catalog nodes and changes awaiting a checkpoint.
    pub metadata_bytes: u64,
    /// The most that scrap pages and the read cache have occupied together.
    pub peak_buffer_bytes: u64,
    /// Each device's load.
    pub devices: Vec<DeviceStats>,
}

impl Stats {
    /// Bytes written to the devices for each byte that callers wrote; 0 before the first write.
    pub fn write_amplification(&self) -> f64 {
        let to_devices: u64 = self.devices.iter().map(|device| device.written_bytes).sum();
        match self.direct_bytes + self.scrap_bytes {
            0 => 0.0,
            by_callers => to_devices as f64 / by_callers as f64,
        }
    }
}

/// One device's space and load.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeviceStats {
    /// The path by which it was opened.
    pub name: String,
    /// Its capacity.
    pub size_bytes: u64,
    /// Space in free blocks.
    pub free_bytes: u64,
    /// Read requests.
    pub reads: u64,
    /// Bytes read.
    pub read_bytes: u64,
    /// Write requests.
    pub writes: u64,
    /// Bytes written.
    pub written_bytes: u64,
    /// Flushes of its cache.
    pub flushes: u64,
    /// Bytes discarded.
    pub discarded_bytes: u64,
    /// Bcount: the bytes in flight now.
    pub in_flight_bytes: u64,
}

/// The room in a volume, as `statfs` reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    /// What data and metadata may occupy: the devices less the log and the hidden reserve.
    pub total_bytes: u64,
    /// What is left of that, counting writes that have not been flushed.
    pub available_bytes: u64,
    /// Files, directories and other inodes that exist.
    pub files: u64,
    /// About how many more empty files would fit.
    pub available_files: u64,
}
