//! Writes that their submitter does not wait for.

use std::collections::HashMap;
use std::sync::Arc;

use super::request::{Direction, Request, Ring};
use super::set::Devices;
use crate::error::Result;
use crate::units::BlockAddress;

/// Something that owns the bytes that it wants written.
pub(crate) trait Payload: 'static {
    /// The buffers and where each goes. There is at least one.
    fn pieces(&self) -> impl Iterator<Item = (BlockAddress, &[u8])>;
}

/// Holds each payload until the devices are done with it.
pub(crate) struct WriteQueue<T: Payload> {
    devices: Arc<Devices>,
    ring: Ring,
    in_flight: HashMap<u64, InFlight<T>, foldhash::fast::FixedState>,
    next_tag: u64,
    bytes: usize,
}

struct InFlight<T> {
    /// Shared, so that it neither moves nor changes while the ring points into it.
    payload: Arc<T>,
    requests_left: usize,
    bytes: usize,
    outcome: Result<()>,
}

impl<T: Payload> WriteQueue<T> {
    pub fn new(devices: &Arc<Devices>) -> Self {
        let (devices, ring) = (Arc::clone(devices), devices.new_ring());
        Self { devices, ring, in_flight: HashMap::default(), next_tag: 0, bytes: 0 }
    }

    /// The size of the payloads that have not been reported yet.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Queues a payload, whose addresses came from the allocator, for the next [`Self::turn`].
    pub fn push(&mut self, payload: T) {
        let payload = Arc::new(payload);
        let pieces =
            payload.pieces().map(|(start, bytes)| (start, std::ptr::from_ref(bytes).cast_mut()));
        let requests = Request::gather(Direction::Write, pieces);
        let bytes = requests.iter().map(|request| request.bytes).sum();
        let job = InFlight { payload, requests_left: requests.len(), bytes, outcome: Ok(()) };
        self.next_tag += 1;
        self.bytes += bytes;
        self.in_flight.insert(self.next_tag, job);
        for request in requests {
            // SAFETY: the buffers are borrowed from the payload, which nothing touches until its
            // last request is reported; `drop` waits for that too.
            unsafe { self.ring.push(&self.devices, request, self.next_tag) };
        }
    }

    /// Submits what is queued and hands back finished payloads. With `wait`, makes some progress.
    pub fn turn(&mut self, wait: bool, mut done: impl FnMut(T, Result<()>)) {
        self.ring.turn(&self.devices, wait, |tag, outcome| {
            let job = self.in_flight.get_mut(&tag).expect("a request has its payload");
            job.requests_left -= 1;
            if outcome.is_err() {
                job.outcome = outcome;
            }
            if job.requests_left == 0 {
                let job = self.in_flight.remove(&tag).expect("it was just seen");
                self.bytes -= job.bytes;
                done(Arc::into_inner(job.payload).expect("it has no other owner"), job.outcome);
            }
        });
    }
}

impl<T: Payload> Drop for WriteQueue<T> {
    fn drop(&mut self) {
        self.ring.abandon(&self.devices);
    }
}
