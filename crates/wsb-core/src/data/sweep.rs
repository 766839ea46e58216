//! A sweep goes through stored page maps in key order, and has the blocks that are out of place
//! written again. That is an ordinary flush of a page without scraps, so it changes no byte and no
//! time, and a crash finds the page's old map or its new one.

use std::ops::Range;
use std::sync::Arc;

use super::Engine;
use super::flush::{Flusher, JOB_BLOCKS, SMALL_BLOCKS};
use super::hints::{Hint, Reason, is_scattered};
use super::page_map::{PAGES_MAX, PageMap, StoredPages, page_keys};
use super::plan::{Policy, is_worth_merging};
use crate::error::Result;
use crate::store::{Key, Kind, SlotSet};
use crate::units::{ALL_BLOCKS, BlockAddress, PAGE_BLOCKS};

/// A step looks at no more maps and files than this.
const VISITS_PER_STEP: usize = 1024;
/// Moved pages stay in memory until they are logged, which costs a flush of the devices.
const UNRECORDED_PAGES_MAX: usize = 256;

pub(super) enum Goal {
    Hinted(Reason, Hint),
    EmptySlots(Arc<SlotSet>),
}

pub(super) struct Sweep {
    pub goal: Goal,
    /// The files that are left, the pages of each, and the next page of the first file.
    inodes: Range<u64>,
    pages: Range<u64>,
    next_page: u64,
    unrecorded: Vec<(u64, u64)>,
}

impl Sweep {
    pub fn is_done(&self) -> bool {
        self.inodes.is_empty()
    }

    fn skip_to(&mut self, inode: u64) {
        (self.inodes.start, self.next_page) = (inode, self.pages.start);
    }
}

impl Engine {
    pub(super) fn begin_sweep(&self, goal: Goal) -> Sweep {
        let (inodes, pages) = match goal {
            Goal::Hinted(_, hint) => (hint.inodes(), hint.pages()),
            // Or the pass would follow a writer for ever.
            Goal::EmptySlots(_) => (1..self.store.issued_inodes(), 0..PAGES_MAX),
        };
        Sweep { goal, inodes, next_page: pages.start, pages, unrecorded: Vec::new() }
    }

    /// Moves about one job's worth of blocks, and returns how many.
    pub(super) fn continue_sweep(&self, sweep: &mut Sweep) -> Result<usize> {
        let is_emptying = matches!(sweep.goal, Goal::EmptySlots(_));
        let mut flusher =
            Flusher::new(self, if is_emptying { Policy::EMPTY } else { Policy::MOVE });
        let (catalog, mut visits, mut hints) = (&self.store.catalog, 0, Vec::new());
        'files: while !sweep.is_done() && visits < VISITS_PER_STEP {
            visits += 1;
            let (id, pages) = (sweep.inodes.start, sweep.next_page..sweep.pages.end);
            // What is damaged stays where it is.
            let rest =
                page_keys(id, pages.clone()).start..Key::new(sweep.inodes.end, Kind::Inode, 0);
            let next = catalog.scan(rest).flatten().next();
            let next_id = next.map_or(sweep.inodes.end, |(key, _)| key.inode);
            if next_id != id {
                sweep.skip_to(next_id);
                continue;
            }
            for (index, stored) in StoredPages::new(catalog, id, pages).flatten() {
                if self.misplaced(&sweep.goal, &stored) != 0
                    && let Ok(inode) = self.inode(id)
                {
                    flusher.add_misplaced(&inode, index, |map| self.misplaced(&sweep.goal, map))?;
                    sweep.unrecorded.push((id, index));
                    // Emptying may scatter a page. Once it is whole again its slot is full, so
                    // the two cannot take turns for ever.
                    if is_emptying && stored.mapped() == ALL_BLOCKS {
                        hints.push(Hint::new(Reason::Scattered, id, index));
                    }
                }
                (sweep.next_page, visits) = (index + 1, visits + 1);
                if flusher.moved_blocks >= JOB_BLOCKS || visits >= VISITS_PER_STEP {
                    break 'files;
                }
            }
            sweep.skip_to(id + 1);
        }
        flusher.submit()?;
        self.counters.migrated_blocks.add(flusher.moved_blocks);
        self.add_hints(hints)?;
        if sweep.is_done() || sweep.unrecorded.len() >= UNRECORDED_PAGES_MAX || self.is_heap_short()
        {
            self.record_moves(sweep)?;
        }
        self.trim();
        Ok(flusher.moved_blocks)
    }

    /// Logs the new maps, which releases the old blocks.
    pub(super) fn record_moves(&self, sweep: &mut Sweep) -> Result<()> {
        let moved = std::mem::take(&mut sweep.unrecorded);
        let files = moved.chunk_by(|one, next| one.0 == next.0).filter_map(|pages| {
            let indexes: Vec<_> = pages.iter().map(|(_, index)| *index).collect();
            Some((self.resident_inode(pages[0].0)?, indexes))
        });
        let files: Vec<_> = files.collect();
        // With every write finished first, one flush of the devices covers them all.
        for (inode, pages) in &files {
            pages.iter().try_for_each(|index| self.wait_for_flush(inode, *index))?;
        }
        files.iter().try_for_each(|(inode, pages)| self.record(inode, pages, 0, false))
    }

    /// The blocks of a page that a sweep wants written again.
    fn misplaced(&self, goal: &Goal, map: &PageMap) -> u64 {
        let blocks_where = |is_misplaced: &dyn Fn(BlockAddress) -> bool| {
            let found = map.blocks().filter(|(_, stored)| is_misplaced(stored.address));
            found.fold(0u64, |mask, (block, _)| mask | 1 << block)
        };
        match goal {
            Goal::Hinted(Reason::Patched, _) if is_worth_merging(map) => map.patched(),
            Goal::Hinted(Reason::Scattered, _) if is_scattered(map) => map.mapped(),
            Goal::Hinted(Reason::OnFastDevice, _) => {
                blocks_where(&|address| Some(address.device()) == self.store.fast_device)
            }
            Goal::Hinted(..) => 0,
            // Its slot has been emptied, and filled again.
            Goal::EmptySlots(_) if fills_one_slot(map) => 0,
            Goal::EmptySlots(slots) => {
                let inside = blocks_where(&|address| slots.contains(&address.slot()));
                // Where much of a page must move, all of it does, and becomes one run.
                if inside.count_ones() >= SMALL_BLOCKS { map.mapped() } else { inside }
            }
        }
    }
}

fn fills_one_slot(map: &PageMap) -> bool {
    let slot_of = |block| map.block(block).map(|stored| stored.address.slot());
    map.mapped() == ALL_BLOCKS && (1..PAGE_BLOCKS).all(|block| slot_of(block) == slot_of(0))
}
