//! A sparse data zone: the frames that back some blocks of one page.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::copy::{Landing, copy};
use super::pool::{Frame, Pool, SLAB_FRAMES};
use crate::units::{ALL_BLOCKS, BLOCK_BYTES, PAGE_BLOCKS, bits, block_range, blocks_touched};

/// Owns its frames, as a `Vec` owns its heap memory. A new frame holds stale bytes.
pub(crate) struct Frames {
    mask: u64,
    pool: Arc<Pool>,
    frames: [Frame; PAGE_BLOCKS],
}

impl Frames {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { mask: 0, pool: Arc::clone(pool), frames: [0; PAGE_BLOCKS] }
    }

    /// A frame for every block, side by side in memory, if the pool has that.
    pub fn contiguous(pool: &Arc<Pool>) -> Option<Self> {
        let mut zone = Self::new(pool);
        zone.mask = pool.allocate_zone(&mut zone.frames).then_some(ALL_BLOCKS)?;
        Some(zone)
    }

    /// The blocks that have a frame.
    pub fn mask(&self) -> u64 {
        self.mask
    }

    /// Gives a frame to each block of `mask` that has none.
    pub fn ensure(&mut self, mask: u64) {
        if mask & !self.mask != 0 {
            self.pool.allocate(&mut self.frames, mask & !self.mask);
            self.mask |= mask;
        }
    }

    pub fn release(&mut self, mask: u64) {
        if mask & self.mask != 0 {
            self.pool.release(&self.frames, mask & self.mask);
            self.mask &= !mask;
        }
    }

    /// Moves the frames that `source` has in `mask` here, in place of any that were here.
    pub fn take_from(&mut self, source: &mut Self, mask: u64) {
        assert!(Arc::ptr_eq(&self.pool, &source.pool));
        let mask = mask & source.mask;
        self.release(mask);
        bits(mask).for_each(|block| self.frames[block] = source.frames[block]);
        self.mask |= mask;
        source.mask &= !mask;
    }

    pub fn block(&self, block: usize) -> &[u8] {
        let (start, len) = self.first_run(&block_range(block));
        // SAFETY: the run lies in frames that `self` owns, and the borrow of `self` covers it.
        unsafe { slice::from_raw_parts(start, len) }
    }

    pub fn block_mut(&mut self, block: usize) -> &mut [u8] {
        let (start, len) = self.first_run(&block_range(block));
        // SAFETY: as in `block`, and the borrow of `self` is exclusive.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// Every block that has a frame, in order.
    pub fn blocks_mut(&mut self) -> impl Iterator<Item = (usize, &mut [u8])> {
        bits(self.mask).map(|block| {
            let start = self.pool.address(self.frames[block]);
            // SAFETY: the borrow of `self` is exclusive, and no two blocks share a frame.
            (block, unsafe { slice::from_raw_parts_mut(start, BLOCK_BYTES) })
        })
    }

    /// Copies the page's bytes from `offset` on into `target`.
    pub fn read(&self, mut offset: usize, mut target: &mut [u8], landing: Landing) {
        while !target.is_empty() {
            let (start, len) = self.first_run(&(offset..offset + target.len()));
            let (head, rest) = target.split_at_mut(len);
            // SAFETY: as in `block`.
            copy(unsafe { slice::from_raw_parts(start, len) }, head, landing);
            (offset, target) = (offset + len, rest);
        }
    }

    /// Copies `source` into the page at `offset`.
    pub fn write(&mut self, mut offset: usize, mut source: &[u8]) {
        while !source.is_empty() {
            let (start, len) = self.first_run(&(offset..offset + source.len()));
            let (head, rest) = source.split_at(len);
            // SAFETY: as in `block_mut`.
            unsafe { slice::from_raw_parts_mut(start, len) }.copy_from_slice(head);
            (offset, source) = (offset + len, rest);
        }
    }

    /// The address and length of as much of the start of `bytes` as is contiguous in memory.
    fn first_run(&self, bytes: &Range<usize>) -> (*mut u8, usize) {
        assert!(blocks_touched(bytes) & !self.mask == 0, "a block has no frame");
        let first = bytes.start / BLOCK_BYTES;
        let mut next = first + 1;
        while next * BLOCK_BYTES < bytes.end
            && self.frames[next] == self.frames[next - 1] + 1
            && !self.frames[next].is_multiple_of(SLAB_FRAMES)
        {
            next += 1;
        }
        let start = self.pool.address(self.frames[first]).wrapping_add(bytes.start % BLOCK_BYTES);
        (start, bytes.end.min(next * BLOCK_BYTES) - bytes.start)
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        self.release(self.mask);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::PAGE_BYTES;

    #[test]
    fn interleaved_owners_keep_their_own_bytes_and_frames_are_reused() {
        let pool = Arc::new(Pool::new(128));
        let (mut one, mut other) = (Frames::new(&pool), Frames::new(&pool));
        for block in 0..PAGE_BLOCKS {
            one.ensure(1 << block);
            other.ensure(1 << block);
        }
        let pattern: Vec<u8> = (0..PAGE_BYTES).map(|at| (at % 251) as u8).collect();
        one.write(0, &pattern);
        other.write(0, &vec![7; PAGE_BYTES]);
        let mut copy = vec![0; 20_000];
        one.read(4000, &mut copy, Landing::Cache);
        assert_eq!(copy, pattern[4000..24_000]);

        drop(other);
        let mut third = Frames::new(&pool);
        third.ensure(ALL_BLOCKS);
        assert_eq!((pool.taken(), pool.resident()), (128, 128));
    }
}
