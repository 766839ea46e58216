//! Checks the store's accounts against the blocks that files are found to use.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use super::Store;
use super::allocator::{FreeMap, GROUP_SLOTS, GroupId};
use super::superblock::{COUNT_MAX, Superblock};
use super::transaction::{SpaceChange, Tally};
use crate::error::{Error, Result};
use crate::units::{BlockAddress, Extent, PAGE_BLOCKS};

/// Every block that has been seen in use.
#[derive(Default)]
pub(crate) struct BlockCensus(BTreeMap<GroupId, FreeMap>);

impl Store {
    pub fn tally(&self) -> Tally {
        self.journal.lock().tally
    }

    pub fn issued_inodes(&self) -> u64 {
        self.next_inode.load(Relaxed)
    }

    /// Whether an inode number is among those that have been given out.
    pub fn has_issued(&self, inode: u64) -> bool {
        inode < self.issued_inodes()
    }

    /// Notes blocks as used. Fails if one is outside the data area or has another user.
    pub fn count_blocks(
        &self,
        census: &mut BlockCensus,
        blocks: impl IntoIterator<Item = BlockAddress>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for block in blocks {
            let extent = Extent::gather([block]).next().expect("one block is one extent");
            let fault = if self.allocator.lock().contains(extent.slot) {
                let (id, position) = GroupId::of(extent.slot);
                let slot = &mut census.0.entry(id).or_insert([0; GROUP_SLOTS])[position];
                (std::mem::replace(slot, *slot | extent.mask) & extent.mask != 0)
                    .then_some("is used twice")
            } else {
                Some("is outside the data area")
            };
            if let Some(fault) = fault {
                outcome = Err(Error::damage(format!("{} {fault}", self.devices.describe(block))));
            }
        }
        outcome
    }

    /// Adds the store's own blocks to a census of all files, and returns what does not add up.
    pub fn verify_space(&self, mut census: BlockCensus) -> Vec<Error> {
        let last = self.checkpointed.lock();
        let (mut problems, mut catalog_blocks) = (Vec::new(), 0);
        self.catalog.nodes.walk(self.catalog.root(), &mut |reference, node| {
            catalog_blocks += reference.blocks().len() as u64;
            problems.extend(
                node.and(self.count_blocks(&mut census, reference.blocks().iter().copied())).err(),
            );
        });
        if catalog_blocks != last.superblock.catalog_blocks {
            let recorded = last.superblock.catalog_blocks;
            problems.push(Error::damage(format!(
                "the catalog has {catalog_blocks} blocks, not {recorded}"
            )));
        }
        let Superblock { generation, log_start, .. } = last.superblock;
        let counts =
            [generation, log_start.block, log_start.sequence, self.next_inode.load(Relaxed)];
        if counts.iter().any(|count| *count > COUNT_MAX / 2) {
            problems.push(Error::damage("the superblock has a count that no volume can reach"));
        }
        // Blocks that the log released stay busy until a checkpoint.
        let changes = self.journal.lock().active.space_changes.clone();
        let mut released = BTreeMap::<BlockAddress, u64>::new();
        for change in changes {
            match change {
                SpaceChange::Release(extent) => {
                    problems.extend(self.count_blocks(&mut census, extent.blocks()).err());
                    *released.entry(extent.slot).or_default() |= extent.mask;
                }
                SpaceChange::Claim(extent) => {
                    let mask = extent.mask & released.get(&extent.slot).unwrap_or(&0);
                    let reused = Extent { mask, ..extent }.blocks().next();
                    problems.extend(reused.map(|block| {
                        Error::damage("reused before a checkpoint")
                            .about(self.devices.describe(block))
                    }));
                }
            }
        }
        problems.extend(self.count_blocks(&mut census, last.ledger.blocks.iter().copied()).err());
        for (device, record) in last.superblock.members().iter().enumerate() {
            let slots = last.superblock.data_slots(device);
            let data_blocks = (slots.end - slots.start) * PAGE_BLOCKS as u64;
            let groups = record.slots.div_ceil(GROUP_SLOTS as u64);
            problems.extend(self.verify_free_maps(&census, device, groups, data_blocks).err());
        }
        problems
    }

    fn verify_free_maps(
        &self,
        census: &BlockCensus,
        device: usize,
        groups: u64,
        data_blocks: u64,
    ) -> Result<()> {
        let allocator = self.allocator.lock();
        let mut used_blocks = 0;
        for id in (0..groups).map(|number| GroupId { device, number }) {
            let (busy, used) = (
                allocator.busy(&self.catalog, id)?,
                census.0.get(&id).unwrap_or(&[0; GROUP_SLOTS]),
            );
            if let Some(position) =
                (0..GROUP_SLOTS).find(|position| busy[*position] != used[*position])
            {
                let block = (busy[position] ^ used[position]).trailing_zeros() as usize;
                let fault = if used[position] >> block & 1 == 0 {
                    "is unused but not free"
                } else {
                    "is in use but marked free"
                };
                return Err(Error::damage(format!(
                    "{} {fault}",
                    self.devices.describe(id.slot(position).plus(block))
                )));
            }
            used_blocks += used.iter().map(|slot| u64::from(slot.count_ones())).sum::<u64>();
        }
        let (counted, recorded) = (data_blocks - used_blocks, allocator.free_blocks(device));
        if counted != recorded {
            return Err(Error::damage(format!(
                "device {device} has {counted} free blocks, not {recorded}"
            )));
        }
        Ok(())
    }
}
