//! Eviction of clean pages and idle inodes.
//!
//! A page starts on probation and is protected once it is read again out of sequence. Probation is
//! emptied first, so a scan or a bulk write does not push the hot set out. The queues hold numbers,
//! not references, so an entry may outlive its page or inode.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::inode::Inode;
use super::page::Life;
use crate::sync::Mutex;

/// How many inodes and pages are looked at before memory is measured again.
const BATCH: usize = 16;
/// An inode that is not used again before this many more arrive, and has no pages, is let go. The
/// catalog's cache brings it back cheaply, and holds it in a fraction of the memory.
const NEW_INODES_MAX: usize = 16_384;
/// Probation keeps this fraction of the pages, so that new ones get a chance to prove hot.
const PROBATION_SHARE: usize = 8;
/// Below this many entries, stale ones are not worth removing.
const COMPACT_ENTRIES_MIN: usize = 4096;

type PageId = (u64, u64);

#[derive(Default)]
pub(super) struct Clocks {
    pages: Mutex<PageClock>,
    /// Inodes that have not been in memory for long, and then those that proved worth keeping.
    new_inodes: Mutex<VecDeque<u64>>,
    inodes: Mutex<VecDeque<u64>>,
    /// Inodes whose SXArray may have empty nodes.
    sparse_indexes: Mutex<BTreeSet<u64>>,
}

#[derive(Default)]
struct PageClock {
    probation: VecDeque<PageId>,
    protected: VecDeque<PageId>,
    /// The length after stale entries were last removed.
    compacted_len: usize,
}

impl Clocks {
    pub fn admit_page(&self, inode: u64, index: u64) {
        self.pages.lock().probation.push_back((inode, index));
    }

    fn keep_inode(&self, inode: u64) {
        self.inodes.lock().push_back(inode);
    }

    pub fn note_sparse_index(&self, inode: u64) {
        self.sparse_indexes.lock().insert(inode);
    }

    fn next_page(&self) -> Option<PageId> {
        let PageClock { probation, protected, .. } = &mut *self.pages.lock();
        if probation.len() * PROBATION_SHARE > protected.len() {
            probation.pop_front()
        } else {
            protected.pop_front()
        }
    }
}

impl Engine {
    /// Evicts until memory is within its limits, or nothing more can go. The caller holds no page.
    pub fn trim(&self) {
        if self.pool.wants_warming() {
            self.work.raise();
        }
        if self.pool.taken() > self.limits.frames
            || self.usage.heap_bytes() > self.limits.heap_bytes
        {
            self.trim_to(self.limits.frames, self.limits.heap_bytes);
        }
    }

    /// Returns whether the heap got down to its goal.
    pub(super) fn trim_to(&self, frames: usize, heap_bytes: usize) -> bool {
        while self.pool.taken() > frames && self.evict_page() {}
        // Twice round, since the first may only clear reference marks.
        let mut inode_turns = 0;
        if self.usage.heap_bytes() > heap_bytes {
            let mut new_inodes = std::mem::take(&mut *self.clocks.new_inodes.lock());
            let mut inodes = self.clocks.inodes.lock();
            inodes.append(&mut new_inodes);
            inode_turns = 2 * inodes.len();
        }
        while self.usage.heap_bytes() > heap_bytes {
            let found_pages = (0..BATCH).filter(|_| self.evict_page()).count() > 0;
            let turns = inode_turns.min(BATCH);
            (0..turns).for_each(|_| self.evict_inode());
            inode_turns -= turns;
            if !found_pages && turns == 0 {
                return false;
            }
        }
        true
    }

    /// Frees empty index nodes, and forgets pages and inodes that are gone.
    pub(super) fn tidy_indexes(&self) {
        let sparse = std::mem::take(&mut *self.clocks.sparse_indexes.lock());
        sparse
            .into_iter()
            .filter_map(|id| self.resident_inode(id))
            .for_each(|inode| inode.pages.prune());

        let mut inodes = self.clocks.inodes.lock();
        if inodes.len() > COMPACT_ENTRIES_MIN + 2 * self.inodes.len() {
            inodes.retain(|id| self.inodes.contains_key(id));
        }
        drop(inodes);
        let PageClock { probation, protected, compacted_len } = &mut *self.clocks.pages.lock();
        if probation.len() + protected.len() > COMPACT_ENTRIES_MIN + 2 * *compacted_len {
            let mut seen = foldhash::HashSet::default();
            let mut exists = |&(id, index): &PageId| {
                self.inodes.get(&id).is_some_and(|inode| inode.pages.get(index).is_some())
                    && seen.insert((id, index))
            };
            protected.retain(&mut exists);
            probation.retain(&mut exists);
            *compacted_len = probation.len() + protected.len();
        }
    }

    /// Gives one page its turn. Returns false if there is none.
    fn evict_page(&self) -> bool {
        let Some((id, index)) = self.clocks.next_page() else { return false };
        let Some(inode) = self.resident_inode(id) else { return true };
        let Some(shared) = inode.pages.get(index) else { return true };
        let mut page = shared.lock();
        if page.life != Life::Live || !page.in_clock {
            return true;
        }
        if std::mem::take(&mut page.referenced) {
            self.clocks.pages.lock().protected.push_back((id, index));
        } else if page.listed {
            (page.cache, page.in_clock) = (None, false);
            self.usage.recount(&mut page);
        } else {
            self.retire(&inode, &mut page);
            if index > 0 {
                self.clocks.note_sparse_index(id);
            }
        }
        true
    }

    /// Starts watching an inode that has entered the table.
    pub(super) fn admit_inode(&self, id: u64) {
        let oldest = {
            let mut new_inodes = self.clocks.new_inodes.lock();
            new_inodes.push_back(id);
            let is_full = new_inodes.len() > NEW_INODES_MAX;
            new_inodes.pop_front_if(|_| is_full)
        };
        if let Some(oldest) = oldest {
            self.evict_inode_if(oldest, |inode| inode.pages.next(0).is_none());
        }
    }

    /// Gives one inode its turn.
    fn evict_inode(&self) {
        let Some(id) = self.clocks.inodes.lock().pop_front() else { return };
        self.evict_inode_if(id, |_| true);
    }

    /// An inode that is open, dirty or in use has other references, and stays.
    fn evict_inode_if(&self, id: u64, may_go: impl Fn(&Inode) -> bool) {
        let is_idle = |_: &u64, inode: &Arc<Inode>| {
            Arc::strong_count(inode) == 1 && !inode.referenced.swap(false, Relaxed) && may_go(inode)
        };
        if self.inodes.remove_if(&id, is_idle).is_none() && self.inodes.contains_key(&id) {
            self.clocks.keep_inode(id);
        }
    }
}
