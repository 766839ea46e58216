//! A scrap page: the newest bytes of one page of a file, held without reading what they replace.

use std::ops::Range;
use std::sync::Arc;

use super::patch::Patch;
use super::segments::Segments;
use crate::memory::{Frames, Landing, Pool};
use crate::units::{BLOCK_BYTES, PAGE_BYTES, block_range, blocks_inside, blocks_touched, relative};

pub(super) struct Scrap {
    /// The valid bytes. A block has a frame exactly if a segment touches it.
    pub segments: Segments,
    pub frames: Frames,
}

impl Scrap {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { segments: Segments::default(), frames: Frames::new(pool) }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let range = offset..offset + bytes.len();
        self.frames.ensure(blocks_touched(&range));
        self.frames.write(offset, bytes);
        self.segments.insert(range);
    }

    pub fn is_full(&self) -> bool {
        self.segments.iter().next() == Some(0..PAGE_BYTES)
    }

    /// Whether a write reaches the page's start or end for the first time, as a stream does.
    pub fn is_extended_by(&self, range: Range<usize>) -> bool {
        (range.start == 0 || range.end == PAGE_BYTES) && !self.segments.covers(&range)
    }

    /// Copies the valid bytes onto `target`, which holds the page from `offset` on.
    pub fn overlay(&self, offset: usize, target: &mut [u8]) {
        for part in self.segments.within(&(offset..offset + target.len())) {
            self.frames.read(part.start, &mut target[relative(&part, offset)], Landing::Cache);
        }
    }

    /// Forgets a range of whole blocks.
    pub fn discard(&mut self, blocks: &Range<usize>) {
        self.segments.remove(blocks);
        self.frames.release(blocks_inside(blocks));
    }

    /// Makes a block wholly valid, taking its missing bytes from `base`, or else zeros and `patch`.
    pub fn complete(&mut self, block: usize, base: Option<&[u8]>, patch: Option<&Patch>) {
        self.frames.ensure(1 << block);
        let (range, frame) = (block_range(block), self.frames.block_mut(block));
        for gap in self.segments.gaps(&range).map(|gap| relative(&gap, range.start)) {
            match base {
                Some(base) => frame[gap.clone()].copy_from_slice(&base[gap]),
                None => Patch::over_zeros(patch, gap.start, &mut frame[gap]),
            }
        }
        self.segments.insert(range);
    }

    /// The valid ranges of a block, counted from its start.
    pub fn ranges_in(&self, block: usize) -> Segments {
        self.segments
            .within(&block_range(block))
            .map(|part| relative(&part, block * BLOCK_BYTES))
            .collect()
    }

    /// A block's bytes as a patch, on top of the one that it has.
    pub fn to_patch(&self, block: usize, older: Option<&Patch>) -> Patch {
        let mut ranges = self.ranges_in(block);
        let Some(older) = older else { return Patch::new(&ranges, self.frames.block(block)) };
        older.ranges().for_each(|range| ranges.insert(range));
        let mut image = [0; BLOCK_BYTES];
        older.overlay(0, &mut image);
        self.overlay(block * BLOCK_BYTES, &mut image);
        Patch::new(&ranges, &image)
    }
}
