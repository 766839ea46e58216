//! One page of a file in memory. All its state is here, under its own lock.
//!
//! From newest to oldest, a byte is in the scrap page, in the frozen scrap page that is being
//! flushed, or in the map. The cache holds blocks as the map gives them, patches included.

use std::ops::Range;
use std::sync::Arc;

use super::page_map::PageMap;
use super::patch::Patch;
use super::scrap::Scrap;
use super::segments::Segments;
use super::stream::Streamed;
use crate::memory::{Frames, Landing};
use crate::sxarray::NODE_BYTES;
use crate::sync::Mutex;
use crate::units::{BLOCK_BYTES, bits, block_range, blocks_touched, has_bit, overlap, relative};

pub(super) type SharedPage = Arc<Mutex<Page>>;

#[derive(Default)]
pub(super) struct Page {
    pub index: u64,
    pub life: Life,
    pub scrap: Option<Box<Scrap>>,
    /// At most one flush of a page is in flight, which keeps its versions in order.
    pub flushing: Option<Flushing>,
    /// `None` until it is needed, so that a write never reads the catalog.
    pub map: Option<Box<PageMap>>,
    pub cache: Option<Box<Frames>>,
    /// The blocks that are paid for.
    pub held: u64,
    /// The blocks that the catalog says are paid for. Without a map, only those known to be.
    pub stored_held: u64,
    /// Changes whenever a block may have moved, so a read that overlaps it proves no damage.
    pub version: u32,
    /// Where the last read ended, which is how streams are recognised.
    pub read_end: u32,
    /// How many reads in sequence led there.
    pub reads_in_sequence: u8,
    /// If the page was read ahead and no reader has come yet, how far ahead its stream was.
    pub pages_ahead: u16,
    /// The lane in which it is being read ahead.
    pub read_lane: Option<u8>,
    pub streamed: Streamed,
    /// It is in its inode's list of changed pages, and so cannot be evicted.
    pub listed: bool,
    pub in_clock: bool,
    pub referenced: bool,
    pub awaits_merge: bool,
    /// It had no neighbour at birth, so it may have an SXArray node to itself.
    pub is_isolated: bool,
    /// What the volume's memory accounts have for this page.
    pub counted: Footprint,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Life {
    /// In the SXArray, but not yet locked by anyone.
    #[default]
    New,
    Live,
    /// Out of the SXArray. Whoever locks it must look the page up again.
    Retired,
}

pub(super) struct Flushing {
    pub scrap: Arc<Scrap>,
    /// Whoever holds this lane can finish the flush.
    pub lane: usize,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    pub heap_bytes: usize,
    pub cached_frames: usize,
}

impl Page {
    pub fn footprint(&self) -> Footprint {
        // The page, its `Arc` and allocator headers, and a share of an SXArray node.
        const FIXED_BYTES: usize = size_of::<Page>() + 96;
        let scraps: usize =
            self.scraps().map(|scrap| size_of::<Scrap>() + scrap.segments.heap_bytes()).sum();
        let map = self.map.as_ref().map_or(0, |map| map.heap_bytes());
        let cache = self.cache.as_ref().map_or(0, |_| size_of::<Frames>());
        Footprint {
            heap_bytes: FIXED_BYTES
                + usize::from(self.is_isolated) * NODE_BYTES
                + scraps
                + map
                + cache,
            cached_frames: self.cached().count_ones() as usize,
        }
    }

    pub fn note_read(&mut self, end: usize, reads_before: u8) {
        (self.read_end, self.reads_in_sequence) = (end as u32, reads_before.saturating_add(1));
    }

    /// The frozen and the current scrap page, oldest first.
    pub fn scraps(&self) -> impl Iterator<Item = &Scrap> {
        self.flushing
            .as_ref()
            .map(|flushing| &*flushing.scrap)
            .into_iter()
            .chain(self.scrap.as_deref())
    }

    /// The blocks that the current scrap page touches.
    pub fn dirty(&self) -> u64 {
        self.scrap.as_ref().map_or(0, |scrap| scrap.frames.mask())
    }

    pub fn cached(&self) -> u64 {
        self.cache.as_ref().map_or(0, |cache| cache.mask())
    }

    /// The stored blocks that are neither cached nor wholly replaced by scraps.
    pub fn unread(&self) -> u64 {
        let replaced = self.scraps().fold(0, |mask, scrap| mask | scrap.segments.whole_blocks());
        self.map.as_ref().map_or(0, |map| map.mapped()) & !self.cached() & !replaced
    }

    pub fn with_data(&self) -> u64 {
        self.dirty_or_frozen() | self.map.as_ref().map_or(0, |map| map.with_data())
    }

    pub fn dirty_or_frozen(&self) -> u64 {
        self.scraps().fold(0, |mask, scrap| mask | scrap.frames.mask())
    }

    /// The catalog has everything that the page knows.
    pub fn is_clean(&self) -> bool {
        self.scraps().next().is_none() && self.map.as_ref().is_none_or(|map| map.is_recorded())
    }

    pub fn loaded_map(&mut self) -> &mut PageMap {
        self.map.as_mut().expect("the page was locked with its map")
    }

    pub fn scraps_cover(&self, range: &Range<usize>) -> bool {
        self.scraps().any(|scrap| scrap.segments.covers(range))
    }

    /// The ranges of a block that scraps and its patch supply, counted from the block's start.
    pub fn known_ranges(&self, block: usize) -> Segments {
        let whole = block_range(block);
        let scraps = self.scraps().flat_map(|scrap| scrap.segments.within(&whole));
        let patch =
            self.map.as_ref().and_then(|map| map.patch(block)).into_iter().flat_map(Patch::ranges);
        scraps.map(|part| relative(&part, whole.start)).chain(patch).collect()
    }

    /// The blocks that must be read from a device before [`Page::copy_out`] can serve `range`.
    pub fn missing(&self, range: &Range<usize>) -> u64 {
        let uncached = blocks_touched(range) & !self.cached();
        let Some(map) = self.map.as_ref().filter(|_| uncached != 0) else { return 0 };
        let uncached = uncached & map.mapped();
        let overlaid = self.dirty_or_frozen() | map.patched();
        let is_covered = |block: &usize| {
            let wanted = overlap(range, &block_range(*block));
            self.known_ranges(*block).covers(&relative(&wanted, block * BLOCK_BYTES))
        };
        bits(uncached & overlaid)
            .filter(is_covered)
            .fold(uncached, |mask, block| mask & !(1 << block))
    }

    /// Copies the page's bytes from `offset` on. None of them is [missing](Page::missing).
    pub fn copy_out(&self, offset: usize, target: &mut [u8], landing: Landing) {
        let range = offset..offset + target.len();
        let wanted = blocks_touched(&range);
        match (&self.cache, &self.map) {
            _ if self.scraps_cover(&range) => {}
            (Some(cache), _) if wanted & !cache.mask() == 0 => cache.read(offset, target, landing),
            (cache, map) => {
                for block in bits(wanted) {
                    let part = overlap(&range, &block_range(block));
                    let target = &mut target[relative(&part, offset)];
                    match cache.as_ref().filter(|cache| has_bit(cache.mask(), block)) {
                        Some(cache) => cache.read(part.start, target, Landing::Cache),
                        None => {
                            let patch = map.as_ref().and_then(|map| map.patch(block));
                            Patch::over_zeros(patch, part.start % BLOCK_BYTES, target);
                        }
                    }
                }
            }
        }
        self.scraps().for_each(|scrap| scrap.overlay(offset, target));
    }
}
