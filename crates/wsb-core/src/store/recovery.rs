//! Opening a store: finding the last checkpoint, and replaying the log after it.
//!
//! | The log holds                         | Recovery                         |
//! |---------------------------------------|----------------------------------|
//! | nothing, since the volume was closed  | does not read it                 |
//! | intact commits                        | applies them in order            |
//! | then a bad commit, and no later one   | drops it as a torn tail          |
//! | then a bad commit, and a later one    | refuses to open: that is damage  |

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::Store;
use super::allocator::Allocator;
use super::catalog::Catalog;
use super::checkpoint::{Checkpointed, Ledger};
use super::journal::{Journal, Pending};
use super::log::{LogReader, Ring, Tail};
use super::space::Capacity;
use super::superblock::{COUNT_MAX, Superblock, assemble};
use super::transaction::{Record, SpaceChange};
use super::tree::Nodes;
use crate::device::{Device, Devices};
use crate::error::{Error, Result};
use crate::sync::Mutex;
use crate::units::{BLOCK_BYTES, Extent};

/// More inodes than the commits that a crash can lose could have created.
const INODES_LOST_MAX: u64 = 1 << 20;
const COMMIT_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    ReadWrite,
    ReadOnly,
    /// Read-only, and makes do with damage. Only the catalog and the devices may be used.
    Salvage,
}

impl Store {
    /// Opens the store, which may use `memory_bytes` for its tables and as much again for nodes.
    pub fn open(
        devices: Vec<Arc<dyn Device>>,
        access: Access,
        io_uring: bool,
        memory_bytes: usize,
    ) -> Result<Self> {
        if access == Access::Salvage {
            return Self::open_remains(devices, memory_bytes).map_err(Error::unopenable);
        }
        let assembled = assemble(devices).map_err(Error::unopenable)?;
        let devices = Arc::new(Devices::new(assembled.devices, io_uring));
        // What a killed process wrote is visible, but may not be durable yet.
        devices.flush_all()?;
        if assembled.needs_repair && access == Access::ReadWrite {
            assembled.superblock.write(&devices)?;
        }
        let store = Self::new(devices, assembled.superblock, memory_bytes);
        store.recover(access).map_err(Error::unopenable)?;
        Ok(store)
    }

    pub(super) fn new(devices: Arc<Devices>, superblock: Superblock, memory_bytes: usize) -> Self {
        let (allocator, ring) = (Allocator::new(&superblock), Ring::of(&superblock));
        let free_blocks: u64 =
            (0..devices.count()).map(|device| allocator.free_blocks(device)).sum();
        let capacity = Capacity::of(&superblock);
        let journal = Journal {
            tail: Tail::at(superblock.log_start),
            active: Pending::default(),
            frozen: Pending::default(),
            tally: superblock.tally,
            catalog_blocks: superblock.catalog_blocks,
            closed: false,
        };
        let store = Self {
            catalog: Catalog::new(
                Nodes::new(Arc::clone(&devices), memory_bytes),
                superblock.catalog,
            ),
            devices,
            available: Default::default(),
            work: Default::default(),
            fast_device: superblock.fast_device(),
            fast_device_fills: Default::default(),
            capacity: capacity.into(),
            unpromised: (free_blocks as i64).into(),
            allocator: Mutex::new(allocator),
            next_device: 0.into(),
            journal: Mutex::new(journal),
            table_bytes_max: memory_bytes,
            commit_bytes_max: COMMIT_BYTES_MAX
                .min(ring.blocks as usize * BLOCK_BYTES / 8)
                .min(memory_bytes / 8),
            ring,
            nonce: super::format::random(),
            log_writer: Mutex::new(()),
            durable_sequence: superblock.log_start.sequence.into(),
            checkpointed: Mutex::new(Checkpointed::new(superblock, Ledger::default())),
            next_inode: superblock.next_inode.into(),
            refusal: OnceLock::new(),
            failure: OnceLock::new(),
            losses: Arc::default(),
            log_commits: 0.into(),
            log_bytes: 0.into(),
            checkpoints: 0.into(),
        };
        let unavailable = capacity.reserve_blocks + superblock.catalog_blocks;
        store.available.adjust(capacity.data_blocks as i64 - unavailable as i64);
        store
    }

    fn recover(&self, access: Access) -> Result<()> {
        let mut last = self.checkpointed.lock();
        last.ledger = self.read_ledger(last.superblock.ledger)?;
        for change in &last.ledger.changes {
            match *change {
                SpaceChange::Claim(extent) => self.mark(extent, true)?,
                SpaceChange::Release(extent) => self.mark(extent, false)?,
            }
        }
        Extent::gather(last.ledger.blocks.iter().copied())
            .try_for_each(|extent| self.mark(extent, true))?;
        if last.superblock.clean == 0 {
            self.replay(&mut last, access)?;
        }
        let held_blocks = self.journal.lock().tally.held_blocks;
        if !(0..COUNT_MAX as i64).contains(&held_blocks) {
            return Err(Error::damage("the log's count of blocks is impossible"));
        }
        self.available.adjust(-held_blocks);
        if access == Access::ReadOnly {
            self.refuse_changes("the volume is read-only");
            self.journal.lock().closed = true;
            return Ok(());
        }
        // The new nonce disowns any torn tail. The second generation marks absent devices as stale.
        self.checkpoint_with(&mut last, |next| (next.log_nonce, next.clean) = (self.nonce, 0))?;
        last.repeat(&self.devices)
    }

    fn replay(&self, last: &mut Checkpointed, access: Access) -> Result<()> {
        // Every claimed block must be busy before a checkpoint in mid-replay picks blocks.
        let mut reader = LogReader::new(&self.devices, &last.superblock);
        while let Some(commit) = reader.next_commit()? {
            for record in &commit.records {
                match record {
                    Record::Space(SpaceChange::Claim(extent)) => self.mark(*extent, true)?,
                    Record::Set(key, _) if key.inode >= COUNT_MAX => {
                        return Err(reader.damage("follows a malformed one"));
                    }
                    Record::Set(key, _) => drop(self.next_inode.fetch_max(key.inode + 1, Relaxed)),
                    _ => {}
                }
            }
        }
        reader.confirm_end()?;
        self.next_inode.fetch_add(INODES_LOST_MAX, Relaxed);

        let end = reader.position;
        let mut reader = LogReader::new(&self.devices, &last.superblock);
        while reader.position != end {
            let commit =
                reader.next_commit()?.ok_or_else(|| reader.damage("changed while it was read"))?;
            let mut journal = self.journal.lock();
            self.apply(&mut journal, commit);
            journal.tail.head = reader.position;
            self.durable_sequence.store(reader.position.sequence, Relaxed);
            let is_full = journal.table_bytes() >= self.table_bytes_max;
            drop(journal);
            if is_full && access == Access::ReadWrite {
                self.checkpoint_with(last, |_| {})?;
            }
        }
        Ok(())
    }
}
