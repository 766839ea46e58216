//! Reading ahead of sequential streams.
//!
//! A page that was read ahead remembers how far ahead its stream is running. The reader that
//! reaches it goes twice as far, up to a limit. So any number of streams can share a file, and the
//! file itself keeps no state for them.

use std::sync::Arc;

use super::Engine;
use super::inode::Inode;
use super::lanes::Lane;
use super::page::{Life, Page, SharedPage};
use super::read::Fetch;
use crate::device::Destination;
use crate::units::{BlockAddress, PAGE_BLOCKS, PAGE_BYTES};

/// How far a stream runs ahead for each device, which keeps it above the busy mark.
const PAGES_PER_DEVICE: usize = 32;
/// This many pages are one request of the largest size.
const PAGES_PER_JOB: u64 = 4;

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
    /// Starts reading the pages from `first` on, for a stream that has been `pages` ahead.
    pub(super) fn read_ahead(&self, inode: &Arc<Inode>, first: u64, pages: usize) {
        let pages_max = (PAGES_PER_DEVICE * self.store.devices.count())
            .min(self.limits.frames / PAGE_BLOCKS / 16)
            .min(u8::MAX.into());
        let pages = (2 * pages).min(pages_max);
        let end = first + pages as u64;
        let end = if end - end % PAGES_PER_JOB > first { end - end % PAGES_PER_JOB } else { end };
        let end = end.min(inode.size().div_ceil(PAGE_BYTES as u64));
        // A stream's pages that are under way come first, so the search is from the far end.
        let is_under_way =
            |index: &u64| inode.pages.get(*index).is_some_and(|page| page.lock().pages_ahead > 0);
        let first = (first..end).rfind(is_under_way).map_or(first, |last| last + 1);
        if first >= end {
            return;
        }
        let mut lane = self.read_lanes.take_any();
        self.finish_reads(&mut lane, false);
        for start in (first..end).step_by(PAGES_PER_JOB as usize) {
            if lane.bytes() > 2 * pages_max * PAGE_BYTES {
                break;
            }
            let begin = |shared: &SharedPage, page: &mut Page| {
                let blocks = page.loaded_map().mapped() & !page.cached();
                page.pages_ahead = pages as u8;
                (blocks != 0 && page.read_lane.is_none()).then(|| {
                    page.read_lane = Some(lane.number as u8);
                    self.prepare_fetch(shared, page, blocks)
                })
            };
            // The reader will meet any error itself, if it gets that far.
            let fetch = |index| self.with_page(inode, index, |_| true, begin).ok().flatten();
            let fetches: Vec<_> =
                (start..end.min(start + PAGES_PER_JOB)).filter_map(fetch).collect();
            if !fetches.is_empty() {
                lane.queue(&self.store.devices)
                    .push_read(ReadJob { inode: Arc::clone(inode), fetches });
            }
        }
        self.finish_reads(&mut lane, false);
    }

    /// Waits until a page that is being read ahead in a lane has arrived, or failed to.
    pub(super) fn wait_for_read_ahead(&self, shared: &SharedPage, number: u8) {
        let mut lane = self.read_lanes.take(number.into());
        while lane.is_in_use() && shared.lock().read_lane == Some(number) {
            self.finish_reads(&mut lane, true);
        }
    }

    /// Takes in what streams have left behind.
    pub(super) fn reap_idle_read_lanes(&self) {
        self.read_lanes
            .idle()
            .for_each(|mut lane| self.finish_reads(&mut lane, self.store.devices.defers_io()));
    }

    fn finish_reads(&self, lane: &mut Lane<'_, ReadJob>, wait: bool) {
        lane.turn(wait, |job, _| {
            for mut fetch in job.fetches {
                fetch.drop_spoiled();
                let shared = Arc::clone(&fetch.shared);
                let mut page = shared.lock();
                if page.life == Life::Live {
                    page.read_lane = None;
                    self.install(&job.inode, &mut page, &mut fetch);
                }
            }
        });
    }
}
