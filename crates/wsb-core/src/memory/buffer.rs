//! A growable byte buffer that is aligned for `O_DIRECT`.

use std::ops::{Deref, DerefMut};

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::units::BLOCK_BYTES;

#[derive(Clone, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(4096))]
struct Block([u8; BLOCK_BYTES]);

#[derive(Default)]
pub(crate) struct BlockBuffer {
    blocks: Vec<Block>,
    len: usize,
}

impl BlockBuffer {
    pub fn zeroed(blocks: usize) -> Self {
        Self { blocks: vec![Block::new_zeroed(); blocks], len: blocks * BLOCK_BYTES }
    }

    /// Changes the length. New bytes keep whatever an earlier use left in them.
    pub fn set_len(&mut self, len: usize) {
        let blocks = len.div_ceil(BLOCK_BYTES);
        if blocks > self.blocks.len() {
            self.blocks.resize(blocks, Block::new_zeroed());
        }
        self.len = len;
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        let start = self.len;
        self.set_len(start + bytes.len());
        self[start..].copy_from_slice(bytes);
    }

    /// Appends zeros up to the next block boundary.
    pub fn pad(&mut self) {
        let start = self.len;
        self.set_len(start.next_multiple_of(BLOCK_BYTES));
        self[start..].fill(0);
    }
}

impl Deref for BlockBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.blocks.as_bytes()[..self.len]
    }
}

impl DerefMut for BlockBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.blocks.as_mut_bytes()[..self.len]
    }
}
