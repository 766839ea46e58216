//! The bytes of one modelled file. Clones are cheap, so every version can be kept.

use std::fmt;
use std::ops::Range;

use wsb_core::simulator::SparseBytes;

use super::{BLOCK, PAGE};

/// Everything past `len` is zero.
#[derive(Clone, Default, PartialEq)]
pub struct Content {
    pub len: u64,
    bytes: SparseBytes,
}

impl Content {
    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.bytes.write(offset, bytes);
            self.len = self.len.max(offset + bytes.len() as u64);
        }
    }

    pub fn read(&self, offset: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len.min(self.len.saturating_sub(offset)) as usize];
        self.bytes.read(offset, &mut bytes);
        bytes
    }

    pub fn zero(&mut self, range: Range<u64>) {
        self.bytes.zero(range);
    }

    pub fn set_len(&mut self, len: u64) {
        if len < self.len {
            self.zero(len..self.len);
        }
        self.len = len;
    }

    /// The offset of the first byte from `offset` on that is not zero.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        let blocks = self.bytes.blocks().skip_while(|(number, _)| *number < offset / BLOCK);
        let mut bytes = blocks.flat_map(|(number, block)| (number * BLOCK..).zip(block));
        bytes
            .find(|&(position, &byte)| position >= offset && byte != 0)
            .map(|(position, _)| position)
    }

    /// How many blocks hold anything but zeros.
    pub fn data_blocks(&self) -> u64 {
        self.bytes.blocks().count() as u64
    }

    pub fn same_page(&self, other: &Content, page: u64) -> bool {
        (page * PAGE / BLOCK..(page + 1) * PAGE / BLOCK).all(|number| {
            let (ours, theirs) = (self.bytes.block(number), other.bytes.block(number));
            std::ptr::eq(ours, theirs) || ours == theirs
        })
    }

    /// From the first byte that differs to the last.
    pub fn difference(&self, other: &Content) -> Option<Range<u64>> {
        let numbers = self.bytes.blocks().chain(other.bytes.blocks()).map(|(number, _)| number);
        let positions = numbers.flat_map(|number| {
            let pairs = self.bytes.block(number).iter().zip(other.bytes.block(number));
            (number * BLOCK..).zip(pairs).filter(|(_, (ours, theirs))| ours != theirs)
        });
        let ranges = positions.map(|(position, _)| position..position + 1);
        ranges.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bytes", self.len)
    }
}
