//! File data: scrap pages, OTflush, commits and the read cache, on top of the store.
//!
//! A write goes to a scrap page. A flush turns scraps into blocks and patches in the page's map. A
//! commit puts maps and the file's size in the log, in page order, once their blocks are durable.
//!
//! Lock order: migration; an inode's `appending`, `committing`, `resizing` and `recording`; a lane;
//! a page, or attributes by inode number; `changed`; the engine's lists and hints; the store. No
//! caller waits for memory with more than `appending` held, or for free blocks with more than
//! `committing`.

mod advice;
mod allocate;
mod background;
mod calm;
mod commit;
mod evict;
mod fetch;
mod flush;
mod futures;
mod hints;
mod inode;
mod lanes;
mod merge;
mod migration;
mod page;
mod page_map;
mod pages;
mod patch;
mod per_block;
mod plan;
mod precedence;
mod pressure;
mod read;

mod record;
mod scrap;
mod segments;
mod stream;
mod sweep;
mod table;
mod truncate;
mod usage;
mod write;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

pub use self::advice::Advice;
pub(crate) use self::advice::Habits;
pub use self::allocate::Allocate;
#[cfg(feature = "simulator")]
pub use self::background::Step;
use self::evict::Clocks;
use self::flush::Job;
use self::futures::AwaitedFetches;
use self::hints::Hints;
pub(crate) use self::inode::{Attributes, Inode};
use self::lanes::Lanes;
use self::merge::MergeQueue;
use self::migration::Migration;
pub(crate) use self::page_map::{PAGES_MAX, PageMap, StoredBlock, StoredPages, page_keys};
use self::precedence::Precedence;
use self::pressure::DirtyCursor;
pub use self::record::FileType;
pub(crate) use self::record::{InodeRecord, SET_GID, SET_UID, Timestamp};
use self::stream::ReadJob;
use self::usage::{Limits, Usage};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::Pool;
use crate::options::{Options, Tuning};
use crate::sharded::Counter;
use crate::signal::Signal;
use crate::stats::Stats;
use crate::store::{Access, Store};
use crate::sync::{DashMap, Mutex};
use crate::units::BLOCK_BYTES;

/// The dirty budget until the devices have shown how fast they are.
const FIRST_DIRTY_FRAMES_MAX: usize = (1 << 30) / BLOCK_BYTES;

pub(crate) struct Engine {
    pub store: Store,
    tuning: Tuning,
    durable_within: Duration,
    limits: Limits,
    /// The dirty budget: what fits in memory and can be flushed in time.
    dirty_frames_max: AtomicUsize,
    pool: Arc<Pool>,
    usage: Arc<Usage>,
    inodes: DashMap<u64, Arc<Inode>>,
    /// The inodes that have something to commit.
    dirty: Mutex<BTreeMap<u64, Arc<Inode>>>,
    /// Where flushing under pressure goes on. It sweeps the dirty pages like an elevator.
    pressure_cursor: Mutex<DirtyCursor>,
    /// Pages that the background should flush for a large commit, for as long as that lasts.
    shared_commit: Mutex<Weak<(Arc<Inode>, Vec<u64>)>>,
    lanes: Lanes<Job>,
    read_lanes: Lanes<ReadJob>,
    awaited: AwaitedFetches,
    merges: MergeQueue,
    hints: Hints,
    migration: Mutex<Migration>,
    precedence: Precedence,
    clocks: Clocks,
    /// Raised when memory is getting short, or the pool is growing.
    work: Signal,
    stopping: AtomicBool,
    counters: Counters,
}

#[derive(Default)]
struct Counters {
    direct_bytes: Counter,
    scrap_bytes: Counter,
    hit_bytes: Counter,
    missed_bytes: Counter,
    fills: Counter,
    fill_bytes: Counter,
    flushes: Counter,
    flush_bytes: Counter,
    writer_flushes: Counter,
    patches: Counter,
    migrated_blocks: Counter,
    syncs: Counter,
}

impl Engine {
    /// Recovers the volume. No thread is started.
    pub fn open(
        devices: Vec<Arc<dyn Device>>,
        options: &Options,
        memory_bytes: usize,
        access: Access,
    ) -> Result<Self> {
        let limits = Limits::new(memory_bytes);
        let engine = Self {
            store: Store::open(devices, access, options.io_uring, limits.heap_bytes)?,
            tuning: options.tuning.clone(),
            durable_within: options.durable_within,
            dirty_frames_max: limits.dirty_frames().min(FIRST_DIRTY_FRAMES_MAX).into(),
            pool: Arc::new(Pool::new(limits.frames)),
            awaited: AwaitedFetches::new(&limits),
            limits,
            usage: Arc::default(),
            inodes: DashMap::default(),
            dirty: Mutex::default(),
            pressure_cursor: Mutex::default(),
            shared_commit: Mutex::default(),
            lanes: Lanes::new(),
            read_lanes: Lanes::new(),
            merges: MergeQueue::default(),
            hints: Hints::default(),
            migration: Mutex::default(),
            precedence: Precedence::default(),
            clocks: Clocks::default(),
            work: Signal::default(),
            stopping: false.into(),
            counters: Counters::default(),
        };
        if !options.discard {
            engine.store.turn_discards_off();
        }
        if access == Access::ReadWrite {
            engine.clean_up().map_err(Error::unopenable)?;
        }
        Ok(engine)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub fn stats(&self) -> Stats {
        let (store, counters) = (self.store.stats(), &self.counters);
        let bytes = |frames: usize| (frames * BLOCK_BYTES) as u64;
        let cache_hit_bytes = counters.hit_bytes.get();
        Stats {
            direct_bytes: counters.direct_bytes.get(),
            scrap_bytes: counters.scrap_bytes.get(),
            read_bytes: cache_hit_bytes + counters.missed_bytes.get(),
            cache_hit_bytes,
            fills: counters.fills.get(),
            fill_bytes: counters.fill_bytes.get(),
            flushes: counters.flushes.get(),
            flush_bytes: counters.flush_bytes.get(),
            writer_flushes: counters.writer_flushes.get(),
            patches: counters.patches.get(),
            migrated_bytes: counters.migrated_blocks.get() * BLOCK_BYTES as u64,
            memory_limit_bytes: self.limits.total_bytes as u64,
            dirty_bytes: bytes(self.dirty_frames().saturating_sub(self.pool.batched())),
            cached_bytes: bytes(self.usage.cached_frames()),
            metadata_bytes: store.metadata_bytes + self.usage.heap_bytes() as u64,
            peak_buffer_bytes: bytes(self.pool.resident()),
            ..store
        }
    }
}
