//! The catalog's keys. They sort by inode, so a small file's record and data share a leaf.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use super::codec::Reader;

pub(crate) type Value = Arc<[u8]>;

/// The largest value. With the largest key, it fits in one node.
pub(crate) const VALUE_BYTES_MAX: usize = 12 * 1024;
const KIND_SHIFT: u32 = 56;
pub(crate) const INDEX_MAX: u64 = (1 << KIND_SHIFT) - 1;

/// What a key's value is. The first two and the last belong to inode 0, the volume itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The free map of a group, by device and group number.
    FreeMap,
    /// Marks an inode, by number, that recovery must delete or finish truncating.
    Cleanup,
    Inode,
    /// A directory entry by name.
    Entry,
    /// A directory entry by readdir cookie.
    Listing,
    /// A chunk, by number, of an extended attribute, by name.
    Xattr,
    /// A symbolic link's target.
    Target,
    /// A page's map entry or one of its patches.
    Page,
    /// Says that some pages may be worth migrating.
    Hint,
}

#[derive(Clone, Debug)]
pub(crate) struct Key {
    pub inode: u64,
    /// The kind in the top byte, and an index below it.
    slot: u64,
    pub name: Box<[u8]>,
}

/// A key that borrows its name. It sorts as [`Key`] does.
#[derive(Clone, Copy)]
pub(super) struct KeyRef<'a> {
    inode: u64,
    slot: u64,
    name: &'a [u8],
}

impl Ord for KeyRef<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        // Most keys have no name, and `memcmp` is slow on an empty slice's dangling pointer.
        let by_name = || match (self.name, other.name) {
            ([], _) | (_, []) => self.name.len().cmp(&other.name.len()),
            (one, other) => one.cmp(other),
        };
        (self.inode, self.slot).cmp(&(other.inode, other.slot)).then_with(by_name)
    }
}

impl Ord for Key {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.borrowed().cmp(&other.borrowed())
    }
}

macro_rules! compare_by_ord {
    ($($key:ty),*) => {$(
        impl PartialOrd for $key {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl PartialEq for $key {
            fn eq(&self, other: &Self) -> bool {
                self.cmp(other).is_eq()
            }
        }

        impl Eq for $key {}
    )*};
}

compare_by_ord!(Key, KeyRef<'_>);

impl Key {
    pub fn new(inode: u64, kind: Kind, index: u64) -> Self {
        Self::named(inode, kind, index, &[])
    }

    /// The name has at most 255 bytes.
    pub fn named(inode: u64, kind: Kind, index: u64, name: &[u8]) -> Self {
        Self { inode, slot: ((kind as u64) << KIND_SHIFT) + index, name: name.into() }
    }

    /// The keys of one kind whose index is in a range, which may end just past [`INDEX_MAX`].
    pub fn range(inode: u64, kind: Kind, indexes: Range<u64>) -> Range<Self> {
        Self::new(inode, kind, indexes.start)..Self::new(inode, kind, indexes.end)
    }

    pub fn all_of(inode: u64, kind: Kind) -> Range<Self> {
        Self::range(inode, kind, 0..INDEX_MAX + 1)
    }

    pub fn everything() -> Range<Self> {
        Self::new(0, Kind::FreeMap, 0)..Self { inode: u64::MAX, slot: u64::MAX, name: [].into() }
    }

    /// `None` if no release has this kind.
    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        let kinds = [FreeMap, Cleanup, Inode, Entry, Listing, Xattr, Target, Page, Hint];
        kinds.get((self.slot >> KIND_SHIFT) as usize).copied()
    }

    pub fn index(&self) -> u64 {
        self.slot & INDEX_MAX
    }

    pub(super) fn borrowed(&self) -> KeyRef<'_> {
        KeyRef { inode: self.inode, slot: self.slot, name: &self.name }
    }
}

impl<'a> KeyRef<'a> {
    pub const FIXED_BYTES: usize = 17;

    pub fn encoded_bytes(self) -> usize {
        Self::FIXED_BYTES + self.name.len()
    }

    pub fn encode(self, mut output: impl FnMut(&[u8])) {
        let mut fixed = [self.name.len() as u8; Self::FIXED_BYTES];
        fixed[..8].copy_from_slice(&self.inode.to_le_bytes());
        fixed[8..16].copy_from_slice(&self.slot.to_le_bytes());
        output(&fixed);
        if !self.name.is_empty() {
            output(self.name);
        }
    }

    pub fn decode(reader: &mut Reader<'a>) -> Option<Self> {
        let (inode, slot, name_bytes) = (reader.take()?, reader.take()?, reader.take::<u8>()?);
        Some(Self { inode, slot, name: reader.bytes(name_bytes.into())? })
    }

    pub fn to_key(self) -> Key {
        Key { inode: self.inode, slot: self.slot, name: self.name.into() }
    }
}
