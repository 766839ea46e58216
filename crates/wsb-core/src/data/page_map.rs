//! A page's map: where its blocks are stored, and the patches over them.
//!
//! A flush changes a map all at once, so the map is always a snapshot of the page that tears no
//! write, and can be logged at any time (with only the whole blocks of a punch, if it is recent).
//! It remembers how it differs from the catalog.

use std::iter::Peekable;
use std::ops::Range;

use zerocopy::IntoBytes;

use super::patch::Patch;
use super::per_block::PerBlock;
use crate::device::{Devices, FlushTicket};
use crate::error::{Error, Result};
use crate::store::{Catalog, Key, Kind, Reader, Scan, Transaction, Value};
use crate::units::{BLOCK_BYTES, BlockAddress, PAGE_BLOCKS, PAGE_BYTES, bits, has_bit, page_start};

/// A key's index is the page number, then 0 for the entry or 1 + a block for that block's patch.
const PART_BITS: u32 = 7;
/// The pages of the largest file.
pub(crate) const PAGES_MAX: u64 = (1 << 63) / PAGE_BYTES as u64;
/// What the heap adds to each patch.
const PATCH_OVERHEAD_BYTES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StoredBlock {
    pub address: BlockAddress,
    pub checksum: u32,
}

#[derive(Default)]
pub(crate) struct PageMap {
    /// Blocks that `fallocate` has paid for, which are not mapped.
    reserved: u64,
    blocks: PerBlock<StoredBlock>,
    patches: PerBlock<Patch>,
    patch_bytes: usize,
    pub(super) unrecorded: Unrecorded,
}

/// How a map differs from the catalog.
#[derive(Default)]
pub(super) struct Unrecorded {
    entry: bool,
    patches: u64,
    /// Mapped blocks that the log has not claimed.
    fresh: u64,
    /// Claimed blocks that the map no longer uses.
    superseded: Vec<BlockAddress>,
    /// The page was written whole before its old map was read.
    pub replaces_unread: bool,
    /// The file must be at least this far into the page, or the snapshot would tear a write.
    pub written_end: usize,
    /// Covers the fresh blocks.
    pub ticket: FlushTicket,
    /// What `available` was charged for new patches, until the catalog accounts for them.
    pub charged_blocks: u64,
}

impl PageMap {
    /// The map of a page as the catalog has it.
    pub fn load(catalog: &Catalog, inode: u64, page: u64) -> Result<Self> {
        let stored = StoredPages::new(catalog, inode, page..page + 1).next().transpose()?;
        Ok(stored.map(|(_, map)| map).unwrap_or_default())
    }

    pub fn mapped(&self) -> u64 {
        self.blocks.mask()
    }

    pub fn patched(&self) -> u64 {
        self.patches.mask()
    }

    pub fn with_data(&self) -> u64 {
        self.mapped() | self.patched()
    }

    /// The blocks that count against the volume's space.
    pub fn held(&self) -> u64 {
        self.with_data() | self.reserved
    }

    pub fn blocks(&self) -> impl Iterator<Item = (usize, StoredBlock)> {
        self.blocks.iter().map(|(block, stored)| (block, *stored))
    }

    pub fn block(&self, block: usize) -> Option<StoredBlock> {
        self.blocks.get(block).copied()
    }

    pub(super) fn patch(&self, block: usize) -> Option<&Patch> {
        self.patches.get(block)
    }

    /// Lays a block's patch, if it has one, over the block's bytes.
    pub fn apply_patch(&self, block: usize, bytes: &mut [u8]) {
        self.patch(block).iter().for_each(|patch| patch.overlay(0, bytes));
    }

    pub(super) fn is_recorded(&self) -> bool {
        !self.unrecorded.entry && self.unrecorded.patches == 0
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let superseded = self.unrecorded.superseded.capacity() * size_of::<BlockAddress>();
        size_of::<Self>()
            + self.blocks.heap_bytes()
            + self.patches.heap_bytes()
            + self.patch_bytes
            + superseded
    }

    /// Maps the blocks of `mask` to `stored`, or with none makes them holes. Returns the old blocks
    /// that can be freed at once.
    pub(super) fn set_blocks(&mut self, mask: u64, stored: Vec<StoredBlock>) -> Vec<BlockAddress> {
        if self.held() == 0 && !stored.is_empty() {
            self.blocks = PerBlock::new(mask, stored);
            (self.unrecorded.fresh, self.unrecorded.entry) = (mask, true);
            return Vec::new();
        }
        let mut stored = stored.into_iter();
        bits(mask).filter_map(|block| self.set_block(block, stored.next())).collect()
    }

    fn set_block(&mut self, block: usize, new: Option<StoredBlock>) -> Option<BlockAddress> {
        self.set_patch(block, None);
        self.set_reserved(self.reserved & !(1 << block));
        let old = match new {
            Some(stored) => self.blocks.insert(block, stored),
            None => self.blocks.remove(block),
        };
        let changes = &mut self.unrecorded;
        let was_fresh = has_bit(changes.fresh, block);
        changes.fresh = changes.fresh & !(1 << block) | u64::from(new.is_some()) << block;
        changes.entry |= old.or(new).is_some();
        let old = old.map(|stored| stored.address);
        changes.superseded.extend(old.filter(|_| !was_fresh));
        old.filter(|_| was_fresh)
    }

    pub(super) fn set_patch(&mut self, block: usize, new: Option<Patch>) {
        let cost = |patch: &Patch| patch.value().len() + PATCH_OVERHEAD_BYTES;
        let added = new.as_ref().map_or(0, cost);
        let old = match new {
            Some(patch) => self.patches.insert(block, patch),
            None => self.patches.remove(block),
        };
        let removed = old.as_ref().map_or(0, cost);
        self.patch_bytes = self.patch_bytes + added - removed;
        self.unrecorded.patches |= u64::from(added + removed > 0) << block;
    }

    pub(super) fn reserve(&mut self, mask: u64) {
        self.set_reserved(self.reserved | mask & !self.mapped());
    }

    fn set_reserved(&mut self, reserved: u64) {
        self.unrecorded.entry |= std::mem::replace(&mut self.reserved, reserved) != reserved;
    }

    /// The blocks that only this map knows of, which can be freed when it is dropped unrecorded.
    pub(super) fn fresh_blocks(&self) -> impl Iterator<Item = BlockAddress> {
        bits(self.unrecorded.fresh)
            .filter_map(|block| self.block(block))
            .map(|stored| stored.address)
    }

    /// Takes over the duty to release and delete what the catalog has for this page.
    pub(super) fn supersede(&mut self, stored: &Self) {
        self.unrecorded.superseded.extend(stored.blocks().map(|(_, stored)| stored.address));
        self.unrecorded.patches |= stored.patched();
        (self.unrecorded.entry, self.unrecorded.replaces_unread) = (true, false);
    }

    /// Adds the map's changes to a transaction, and returns what else the caller must see to.
    pub(super) fn record(
        &mut self,
        inode: u64,
        page: u64,
        transaction: &mut Transaction,
    ) -> Unrecorded {
        transaction.claim(self.fresh_blocks());
        let mut changes = std::mem::take(&mut self.unrecorded);
        transaction.release(changes.superseded.drain(..));
        if changes.entry {
            transaction.set(key(inode, page, 0), self.encode_entry());
        }
        for block in bits(changes.patches) {
            transaction.set(
                key(inode, page, 1 + block),
                self.patch(block).map(|patch| patch.value().clone()),
            );
        }
        changes
    }

    /// Removes a map that was read from the catalog, and releases its blocks.
    pub(super) fn erase(&self, inode: u64, page: u64, transaction: &mut Transaction) {
        let mut empty = Self::default();
        empty.supersede(self);
        empty.unrecorded.entry = self.mapped() | self.reserved != 0;
        empty.record(inode, page, transaction);
    }

    /// Masks of the reserved blocks, the mapped blocks and those that start a run; then for each
    /// mapped block its address, if it starts a run, and its checksum.
    fn encode_entry(&self) -> Option<Value> {
        if self.mapped() | self.reserved == 0 {
            return None;
        }
        let mut bytes = Vec::with_capacity(32 + 4 * PAGE_BLOCKS);
        bytes.extend([self.reserved, self.mapped(), 0].as_bytes());
        let (mut run_starts, mut expected) = (0u64, None);
        for (block, stored) in self.blocks() {
            if expected.replace(stored.address.plus(1)) != Some(stored.address) {
                run_starts |= 1 << block;
                bytes.extend(stored.address.as_bytes());
            }
            bytes.extend(stored.checksum.as_bytes());
        }
        bytes[16..24].copy_from_slice(run_starts.as_bytes());
        Some(bytes.into())
    }

    fn decode_part(&mut self, part: usize, value: Value) -> Option<()> {
        if let Some(block) = part.checked_sub(1) {
            return Patch::decode(value)
                .filter(|_| block < PAGE_BLOCKS)
                .map(|patch| self.set_patch(block, Some(patch)));
        }
        let mut reader = Reader(&value);
        let [reserved, mapped, run_starts] = reader.take::<[u64; 3]>()?;
        let (mut blocks, mut expected) = (Vec::with_capacity(mapped.count_ones() as usize), None);
        for block in bits(mapped) {
            let address: BlockAddress =
                if has_bit(run_starts, block) { reader.take()? } else { expected? };
            expected = Some(address.plus(1));
            blocks.push(StoredBlock { address, checksum: reader.take()? });
        }
        (self.reserved, self.blocks) = (reserved, PerBlock::new(mapped, blocks));
        (reader.is_empty() && mapped | reserved != 0).then_some(())
    }
}

impl StoredBlock {
    pub fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() == BLOCK_BYTES && crate::units::checksum(bytes) == self.checksum
    }

    /// What to report when this, as a block of a page, does not match.
    pub fn damage(&self, devices: &Devices, page: u64, block: usize) -> Error {
        let offset = page_start(page) + (block * BLOCK_BYTES) as u64;
        Error::damage(format!("the data at offset {offset} fails its checksum"))
            .about(devices.describe(self.address))
    }
}

fn key(inode: u64, page: u64, part: usize) -> Key {
    Key::new(inode, Kind::Page, page << PART_BITS | part as u64)
}

pub(crate) fn page_keys(inode: u64, pages: Range<u64>) -> Range<Key> {
    key(inode, pages.start, 0)..key(inode, pages.end, 0)
}

/// The pages of a file that have anything in the catalog, in order.
pub(crate) struct StoredPages<'a> {
    catalog: &'a Catalog,
    entries: Peekable<Scan<'a>>,
}

impl<'a> StoredPages<'a> {
    pub fn new(catalog: &'a Catalog, inode: u64, pages: Range<u64>) -> Self {
        Self { catalog, entries: catalog.scan(page_keys(inode, pages)).peekable() }
    }

    fn finish_page(&mut self, (first_key, first_value): (Key, Value)) -> Result<(u64, PageMap)> {
        let (page, mut map) = (first_key.index() >> PART_BITS, PageMap::default());
        let (catalog, inode) = (self.catalog, first_key.inode);
        let is_same_page = |next: &Result<(Key, Value)>| match next {
            Ok((key, _)) => key.index() >> PART_BITS == page,
            // A damaged node may hide more of this page, or start only after it.
            Err(_) => catalog.scan(page_keys(inode, page..page + 1)).any(|entry| entry.is_err()),
        };
        let rest = std::iter::from_fn(|| self.entries.next_if(is_same_page));
        for entry in std::iter::once(Ok((first_key, first_value))).chain(rest) {
            let (key, value) = entry?;
            let decoded = map.decode_part(key.index() as usize % (1 << PART_BITS), value);
            decoded
                .filter(|()| key.name.is_empty())
                .ok_or_else(|| Error::damage(format!("the map of page {page} is malformed")))?;
        }
        map.unrecorded = Unrecorded::default();
        Ok((page, map))
    }
}

impl Iterator for StoredPages<'_> {
    type Item = Result<(u64, PageMap)>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.entries.next()?.and_then(|first| self.finish_page(first)))
    }
}
