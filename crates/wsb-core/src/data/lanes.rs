//! Lanes: the queues that flushes and read-ahead are submitted to.
//!
//! No thread owns a lane. Whoever holds one reaps it and publishes what has finished, so a thread
//! that waits for a flush does the work itself and needs no wake-up from another.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::flush::Job;
use super::inode::Inode;
use super::page::Page;
use crate::device::{Devices, Payload, Queue};
use crate::error::{Error, Result};
use crate::sync::{Mutex, MutexGuard};
use crate::units::BLOCK_BYTES;

pub(super) const LANES: usize = 8;
/// What a lane keeps in flight for each device: enough to stay above the busy mark.
const IN_FLIGHT_BYTES: usize = 8 << 20;

pub(super) struct Lanes<T: 'static> {
    queues: [Mutex<Option<Queue<T>>>; LANES],
    next_to_wait_for: AtomicUsize,
}

pub(super) struct Lane<'a, T: 'static> {
    pub number: usize,
    queue: MutexGuard<'a, Option<Queue<T>>>,
}

impl<T> Lanes<T> {
    pub fn new() -> Self {
        Self { queues: Default::default(), next_to_wait_for: AtomicUsize::new(0) }
    }

    pub fn take_any(&self) -> Lane<'_, T> {
        self.idle()
            .next()
            .unwrap_or_else(|| self.take(self.next_to_wait_for.fetch_add(1, Relaxed) % LANES))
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
            return job.0.into_iter().try_for_each(|flush| self.publish(flush));
        }
        lane.queue(&self.store.devices).push_write(job);
        self.make_room_in(lane, 0, true);
        self.store.check_healthy()
    }

    /// Publishes what has finished. Returns whether the lane can take `bytes` more.
    pub(super) fn make_room_in(&self, lane: &mut Lane<'_, Job>, bytes: usize, wait: bool) -> bool {
        let bytes_max = (IN_FLIGHT_BYTES * self.store.devices.count())
            .min(self.limits.dirty_frames() * BLOCK_BYTES / 2)
            .saturating_sub(bytes);
        self.reap(lane, false);
        while wait && lane.bytes() > bytes_max {
            self.reap(lane, true);
        }
        lane.bytes() <= bytes_max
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

    /// A failure fails the volume, and leaves its pages frozen so that they can still be read.
    fn reap(&self, lane: &mut Lane<'_, Job>, wait: bool) {
        lane.turn(wait, |Job(flushes), outcome| {
            let published = outcome
                .and_then(|()| flushes.into_iter().try_for_each(|flush| self.publish(flush)));
            let _ = self.store.vital(published);
        });
    }
}
