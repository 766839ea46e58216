//! Sparse files: reserving space, punching holes, and finding them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Engine;
use super::inode::Inode;
use super::page::Page;
use super::page_map::{PAGES_MAX, StoredPages};
use super::write::checked_end;
use crate::error::{Error, Result};
use crate::units::{
    BLOCK_BYTES, BlockAddress, PAGE_BYTES, bits, block_range, blocks_inside, blocks_touched,
    first_blocks, overlap, page_start, pages_touched, range_in_page,
};

/// What [`File::allocate`](crate::File::allocate) does to a range, as with `fallocate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocate {
    /// Ensures that writing to the range cannot run out of space.
    Reserve {
        /// Do not extend the file to cover the range.
        keep_size: bool,
    },
    /// Reserves the range and makes it read as zeros.
    Zero {
        /// Do not extend the file to cover the range.
        keep_size: bool,
    },
    /// Makes the range read as zeros and frees its space.
    Punch,
}

impl Engine {
    pub fn allocate(
        &self,
        inode: &Arc<Inode>,
        offset: u64,
        len: u64,
        action: Allocate,
    ) -> Result<()> {
        self.store.check_writable()?;
        if len == 0 {
            return Err(Error::code(libc::EINVAL));
        }
        let bytes = offset..checked_end(offset, len)?;
        if action != Allocate::Punch {
            self.reserve(inode, &bytes)?;
        }
        if !matches!(action, Allocate::Reserve { .. }) {
            self.for_each_page(inode, &bytes, |index| {
                let _resizing = inode.resizing.read();
                self.cut_page(inode, index, range_in_page(&bytes, index), action != Allocate::Punch)
            })?;
        }
        if let Allocate::Reserve { keep_size: false } | Allocate::Zero { keep_size: false } = action
        {
            let _resizing = inode.resizing.read();
            inode.size.fetch_max(bytes.end, SeqCst);
        }
        inode.note_write();
        self.mark_dirty(inode);
        Ok(())
    }

    /// The first offset from `offset` on that is data, or else that is in a hole or at the end.
    pub fn seek(&self, inode: &Inode, offset: u64, wants_data: bool) -> Result<u64> {
        let size = inode.size();
        let past_end = Err(Error::code(libc::ENXIO));
        if offset >= size {
            return past_end;
        }
        let mut index = offset / PAGE_BYTES as u64;
        while page_start(index) < size {
            let with_data = self.with_page(inode, index, |_| true, |_, page| page.with_data())?;
            self.trim();
            let skipped = first_blocks(range_in_page(&(offset..size), index).start / BLOCK_BYTES);
            if let Some(block) =
                bits(if wants_data { with_data } else { !with_data } & !skipped).next()
            {
                let found = offset.max(page_start(index) + (block * BLOCK_BYTES) as u64);
                return if wants_data && found >= size { past_end } else { Ok(found.min(size)) };
            }
            index = if wants_data {
                self.next_page(inode, index + 1)?.unwrap_or(PAGES_MAX)
            } else {
                index + 1
            };
        }
        if wants_data { past_end } else { Ok(size) }
    }

    /// Visits the pages of a range that may hold anything.
    fn for_each_page(
        &self,
        inode: &Inode,
        bytes: &Range<u64>,
        mut visit: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        let mut pages = pages_touched(bytes);
        while let Some(index) =
            self.next_page(inode, pages.start)?.filter(|index| *index < pages.end)
        {
            self.make_room()?;
            visit(index)?;
            pages.start = index + 1;
        }
        Ok(())
    }

    /// The first page from `from` on that may hold anything.
    fn next_page(&self, inode: &Inode, from: u64) -> Result<Option<u64>> {
        // A page enters the catalog before it leaves the list, so this order misses none.
        let changed = inode.changed.lock().pages.range(from..).next().copied();
        let stored =
            StoredPages::new(&self.store.catalog, inode.id, from..changed.unwrap_or(PAGES_MAX))
                .next();
        Ok(stored.transpose()?.map(|(index, _)| index).or(changed))
    }

    fn reserve(&self, inode: &Arc<Inode>, bytes: &Range<u64>) -> Result<()> {
        let blocks = bytes.end.div_ceil(BLOCK_BYTES as u64) - bytes.start / BLOCK_BYTES as u64;
        // A request that cannot succeed is refused before it has filled the volume.
        if !self.store.available.has(blocks) {
            let mut missing = blocks;
            self.for_each_page(inode, bytes, |index| {
                let held = self.with_page(inode, index, |_| true, |_, page| page.held)?;
                missing -=
                    u64::from((held & blocks_touched(&range_in_page(bytes, index))).count_ones());
                Ok(())
            })?;
            if missing > 0 {
                self.require_space(missing)?;
            }
        }
        for index in pages_touched(bytes) {
            self.make_room()?;
            let mask = blocks_touched(&range_in_page(bytes, index));
            self.with_space(|_| {
                let _resizing = inode.resizing.read();
                self.with_page(
                    inode,
                    index,
                    |_| true,
                    |_, page| {
                        self.try_hold(inode, page, mask).then(|| {
                            page.loaded_map().reserve(mask);
                            self.list_if_changed(inode, page);
                        })
                    },
                )
            })?;
        }
        Ok(())
    }

    /// Makes part of a page read as zeros. Its whole blocks are freed, or else stay reserved.
    pub(super) fn cut_page(
        &self,
        inode: &Arc<Inode>,
        index: u64,
        range: Range<usize>,
        keep_space: bool,
    ) -> Result<()> {
        loop {
            let cut = |_: &_, page: &mut Page| {
                page.flushing.is_none().then(|| self.cut(inode, page, &range, keep_space))
            };
            match self.with_page(inode, index, |_| true, cut)? {
                Some(unused) => return self.store.free_blocks(unused),
                None => self.wait_for_flush(inode, index)?,
            }
        }
    }

    fn cut(
        &self,
        inode: &Arc<Inode>,
        page: &mut Page,
        range: &Range<usize>,
        keep_space: bool,
    ) -> Vec<BlockAddress> {
        let whole = blocks_inside(range);
        for block in bits(blocks_touched(range) & !whole & page.with_data()) {
            let part = overlap(range, &block_range(block));
            self.write_scrap(inode, page, part.start, &[0; BLOCK_BYTES][..part.len()]);
        }
        if let Some(scrap) = page.scrap.as_mut().filter(|_| whole != 0) {
            scrap.discard(
                &(range.start.next_multiple_of(BLOCK_BYTES)..range.end / BLOCK_BYTES * BLOCK_BYTES),
            );
        }
        page.scrap.take_if(|scrap| scrap.frames.mask() == 0);
        page.cache.iter_mut().for_each(|cache| cache.release(whole));
        page.version = page.version.wrapping_add(1);

        let (dirty, held, stored_held) = (page.dirty(), page.held, page.stored_held);
        let file_bytes = inode.bytes_in_page(page.index);
        let map = page.loaded_map();
        let unused = map.set_blocks(whole, Vec::new());
        // A page without data may be logged ahead of its turn, so it must not raise the size.
        let end_max = if map.with_data() == 0 { 0 } else { file_bytes };
        map.unrecorded.written_end = map.unrecorded.written_end.min(end_max);
        if keep_space {
            map.reserve(whole & held);
        }
        let held = map.held() | dirty;
        self.correct_held(inode, page, held, stored_held);
        self.list_if_changed(inode, page);
        unused
    }

    fn list_if_changed(&self, inode: &Arc<Inode>, page: &mut Page) {
        if !page.is_clean() {
            self.list_page(inode, page);
        }
        self.settle(inode, page);
    }
}
