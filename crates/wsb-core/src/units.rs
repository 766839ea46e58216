//! Blocks, pages and the addresses and masks that name them.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The unit of allocation and of checksums.
pub const BLOCK_BYTES: usize = 4096;
/// A page of a file and a slot of a device both have this many blocks, so a `u64` maps either.
pub(crate) const PAGE_BLOCKS: usize = 64;
pub(crate) const PAGE_BYTES: usize = PAGE_BLOCKS * BLOCK_BYTES;
pub(crate) const ALL_BLOCKS: u64 = u64::MAX;
pub(crate) const DEVICES_MAX: usize = 32;
pub(crate) const MIB: u64 = 1 << 20;

const _: () = assert!(cfg!(target_endian = "little"), "on-device structures are little-endian");

/// A block of a volume: the device number in the top byte, and the block number below.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(transparent)]
pub(crate) struct BlockAddress(pub u64);

impl BlockAddress {
    const DEVICE_SHIFT: u32 = 56;

    pub fn new(device: usize, block: u64) -> Self {
        Self((device as u64) << Self::DEVICE_SHIFT | block)
    }

    pub fn device(self) -> usize {
        (self.0 >> Self::DEVICE_SHIFT) as usize
    }

    pub fn block(self) -> u64 {
        self.0 & ((1 << Self::DEVICE_SHIFT) - 1)
    }

    /// The first block of its slot.
    pub fn slot(self) -> Self {
        Self(self.0 & !(PAGE_BLOCKS as u64 - 1))
    }

    pub fn plus(self, blocks: usize) -> Self {
        Self(self.0.wrapping_add(blocks as u64))
    }
}

/// Some blocks of one slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Extent {
    /// The address of the slot's first block.
    pub slot: BlockAddress,
    pub mask: u64,
}

impl Extent {
    pub fn blocks(self) -> impl Iterator<Item = BlockAddress> {
        bits(self.mask).map(move |block| self.slot.plus(block))
    }

    /// Joins neighbouring blocks that share a slot.
    pub fn gather(blocks: impl IntoIterator<Item = BlockAddress>) -> impl Iterator<Item = Self> {
        let of = |block: BlockAddress| Self {
            slot: block.slot(),
            mask: 1 << (block.0 % PAGE_BLOCKS as u64),
        };
        let mut singles = blocks.into_iter().map(of).peekable();
        std::iter::from_fn(move || {
            let mut extent = singles.next()?;
            while let Some(next) = singles.next_if(|next| next.slot == extent.slot) {
                extent.mask |= next.mask;
            }
            Some(extent)
        })
    }
}

/// The positions of the set bits, lowest first.
pub(crate) fn bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(position)
    })
}

pub(crate) fn has_bit(mask: u64, position: usize) -> bool {
    mask >> position & 1 != 0
}

/// The mask of a page's first `count` blocks.
pub(crate) fn first_blocks(count: usize) -> u64 {
    if count >= PAGE_BLOCKS { ALL_BLOCKS } else { (1 << count) - 1 }
}

/// The blocks of a page that share a byte with a range that is not empty.
pub(crate) fn blocks_touched(bytes: &Range<usize>) -> u64 {
    first_blocks(bytes.end.div_ceil(BLOCK_BYTES)) & !first_blocks(bytes.start / BLOCK_BYTES)
}

/// The blocks of a page that lie wholly inside a range.
pub(crate) fn blocks_inside(bytes: &Range<usize>) -> u64 {
    first_blocks(bytes.end / BLOCK_BYTES) & !first_blocks(bytes.start.div_ceil(BLOCK_BYTES))
}

/// The bytes of a page that a block covers.
pub(crate) fn block_range(block: usize) -> Range<usize> {
    block * BLOCK_BYTES..(block + 1) * BLOCK_BYTES
}

/// What two ranges share, which may be empty.
pub(crate) fn overlap(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    let start = one.start.max(other.start);
    start..one.end.min(other.end).max(start)
}

/// The same range, counted from `origin`.
pub(crate) fn relative(range: &Range<usize>, origin: usize) -> Range<usize> {
    range.start - origin..range.end - origin
}

pub(crate) fn page_start(page: u64) -> u64 {
    page * PAGE_BYTES as u64
}

/// The part of a file's byte range that falls in one page, counted from the page's start.
pub(crate) fn range_in_page(bytes: &Range<u64>, page: u64) -> Range<usize> {
    let clip = |offset: u64| offset.saturating_sub(page_start(page)).min(PAGE_BYTES as u64);
    clip(bytes.start) as usize..clip(bytes.end) as usize
}

/// The pages that a file's byte range touches.
pub(crate) fn pages_touched(bytes: &Range<u64>) -> Range<u64> {
    let first = bytes.start / PAGE_BYTES as u64;
    first..if bytes.is_empty() { first } else { bytes.end.div_ceil(PAGE_BYTES as u64) }
}

/// CRC32C, which guards every stored byte.
pub(crate) fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
