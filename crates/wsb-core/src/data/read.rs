//! The read path: scrap pages, then the clean cache, then the devices.

use std::ops::Range;
use std::sync::Arc;

use super::Engine;
use super::fetch::Fetch;
use super::inode::Inode;
use super::page::{Page, SharedPage};
use super::stream::{Pattern, Stream, Streamed, reads_leading_to};
use crate::error::Result;
use crate::memory::Landing;
use crate::units::{PAGE_BYTES, bits, blocks_touched, page_start, pages_touched, range_in_page};

/// From this size on, a read's target is larger than a core's share of the processor's cache.
const BULK_READ_BYTES: usize = 4 << 20;

/// What is known of a read apart from its range.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reader {
    pub pattern: Pattern,
    /// It will not come back for the same bytes.
    pub is_passing: bool,
    /// Its blocks were fetched for it just now, so finding them is no hit.
    pub has_missed: bool,
}

/// The part of a request that falls in one page.
struct Part<'a> {
    index: u64,
    range: Range<usize>,
    target: &'a mut [u8],
    landing: Landing,
}

/// What a range of a page needs before it can be copied out.
pub(super) enum Need {
    Nothing,
    Fetch(Box<Fetch>),
    /// The page is being read ahead in this lane.
    Arrival(SharedPage, u8),
}

impl Engine {
    /// Reads until `target` is full or the file ends.
    pub fn read(
        &self,
        inode: &Arc<Inode>,
        target: &mut [u8],
        offset: u64,
        reader: Reader,
    ) -> Result<usize> {
        let len = inode.bytes_from(offset, target.len());
        let (request, mut unread) = (offset..offset + len as u64, &mut target[..len]);
        let pages = pages_touched(&request);
        let landing = if len >= BULK_READ_BYTES { Landing::Memory } else { Landing::Cache };
        let (mut stream, mut reads_before, mut has_missed) = (None, 0, reader.has_missed);
        for index in pages.clone() {
            let range = range_in_page(&request, index);
            let target =
                unread.split_off_mut(..range.len()).expect("the parts add up to the request");
            let mut part = Part { index, range, target, landing };
            let needs_map = |page: &Page| !page.scraps_cover(&range_in_page(&request, index));
            let visit = |_: &SharedPage, page: &mut Page| {
                if index == pages.start {
                    reads_before = reads_leading_to(inode, page, part.range.start);
                    stream = self.recognise(inode, page, &request, reader, reads_before);
                }
                page.note_read(part.range.end, reads_before);
                let was_ahead = std::mem::take(&mut page.pages_ahead);
                let is_served = page.missing(&part.range) == 0;
                // A stream passes each byte once, so only its coming back makes a page hot.
                let is_new_visit = was_ahead == 0 && (part.range.start == 0 || reads_before == 0);
                if is_served && is_new_visit && !has_missed && !reader.is_passing {
                    (page.referenced, page.streamed) = (true, Streamed::Kept);
                }
                if is_served {
                    page.copy_out(part.range.start, part.target, part.landing);
                }
                (is_served, was_ahead, page.streamed == Streamed::Passing)
            };
            let (is_served, was_ahead, is_passing) =
                self.with_page(inode, index, needs_map, visit)?;
            if index == pages.start && index + 1 < pages.end {
                // Another thread may begin the stream's next request before this one ends.
                let end = range_in_page(&request, pages.end - 1).end;
                let note = |_: &SharedPage, page: &mut Page| page.note_read(end, reads_before);
                self.with_page(inode, pages.end - 1, |_| false, note)?;
            }
            let is_hit = is_served && !reader.has_missed && !(has_missed && was_ahead > 0);
            has_missed |= !is_served;
            (if is_hit { &self.counters.hit_bytes } else { &self.counters.missed_bytes })
                .add(part.range.len());
            if (!is_hit || was_ahead > 0) && (stream.is_some() || index + 1 < pages.end) {
                let served_bytes = if is_served { part.range.end } else { part.range.start };
                let rest = page_start(index) + served_bytes as u64..request.end;
                self.read_ahead(inode, rest, stream.map(|stream| stream.after(was_ahead)));
            }
            if !is_served {
                self.wait_and_serve(inode, &mut part)?;
            }
            let is_passing = is_passing || stream.is_some_and(Stream::is_passing);
            if is_passing && part.range.end == PAGE_BYTES {
                self.reclaim_behind(inode, index);
            }
            self.trim();
        }
        // Bytes that a truncate removed meanwhile would read as zeros.
        Ok(inode.bytes_from(offset, len))
    }

    /// If anything is fetched, the blocks of `also` are too.
    pub(super) fn need(
        &self,
        shared: &SharedPage,
        page: &mut Page,
        range: &Range<usize>,
        also: u64,
    ) -> Need {
        let missing = page.missing(range);
        if missing == 0 {
            Need::Nothing
        } else if let Some(lane) = page.read_lane {
            Need::Arrival(Arc::clone(shared), lane)
        } else {
            let blocks = missing | also & page.loaded_map().mapped();
            Need::Fetch(Box::new(self.prepare_fetch(shared, page, blocks)))
        }
    }

    fn wait_and_serve(&self, inode: &Inode, part: &mut Part<'_>) -> Result<()> {
        let (mut fetched, mut rounds) = (None::<(Box<Fetch>, u64, Result<()>)>, 0);
        loop {
            let serve = |shared: &SharedPage, page: &mut Page| {
                page.pages_ahead = 0;
                if let Some((mut fetch, spoiled, outcome)) = fetched.take() {
                    self.install(inode, page, &mut fetch);
                    let mut lost = bits(page.missing(&part.range) & spoiled);
                    if let Some(block) =
                        lost.find(|block| fetch.proves_damage(shared, page, *block, rounds))
                    {
                        let stored = page.loaded_map().block(block).expect("it was fetched");
                        return outcome.and(Err(stored.damage(
                            &self.store.devices,
                            part.index,
                            block,
                        )));
                    }
                }
                // What is cached now may be evicted during the next round.
                let also = if rounds > 0 { blocks_touched(&part.range) } else { 0 };
                let need = self.need(shared, page, &part.range, also);
                if let Need::Nothing = need {
                    page.copy_out(part.range.start, part.target, part.landing);
                }
                Ok(need)
            };
            match self.with_page(inode, part.index, |_| true, serve)?? {
                Need::Nothing => return Ok(()),
                Need::Arrival(shared, lane) => self.wait_for_read_ahead(&shared, lane),
                Need::Fetch(mut fetch) => {
                    let outcome = self.store.devices.read(fetch.pieces());
                    let spoiled = fetch.drop_spoiled();
                    fetched = Some((fetch, spoiled, outcome));
                }
            }
            rounds += 1;
        }
    }
}
