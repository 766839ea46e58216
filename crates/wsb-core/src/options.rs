//! Settings for formatting and opening a volume.

use std::time::Duration;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::units::PAGE_BYTES;

/// How to make a volume.
#[derive(Clone, Debug, Default)]
pub struct FormatOptions {
    /// Overwrite a volume or another file system. A device in use is refused all the same.
    pub force: bool,
    /// Create each missing device as a sparse image file of this size.
    pub size_bytes: Option<u64>,
    /// A name for the volume, of at most 64 bytes.
    pub label: String,
    /// The first device is a small one of low latency. It takes the log, the catalog with its
    /// patches, and small runs of blocks.
    pub first_is_fast: bool,
}

/// How to open a volume.
#[derive(Clone, Debug)]
pub struct Options {
    /// The limit on buffers and caches together, at least 16 MiB. `None` means a quarter of what
    /// the machine or container has.
    pub memory_bytes: Option<u64>,
    /// Never write to the devices.
    pub read_only: bool,
    /// About how long a change that nobody syncs may stay volatile. The default is 5 s.
    pub durable_within: Duration,
    /// Use io_uring, unless it is blocked. Otherwise pread and pwrite serve.
    pub io_uring: bool,
    /// Discard freed space when the volume is idle. An image with no holes never gets any.
    pub discard: bool,
    /// Switches for measuring what each technique buys.
    pub tuning: Tuning,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memory_bytes: None,
            read_only: false,
            durable_within: Duration::from_secs(5),
            io_uring: true,
            discard: true,
            tuning: Tuning::default(),
        }
    }
}

impl Options {
    pub(crate) fn memory_limit_bytes(&self) -> u64 {
        self.memory_bytes.unwrap_or_else(|| {
            let memory = MemoryRefreshKind::nothing().with_ram();
            let system = System::new_with_specifics(RefreshKind::nothing().with_memory(memory));
            let total = |system: System| {
                system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
            };
            system.map_or(0, total) / 4
        })
    }
}

/// The write path's techniques. No setting affects durability.
#[derive(Clone, Debug)]
pub struct Tuning {
    /// Whole pages of a request of at least this size go to the devices at once. Above one page
    /// (256 KiB), the default, so do no pages that smaller requests fill.
    pub direct_threshold_bytes: u64,
    /// Fill and write every flushed page whole, however little of it is dirty.
    pub fill_whole_pages: bool,
    /// Write the blocks of sparse pages side by side, in large requests.
    pub pack_blocks: bool,
    /// Let a writer that finds the dirty budget spent flush pages instead of sleeping.
    pub writers_flush: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            direct_threshold_bytes: PAGE_BYTES as u64,
            fill_whole_pages: false,
            pack_blocks: true,
            writers_flush: true,
        }
    }
}
