//! Reads, writes and syncs as futures that need no particular runtime.
//!
//! A future only waits until the blocking call would not, and then makes that call. So there is one
//! read path and one write path, and no device or other thread ever sees the caller's buffer, which
//! is why a future may be dropped at any time.
//!
//! Reads of data share a ring. One of their futures polls it for a moment, and after that a pooled
//! thread reaps it. Every other wait is handed to a pooled thread. No future waits for another,
//! since that one may never be polled again.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_lock::Semaphore;
use futures_channel::oneshot;
use futures_lite::future::yield_now;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Engine;
use super::fetch::Fetch;
use super::inode::Inode;
use super::lanes::{LANES, Lane, Lanes};
use super::page::{Page, SharedPage};
use super::page_map::page_keys;
use super::read::{Need, Reader};
use super::usage::Limits;
use super::write::checked_end;
use crate::device::Destination;
use crate::error::Result;
use crate::signal::Signal;
use crate::sync::Mutex;
use crate::units::{
    BLOCK_BYTES, BlockAddress, PAGE_BYTES, page_start, pages_touched, range_in_page,
};

/// Fetches in flight, also those of futures that are gone, take at most this fraction of the frames.
const FETCHES_SHARE: usize = 4;
/// A write waits for room once for each piece of this size, which is one request.
const WRITE_PIECE_BYTES: u64 = 1 << 20;
/// A future that is dropped, or not polled again, leaves its reads unsubmitted for this long.
const REAPER_PATIENCE: Duration = Duration::from_millis(2);
/// The most that a fast device needs for a deep queue of small reads.
const POLL_TIME: Duration = Duration::from_millis(2);
/// A poller that leaves is mostly followed by another within this time, and the reaper can rest.
const POLLER_CHANGE_TIME: Duration = Duration::from_micros(100);
/// The devices start on this many reads while further futures are being polled.
const FETCHES_PER_SUBMIT: usize = 32;

pub(super) struct AwaitedFetches {
    lanes: Lanes<Awaited>,
    watches: [Arc<Watch>; LANES],
    /// The fetches that each lane has no room for yet. They hold no frames. Locked after the lane.
    backlogs: [Mutex<VecDeque<Awaited>>; LANES],
    bytes_max: usize,
    /// Without io_uring, pooled threads fetch.
    fetching_threads: Semaphore,
}

impl AwaitedFetches {
    pub fn new(limits: &Limits) -> Self {
        let bytes_max = limits.frames / FETCHES_SHARE * BLOCK_BYTES;
        Self {
            lanes: Lanes::new(),
            watches: Default::default(),
            backlogs: Default::default(),
            bytes_max,
            fetching_threads: Semaphore::new((bytes_max / PAGE_BYTES).max(1)),
        }
    }
}

/// Who looks out for a lane's completions.
#[derive(Default)]
struct Watch {
    /// Changed only with the lane held.
    has_reaper: AtomicBool,
    has_poller: AtomicBool,
    /// The reaper stays out of the way for as long as a poller keeps setting this.
    is_polled: AtomicBool,
    poller_left: Signal,
}

/// The one future of a lane that stays awake, which saves two wake-ups for each batch of reads.
struct Poller<'a>(&'a Watch);

impl Drop for Poller<'_> {
    fn drop(&mut self) {
        self.0.is_polled.store(false, Relaxed);
        self.0.has_poller.store(false, Relaxed);
        self.0.poller_left.raise();
    }
}

struct Awaited {
    inode: Arc<Inode>,
    fetch: Box<Fetch>,
    /// Dropping it wakes the future.
    done: oneshot::Sender<()>,
}

impl Destination for Awaited {
    fn pieces(&mut self) -> impl Iterator<Item = (BlockAddress, &mut [u8])> {
        self.fetch.pieces()
    }
}

impl Engine {
    pub async fn read_async(
        self: &Arc<Self>,
        inode: &Arc<Inode>,
        target: &mut [u8],
        offset: u64,
        reader: Reader,
    ) -> Result<usize> {
        let (len, mut done) = (inode.bytes_from(offset, target.len()), 0);
        while done < len {
            let start = offset + done as u64;
            let fitting_end = page_start(start / PAGE_BYTES as u64 + self.pages_ahead_max() as u64);
            let piece = start..fitting_end.min(offset + len as u64);
            let target = &mut target[done..][..(piece.end - start) as usize];
            let has_missed = self.bring_in(inode, piece).await?;
            let count = self.read(inode, target, start, Reader { has_missed, ..reader })?;
            done += count;
            if count < target.len() {
                break;
            }
        }
        Ok(inode.bytes_from(offset, done))
    }

    pub async fn write_async(
        self: &Arc<Self>,
        inode: &Arc<Inode>,
        bytes: &[u8],
        offset: u64,
    ) -> Result<usize> {
        let (end, mut done) = (checked_end(offset, bytes.len() as u64)?, 0);
        loop {
            let start = offset + done as u64;
            let piece = start..end.min((start + 1).next_multiple_of(WRITE_PIECE_BYTES));
            let bytes = &bytes[done..][..(piece.end - start) as usize];
            if self.would_wait_to_write(&piece) {
                self.in_pool(move |engine| engine.wait_to_write(&piece)).await?;
            }
            match self.write(inode, bytes, start) {
                Err(error) if done > 0 && error.errno() == libc::ENOSPC => return Ok(done),
                written => done += written?,
            }
            if offset + (done as u64) < start + bytes.len() as u64 || offset + done as u64 == end {
                return Ok(done);
            }
        }
    }

    pub async fn sync_async(self: &Arc<Self>, inode: &Arc<Inode>) -> Result<()> {
        let inode = Arc::clone(inode);
        self.in_pool(move |engine| engine.sync_file(&inode)).await
    }

    async fn in_pool<T: Send + 'static>(
        self: &Arc<Self>,
        wait: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let engine = Arc::clone(self);
        blocking::unblock(move || wait(&engine)).await
    }

    /// Waits until the cache has what a read of `bytes` needs. Returns whether anything was missing.
    async fn bring_in(self: &Arc<Self>, inode: &Arc<Inode>, bytes: Range<u64>) -> Result<bool> {
        let (mut has_missed, mut started) = (false, Vec::new());
        for index in pages_touched(&bytes) {
            let range = range_in_page(&bytes, index);
            let look = move |engine: &Self, inode: &Inode, may_read_catalog: bool| {
                let lacks_map = |page: &Page| page.map.is_none() && !page.scraps_cover(&range);
                let is_cached =
                    || engine.store.catalog.is_cached(&page_keys(inode.id, index..index + 1).start);
                let loads_map = |page: &Page| lacks_map(page) && (may_read_catalog || is_cached());
                engine.with_page(inode, index, loads_map, |shared: &SharedPage, page: &mut Page| {
                    (!lacks_map(page)).then(|| engine.need(shared, page, &range, 0))
                })
            };
            let mut need = look(self, inode, false)?;
            if need.is_none() {
                let inode = Arc::clone(inode);
                need = self.in_pool(move |engine| look(engine, &inode, true)).await?;
            }
            match need {
                None | Some(Need::Nothing) => continue,
                Some(Need::Fetch(fetch)) => started.extend(self.start_fetch(inode, fetch).await),
                Some(Need::Arrival(shared, lane)) => {
                    self.in_pool(move |engine| engine.wait_for_read_ahead(&shared, lane)).await;
                }
            }
            has_missed = true;
        }
        if !started.is_empty() {
            // The futures that are polled meanwhile share the system call.
            yield_now().await;
        }
        for (number, done) in started {
            self.wait_for_fetch(number, done).await;
        }
        Ok(has_missed)
    }

    /// Queues a fetch, and returns its lane and its end. Without io_uring it is done on return.
    async fn start_fetch(
        self: &Arc<Self>,
        inode: &Arc<Inode>,
        mut fetch: Box<Fetch>,
    ) -> Option<(usize, oneshot::Receiver<()>)> {
        let inode = Arc::clone(inode);
        if self.store.devices.defers_io() {
            let read = move |engine: &Self| {
                let _turn = engine.awaited.fetching_threads.acquire_blocking();
                let _ = engine.store.devices.read(fetch.pieces());
                engine.finish_early_fetch(&inode, *fetch, |_| {});
                engine.trim();
            };
            self.in_pool(read).await;
            return None;
        }
        let ((sender, done), mut lane) = (oneshot::channel(), self.awaited.lanes.take_any());
        let number = lane.number;
        self.awaited.backlogs[number].lock().push_back(Awaited { inode, fetch, done: sender });
        self.admit_fetches(&mut lane);
        let queue = lane.queue(&self.store.devices);
        if queue.queued() >= FETCHES_PER_SUBMIT {
            queue.submit();
        }
        let watch = &self.awaited.watches[number];
        if !watch.has_reaper.swap(true, Relaxed) {
            let (engine, watch, ring) = (Arc::downgrade(self), Arc::clone(watch), queue.watch());
            blocking::unblock(move || reap_until_idle(&engine, number, &watch, ring.as_ref()))
                .detach();
        }
        Some((number, done))
    }

    async fn wait_for_fetch(&self, number: usize, mut done: oneshot::Receiver<()>) {
        let (lanes, watch) = (&self.awaited.lanes, &*self.awaited.watches[number]);
        lanes.take(number).submit();
        if !watch.has_poller.swap(true, Relaxed) {
            let (_poller, since) = (Poller(watch), Instant::now());
            while done.try_recv().is_ok() && since.elapsed() < POLL_TIME {
                watch.is_polled.store(true, Relaxed);
                std::thread::yield_now();
                self.reap_awaited(&mut lanes.take(number), false);
                self.trim();
                yield_now().await;
            }
        }
        let _ = done.await;
    }

    fn reap_awaited(&self, lane: &mut Lane<'_, Awaited>, wait: bool) {
        lane.turn(wait, |awaited, _| {
            self.finish_early_fetch(&awaited.inode, *awaited.fetch, |_| {})
        });
        self.admit_fetches(lane);
        lane.submit();
    }

    /// Queues what the lane has room for of its backlog.
    fn admit_fetches(&self, lane: &mut Lane<'_, Awaited>) {
        let mut backlog = self.awaited.backlogs[lane.number].lock();
        if backlog.len() == backlog.capacity() {
            // Before it grows, as callers may give up and retry for as long as a device stalls.
            backlog.retain(|awaited| !awaited.done.is_canceled());
            let len = backlog.len();
            backlog.reserve(len);
        }
        // Callers take the first idle lane, so each has half the room of the one before.
        let bytes_max = self.awaited.bytes_max >> (lane.number + 1);
        while lane.bytes() < bytes_max
            && let Some(awaited) = backlog.pop_front()
        {
            if !awaited.done.is_canceled() {
                lane.queue(&self.store.devices).push_read(awaited);
            }
        }
    }
}

/// The reaper sleeps without the lane, and does not keep the volume open.
fn reap_until_idle(engine: &Weak<Engine>, number: usize, watch: &Watch, ring: Option<&OwnedFd>) {
    let patience = Timespec::try_from(REAPER_PATIENCE).expect("it is short");
    loop {
        while watch.is_polled.swap(false, Relaxed) {
            watch.poller_left.wait(REAPER_PATIENCE);
            std::thread::sleep(POLLER_CHANGE_TIME);
        }
        let sleep = |ring| poll(&mut [PollFd::new(ring, PollFlags::IN)], Some(&patience));
        let was_woken = ring.is_some_and(|ring| sleep(ring) != Ok(0));
        if watch.is_polled.load(Relaxed) {
            continue;
        }
        let Some(engine) = engine.upgrade() else { return };
        let mut lane = engine.awaited.lanes.take(number);
        engine.reap_awaited(&mut lane, ring.is_none());
        let is_idle = !was_woken && !lane.is_in_use();
        watch.has_reaper.store(!is_idle, Relaxed);
        drop(lane);
        engine.trim();
        if is_idle {
            return;
        }
    }
}
