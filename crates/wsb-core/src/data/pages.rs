//! Finding and locking a file's pages, and keeping their accounts of space and memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Engine;
use super::inode::{ACKNOWLEDGED_AT, Inode};
use super::page::{Footprint, Life, Page, SharedPage};
use super::page_map::PageMap;
use super::record::Timestamp;
use crate::error::Result;
use crate::sync::MutexGuard;
use crate::units::{PAGE_BLOCKS, first_blocks};

impl Engine {
    /// Runs `action` on a locked page, after loading its map if `needs_map` asks for that.
    pub(super) fn with_page<T>(
        &self,
        inode: &Inode,
        index: u64,
        needs_map: impl Fn(&Page) -> bool,
        action: impl FnOnce(&SharedPage, &mut Page) -> T,
    ) -> Result<T> {
        loop {
            let shared = inode.pages.get_or_insert_with(index, Arc::default);
            let mut page = shared.lock();
            if page.life == Life::New {
                begin_life(inode, index, &mut page);
            }
            if page.life == Life::Live && page.map.is_none() && needs_map(&page) {
                // Only a truncate changes an unloaded page's map, and it retires the page first.
                let loaded = MutexGuard::unlocked(&mut page, || {
                    PageMap::load(&self.store.catalog, inode.id, index)
                });
                if page.life == Life::Live && page.map.is_none() {
                    let map = loaded.inspect_err(|_| self.settle(inode, &mut page))?;
                    let held = page.dirty_or_frozen() | map.held();
                    self.correct_held(inode, &mut page, held, map.held());
                    page.map = Some(Box::new(map));
                    self.settle(inode, &mut page);
                }
            }
            if page.life == Life::Live {
                let outcome = action(&shared, &mut page);
                if page.counted.heap_bytes == 0 {
                    self.settle(inode, &mut page);
                }
                return Ok(outcome);
            }
        }
    }

    /// Puts a page on its file's list for the next commit.
    pub(super) fn list_page(&self, inode: &Arc<Inode>, page: &mut Page) {
        if !std::mem::replace(&mut page.listed, true) {
            let mut changed = inode.changed.lock();
            changed.pages.insert(page.index);
            self.list_inode(inode, &mut changed);
        }
    }

    pub(super) fn unlist_page(&self, inode: &Inode, page: &mut Page) {
        if std::mem::take(&mut page.listed) {
            inode.changed.lock().pages.remove(&page.index);
        }
    }

    /// Brings the memory accounts up to date with a page, and lets it be evicted if it can be.
    pub(super) fn settle(&self, inode: &Inode, page: &mut Page) {
        page.cache.take_if(|cache| cache.mask() == 0);
        self.usage.recount(page);
        if (!page.listed || page.cache.is_some()) && !std::mem::replace(&mut page.in_clock, true) {
            self.clocks.admit_page(inode.id, page.index);
        }
    }

    /// Takes a live page out of memory.
    pub(super) fn retire(&self, inode: &Inode, page: &mut Page) {
        self.unlist_page(inode, page);
        inode.pages.remove(page.index);
        self.usage.retire(page);
    }

    /// Runs writes that were acknowledged at `time`. They may take the available space below
    /// zero, where an escrow covers it.
    pub fn as_acknowledged<T>(time: Timestamp, work: impl FnOnce() -> T) -> T {
        ACKNOWLEDGED_AT.set(Some(time));
        let outcome = work();
        ACKNOWLEDGED_AT.set(None);
        outcome
    }

    /// Changes how much memory that is not the engine's counts against its limit.
    pub fn count_foreign_memory(&self, old_bytes: usize, new_bytes: usize) {
        let footprint = |heap_bytes| Footprint { heap_bytes, ..Footprint::default() };
        self.usage.replace(footprint(old_bytes), footprint(new_bytes));
    }

    /// Pays for the blocks of `mask` that are not paid for, if the volume has room.
    pub(super) fn try_hold(&self, inode: &Inode, page: &mut Page, mask: u64) -> bool {
        let new = (mask & !page.held).count_ones();
        if new > 0 {
            if !self.store.available.try_take(new.into()) {
                if ACKNOWLEDGED_AT.get().is_none() {
                    return false;
                }
                self.store.available.adjust(-i64::from(new));
            }
            page.held |= mask;
            inode.held_blocks.fetch_add(new.into(), Relaxed);
        }
        true
    }

    /// Sets what a page holds and what the catalog has of that, and settles the difference.
    pub(super) fn correct_held(&self, inode: &Inode, page: &mut Page, held: u64, stored_held: u64) {
        let beyond_catalog = |page: &Page| {
            i64::from(page.held.count_ones()) - i64::from(page.stored_held.count_ones())
        };
        let before = beyond_catalog(page);
        (page.held, page.stored_held) = (held, stored_held);
        self.refund(inode, before - beyond_catalog(page));
    }

    pub(super) fn refund(&self, inode: &Inode, blocks: i64) {
        if blocks != 0 {
            inode.held_blocks.fetch_sub(blocks, Relaxed);
            self.store.available.adjust(blocks);
        }
    }
}

/// Runs once the page is in the SXArray, so a truncate either finds it or has lowered these ends.
fn begin_life(inode: &Inode, index: u64, page: &mut Page) {
    page.is_isolated = index >= PAGE_BLOCKS as u64 && inode.pages.get(index ^ 1).is_none();
    let first_block = index * PAGE_BLOCKS as u64;
    let dense_blocks =
        inode.dense_end.load(SeqCst).saturating_sub(first_block).min(PAGE_BLOCKS as u64);
    let held = first_blocks(dense_blocks as usize);
    (page.index, page.life, page.held, page.stored_held) = (index, Life::Live, held, held);
    if first_block >= inode.stored_end.load(SeqCst) {
        (page.map, page.held, page.stored_held) = (Some(Box::default()), 0, 0);
    }
}
