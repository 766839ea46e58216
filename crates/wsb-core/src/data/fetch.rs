//! Bringing blocks of one page from the devices into the cache.
//!
//! A device read holds no lock and pins nothing. Afterwards each block is accepted only if it has
//! its checksum and the map still points at it, so a block that was reused meanwhile does no harm.

use std::sync::Arc;

use super::Engine;
use super::inode::Inode;
use super::page::{Life, Page, SharedPage};
use super::page_map::{PageMap, StoredBlock};
use super::per_block::PerBlock;
use crate::memory::Frames;
use crate::units::{BlockAddress, bits};

/// A block that fails this often at one address is damaged, even if its page is evicted each time.
const DOUBTFUL_ROUNDS: usize = 16;

/// Blocks of a page that are being read.
pub(super) struct Fetch {
    shared: SharedPage,
    version: u32,
    stored: PerBlock<StoredBlock>,
    frames: Frames,
}

impl Fetch {
    pub fn pieces(&mut self) -> impl Iterator<Item = (BlockAddress, &mut [u8])> {
        self.frames.ensure(self.stored.mask());
        self.stored
            .iter()
            .zip(self.frames.blocks_mut())
            .map(|((_, stored), (_, frame))| (stored.address, frame))
    }

    /// Whether the page's map still points at the block that was read.
    fn is_current(&self, map: &PageMap, block: usize) -> bool {
        map.block(block).as_ref() == self.stored.get(block)
    }

    /// Whether a block that failed its checksum cannot have been overtaken by a change instead.
    pub fn proves_damage(
        &self,
        shared: &SharedPage,
        page: &Page,
        block: usize,
        rounds: usize,
    ) -> bool {
        let is_unchanged = Arc::ptr_eq(shared, &self.shared) && page.version == self.version;
        let is_current = || page.map.as_ref().is_some_and(|map| self.is_current(map, block));
        is_unchanged || rounds >= DOUBTFUL_ROUNDS && is_current()
    }

    /// Drops the blocks that fail their checksum, and returns which they are.
    pub fn drop_spoiled(&mut self) -> u64 {
        let spoiled =
            self.stored.iter().filter(|(block, stored)| !stored.matches(self.frames.block(*block)));
        let spoiled = spoiled.fold(0, |mask, (block, _)| mask | 1 << block);
        self.frames.release(spoiled);
        spoiled
    }
}

impl Engine {
    /// `blocks` are mapped.
    pub(super) fn prepare_fetch(&self, shared: &SharedPage, page: &mut Page, blocks: u64) -> Fetch {
        let map = page.loaded_map();
        let stored =
            PerBlock::new(blocks, bits(blocks).filter_map(|block| map.block(block)).collect());
        Fetch {
            shared: Arc::clone(shared),
            version: page.version,
            stored,
            frames: Frames::new(&self.pool),
        }
    }

    /// Caches the verified blocks that the map still points at.
    pub(super) fn install(&self, inode: &Inode, page: &mut Page, fetch: &mut Fetch) {
        let uncached = fetch.frames.mask() & !page.cached();
        let map = page.loaded_map();
        let current = bits(uncached).filter(|block| fetch.is_current(map, *block));
        let current = current.fold(0, |mask, block| mask | 1 << block);
        bits(current).for_each(|block| map.apply_patch(block, fetch.frames.block_mut(block)));
        page.cache
            .get_or_insert_with(|| Box::new(Frames::new(&self.pool)))
            .take_from(&mut fetch.frames, current);
        // The patches may be from before this mount.
        self.note_patches(inode, page);
        self.settle(inode, page);
    }

    /// Ends a fetch that was made ahead of a read, which will meet any error itself.
    pub(super) fn finish_early_fetch(
        &self,
        inode: &Inode,
        mut fetch: Fetch,
        arrived: impl FnOnce(&mut Page),
    ) {
        fetch.drop_spoiled();
        let shared = Arc::clone(&fetch.shared);
        let mut page = shared.lock();
        if page.life == Life::Live {
            arrived(&mut page);
            self.install(inode, &mut page, &mut fetch);
        }
    }
}
