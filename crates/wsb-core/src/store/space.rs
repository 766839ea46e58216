//! Space accounting, which has two levels.
//!
//! `available` counts what users may still fill: the capacity less the hidden reserve, the catalog,
//! and one block for each file block that holds data or is reserved. Only this gives `ENOSPC`, and
//! an overwrite costs nothing here.
//!
//! `unpromised` counts blocks that are really free. Overwrites draw on it until a checkpoint returns
//! the blocks they superseded. The hidden reserve ensures that a checkpoint always makes some free.

use std::sync::atomic::Ordering::Relaxed;

use super::Store;
use super::allocator::{GROUP_SLOTS, Purpose};
use super::superblock::Superblock;
use crate::error::Result;
use crate::stats::Space;
use crate::units::{BLOCK_BYTES, BlockAddress, Extent, MIB, PAGE_BLOCKS};

/// About what an empty file with a short name takes in the catalog.
const EMPTY_FILE_BYTES: u64 = 256;

#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub data_blocks: u64,
    pub reserve_blocks: u64,
    pub groups: u64,
}

impl Capacity {
    pub fn of(superblock: &Superblock) -> Self {
        let data_blocks = superblock.data_blocks();
        let mebibytes = |count: u64| count * MIB / BLOCK_BYTES as u64;
        let reserve_blocks =
            (data_blocks / 16).clamp(mebibytes(3), mebibytes(64)).max(data_blocks * 3 / 200);
        let groups = superblock
            .members()
            .iter()
            .map(|record| record.slots.div_ceil(GROUP_SLOTS as u64))
            .sum();
        Self { data_blocks, reserve_blocks, groups }
    }

    /// What data and metadata may occupy.
    pub fn total_blocks(&self) -> u64 {
        self.data_blocks.saturating_sub(self.reserve_blocks)
    }
}

impl Store {
    pub fn space(&self) -> Space {
        let total_blocks = self.capacity.read().total_blocks();
        let available_bytes =
            self.available.balance().clamp(0, total_blocks as i64) as u64 * BLOCK_BYTES as u64;
        Space {
            total_bytes: total_blocks * BLOCK_BYTES as u64,
            available_bytes,
            files: self.journal.lock().tally.inodes.max(0) as u64,
            available_files: available_bytes / EMPTY_FILE_BYTES,
        }
    }

    /// Promises a flush up to `wanted` blocks, and at least a page's worth, or else nothing.
    pub fn promise_blocks(&self, wanted: usize) -> usize {
        // Transactions must still be able to pay for their checkpoint, or nothing could be freed.
        let floor = self.capacity.read().reserve_blocks as i64 / 3;
        let mut promised = 0;
        let _ = self.unpromised.try_update(Relaxed, Relaxed, |free| {
            promised = Some((free - floor).min(wanted as i64))
                .filter(|it| *it >= PAGE_BLOCKS as i64)
                .unwrap_or(0);
            Some(free - promised)
        });
        promised as usize
    }

    /// Returns promised blocks that were not allocated.
    pub fn return_promise(&self, blocks: usize) {
        self.unpromised.fetch_add(blocks as i64, Relaxed);
    }

    /// Turns promised blocks into addresses.
    pub fn allocate(
        &self,
        device: usize,
        purpose: Purpose,
        blocks: &mut [BlockAddress],
    ) -> Result<()> {
        self.vital(self.allocator.lock().allocate(&self.catalog, device, purpose, blocks))
    }

    /// Frees blocks that nothing durable points at.
    pub fn free_blocks(&self, blocks: impl IntoIterator<Item = BlockAddress>) -> Result<()> {
        Extent::gather(blocks).try_for_each(|extent| self.mark(extent, false))
    }

    pub(super) fn mark(&self, extent: Extent, busy: bool) -> Result<()> {
        let flipped = self.vital(self.allocator.lock().mark(&self.catalog, extent, busy))? as i64;
        self.unpromised.fetch_add(if busy { -flipped } else { flipped }, Relaxed);
        Ok(())
    }
}
