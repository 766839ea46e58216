//! Checkpoints: merging the changes in memory into the tree, and committing it to the superblocks.
//!
//! A checkpoint cannot list its own blocks in the free maps that it writes. It lists them in the
//! ledger, a small tree of its own, and the next checkpoint folds that into the free maps.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::Ordering::Relaxed;

use zerocopy::IntoBytes;

use super::Store;
use super::allocator::{FreeMap, GroupId, Purpose, restrand};
use super::catalog::Table;
use super::key::{Key, Kind};
use super::merge::{Change, Merged, merge};
use super::node::NodeRef;
use super::superblock::Superblock;
use super::transaction::{Record, SpaceChange, Transaction};
use crate::device::Devices;
use crate::error::{Error, Result};
use crate::sync::MutexGuard;
use crate::units::{BlockAddress, Extent};

const LEDGER_RECORDS_PER_VALUE: usize = 64;

/// The last checkpoint.
pub(super) struct Checkpointed {
    pub superblock: Superblock,
    pub ledger: Ledger,
    /// Both generations on the devices are of this checkpoint.
    pub is_repeated: bool,
}

impl Checkpointed {
    pub fn new(superblock: Superblock, ledger: Ledger) -> Self {
        Self { superblock, ledger, is_repeated: false }
    }

    /// Writes it again as the next generation, after which no superblock names an older one.
    pub fn repeat(&mut self, devices: &Devices) -> Result<()> {
        self.superblock.generation += 1;
        self.superblock.write(devices).map(|()| self.is_repeated = true)
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub changes: Vec<SpaceChange>,
    /// Where the ledger itself is stored. These blocks are in no free map.
    pub blocks: Vec<BlockAddress>,
}

impl Store {
    /// Checkpoints everything so far, which frees the log and the blocks that were released.
    pub fn checkpoint(&self) -> Result<()> {
        self.checkpoint_if_needed(self.checkpointed.lock())
    }

    /// Checkpoints, unless another thread has finished one since the count was `seen`.
    pub(super) fn checkpoint_unless_since(&self, seen: u64) -> Result<()> {
        let last = self.checkpointed.lock();
        if self.checkpoints.load(Relaxed) == seen {
            self.checkpoint_if_needed(last)
        } else {
            Ok(())
        }
    }

    /// Writes the final checkpoint, after which the log need not be read.
    pub fn close(&self) -> Result<()> {
        let mut last = self.checkpointed.lock();
        if std::mem::replace(&mut self.journal.lock().closed, true) {
            return self.check_healthy();
        }
        self.checkpoint_with(&mut last, |superblock| superblock.clean = 1)
    }

    fn checkpoint_if_needed(&self, mut last: MutexGuard<'_, Checkpointed>) -> Result<()> {
        let is_needless = {
            let journal = self.journal.lock();
            journal.active.records == 0 || journal.closed
        };
        if is_needless { self.check_healthy() } else { self.checkpoint_with(&mut last, |_| {}) }
    }

    pub(super) fn checkpoint_with(
        &self,
        last: &mut Checkpointed,
        edit: impl FnOnce(&mut Superblock),
    ) -> Result<()> {
        self.check_healthy()?;
        let mut next = Superblock { generation: last.superblock.generation + 1, ..last.superblock };
        edit(&mut next);
        self.vital(self.write_checkpoint(last, next))
    }

    fn write_checkpoint(&self, last: &mut Checkpointed, mut next: Superblock) -> Result<()> {
        let (table, logged) = {
            let mut journal = self.journal.lock();
            journal.tail.seal();
            journal.frozen = std::mem::take(&mut journal.active);
            (next.log_start, next.tally) = (journal.tail.head, journal.tally);
            (self.catalog.freeze(), std::mem::take(&mut journal.frozen.space_changes))
        };
        next.next_inode = self.next_inode.load(Relaxed);
        self.sync_before(next.log_start.sequence)?;

        let maps =
            self.fold_into_free_maps(last.ledger.changes.iter().chain(&logged), &mut next)?;
        let tree = self.merge_catalog(&table, &maps)?;
        let replaced: Vec<_> = tree.replaced.iter().flat_map(NodeRef::blocks).copied().collect();
        let claims = Extent::gather(tree.written.iter().copied()).map(SpaceChange::Claim);
        let changes: Vec<_> = claims
            .chain(Extent::gather(replaced.iter().copied()).map(SpaceChange::Release))
            .collect();
        let ledger = self.write_ledger(&changes)?;
        let growth = tree.written.len() as i64 - replaced.len() as i64;
        (next.catalog, next.ledger) = (tree.root, ledger.root);
        next.catalog_blocks = next.catalog_blocks.saturating_add_signed(growth);
        for (index, device) in next.devices.iter_mut().enumerate().take(self.devices.count()) {
            device.search_from = self.allocator.lock().search_from(index);
        }
        self.devices.flush_all()?;
        next.write(&self.devices)?;

        // The allocator must not load a free map from the new tree before it has seen the old one.
        let mut allocator = self.allocator.lock();
        maps.into_iter()
            .try_for_each(|(id, map)| allocator.checkpointed(&self.catalog, id, map))?;
        self.catalog.install(tree.root);
        drop(allocator);
        tree.replaced.iter().for_each(|node| self.catalog.nodes.forget(node));
        self.catalog.nodes.forget(&last.superblock.ledger);
        let taken_blocks = (tree.written.len() + ledger.written.len()) as i64;
        self.unpromised.fetch_sub(taken_blocks, Relaxed);
        self.free_blocks(replaced.into_iter().chain(last.ledger.blocks.iter().copied()))?;
        for change in logged {
            if let SpaceChange::Release(extent) = change {
                self.mark(extent, false)?;
            }
        }
        self.allocator.lock().forget_unchanged();
        *last = Checkpointed::new(next, Ledger { changes, blocks: ledger.written });

        let mut journal = self.journal.lock();
        let done = std::mem::take(&mut journal.frozen);
        self.unpromised.fetch_add(done.promised_blocks as i64, Relaxed);
        self.available.adjust(done.charged_blocks as i64 - growth);
        (journal.tail.start_block, journal.catalog_blocks) =
            (next.log_start.block, next.catalog_blocks);
        self.checkpoints.fetch_add(1, Relaxed);
        Ok(())
    }

    /// The new content of each free map that the changes touch.
    fn fold_into_free_maps<'a>(
        &self,
        changes: impl Iterator<Item = &'a SpaceChange>,
        next: &mut Superblock,
    ) -> Result<BTreeMap<GroupId, FreeMap>> {
        let mut maps = BTreeMap::new();
        for change in changes {
            let (SpaceChange::Claim(extent) | SpaceChange::Release(extent)) = *change;
            if !self.allocator.lock().contains(extent.slot) {
                return Err(Error::damage(
                    "a page map names blocks outside the volume's data area",
                ));
            }
            let (id, position) = GroupId::of(extent.slot);
            let slot = &mut match maps.entry(id) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(id.load(&self.catalog)?),
            }[position];
            let before = *slot;
            match change {
                SpaceChange::Claim(_) => *slot |= extent.mask,
                SpaceChange::Release(_) => *slot &= !extent.mask,
            }
            let used = &mut next.devices[id.device].used_blocks;
            *used =
                (*used + u64::from(slot.count_ones())).saturating_sub(before.count_ones().into());
            restrand(&mut next.stranded_blocks[id.device], before, *slot);
        }
        Ok(maps)
    }

    fn merge_catalog(&self, table: &Table, maps: &BTreeMap<GroupId, FreeMap>) -> Result<Merged> {
        let keys: Vec<_> = maps.keys().map(|id| id.key()).collect();
        let values =
            maps.values().map(|map| map.iter().any(|slot| *slot != 0).then(|| map.as_bytes()));
        // Free maps have the lowest keys, so the batch is in order.
        let mut changes: Vec<Change<'_>> = keys.iter().map(Key::borrowed).zip(values).collect();
        changes.extend(table.iter().map(|(key, value)| (key.borrowed(), value.as_deref())));
        self.write_tree(self.catalog.root(), &changes)
    }

    fn write_ledger(&self, changes: &[SpaceChange]) -> Result<Merged> {
        let entry = |(chunk, number): (&[SpaceChange], u64)| {
            let mut value = Vec::new();
            chunk
                .iter()
                .for_each(|change| Record::Space(*change).encode(|bytes| value.extend(bytes)));
            (Key::new(0, Kind::FreeMap, number), value)
        };
        let entries: Vec<_> =
            changes.chunks(LEDGER_RECORDS_PER_VALUE).zip(0..).map(entry).collect();
        let changes: Vec<_> =
            entries.iter().map(|(key, value)| (key.borrowed(), Some(&value[..]))).collect();
        self.write_tree(NodeRef::default(), &changes)
    }

    pub(super) fn read_ledger(&self, root: NodeRef) -> Result<Ledger> {
        let (mut ledger, mut outcome) = (Ledger::default(), Ok(()));
        self.catalog.nodes.walk(root, &mut |reference, node| {
            ledger.blocks.extend(reference.blocks());
            let node = match node {
                Ok(node) => node,
                Err(error) => return outcome = Err(error),
            };
            for position in (0..node.len()).filter(|_| node.level() == 0) {
                match Transaction::decode(node.entry(position).1) {
                    Some(transaction) => ledger.changes.extend(transaction.space_changes()),
                    None => outcome = Err(Error::damage("the checkpoint's ledger is malformed")),
                }
            }
        });
        outcome.map(|()| ledger)
    }

    fn write_tree(&self, root: NodeRef, changes: &[Change<'_>]) -> Result<Merged> {
        let device = self.device_for(Purpose::Catalog);
        merge(&self.catalog.nodes, root, changes, &mut |blocks| {
            self.allocate(device, Purpose::Catalog, blocks)
        })
    }
}
