//! Decides what a flush does with each block of a page: write it, fill it first, or make a patch.

use super::page::Page;
use super::page_map::PageMap;
use super::patch::Patch;
use crate::units::{ALL_BLOCKS, BLOCK_BYTES, bits, has_bit};

/// A block whose patch would have more ranges than this is filled instead.
const PATCH_RANGES_MAX: usize = 16;
/// This much data over a hole is not worth a block, and stays in the catalog.
const INLINE_BYTES_MAX: usize = 1024;
/// With this many blocks to read, one read of the whole page is cheaper.
const DENSE_READS: u32 = 16;
/// With this many blocks to write, the rest is worth reading to make the page one run.
const DENSE_BLOCKS: u32 = 48;

/// When stage 1 may read. It always does when a block cannot be a patch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fill {
    Never,
    Always,
}

#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub fill: Fill,
    /// Even whole blocks become patches, so that one write to the log makes them durable.
    pub log_only: bool,
    /// What is written stays in the read cache. Bulk writes must not push the hot set out.
    pub keep_clean: bool,
    pub origin: Origin,
}

/// On whose behalf a flush runs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    Caller,
    Background,
    Migration,
    /// Migration out of slots that are to become free.
    Emptying,
}

impl Policy {
    /// A writer submits the pages that it filled.
    pub const STREAM: Self =
        Self { fill: Fill::Never, log_only: false, keep_clean: false, origin: Origin::Caller };
    /// The same in a file of modest size, which is likely to be read soon.
    pub const SHORT_STREAM: Self = Self { keep_clean: true, ..Self::STREAM };
    /// A writer found the dirty budget spent.
    pub const WRITER: Self = Self::STREAM;
    /// The background keeps ahead of the writers.
    pub const PRESSURE: Self =
        Self { fill: Fill::Always, origin: Origin::Background, ..Self::STREAM };
    /// Somebody waits for a commit.
    pub const COMMIT: Self = Self { keep_clean: true, ..Self::STREAM };
    /// The same, with little dirty data.
    pub const SMALL_COMMIT: Self = Self { log_only: true, ..Self::COMMIT };
    /// There is time to leave no patches behind.
    pub const TIDY: Self = Self { keep_clean: true, ..Self::PRESSURE };
    pub const MOVE: Self = Self { origin: Origin::Migration, ..Self::PRESSURE };
    pub const EMPTY: Self = Self { origin: Origin::Emptying, ..Self::PRESSURE };
}

#[derive(Clone, Copy, Default)]
pub(super) struct Plan {
    /// Blocks that stage 2 writes.
    pub write: u64,
    /// Those of them that stage 1 reads first.
    pub read: u64,
    /// Dirty blocks that become patches.
    pub patch: u64,
}

/// What the planner must know apart from the page.
#[derive(Clone, Copy)]
pub(super) struct Circumstances {
    pub policy: Policy,
    /// How much of the page lies inside the file. The rest is known to be zeros.
    pub file_bytes: usize,
    /// Mapped blocks to write again though they have not changed.
    pub moves: u64,
    pub may_patch: bool,
    pub fill_whole_pages: bool,
}

/// Whether a map has patches other than those that are meant to stay in the catalog.
pub(super) fn is_worth_merging(map: &PageMap) -> bool {
    let is_large =
        |patch: &Patch| patch.ranges().map(|range| range.len()).sum::<usize>() > INLINE_BYTES_MAX;
    map.patched() & map.mapped() != 0
        || bits(map.patched()).filter_map(|block| map.patch(block)).any(is_large)
}

/// Plans the flush of a page that has no flush in flight, and has its map unless it is full.
pub(super) fn plan(page: &Page, circumstances: Circumstances) -> Plan {
    let Circumstances { policy, file_bytes, moves, may_patch, fill_whole_pages } = circumstances;
    let Some(map) = &page.map else { return Plan { write: ALL_BLOCKS, ..Plan::default() } };
    let dirty = page.dirty();
    let whole = page.scrap.as_ref().map_or(0, |scrap| scrap.segments.whole_blocks());
    let changed =
        if policy.fill == Fill::Never && !fill_whole_pages { dirty } else { dirty | map.patched() };
    let unread = map.mapped() & !page.cached();

    let (mut needs_read, mut tiny, mut crowded) = (0u64, 0, 0);
    for block in bits(changed & !whole) {
        let known = page.known_ranges(block);
        let inside_file = 0..file_bytes.saturating_sub(block * BLOCK_BYTES).min(BLOCK_BYTES);
        needs_read |= u64::from(has_bit(unread, block) && !known.covers(&inside_file)) << block;
        tiny |= u64::from(!has_bit(map.mapped(), block) && known.valid_bytes() <= INLINE_BYTES_MAX)
            << block;
        crowded |= u64::from(known.count() > PATCH_RANGES_MAX) << block;
    }

    let is_dense = needs_read.count_ones() >= DENSE_READS || changed.count_ones() >= DENSE_BLOCKS;
    let (candidates, patchable) = match policy.fill {
        _ if fill_whole_pages => (changed | map.mapped(), 0),
        _ if policy.log_only => (dirty, dirty),
        Fill::Always if is_dense => (changed | map.mapped(), tiny),
        Fill::Always => (changed | moves & map.mapped(), tiny),
        Fill::Never => (dirty, tiny | needs_read),
    };
    let patchable = patchable & !crowded & if may_patch { ALL_BLOCKS } else { !dirty };
    let write = candidates & !patchable;
    Plan { write, read: write & (needs_read | unread & !changed), patch: patchable & dirty }
}
