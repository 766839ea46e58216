//! Discards freed slots in batches.
//!
//! Only a slot that the allocator has wholly free is discarded, and it is busy until the device is
//! done with it. The superblock is written once more first, so that the generation before, which
//! recovery falls back on, does not need the slot either.

use std::collections::BTreeMap;

use super::Store;
use super::allocator::GroupId;
use crate::error::Result;
use crate::units::{BlockAddress, DEVICES_MAX, PAGE_BLOCKS, has_bit};

/// The slots of one batch, which writers have to do without for a moment.
const BATCH_SLOTS: usize = 1024;

/// The slots that have become free in this mount, and have been neither used nor discarded since.
#[derive(Default)]
pub(super) struct Undiscarded {
    groups: BTreeMap<GroupId, u64>,
    len: u64,
    /// A bit for each device that gets no discards.
    exempt: u64,
}

impl Undiscarded {
    fn len(&self) -> u64 {
        self.len
    }

    pub fn first(&self) -> Option<BlockAddress> {
        self.groups.first_key_value().map(|(id, slots)| id.slot(slots.trailing_zeros() as usize))
    }

    pub fn insert(&mut self, slot: BlockAddress) {
        if !has_bit(self.exempt, slot.device()) {
            let (id, position) = GroupId::of(slot);
            let slots = self.groups.entry(id).or_default();
            self.len += u64::from(!has_bit(*slots, position));
            *slots |= 1 << position;
        }
    }

    pub fn remove(&mut self, slot: BlockAddress) {
        let (id, position) = GroupId::of(slot);
        let Some(slots) = self.groups.get_mut(&id) else { return };
        self.len -= u64::from(has_bit(*slots, position));
        *slots &= !(1 << position);
        if *slots == 0 {
            self.groups.remove(&id);
        }
    }

    fn exempt(&mut self, device: usize) {
        if !has_bit(self.exempt, device) {
            self.exempt |= 1 << device;
            self.groups.retain(|id, _| id.device != device);
            self.len = self.groups.values().map(|slots| u64::from(slots.count_ones())).sum();
        }
    }
}

impl Store {
    /// How many slots are free and not yet discarded.
    pub fn undiscarded_slots(&self) -> u64 {
        self.allocator.lock().undiscarded.len()
    }

    pub fn turn_discards_off(&self) {
        (0..DEVICES_MAX).for_each(|device| self.allocator.lock().undiscarded.exempt(device));
    }

    /// Discards one batch. Returns whether there may be more.
    pub fn discard_batch(&self) -> Result<bool> {
        let mut last = self.checkpointed.lock();
        if self.check_writable().is_err() {
            return Ok(false);
        }
        // Half of what is free is left to the writers.
        let spare = self.allocator.lock().big_room().free_blocks as usize / 2;
        let promised = self.promise_blocks(spare.min(BATCH_SLOTS * PAGE_BLOCKS));
        let slots = self.allocator.lock().take_undiscarded(&self.catalog, promised / PAGE_BLOCKS);
        let slots = self.vital(slots)?;
        self.return_promise(promised - slots.len() * PAGE_BLOCKS);
        if slots.is_empty() {
            return Ok(false);
        }
        if !last.is_repeated {
            self.vital(last.repeat(&self.devices))?;
        }
        drop(last);

        for run in slots.chunk_by(|one, next| one.plus(PAGE_BLOCKS) == *next) {
            if !self.devices.discard(run[0], run.len() * PAGE_BLOCKS) {
                self.allocator.lock().undiscarded.exempt(run[0].device());
            }
        }
        let mut allocator = self.allocator.lock();
        self.vital(slots.iter().try_for_each(|slot| allocator.give_back(&self.catalog, *slot)))?;
        allocator.forget_unchanged();
        self.return_promise(slots.len() * PAGE_BLOCKS);
        Ok(allocator.undiscarded.len() > 0)
    }
}
