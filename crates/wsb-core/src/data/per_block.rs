//! An optional value for each block of a page, stored densely.

use crate::units::{bits, first_blocks, has_bit};

pub(super) struct PerBlock<T> {
    mask: u64,
    values: Vec<T>,
}

impl<T> Default for PerBlock<T> {
    fn default() -> Self {
        Self { mask: 0, values: Vec::new() }
    }
}

impl<T> PerBlock<T> {
    /// `values` has one element for each bit of `mask`, in order.
    pub fn new(mask: u64, values: Vec<T>) -> Self {
        assert_eq!(mask.count_ones() as usize, values.len());
        Self { mask, values }
    }

    /// The blocks that have a value.
    pub fn mask(&self) -> u64 {
        self.mask
    }

    pub fn get(&self, block: usize) -> Option<&T> {
        has_bit(self.mask, block).then(|| &self.values[self.rank(block)])
    }

    pub fn insert(&mut self, block: usize, value: T) -> Option<T> {
        let rank = self.rank(block);
        if has_bit(self.mask, block) {
            return Some(std::mem::replace(&mut self.values[rank], value));
        }
        self.mask |= 1 << block;
        self.values.insert(rank, value);
        None
    }

    pub fn remove(&mut self, block: usize) -> Option<T> {
        let value = has_bit(self.mask, block).then(|| self.values.remove(self.rank(block)));
        self.mask &= !(1 << block);
        value
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        bits(self.mask).zip(&self.values)
    }

    pub fn heap_bytes(&self) -> usize {
        self.values.capacity() * size_of::<T>()
    }

    fn rank(&self, block: usize) -> usize {
        (self.mask & first_blocks(block)).count_ones() as usize
    }
}
