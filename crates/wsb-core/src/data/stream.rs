//! StreamCache's streams: recognising them, reading ahead of them and reclaiming behind them.
//!
//! A page that was read ahead remembers how far ahead its stream is running. The reader that
//! reaches it goes twice as far, up to a limit. So any number of streams can share a file, and the
//! file itself keeps no state for them.

use std::ops::Range;
use std::sync::Arc;

use super::Engine;
use super::fetch::Fetch;
use super::inode::Inode;
use super::lanes::{LANES, Lane};
use super::page::{Life, Page, SharedPage};
use super::read::Reader;
use crate::device::Destination;
use crate::units::{
    BLOCK_BYTES, BlockAddress, PAGE_BLOCKS, PAGE_BYTES, blocks_touched, page_start, pages_touched,
    range_in_page,
};

/// How far a lone stream runs ahead for each device.
const READ_DEPTH_BYTES: usize = 8 << 20;
/// This many pages are one request of the largest size.
const PAGES_PER_JOB: u64 = 4;
/// Readers that follow a stream this closely still find its pages.
/// The second distance catches what the threads of one stream read out of order.
const PAGES_BEHIND: [u64; 2] = [4, 64];
/// A stream through a file of more than this fraction of the cache leaves nothing in it at first.
const PASSING_SHARE: usize = 4;

/// The order in which a file is said to be read.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Pattern {
    #[default]
    Unknown,
    Sequential,
    Random,
}

/// What becomes of a page's cache once its stream has passed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Streamed {
    #[default]
    Kept,
    Passing,
    /// It was reclaimed once, so a stream that fetches it again shows that it is worth keeping.
    Reclaimed,
}

/// A sequential reader, for the length of one request.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pages_ahead: usize,
    reader: Reader,
    is_long: bool,
}

impl Stream {
    /// The stream once it has reached a page that was read `pages_ahead`.
    pub fn after(self, pages_ahead: u16) -> Self {
        Self { pages_ahead: self.pages_ahead.max(2 * usize::from(pages_ahead)), ..self }
    }

    pub fn is_passing(self) -> bool {
        self.is_long || self.reader.is_passing
    }

    fn fate_of(self, page: &Page) -> Streamed {
        let is_first = page.streamed != Streamed::Reclaimed;
        let passes = self.reader.is_passing || self.is_long && is_first;
        if passes { Streamed::Passing } else { Streamed::Kept }
    }
}

/// Pages of one file that are being read ahead together.
pub(super) struct ReadJob {
    inode: Arc<Inode>,
    fetches: Vec<Fetch>,
}

impl Destination for ReadJob {
    fn pieces(&mut self) -> impl Iterator<Item = (BlockAddress, &mut [u8])> {
        self.fetches.iter_mut().flat_map(Fetch::pieces)
    }
}

impl Engine {
    /// The stream that a request belongs to, judged by its first page.
    pub(super) fn recognise(
        &self,
        inode: &Inode,
        page: &Page,
        request: &Range<u64>,
        reader: Reader,
        reads_before: u8,
    ) -> Option<Stream> {
        let (pages, len) = (pages_touched(request), (request.end - request.start) as usize);
        // One small random read in 64 follows its page's last read by chance.
        let is_in_sequence = || match reads_before {
            0 => request.start == 0 && len >= PAGE_BYTES,
            1 => page.pages_ahead > 0 || len >= PAGE_BYTES / 8,
            _ => true,
        };
        let pages_ahead = match reader.pattern {
            Pattern::Sequential => usize::MAX,
            Pattern::Unknown if is_in_sequence() => 2 * (pages.end - pages.start) as usize,
            _ => return None,
        };
        let is_long = inode.size() > (self.limits.frames / PASSING_SHARE * BLOCK_BYTES) as u64;
        Some(Stream { pages_ahead, reader, is_long })
    }

    /// The most pages that one reader has under way.
    pub(super) fn pages_ahead_max(&self) -> usize {
        // A stream waits for its slowest device, so each further one needs slack as well.
        let depths = 2 * self.store.devices.count() - 1;
        (self.read_lanes.depth_bytes(READ_DEPTH_BYTES) / PAGE_BYTES * depths)
            .min(self.limits.frames / PAGE_BLOCKS / 16)
            .clamp(1, u16::MAX.into())
    }

    /// Starts reading what is left of a request and, for a stream, what comes after it.
    pub(super) fn read_ahead(&self, inode: &Arc<Inode>, rest: Range<u64>, stream: Option<Stream>) {
        let pages_max = self.pages_ahead_max();
        let pages_ahead = stream.map_or(1, |stream| stream.pages_ahead.min(pages_max));
        let page_of = |offset: u64| offset / PAGE_BYTES as u64;
        let (first, asked_end) = (page_of(rest.start), rest.end.div_ceil(PAGE_BYTES as u64));
        let end = asked_end + stream.map_or(0, |_| pages_ahead as u64);
        let end = end.min(first + 1 + pages_max as u64);
        let whole_jobs = end - end % PAGES_PER_JOB;
        let end = if end != asked_end && whole_jobs > first + 1 { whole_jobs } else { end };
        let end_byte = if stream.is_some() { inode.size() } else { rest.end };
        let bytes = rest.start..end_byte.min(page_start(end));
        // A stream's pages that are under way come first, so the search is from the far end.
        let is_under_way =
            |index: &u64| inode.pages.get(*index).is_some_and(|page| page.lock().pages_ahead > 0);
        let mut pages = pages_touched(&bytes);
        pages.start = pages.clone().rfind(is_under_way).map_or(pages.start, |last| last + 1);
        if pages.is_empty() {
            return;
        }
        let mut lane = self.read_lanes.take_own();
        self.read_lanes.note_submission();
        let mark = |page: &mut Page| {
            page.pages_ahead = pages_ahead as u16;
            if let Some(stream) = stream.filter(|_| page.cached() == 0 && page.read_lane.is_none())
            {
                page.streamed = stream.fate_of(page);
            }
        };
        // All the lanes together leave half the frames alone.
        let lane_bytes_max =
            (2 * pages_max * PAGE_BYTES).min(self.limits.frames / 2 / LANES * BLOCK_BYTES);
        if lane.bytes() > lane_bytes_max {
            self.finish_reads(&mut lane, false);
        }
        while !pages.is_empty() && lane.bytes() <= lane_bytes_max {
            // The reader copies one page while the next is still on its way.
            let is_awaited = pages.start < asked_end.min(first + 2 * PAGES_PER_JOB);
            let count = if is_awaited { 1 } else { PAGES_PER_JOB - pages.start % PAGES_PER_JOB };
            self.queue_reads(&mut lane, inode, pages.by_ref().take(count as usize), &bytes, mark);
        }
        lane.submit();
    }

    /// Brings a range into the cache, and returns once the last of it is under way.
    pub(super) fn prefetch(&self, inode: &Arc<Inode>, bytes: Range<u64>) {
        for first in pages_touched(&bytes).step_by(PAGES_PER_JOB as usize) {
            let mut lane = self.read_lanes.take_own();
            while lane.bytes() > self.pages_ahead_max() * PAGE_BYTES {
                self.finish_reads(&mut lane, true);
            }
            let pages = (first..pages_touched(&bytes).end).take(PAGES_PER_JOB as usize);
            self.queue_reads(&mut lane, inode, pages, &bytes, |_| {});
            lane.submit();
            drop(lane);
            self.trim();
        }
    }

    /// Makes one job of what some pages lack of `bytes`.
    fn queue_reads(
        &self,
        lane: &mut Lane<'_, ReadJob>,
        inode: &Arc<Inode>,
        pages: impl Iterator<Item = u64>,
        bytes: &Range<u64>,
        mark: impl Fn(&mut Page),
    ) {
        let begin = |shared: &SharedPage, page: &mut Page| {
            mark(page);
            let blocks = blocks_touched(&range_in_page(bytes, page.index)) & page.unread();
            (blocks != 0 && page.read_lane.is_none()).then(|| {
                page.read_lane = Some(lane.number as u8);
                self.prepare_fetch(shared, page, blocks)
            })
        };
        // The reader will meet any error itself, if it gets that far.
        let fetch = |index| self.with_page(inode, index, |_| true, begin).ok().flatten();
        let fetches: Vec<_> = pages.filter_map(fetch).collect();
        if !fetches.is_empty() {
            lane.queue(&self.store.devices)
                .push_read(ReadJob { inode: Arc::clone(inode), fetches });
        }
    }

    /// Waits until a page that is being read ahead in a lane has arrived, or failed to.
    pub(super) fn wait_for_read_ahead(&self, shared: &SharedPage, number: u8) {
        let mut lane = self.read_lanes.take(number.into());
        while lane.is_in_use() && shared.lock().read_lane == Some(number) {
            lane.poll_briefly();
            // Checksumming a page just before it is copied out brings it into the processor's cache once.
            lane.next_finished().into_iter().for_each(|(job, _)| self.finish_read(job));
        }
    }

    /// Gives the frames some way behind a passing stream back, for its next pages to use.
    pub(super) fn reclaim_behind(&self, inode: &Inode, finished: u64) {
        let behind = PAGES_BEHIND
            .into_iter()
            .filter_map(|pages| inode.pages.get(finished.checked_sub(pages)?));
        for shared in behind {
            let mut page = shared.lock();
            let was_read = page.pages_ahead == 0;
            if page.life == Life::Live && page.streamed == Streamed::Passing && was_read {
                (page.cache, page.streamed) = (None, Streamed::Reclaimed);
                self.settle(inode, &mut page);
            }
        }
    }

    /// Takes in what streams have left behind.
    pub(super) fn reap_idle_read_lanes(&self) {
        self.read_lanes
            .idle()
            .for_each(|mut lane| self.finish_reads(&mut lane, self.store.devices.defers_io()));
    }

    fn finish_reads(&self, lane: &mut Lane<'_, ReadJob>, wait: bool) {
        lane.turn(wait, |job, _| self.finish_read(job));
    }

    fn finish_read(&self, job: ReadJob) {
        for fetch in job.fetches {
            self.finish_early_fetch(&job.inode, fetch, |page| page.read_lane = None);
        }
    }
}

/// How many reads in sequence end where one begins, at `start` in a locked page.
pub(super) fn reads_leading_to(inode: &Inode, page: &Page, start: usize) -> u8 {
    let ending_at =
        |page: &Page, end| if page.read_end as usize == end { page.reads_in_sequence } else { 0 };
    if start > 0 {
        return ending_at(page, start);
    }
    let before = page.index.checked_sub(1).and_then(|index| inode.pages.get(index));
    // This thread holds a page lock already, so it must not wait for another.
    before.and_then(|before| Some(ending_at(&*before.try_lock()?, PAGE_BYTES))).unwrap_or(0)
}
