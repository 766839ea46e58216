//! One node of the catalog's B+tree, as it is stored.
//!
//! A node is its level (0 for a leaf), an entry count, the offset of each entry and of their end,
//! and then the entries: a key followed by its value. Above the leaves each value is a [`NodeRef`]
//! and each key is the first key under that child.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::codec::Reader;
use super::key::{KeyRef, VALUE_BYTES_MAX};
use crate::memory::BlockBuffer;
use crate::units::{BLOCK_BYTES, BlockAddress};

pub(super) const NODE_BLOCKS_MAX: usize = 4;
/// The room for entries, each with its offset.
pub(super) const NODE_PAYLOAD_BYTES: usize =
    NODE_BLOCKS_MAX * BLOCK_BYTES - HEADER_BYTES - OFFSET_BYTES;
pub(super) const OFFSET_BYTES: usize = 2;
const HEADER_BYTES: usize = 4;
const LEVEL_MAX: usize = 16;

const _: () =
    assert!(KeyRef::FIXED_BYTES + 255 + VALUE_BYTES_MAX + OFFSET_BYTES <= NODE_PAYLOAD_BYTES);
const _: () = assert!(size_of::<NodeRef>() == 40);

/// Where a node is and what it must hash to. Its blocks need not be adjacent, so a checkpoint works
/// in any free space. The default, with no blocks, is the empty tree.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub(super) struct NodeRef {
    pub checksum: u32,
    pub block_count: u32,
    pub addresses: [BlockAddress; NODE_BLOCKS_MAX],
}

impl NodeRef {
    pub fn blocks(&self) -> &[BlockAddress] {
        &self.addresses[..NODE_BLOCKS_MAX.min(self.block_count as usize)]
    }

    pub fn is_empty_tree(&self) -> bool {
        self.block_count == 0
    }
}

/// A node whose structure has been validated.
pub(super) struct Node(Box<[u8]>);

impl Node {
    /// Appends a node to `output`, padded to whole blocks. `ends` says where each entry ends.
    pub fn encode(level: usize, entries: &[u8], ends: &[usize], output: &mut BlockBuffer) {
        let first = HEADER_BYTES + (ends.len() + 1) * OFFSET_BYTES;
        let offsets = [0].iter().chain(ends).map(|end| first + end);
        let table: Vec<u16> =
            [level, ends.len()].into_iter().chain(offsets).map(|it| it as u16).collect();
        output.extend(table.as_bytes());
        output.extend(entries);
        output.pad();
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut table = Reader(bytes);
        let mut number = || table.take::<u16>().map(usize::from);
        let (level, count, mut start) = (number()?, number()?, number()?);
        if level > LEVEL_MAX || count == 0 || start != HEADER_BYTES + (count + 1) * OFFSET_BYTES {
            return None;
        }
        let mut previous = None;
        for _ in 0..count {
            let end = number()?;
            let mut entry = Reader(bytes.get(start..end)?);
            let key = Some(KeyRef::decode(&mut entry)?);
            if key <= previous
                || (level > 0 && NodeRef::read_from_bytes(entry.0).ok()?.is_empty_tree())
            {
                return None;
            }
            (previous, start) = (key, end);
        }
        Some(Self(bytes[..start].into()))
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn level(&self) -> usize {
        self.number(0)
    }

    pub fn len(&self) -> usize {
        self.number(1)
    }

    pub fn entry(&self, position: usize) -> (KeyRef<'_>, &[u8]) {
        let mut entry = Reader(&self.0[self.number(position + 2)..self.number(position + 3)]);
        (KeyRef::decode(&mut entry).expect("`parse` checked every key"), entry.0)
    }

    pub fn key(&self, position: usize) -> KeyRef<'_> {
        self.entry(position).0
    }

    pub fn child(&self, position: usize) -> NodeRef {
        NodeRef::read_from_bytes(self.entry(position).1).expect("`parse` checked every child")
    }

    /// The position of `key`, or else where it would go.
    pub fn search(&self, key: KeyRef<'_>) -> Result<usize, usize> {
        let (mut low, mut high) = (0, self.len());
        while low < high {
            let middle = low.midpoint(high);
            match self.key(middle).cmp(&key) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Ok(middle),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        Err(low)
    }

    /// The position of the child under which `key` belongs.
    pub fn child_for(&self, key: KeyRef<'_>) -> usize {
        self.search(key).unwrap_or_else(|after| after.saturating_sub(1))
    }

    fn number(&self, position: usize) -> usize {
        u16::from_le_bytes([self.0[position * 2], self.0[position * 2 + 1]]).into()
    }
}
