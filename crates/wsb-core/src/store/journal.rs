//! Appending transactions, and making them durable with group commit.
//!
//! A transaction is admitted only when the log, the memory budget and the free space all have room
//! for it and for the checkpoint that will hold it. Otherwise its thread checkpoints first.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Store;
use super::key::{Key, Value};
use super::log::Tail;
use super::node::NODE_BLOCKS_MAX;
use super::transaction::{Record, SpaceChange, Tally, Transaction};
use crate::error::{Error, Result};
use crate::units::BLOCK_BYTES;

/// Keeps replay and each checkpoint short, and the table about the size of a processor's cache.
const RECORDS_BEFORE_CHECKPOINT: usize = 400_000;
/// Beyond this many full commits, appenders write them instead of waiting for the background.
const SEALED_COMMITS_MAX: usize = 4;
/// A table entry's share of its B-tree node, and the allocator's overhead on its value.
const ENTRY_OVERHEAD_BYTES: usize = 128;

pub(super) struct Journal {
    pub tail: Tail,
    pub active: Pending,
    /// The share of the running checkpoint.
    pub frozen: Pending,
    pub tally: Tally,
    pub catalog_blocks: u64,
    /// The final checkpoint has begun, so nothing more may be added.
    pub closed: bool,
}

/// What has happened since a checkpoint, apart from the table of changed keys.
#[derive(Default)]
pub(super) struct Pending {
    pub space_changes: Vec<SpaceChange>,
    pub records: usize,
    pub released_blocks: u64,
    keys: usize,
    /// The size of the changed keys and their values.
    entry_bytes: usize,
    /// Free blocks that are set aside for the checkpoint.
    pub promised_blocks: u64,
    /// What `available` has been charged for the catalog's growth.
    pub charged_blocks: u64,
}

impl Pending {
    fn table_bytes(&self) -> usize {
        self.entry_bytes + self.keys * ENTRY_OVERHEAD_BYTES + size_of_val(&self.space_changes[..])
    }

    fn count_entry(&mut self, key: &Key, value: &Option<Value>) -> usize {
        let key_bytes = key.borrowed().encoded_bytes();
        self.keys += 1;
        self.entry_bytes += key_bytes + value.as_ref().map_or(0, |value| value.len());
        key_bytes
    }
}

/// Nodes are at least half full when they are written.
fn growth_blocks(entry_bytes: usize) -> u64 {
    (2 * entry_bytes).div_ceil(BLOCK_BYTES) as u64
}

impl Journal {
    pub fn table_bytes(&self) -> usize {
        self.active.table_bytes() + self.frozen.table_bytes()
    }
}

impl Store {
    /// The size at which a long job should end one transaction and begin another.
    pub fn transaction_bytes_max(&self) -> usize {
        self.commit_bytes_max / 2
    }

    /// Applies a transaction for all readers. It is durable after the next [`Store::sync`], and
    /// never without the transactions before it.
    pub fn append(&self, transaction: Transaction) -> Result<()> {
        if transaction.is_empty() {
            return self.check_healthy();
        }
        let mut journal = loop {
            self.check_healthy()?;
            let mut journal = self.journal.lock();
            if journal.closed {
                return Err(Error::new(libc::EROFS, "the volume is closed or read-only"));
            }
            if self.admit(&mut journal, &transaction) {
                break journal;
            }
            let seen = self.checkpoints.load(Relaxed);
            drop(journal);
            self.checkpoint_unless_since(seen)?;
        };
        journal.tail.add(&transaction, self.commit_bytes_max);
        self.apply(&mut journal, transaction);
        let (sealed, sealed_end) = (journal.tail.sealed.len(), journal.tail.head.sequence);
        if sealed > 0 || self.is_checkpoint_due(&journal) {
            self.work.raise();
        }
        drop(journal);
        if sealed > SEALED_COMMITS_MAX { self.sync_before(sealed_end) } else { Ok(()) }
    }

    /// Makes every transaction so far durable.
    pub fn sync(&self) -> Result<()> {
        let end_sequence = self.journal.lock().tail.end_sequence();
        self.sync_before(end_sequence)
    }

    pub fn is_synced(&self) -> bool {
        self.journal.lock().tail.end_sequence() <= self.durable_sequence.load(Acquire)
    }

    /// The store's background work: writes full commits, and checkpoints when one is due.
    pub fn maintain(&self) -> Result<()> {
        let (sealed_end, is_due, seen) = {
            let journal = self.journal.lock();
            (
                journal.tail.head.sequence,
                self.is_checkpoint_due(&journal),
                self.checkpoints.load(Relaxed),
            )
        };
        if is_due { self.checkpoint_unless_since(seen) } else { self.sync_before(sealed_end) }
    }

    /// Whoever gets to write takes the whole open commit along, which is group commit.
    pub(super) fn sync_before(&self, end_sequence: u64) -> Result<()> {
        let is_durable = || self.durable_sequence.load(Acquire) >= end_sequence;
        while !is_durable() {
            let _writer = self.log_writer.lock();
            self.check_healthy()?;
            if is_durable() {
                break;
            }
            let mut commit = {
                let tail = &mut self.journal.lock().tail;
                if tail.sealed.is_empty() {
                    tail.seal();
                }
                tail.sealed.pop_front().expect("a commit that is not durable is in memory")
            };
            self.vital(commit.write(&self.devices, self.ring, self.nonce))?;
            self.durable_sequence.store(commit.position.sequence + 1, Release);
            self.log_commits.fetch_add(1, Relaxed);
            self.log_bytes.fetch_add(commit.buffer.len() as u64, Relaxed);
            self.journal.lock().tail.spare.push(commit.buffer);
        }
        self.check_healthy()
    }

    pub(super) fn is_checkpoint_due(&self, journal: &Journal) -> bool {
        journal.active.records > 0
            && (journal.active.records >= RECORDS_BEFORE_CHECKPOINT
                || journal.active.table_bytes() >= self.table_bytes_max / 2
                || journal.tail.used_blocks_with(0) >= self.ring.blocks / 2)
    }

    /// Sets the next checkpoint's space aside, if there is room for everything.
    fn admit(&self, journal: &mut Journal, transaction: &Transaction) -> bool {
        // With nothing pending, a checkpoint would free nothing, and the reserve covers the cost.
        let is_first = journal.active.records + journal.frozen.records == 0;
        let fits = journal.tail.used_blocks_with(transaction.bytes()) <= self.ring.blocks
            && journal.table_bytes() + transaction.bytes() <= self.table_bytes_max;
        if !fits && !is_first {
            return false;
        }
        // Each key may rewrite and split a leaf; branches, free maps and the ledger come on top.
        let old_blocks = journal.catalog_blocks + journal.frozen.promised_blocks;
        let keys = (journal.active.keys + transaction.records.len()) as u64;
        let leaves = (keys * (NODE_BLOCKS_MAX as u64 + 2)).min(2 * old_blocks);
        let growth = growth_blocks(journal.active.entry_bytes + transaction.bytes());
        let needed = leaves + growth + old_blocks / 32 + self.capacity.read().groups / 4 + 32;
        let more = needed.saturating_sub(journal.active.promised_blocks);
        let take = |free: i64| Some(free - more as i64).filter(|left| *left >= 0 || is_first);
        let admitted = more == 0 || self.unpromised.try_update(Relaxed, Relaxed, take).is_ok();
        if admitted {
            journal.active.promised_blocks += more;
        }
        admitted
    }

    pub(super) fn apply(&self, journal: &mut Journal, transaction: Transaction) {
        let pending = &mut journal.active;
        pending.records += transaction.records.len();
        let mut tables = self.catalog.tables.write();
        for record in transaction.records {
            match record {
                Record::Set(key, value) => {
                    let key_bytes = pending.count_entry(&key, &value);
                    if let Some(old) = tables.active.insert(key, value) {
                        pending.keys -= 1;
                        pending.entry_bytes -= key_bytes + old.map_or(0, |value| value.len());
                    }
                }
                Record::Space(change) => {
                    if let SpaceChange::Release(extent) = change {
                        pending.released_blocks += u64::from(extent.mask.count_ones());
                    }
                    pending.space_changes.push(change);
                }
                Record::Tally(change) => journal.tally.add(change),
            }
        }
        let charge = growth_blocks(pending.entry_bytes);
        self.available
            .adjust(std::mem::replace(&mut pending.charged_blocks, charge) as i64 - charge as i64);
    }
}
