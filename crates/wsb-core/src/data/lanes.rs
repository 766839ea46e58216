//! Lanes: the write queues that flushes are submitted to.
//!
//! No thread owns a lane. Whoever holds one reaps it and publishes what has finished, so a thread
//! that waits for a flush does the work itself and needs no wake-up from another.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};

use super::Engine;
use super::flush::Job;
use super::inode::Inode;
use super::page::Page;
use crate::device::{Payload, WriteQueue};
use crate::error::{Error, Result};
use crate::units::BLOCK_BYTES;

const LANES: usize = 8;
/// What a lane keeps in flight for each device: enough to stay above the busy mark.
const IN_FLIGHT_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Lanes {
    queues: [Mutex<Option<WriteQueue<Job>>>; LANES],
    next_to_wait_for: AtomicUsize,
}

pub(super) struct Lane<'a> {
    pub number: usize,
    queue: MutexGuard<'a, Option<WriteQueue<Job>>>,
}

impl Lanes {
    pub fn take_any(&self) -> Lane<'_> {
        let free = (0..LANES).find_map(|number| self.try_take(number));
        free.unwrap_or_else(|| self.take(self.next_to_wait_for.fetch_add(1, Relaxed) % LANES))
    }

    fn try_take(&self, number: usize) -> Option<Lane<'_>> {
        self.queues[number].try_lock().map(|queue| Lane { number, queue })
    }

    fn take(&self, number: usize) -> Lane<'_> {
        Lane { number, queue: self.queues[number].lock() }
    }
}

impl Lane<'_> {
    fn bytes(&self) -> usize {
        self.queue.as_ref().map_or(0, WriteQueue::bytes)
    }
}

impl Engine {
    /// Starts a job's writes, and waits only if the lane has too much in flight.
    pub(super) fn submit_job(&self, lane: &mut Lane<'_>, job: Job) -> Result<()> {
        if job.pieces().next().is_none() {
            return job.0.into_iter().try_for_each(|flush| self.publish(flush));
        }
        let devices = &self.store.devices;
        lane.queue.get_or_insert_with(|| WriteQueue::new(devices)).push(job);
        self.reap(lane, false);
        let bytes_max =
            (IN_FLIGHT_BYTES * devices.count()).min(self.limits.dirty_frames() * BLOCK_BYTES / 2);
        while lane.bytes() > bytes_max {
            self.reap(lane, true);
        }
        self.store.check_healthy()
    }

    /// Waits for the flush of a page that is in flight now, if there is one.
    pub(super) fn wait_for_flush(&self, inode: &Inode, index: u64) -> Result<()> {
        let Some(shared) = inode.pages.get(index) else { return Ok(()) };
        let flight =
            |page: &Page| page.flushing.as_ref().map(|flushing| (flushing.lane, page.version));
        let Some(awaited) = flight(&shared.lock()) else { return Ok(()) };
        let mut lane = self.lanes.take(awaited.0);
        while flight(&shared.lock()) == Some(awaited) {
            if lane.bytes() == 0 {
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
            while lane.bytes() > 0 {
                found = true;
                self.reap(&mut lane, true);
            }
        }
        found
    }

    /// Publishes what has finished in the lanes that nobody is using.
    pub(super) fn reap_idle_lanes(&self) {
        for mut lane in (0..LANES).filter_map(|number| self.lanes.try_take(number)) {
            self.reap(&mut lane, self.store.devices.defers_writes());
        }
    }

    /// A failure fails the volume, and leaves its pages frozen so that they can still be read.
    fn reap(&self, lane: &mut Lane<'_>, wait: bool) {
        let Some(queue) = lane.queue.as_mut() else { return };
        queue.turn(wait, |Job(flushes), outcome| {
            let published = outcome
                .and_then(|()| flushes.into_iter().try_for_each(|flush| self.publish(flush)));
            let _ = self.store.vital(published);
        });
    }
}
