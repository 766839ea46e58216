//! The read path: scrap pages, then the clean cache, then the devices.
//!
//! A device read holds no lock and pins nothing. Afterwards each block is accepted only if it has
//! its checksum and the map still points at it, so a block that was reused meanwhile does no harm.

use std::ops::Range;
use std::sync::Arc;

use super::Engine;
use super::inode::Inode;
use super::page::{Page, SharedPage};
use super::page_map::StoredBlock;
use super::per_block::PerBlock;
use crate::error::{Error, Result};
use crate::memory::Frames;
use crate::units::{
    BLOCK_BYTES, PAGE_BYTES, bits, first_blocks, page_start, pages_touched, range_in_page,
};

/// The pages of a large request that are in flight together.
const PAGES_PER_FETCH: usize = 16;

/// The part of a request that falls in one page.
struct Part<'a> {
    index: u64,
    range: Range<usize>,
    target: &'a mut [u8],
}

/// Blocks of a page that are being read.
struct Fetch {
    shared: SharedPage,
    version: u32,
    stored: PerBlock<StoredBlock>,
    frames: Frames,
}

impl Engine {
    /// Reads until `target` is full or the file ends.
    pub fn read(&self, inode: &Inode, target: &mut [u8], offset: u64) -> Result<usize> {
        let available = |len: usize| inode.size().saturating_sub(offset).min(len as u64) as usize;
        let len = available(target.len());
        let (request, mut unread) = (offset..offset + len as u64, &mut target[..len]);
        let fetches_max = PAGES_PER_FETCH.min(self.limits.frames / 1024).max(1);
        let mut misses = Vec::new();
        for index in pages_touched(&request) {
            let range = range_in_page(&request, index);
            let target =
                unread.split_off_mut(..range.len()).expect("the parts add up to the request");
            let mut part = Part { index, range, target };
            let needs_map = |page: &Page| !page.scraps_cover(&range_in_page(&request, index));
            match self.with_page(inode, index, needs_map, |shared, page| {
                self.first_look(inode, shared, page, &mut part)
            })? {
                Some(fetch) => misses.push((part, fetch)),
                None => self.counters.hit_bytes.add(part.range.len()),
            }
            if misses.len() == fetches_max {
                self.fetch(inode, std::mem::take(&mut misses))?;
            }
            self.trim();
        }
        self.fetch(inode, misses)?;
        // Bytes that a truncate removed meanwhile would read as zeros.
        Ok(available(len))
    }

    fn first_look(
        &self,
        inode: &Inode,
        shared: &SharedPage,
        page: &mut Page,
        part: &mut Part<'_>,
    ) -> Option<Fetch> {
        // A stream passes each byte once, so its hits do not make a page hot.
        let continues = std::mem::replace(&mut page.read_end, part.range.end as u32) as usize
            == part.range.start;
        let mut missing = page.missing(&part.range);
        if missing == 0 {
            page.referenced |= !continues;
            page.copy_out(part.range.start, part.target);
            return None;
        }
        if continues && (part.range.start > 0 || follows_stream(inode, part.index)) {
            missing |= page.loaded_map().mapped()
                & !page.cached()
                & !first_blocks(part.range.start / BLOCK_BYTES);
        }
        // The patches may be from before this mount.
        self.note_patches(inode, page);
        Some(self.prepare_fetch(shared, page, missing))
    }

    fn prepare_fetch(&self, shared: &SharedPage, page: &mut Page, blocks: u64) -> Fetch {
        let map = page.loaded_map();
        let stored =
            PerBlock::new(blocks, bits(blocks).filter_map(|block| map.block(block)).collect());
        Fetch {
            shared: Arc::clone(shared),
            version: page.version,
            stored,
            frames: Frames::new(&self.pool),
        }
    }

    fn fetch(&self, inode: &Inode, mut misses: Vec<(Part<'_>, Fetch)>) -> Result<()> {
        misses.iter().for_each(|(part, _)| self.counters.missed_bytes.add(part.range.len()));
        while !misses.is_empty() {
            let outcome = self.store.devices.read(misses.iter_mut().flat_map(
                |(_, Fetch { stored, frames, .. })| {
                    frames.ensure(stored.mask());
                    stored
                        .iter()
                        .zip(frames.blocks_mut())
                        .map(|((_, stored), (_, frame))| (stored.address, frame))
                },
            ));
            for (part, mut fetch) in std::mem::take(&mut misses) {
                let spoiled = fetch
                    .stored
                    .iter()
                    .filter(|(block, stored)| !stored.matches(fetch.frames.block(*block)));
                let spoiled = spoiled.fold(0, |mask, (block, _)| mask | 1 << block);
                fetch.frames.release(spoiled);
                let again = self.with_page(
                    inode,
                    part.index,
                    |_| true,
                    |shared, page| {
                        self.install(inode, page, &mut fetch);
                        let missing = page.missing(&part.range);
                        let is_unchanged =
                            Arc::ptr_eq(shared, &fetch.shared) && page.version == fetch.version;
                        if let Some(block) = bits(missing & spoiled).next().filter(|_| is_unchanged)
                        {
                            return Err(outcome
                                .clone()
                                .err()
                                .unwrap_or_else(|| self.damage(page, block)));
                        }
                        if missing == 0 {
                            page.copy_out(part.range.start, part.target);
                        }
                        Ok((missing != 0).then(|| self.prepare_fetch(shared, page, missing)))
                    },
                )??;
                misses.extend(again.map(|fetch| (part, fetch)));
            }
            self.trim();
        }
        Ok(())
    }

    /// Caches the verified blocks that the map still points at.
    fn install(&self, inode: &Inode, page: &mut Page, fetch: &mut Fetch) {
        let uncached = fetch.frames.mask() & !page.cached();
        let map = page.loaded_map();
        let mut current = 0;
        for block in
            bits(uncached).filter(|block| map.block(*block).as_ref() == fetch.stored.get(*block))
        {
            map.apply_patch(block, fetch.frames.block_mut(block));
            current |= 1 << block;
        }
        page.cache
            .get_or_insert_with(|| Box::new(Frames::new(&self.pool)))
            .take_from(&mut fetch.frames, current);
        self.settle(inode, page);
    }

    fn damage(&self, page: &mut Page, block: usize) -> Error {
        let offset = page_start(page.index) + (block * BLOCK_BYTES) as u64;
        let address = page.loaded_map().block(block).expect("a missing block is mapped").address;
        Error::damage(format!(
            "{}: the data at offset {offset} fails its checksum",
            self.store.devices.describe(address)
        ))
    }
}

/// Whether a reader has just finished the page before this one.
fn follows_stream(inode: &Inode, index: u64) -> bool {
    let before = index.checked_sub(1).and_then(|before| inode.pages.get(before));
    // This thread holds a page lock already, so it must not wait for another.
    before.is_some_and(|page| {
        page.try_lock().is_some_and(|page| page.read_end as usize == PAGE_BYTES)
    })
}
