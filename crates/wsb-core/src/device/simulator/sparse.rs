//! A sparse, copy-on-write array of bytes: the contents of a simulated device.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(super) const BLOCK_BYTES: usize = 4096;
const GROUP_BLOCKS: u64 = 64;

pub(super) type Block = [u8; BLOCK_BYTES];
/// `None` is a block of zeros, and no stored block is all zeros.
pub(super) type SharedBlock = Option<Arc<Block>>;
type Group = [SharedBlock; GROUP_BLOCKS as usize];

pub(super) static ZEROS: Block = [0; BLOCK_BYTES];

/// Unbounded bytes that start as zeros. Zeros take no memory, and a clone shares every block.
#[derive(Clone, Default)]
pub struct SparseBytes {
    groups: Arc<BTreeMap<u64, Arc<Group>>>,
}

impl SparseBytes {
    /// The 4 KiB block with this number.
    pub fn block(&self, number: u64) -> &[u8; BLOCK_BYTES] {
        let group = self.groups.get(&(number / GROUP_BLOCKS));
        group.and_then(|group| group[(number % GROUP_BLOCKS) as usize].as_deref()).unwrap_or(&ZEROS)
    }

    /// The blocks that are not all zeros, by ascending number.
    pub fn blocks(&self) -> impl Iterator<Item = (u64, &[u8; BLOCK_BYTES])> {
        self.groups.iter().flat_map(|(index, group)| {
            let numbered = (index * GROUP_BLOCKS..).zip(group.iter());
            numbered.filter_map(|(number, block)| Some((number, block.as_deref()?)))
        })
    }

    /// Fills `buffer` from `offset`.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) {
        for (number, inside, outside) in pieces(offset, buffer.len()) {
            buffer[outside].copy_from_slice(&self.block(number)[inside]);
        }
    }

    /// Stores `bytes` at `offset`.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) {
        for (number, inside, outside) in pieces(offset, bytes.len()) {
            if inside.len() == BLOCK_BYTES {
                self.set(number, share(&bytes[outside]));
            } else {
                let mut block = *self.block(number);
                block[inside].copy_from_slice(&bytes[outside]);
                self.set(number, share(&block));
            }
        }
    }

    /// Zeroes `range`, in time that does not depend on its length.
    pub fn zero(&mut self, range: Range<u64>) {
        for (number, _) in self.clone().blocks() {
            let start = range.start.max(number * BLOCK_BYTES as u64);
            let end = range.end.min((number + 1) * BLOCK_BYTES as u64);
            if start < end {
                self.write(start, &ZEROS[..(end - start) as usize]);
            }
        }
    }

    pub(super) fn set(&mut self, number: u64, block: SharedBlock) {
        let index = number / GROUP_BLOCKS;
        if block.is_some() || self.groups.contains_key(&index) {
            let group = Arc::make_mut(&mut self.groups).entry(index);
            let group = group.or_insert_with(|| Arc::new([const { None }; GROUP_BLOCKS as usize]));
            Arc::make_mut(group)[(number % GROUP_BLOCKS) as usize] = block;
        }
    }
}

impl PartialEq for SparseBytes {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.groups, &other.groups) || self.blocks().eq(other.blocks())
    }
}

/// Copies one block's worth of bytes to the heap, unless they are zeros.
pub(super) fn share(bytes: &[u8]) -> SharedBlock {
    (bytes != ZEROS).then(|| Arc::<[u8]>::from(bytes).try_into().expect("one whole block"))
}

/// Cuts a request at block boundaries, into (block, range in the block, range in the request).
fn pieces(offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let position = offset + done as u64;
        let start = (position % BLOCK_BYTES as u64) as usize;
        let taken = (BLOCK_BYTES - start).min(len - done);
        done += taken;
        let number = position / BLOCK_BYTES as u64;
        (taken > 0).then_some((number, start..start + taken, done - taken..done))
    })
}
