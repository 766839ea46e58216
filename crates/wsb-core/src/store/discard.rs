//! Discards freed slots in batches.
//!
//! Only a slot that the allocator has wholly free is discarded, and it is busy until the device is
//! done with it. The superblock is written once more first, so that the generation before, which
//! recovery falls back on, does not need the slot either.

use super::Store;
use crate::error::Result;
use crate::units::{ALL_BLOCKS, Extent, PAGE_BLOCKS};

/// The slots of one batch, which writers have to do without for a moment.
const BATCH_SLOTS: usize = 1024;

impl Store {
    /// How many slots have been freed and not discarded. Some may be in use again.
    pub fn undiscarded_slots(&self) -> u64 {
        self.allocator.lock().undiscarded_slots()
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
        self.vital(last.repeat(&self.devices))?;
        drop(last);

        for run in slots.chunk_by(|one, next| one.plus(PAGE_BLOCKS) == *next) {
            self.devices.discard(run[0], run.len() * PAGE_BLOCKS);
        }
        let mut allocator = self.allocator.lock();
        for slot in &slots {
            self.vital(allocator.mark(
                &self.catalog,
                Extent { slot: *slot, mask: ALL_BLOCKS },
                false,
            ))?;
            allocator.note_discarded(*slot);
        }
        allocator.forget_unchanged();
        self.return_promise(slots.len() * PAGE_BLOCKS);
        Ok(allocator.undiscarded_slots() > 0)
    }
}
