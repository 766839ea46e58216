//! Reads and writes that their submitter does not wait for.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::request::{Direction, Request, Ring};
use super::set::Devices;
use crate::error::Result;
use crate::units::BlockAddress;

/// Something that owns the bytes that it wants written.
pub(crate) trait Payload {
    /// The buffers and where each goes.
    fn pieces(&self) -> impl Iterator<Item = (BlockAddress, &[u8])>;
}

/// Something that owns the buffers that it wants filled.
pub(crate) trait Destination {
    /// The buffers and where each comes from.
    fn pieces(&mut self) -> impl Iterator<Item = (BlockAddress, &mut [u8])>;
}

/// Holds each job until the devices are done with its buffers.
pub(crate) struct Queue<T: 'static> {
    devices: Arc<Devices>,
    ring: Ring,
    in_flight: HashMap<u64, InFlight<T>, foldhash::fast::FixedState>,
    /// Jobs that the devices are done with.
    finished: VecDeque<InFlight<T>>,
    next_tag: u64,
    bytes: usize,
}

struct InFlight<T> {
    /// In an `Arc`, so that it does not move while the ring points into it.
    job: Arc<T>,
    requests_left: usize,
    bytes: usize,
    outcome: Result<()>,
}

impl<T> Queue<T> {
    pub fn new(devices: &Arc<Devices>) -> Self {
        let (devices, ring) = (Arc::clone(devices), devices.new_ring());
        Self {
            devices,
            ring,
            in_flight: HashMap::default(),
            finished: VecDeque::new(),
            next_tag: 0,
            bytes: 0,
        }
    }

    /// The size of the jobs that have not been reported yet.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Queues a job, with at least one buffer, for the next [`Self::turn`].
    pub fn push_write(&mut self, job: T)
    where
        T: Payload,
    {
        let job = Arc::new(job);
        let pieces =
            job.pieces().map(|(start, bytes)| (start, std::ptr::from_ref(bytes).cast_mut()));
        let requests = Request::gather(Direction::Write, pieces);
        // SAFETY: the buffers are borrowed from the job.
        unsafe { self.push(job, requests) };
    }

    /// The same for a read.
    pub fn push_read(&mut self, job: T)
    where
        T: Destination,
    {
        let mut job = Arc::new(job);
        let pieces = Arc::get_mut(&mut job).expect("the job is new").pieces();
        let requests = Request::gather(
            Direction::Read,
            pieces.map(|(start, bytes)| (start, std::ptr::from_mut(bytes))),
        );
        // SAFETY: the buffers are borrowed exclusively from the job.
        unsafe { self.push(job, requests) };
    }

    /// # Safety
    /// The requests' memory must be theirs for as long as nothing touches the job.
    unsafe fn push(&mut self, job: Arc<T>, requests: Vec<Request>) {
        let bytes = requests.iter().map(|request| request.bytes).sum();
        let job = InFlight { job, requests_left: requests.len(), bytes, outcome: Ok(()) };
        self.next_tag += 1;
        self.bytes += bytes;
        self.in_flight.insert(self.next_tag, job);
        for request in requests {
            // SAFETY: nothing touches the job until its last request is reported, or `drop` has
            // waited for the kernel.
            unsafe { self.ring.push(&self.devices, request, self.next_tag) };
        }
    }

    /// The requests that [`Self::submit`] would start.
    pub fn queued(&self) -> usize {
        self.ring.queued()
    }

    pub fn submit(&mut self) {
        self.ring.submit(&self.devices);
    }

    pub fn poll_briefly(&mut self) {
        if self.finished.is_empty() {
            self.ring.poll_briefly(&self.devices);
        }
    }

    /// A descriptor that is readable while a request has finished, if requests run by themselves.
    pub fn watch(&self) -> Option<OwnedFd> {
        self.ring.watch()
    }

    /// Submits what is queued and hands back finished jobs. With `wait`, makes some progress.
    pub fn turn(&mut self, wait: bool, mut done: impl FnMut(T, Result<()>)) {
        self.collect(wait);
        while let Some((job, outcome)) = self.pop_finished() {
            done(job, outcome);
        }
    }

    /// Waits for one job, if any is left. Devices finish many at once, and taking them one at a time
    /// lets the caller give the devices more work sooner.
    pub fn next_finished(&mut self) -> Option<(T, Result<()>)> {
        while self.finished.is_empty() && !self.in_flight.is_empty() {
            self.collect(true);
        }
        self.pop_finished()
    }

    fn pop_finished(&mut self) -> Option<(T, Result<()>)> {
        let flight = self.finished.pop_front()?;
        self.bytes -= flight.bytes;
        Some((Arc::into_inner(flight.job).expect("it has no other owner"), flight.outcome))
    }

    fn collect(&mut self, wait: bool) {
        self.ring.turn(&self.devices, wait && self.finished.is_empty(), |tag, outcome| {
            let flight = self.in_flight.get_mut(&tag).expect("a request has its job");
            flight.requests_left -= 1;
            if outcome.is_err() {
                flight.outcome = outcome;
            }
            if flight.requests_left == 0 {
                self.finished.extend(self.in_flight.remove(&tag));
            }
        });
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        self.ring.abandon(&self.devices);
    }
}
