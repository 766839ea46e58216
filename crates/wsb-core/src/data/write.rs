//! The write path: pay for the space, copy into scrap pages, and submit the pages that are full.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use smallvec::SmallVec;

use super::Engine;
use super::flush::Flusher;
use super::inode::Inode;
use super::page::Page;
use super::plan::Policy;
use super::record::FILE_BYTES_MAX;
use super::scrap::Scrap;
use crate::error::{Error, Result};
use crate::units::{PAGE_BYTES, blocks_touched, page_start, pages_touched, range_in_page};

/// Full pages are submitted this many at a time, which makes one request of the largest size.
const PAGES_PER_SUBMIT: usize = 4;

const BULK_WRITE_BYTES: usize = PAGE_BYTES / 16;
/// Full pages stay in the read cache until their file is larger than this.
const SHORT_STREAM_BYTES_MAX: u64 = 16 << 20;

/// The end of a byte range that a file can have.
pub(super) fn checked_end(offset: u64, len: u64) -> Result<u64> {
    offset.checked_add(len).filter(|end| *end <= FILE_BYTES_MAX).ok_or(Error::code(libc::EFBIG))
}

/// The size of the pages that a sequential write of `bytes` completes.
fn filled_bytes(bytes: &Range<u64>) -> usize {
    (bytes.end / PAGE_BYTES as u64 - bytes.start / PAGE_BYTES as u64) as usize * PAGE_BYTES
}

enum Outcome {
    Buffered,
    PageFull,
    /// A truncate got in first, so the write extends the file after all.
    Extends,
}

impl Engine {
    /// Writes all of `bytes`, or as many pages of them as there is space for.
    pub fn write(&self, inode: &Arc<Inode>, bytes: &[u8], offset: u64) -> Result<usize> {
        self.write_handing_over(inode, bytes, offset, |pages| self.submit_full(inode, pages))
    }

    /// The same, but `hand_over` gets the pages that are ready for [`Self::submit_full`].
    pub fn write_handing_over(
        &self,
        inode: &Arc<Inode>,
        bytes: &[u8],
        offset: u64,
        mut hand_over: impl FnMut(&[u64]) -> Result<()>,
    ) -> Result<usize> {
        self.store.check_writable()?;
        let request = offset..checked_end(offset, bytes.len() as u64)?;
        let is_direct = (bytes.len().max(PAGE_BYTES) as u64) >= self.tuning.direct_threshold_bytes;
        let (mut written, mut full_pages) = (0, SmallVec::<u64, PAGES_PER_SUBMIT>::new());
        for index in pages_touched(&request) {
            let range = range_in_page(&request, index);
            let part = &bytes[written..written + range.len()];
            match self.write_page(inode, index, range.start, part) {
                Ok(is_ripe) => full_pages.extend((is_ripe && is_direct).then_some(index)),
                Err(error) if written > 0 && error.errno() == libc::ENOSPC => break,
                Err(error) => return Err(error),
            }
            let went_direct = is_direct && part.len() == PAGE_BYTES;
            (if went_direct { &self.counters.direct_bytes } else { &self.counters.scrap_bytes })
                .add(part.len());
            written += part.len();
            if full_pages.len() == PAGES_PER_SUBMIT {
                hand_over(&std::mem::take(&mut full_pages))?;
            }
        }
        if !full_pages.is_empty() {
            hand_over(&full_pages)?;
        }
        // A close that began meanwhile may have missed these bytes.
        self.store.check_writable().map(|()| written)
    }

    /// Writes at the end of the file. Returns where that was, and the count written.
    pub fn append(&self, inode: &Arc<Inode>, bytes: &[u8]) -> Result<(u64, usize)> {
        let _appending = inode.appending.lock();
        let offset = inode.size();
        Ok((offset, self.write(inode, bytes, offset)?))
    }

    /// Whether a write would wait for memory, or for the devices to take the pages that it fills.
    pub(super) fn would_wait_to_write(&self, bytes: &Range<u64>) -> bool {
        let filled = filled_bytes(bytes);
        self.is_over_budget() || filled > 0 && !self.has_room_in(&mut self.lanes.take_any(), filled)
    }

    pub(super) fn wait_to_write(&self, bytes: &Range<u64>) -> Result<()> {
        self.make_room()?;
        // Twice the room, so that the next write need not come here too.
        self.wait_for_room_in(&mut self.lanes.take_any(), 2 * filled_bytes(bytes));
        Ok(())
    }

    /// Returns whether the page is full now, and not just by small writes that may come back to it.
    fn write_page(
        &self,
        inode: &Arc<Inode>,
        index: u64,
        offset: usize,
        bytes: &[u8],
    ) -> Result<bool> {
        self.make_room()?;
        let end = page_start(index) + (offset + bytes.len()) as u64;
        loop {
            let outcome = self.with_space(|exactly| {
                let resizing = (end > inode.size()).then(|| inode.resizing.read());
                self.with_page(
                    inode,
                    index,
                    |_| exactly,
                    |_, page| {
                        let extends = end > inode.size();
                        if extends && resizing.is_none() {
                            return Some(Outcome::Extends);
                        }
                        if !self.try_hold(
                            inode,
                            page,
                            blocks_touched(&(offset..offset + bytes.len())),
                        ) {
                            return None;
                        }
                        let is_bulk = bytes.len() >= BULK_WRITE_BYTES
                            || page.scrap.as_ref().is_some_and(|scrap| {
                                scrap.is_extended_by(offset..offset + bytes.len())
                            });
                        let is_full = self.write_scrap(inode, page, offset, bytes) && is_bulk;
                        // After the page is listed, so a commit that sees the size also sees the page.
                        if extends {
                            inode.size.fetch_max(end, SeqCst);
                        }
                        Some(if is_full { Outcome::PageFull } else { Outcome::Buffered })
                    },
                )
            })?;
            if !matches!(outcome, Outcome::Extends) {
                return Ok(matches!(outcome, Outcome::PageFull));
            }
        }
    }

    /// Copies into blocks that are paid for. Returns whether the page is full now.
    pub(super) fn write_scrap(
        &self,
        inode: &Arc<Inode>,
        page: &mut Page,
        offset: usize,
        bytes: &[u8],
    ) -> bool {
        let before = page.scrap.as_ref().map(|scrap| scrap.segments.heap_bytes());
        let scrap = page.scrap.get_or_insert_with(|| Box::new(Scrap::new(&self.pool)));
        scrap.write(offset, bytes);
        let (is_full, after) = (scrap.is_full(), Some(scrap.segments.heap_bytes()));
        inode.note_write();
        if before != after {
            self.list_page(inode, page);
            self.settle(inode, page);
        }
        is_full
    }

    /// Repeats an attempt that found no space, first with exact accounts for its page, and then
    /// with those of the whole volume.
    pub(super) fn with_space<T>(
        &self,
        mut attempt: impl FnMut(bool) -> Result<Option<T>>,
    ) -> Result<T> {
        for round in 0..3 {
            if round == 2 {
                self.quiesce()?;
            }
            if let Some(done) = attempt(round > 0)? {
                return Ok(done);
            }
        }
        Err(Error::code(libc::ENOSPC))
    }

    /// Fails unless the volume has this many blocks to spare. The caller holds no lock.
    pub fn require_space(&self, blocks: u64) -> Result<()> {
        self.with_space(|_| Ok(self.store.available.has(blocks).then_some(())))
    }

    pub fn submit_full(&self, inode: &Arc<Inode>, pages: &[u64]) -> Result<()> {
        let is_short = inode.size() <= SHORT_STREAM_BYTES_MAX;
        let mut flusher =
            Flusher::new(self, if is_short { Policy::SHORT_STREAM } else { Policy::STREAM });
        pages.iter().try_for_each(|index| flusher.add(inode, *index))?;
        flusher.submit()
    }
}
