//! The store: an ordered key-value catalog with atomic transactions, and the blocks it accounts for.
//!
//! A transaction goes to the log and to a table in memory; a checkpoint merges that table into the
//! tree. The store knows nothing of files, and a checkpoint takes no lock of the layers above, so
//! they may wait for one while holding any of theirs.
//!
//! Lock order: checkpoint, log writer, journal, allocator, catalog.

mod allocator;
mod audit;
mod catalog;
mod checkpoint;
mod codec;
mod discard;
mod format;
mod growth;
mod info;
mod journal;
mod key;
mod log;
mod merge;
mod node;
mod placement;
mod recovery;
mod remains;
mod space;
mod superblock;
mod survey;
#[cfg(all(test, not(feature = "model-check")))]
mod tests;
mod transaction;
mod tree;
mod verify;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, OnceLock};

use self::allocator::Allocator;
pub(crate) use self::allocator::{Purpose, SlotSet, Spare};
pub(crate) use self::catalog::{Catalog, Scan};
use self::checkpoint::Checkpointed;
pub(crate) use self::codec::Reader;
pub(crate) use self::format::check_device_size;
pub use self::info::{DeviceInfo, Info, State};
use self::journal::Journal;
pub(crate) use self::key::{INDEX_MAX, Key, Kind, Value};
use self::log::Ring;
pub(crate) use self::recovery::Access;
use self::space::Capacity;
pub(crate) use self::survey::Survey;
pub(crate) use self::transaction::{Tally, Transaction};
pub(crate) use self::verify::BlockCensus;
use crate::device::Devices;
use crate::error::{Error, Result};
use crate::sharded::Budget;
use crate::signal::Signal;
use crate::stats::Stats;
use crate::sync::Mutex;
use crate::units::BLOCK_BYTES;

pub(crate) struct Store {
    pub devices: Arc<Devices>,
    pub catalog: Catalog,
    /// Blocks that files may still be promised. See [`space`].
    pub available: Budget,
    /// Raised when there are commits to write or a checkpoint is due.
    pub work: Signal,
    pub fast_device: Option<usize>,
    /// Raised when the fast device needs draining.
    pub fast_device_fills: Signal,
    capacity: parking_lot::RwLock<Capacity>,
    /// Free blocks that no flush and no checkpoint has been promised.
    unpromised: AtomicI64,
    allocator: Mutex<Allocator>,
    /// Breaks ties between equally busy devices.
    next_device: AtomicU64,
    journal: Mutex<Journal>,
    /// The memory that changes awaiting a checkpoint may take.
    table_bytes_max: usize,
    commit_bytes_max: usize,
    ring: Ring,
    nonce: u64,
    log_writer: Mutex<()>,
    /// The sequence number of the first commit that is not durable.
    durable_sequence: AtomicU64,
    checkpointed: Mutex<Checkpointed>,
    next_inode: AtomicU64,
    /// Why changes are refused: the volume is read-only, closed or has failed.
    refusal: OnceLock<Error>,
    failure: OnceLock<Error>,
    /// What a store that was opened for salvage has had to do without.
    pub losses: Arc<Mutex<Vec<Error>>>,
    log_commits: AtomicU64,
    log_bytes: AtomicU64,
    checkpoints: AtomicU64,
}

impl Store {
    pub fn check_writable(&self) -> Result<()> {
        self.refusal.get().cloned().map_or(Ok(()), Err)
    }

    pub fn check_healthy(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Refuses new changes from now on. What has been accepted can still be made durable.
    pub fn refuse_changes(&self, reason: &str) {
        self.refusal.get_or_init(|| Error::new(libc::EROFS, reason));
    }

    /// Stops all writing for good, because what is in memory can no longer be made durable. The
    /// devices keep the state of the last commit.
    pub fn fail(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| {
            tracing::error!("the volume is now read-only: {cause}");
            cause.with_errno(libc::EIO)
        });
        self.refuse_changes(&format!("the volume is read-only after a fault: {failure}"));
        failure.clone()
    }

    /// Fails the volume if `outcome` is an error.
    pub fn vital<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.fail(error))
    }

    pub fn new_inode_number(&self) -> u64 {
        self.next_inode.fetch_add(1, Relaxed)
    }

    /// The figures that the store knows.
    pub fn stats(&self) -> Stats {
        let mut devices = self.devices.stats();
        for (device, stats) in devices.iter_mut().enumerate() {
            stats.free_bytes = self.allocator.lock().free_blocks(device) * BLOCK_BYTES as u64;
        }
        let table_bytes = self.journal.lock().table_bytes() as u64;
        Stats {
            backend: self.devices.backend().to_owned(),
            failure: self.failure.get().map(Error::to_string),
            log_commits: self.log_commits.load(Relaxed),
            log_bytes: self.log_bytes.load(Relaxed),
            checkpoints: self.checkpoints.load(Relaxed),
            metadata_bytes: table_bytes + self.catalog.nodes.cached_bytes(),
            devices,
            ..Stats::default()
        }
    }
}
