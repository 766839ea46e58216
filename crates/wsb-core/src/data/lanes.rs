//! Lanes: the queues that flushes and read-ahead are submitted to.
//!
//! No thread owns a lane. Whoever holds one reaps it and publishes what has finished, so a thread
//! that waits for a flush does the work itself and needs no wake-up from another.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::flush::{JOB_BLOCKS, Job};
use super::inode::Inode;
use super::page::Page;
use crate::device::{Devices, Payload, Queue};
use crate::error::{Error, Result};
use crate::sharded::thread_number;
use crate::sync::{Mutex, MutexGuard};
use crate::units::BLOCK_BYTES;

pub(super) const LANES: usize = 8;
/// What a lone writer keeps in flight for each device.
const WRITE_DEPTH_BYTES: usize = 16 << 20;
/// What a thread keeps in flight for each device when others feed the devices too. More would only
/// push the frames out of the processor's cache.
const SHARED_DEPTH_BYTES: usize = 4 << 20;
/// After this many submissions in a row, a thread is taken to be alone.
const TURNS_TO_BE_ALONE: usize = 32;

pub(super) struct Lanes<T: 'static> {
    queues: [Mutex<Option<Queue<T>>>; LANES],
    next_to_wait_for: AtomicUsize,
    last_submitter: AtomicUsize,
    turns_in_a_row: AtomicUsize,
}

pub(super) struct Lane<'a, T: 'static> {
    pub number: usize,
    queue: MutexGuard<'a, Option<Queue<T>>>,
}

impl<T> Lanes<T> {
    pub fn new() -> Self {
        Self {
            queues: Default::default(),
            next_to_wait_for: 0.into(),
            last_submitter: usize::MAX.into(),
            turns_in_a_row: TURNS_TO_BE_ALONE.into(),
        }
    }

    pub fn note_submission(&self) {
        let last = self.last_submitter.swap(thread_number(), Relaxed);
        if last == thread_number() || last == usize::MAX {
            self.turns_in_a_row.fetch_add(1, Relaxed);
        } else {
            self.turns_in_a_row.store(0, Relaxed);
        }
    }

    /// How much a thread should keep in flight for each device.
    pub fn depth_bytes(&self, alone_bytes: usize) -> usize {
        if self.turns_in_a_row.load(Relaxed) >= TURNS_TO_BE_ALONE {
            alone_bytes
        } else {
            SHARED_DEPTH_BYTES
        }
    }

    pub fn take_any(&self) -> Lane<'_, T> {
        self.idle()
            .next()
            .unwrap_or_else(|| self.take(self.next_to_wait_for.fetch_add(1, Relaxed) % LANES))
    }

    /// Threads that each wait for their own requests stay out of each other's way in their own lanes.
    pub fn take_own(&self) -> Lane<'_, T> {
        let number = thread_number() % LANES;
        self.queues[number]
            .try_lock()
            .map_or_else(|| self.take_any(), |queue| Lane { number, queue })
    }

    /// The lanes that nobody holds.
    pub fn idle(&self) -> impl Iterator<Item = Lane<'_, T>> {
        (0..LANES)
            .filter_map(|number| Some(Lane { number, queue: self.queues[number].try_lock()? }))
    }

    pub fn take(&self, number: usize) -> Lane<'_, T> {
        Lane { number, queue: self.queues[number].lock() }
    }
}

impl<T> Lane<'_, T> {
    pub fn bytes(&self) -> usize {
        self.queue.as_ref().map_or(0, Queue::bytes)
    }

    pub fn is_in_use(&self) -> bool {
        self.bytes() > 0
    }

    /// A lane gets its ring when it is first used.
    pub fn queue(&mut self, devices: &Arc<Devices>) -> &mut Queue<T> {
        self.queue.get_or_insert_with(|| Queue::new(devices))
    }

    /// Starts what is queued, and leaves what has finished for later.
    pub fn submit(&mut self) {
        self.queue.iter_mut().for_each(Queue::submit);
    }

    pub fn poll_briefly(&mut self) {
        self.queue.iter_mut().for_each(Queue::poll_briefly);
    }

    pub fn next_finished(&mut self) -> Option<(T, Result<()>)> {
        self.queue.as_mut()?.next_finished()
    }

    pub fn turn(&mut self, wait: bool, done: impl FnMut(T, Result<()>)) {
        if let Some(queue) = self.queue.as_mut() {
            queue.turn(wait, done);
        }
    }
}

impl Engine {
    /// Starts a job's writes, and waits only if the lane has too much in flight.
    pub(super) fn submit_job(&self, lane: &mut Lane<'_, Job>, job: Job) -> Result<()> {
        if job.pieces().next().is_none() {
            return job.flushes.into_iter().try_for_each(|flush| self.publish(flush));
        }
        // The job is ready before the wait, so that the devices have it as soon as they run dry.
        self.wait_for_room_in(lane, 0);
        self.lanes.note_submission();
        lane.queue(&self.store.devices).push_write(job);
        self.reap(lane, false);
        self.store.check_healthy()
    }

    /// Publishes what has finished, and says whether the lane can take `bytes` without a wait.
    pub(super) fn has_room_in(&self, lane: &mut Lane<'_, Job>, bytes: usize) -> bool {
        self.reap(lane, false);
        lane.bytes() + bytes <= self.in_flight_bytes_max()
    }

    pub(super) fn wait_for_room_in(&self, lane: &mut Lane<'_, Job>, bytes: usize) {
        while lane.bytes() + bytes >= self.in_flight_bytes_max()
            && let Some((job, outcome)) = lane.next_finished()
        {
            self.finish_job(job, outcome);
        }
    }

    /// Waits until the next job will make no more than one for each device.
    pub(super) fn shorten(&self, lane: &mut Lane<'_, Job>) {
        while lane.bytes() > (self.store.devices.count() - 1) * JOB_BLOCKS * BLOCK_BYTES {
            self.reap(lane, true);
        }
    }

    fn in_flight_bytes_max(&self) -> usize {
        self.store
            .devices
            .total_depth_bytes(self.lanes.depth_bytes(WRITE_DEPTH_BYTES))
            .min(self.limits.dirty_frames() * BLOCK_BYTES / 2)
    }

    /// Waits for the flush of a page that is in flight now, if there is one.
    pub(super) fn wait_for_flush(&self, inode: &Inode, index: u64) -> Result<()> {
        let Some(shared) = inode.pages.get(index) else { return Ok(()) };
        let flight =
            |page: &Page| page.flushing.as_ref().map(|flushing| (flushing.lane, page.version));
        let Some(awaited) = flight(&shared.lock()) else { return Ok(()) };
        let mut lane = self.lanes.take(awaited.0);
        while flight(&shared.lock()) == Some(awaited) {
            if !lane.is_in_use() {
                // Its write failed, or the thread that froze it did.
                return Err(self.store.fail(Error::new(libc::EIO, "a flush was abandoned")));
            }
            self.reap(&mut lane, true);
        }
        Ok(())
    }

    /// Waits for every flush in flight. Returns whether there was one.
    pub(super) fn drain_lanes(&self) -> bool {
        let mut found = false;
        for mut lane in (0..LANES).map(|number| self.lanes.take(number)) {
            while lane.is_in_use() {
                found = true;
                self.reap(&mut lane, true);
            }
        }
        found
    }

    /// Publishes what has finished in the lanes that nobody is using.
    pub(super) fn reap_idle_lanes(&self) {
        for mut lane in self.lanes.idle() {
            self.reap(&mut lane, self.store.devices.defers_io());
        }
    }

    fn reap(&self, lane: &mut Lane<'_, Job>, wait: bool) {
        lane.turn(wait, |job, outcome| self.finish_job(job, outcome));
    }

    /// A failure fails the volume, and leaves its pages frozen so that they can still be read.
    fn finish_job(&self, job: Job, outcome: Result<()>) {
        let publish = |()| job.flushes.into_iter().try_for_each(|flush| self.publish(flush));
        let _ = self.store.vital(outcome.and_then(publish));
    }
}
