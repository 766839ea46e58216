//! A volume's devices, addressed by block: blocking batched I/O, flushes, and each one's Bcount.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Device;
use super::request::{Direction, Request, Ring};
use crate::error::{Error, Result};
use crate::stats::DeviceStats;
use crate::sync::{AtomicBool, AtomicU64, Mutex};
use crate::units::{BLOCK_BYTES, BlockAddress, MIB};

/// A device with more than this in flight gains nothing from more.
const BUSY_BYTES: u64 = 4 * MIB;
const IDLE_RINGS_MAX: usize = 16;

pub(crate) struct Devices {
    members: Vec<Member>,
    use_uring: bool,
    idle_rings: Mutex<Vec<Ring>>,
    /// Held during a flush. It keeps the first failure, since a second flush could hide the loss.
    flushing: Mutex<Result<()>>,
    flushes_begun: AtomicU64,
    flushes_done: AtomicU64,
}

struct Member {
    device: Arc<dyn Device>,
    unflushed: AtomicBool,
    /// Bytes in flight.
    bcount: AtomicU64,
    reads: Traffic,
    writes: Traffic,
    flushes: AtomicU64,
}

#[derive(Default)]
struct Traffic {
    requests: AtomicU64,
    bytes: AtomicU64,
}

impl Traffic {
    fn count(&self, bytes: usize) {
        self.requests.fetch_add(1, Relaxed);
        self.bytes.fetch_add(bytes as u64, Relaxed);
    }
}

/// Names the first flush that covers some completed writes. The default needs none.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FlushTicket(u64);

impl Devices {
    pub fn new(devices: Vec<Arc<dyn Device>>, want_uring: bool) -> Self {
        let possible = want_uring && devices.iter().all(|device| device.descriptor().is_some());
        let warn = |error: &io::Error| {
            tracing::warn!(
                "io_uring is not available ({error}); using slower pread/pwrite. Allow it in the \
                 container's seccomp profile, or with `sysctl kernel.io_uring_disabled=0`"
            );
        };
        let uring = possible.then(|| Ring::open_uring().inspect_err(warn).ok()).flatten();
        let member = |device| Member {
            device,
            // A crashed process may have left writes in the device's cache.
            unflushed: AtomicBool::new(true),
            bcount: AtomicU64::new(0),
            reads: Traffic::default(),
            writes: Traffic::default(),
            flushes: AtomicU64::new(0),
        };
        Self {
            members: devices.into_iter().map(member).collect(),
            use_uring: uring.is_some(),
            idle_rings: Mutex::new(vec![Ring::new(uring)]),
            flushing: Mutex::new(Ok(())),
            flushes_begun: AtomicU64::new(0),
            flushes_done: AtomicU64::new(0),
        }
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn backend(&self) -> &'static str {
        if self.use_uring { "io_uring" } else { "pread/pwrite" }
    }

    /// Queued requests run only when somebody waits for them.
    pub fn defers_io(&self) -> bool {
        !self.use_uring
    }

    pub fn bcount(&self, device: usize) -> u64 {
        self.members[device].bcount.load(Relaxed)
    }

    pub fn are_all_busy(&self) -> bool {
        self.members.iter().all(|member| member.bcount.load(Relaxed) > BUSY_BYTES)
    }

    /// Names a block in a message.
    pub fn describe(&self, address: BlockAddress) -> String {
        let member = self.members.get(address.device());
        let name = member.map_or("a device that does not exist", |member| member.device.name());
        format!("{name}, block {}", address.block())
    }

    /// Fills every buffer, with all of them in flight together. A failure does not stop the others.
    pub fn read<'a>(
        &self,
        pieces: impl IntoIterator<Item = (BlockAddress, &'a mut [u8])>,
    ) -> Result<()> {
        let pieces = pieces.into_iter().map(|(start, bytes)| (start, std::ptr::from_mut(bytes)));
        // SAFETY: the buffers are borrowed exclusively for longer than this call.
        unsafe { self.run(Request::gather(Direction::Read, pieces)) }
    }

    /// Writes every buffer, with all of them in flight together.
    pub fn write<'a>(
        &self,
        pieces: impl IntoIterator<Item = (BlockAddress, &'a [u8])>,
    ) -> Result<()> {
        self.write_as(Direction::Write, pieces)
    }

    /// The same, and these writes, though no others, are durable when it returns.
    pub fn write_durably<'a>(
        &self,
        pieces: impl IntoIterator<Item = (BlockAddress, &'a [u8])>,
    ) -> Result<()> {
        self.write_as(Direction::DurableWrite, pieces)
    }

    fn write_as<'a>(
        &self,
        direction: Direction,
        pieces: impl IntoIterator<Item = (BlockAddress, &'a [u8])>,
    ) -> Result<()> {
        let pieces =
            pieces.into_iter().map(|(start, bytes)| (start, std::ptr::from_ref(bytes).cast_mut()));
        // SAFETY: the buffers are borrowed for longer than this call.
        unsafe { self.run(Request::gather(direction, pieces)) }
    }

    /// The ticket for the writes that have completed by now.
    pub fn ticket(&self) -> FlushTicket {
        FlushTicket(self.flushes_begun.load(SeqCst) + 1)
    }

    /// Makes the ticket's writes durable, unless another thread's flush has done so.
    pub fn flush(&self, FlushTicket(wanted): FlushTicket) -> Result<()> {
        if self.flushes_done.load(SeqCst) >= wanted {
            return Ok(());
        }
        let mut outcome = self.flushing.lock();
        if outcome.is_ok() && self.flushes_done.load(SeqCst) < wanted {
            let number = self.flushes_begun.fetch_add(1, SeqCst) + 1;
            *outcome = self.members.iter().try_for_each(Member::flush);
            if outcome.is_ok() {
                self.flushes_done.store(number, SeqCst);
            }
        }
        outcome.clone()
    }

    pub fn flush_all(&self) -> Result<()> {
        self.flush(self.ticket())
    }

    /// Each device's figures, apart from its free space, which is not known here.
    pub fn stats(&self) -> Vec<DeviceStats> {
        let stats = |member: &Member| DeviceStats {
            name: member.device.name().to_owned(),
            size_bytes: member.device.size_bytes(),
            free_bytes: 0,
            reads: member.reads.requests.load(Relaxed),
            read_bytes: member.reads.bytes.load(Relaxed),
            writes: member.writes.requests.load(Relaxed),
            written_bytes: member.writes.bytes.load(Relaxed),
            flushes: member.flushes.load(Relaxed),
            in_flight_bytes: member.bcount.load(Relaxed),
        };
        self.members.iter().map(stats).collect()
    }

    /// A ring that is out of descriptors or memory still works, through plain system calls.
    pub(super) fn new_ring(&self) -> Ring {
        Ring::new(self.use_uring.then(|| Ring::open_uring().ok()).flatten())
    }

    pub(super) fn device(&self, address: BlockAddress) -> &dyn Device {
        &*self.members[address.device()].device
    }

    pub(super) fn begin(&self, request: &Request) -> Result<()> {
        let end = request.start.block() + (request.bytes / BLOCK_BYTES) as u64;
        let member = self.members.get(request.start.device());
        let member = member.filter(|member| end <= member.device.size_bytes() / BLOCK_BYTES as u64);
        let outside = || Error::damage("outside the volume").about(self.describe(request.start));
        member.ok_or_else(outside)?.bcount.fetch_add(request.bytes as u64, Relaxed);
        Ok(())
    }

    pub(super) fn end(&self, request: &Request, outcome: io::Result<()>) -> Result<()> {
        let member = &self.members[request.start.device()];
        member.bcount.fetch_sub(request.bytes as u64, Relaxed);
        if request.direction == Direction::Read {
            member.reads.count(request.bytes);
        } else {
            member.writes.count(request.bytes);
            member.unflushed.fetch_or(request.direction == Direction::Write, SeqCst);
        }
        outcome.map_err(|error| self.failure(request.direction, request.start, &error))
    }

    fn failure(&self, direction: Direction, start: BlockAddress, error: &io::Error) -> Error {
        let verb = if direction == Direction::Read { "read" } else { "write" };
        Error::new(libc::EIO, format!("{}: {verb} failed: {error}", self.describe(start)))
    }

    /// # Safety
    /// The requests' memory must be theirs, as [`Ring::push`] demands, until this returns.
    unsafe fn run(&self, requests: Vec<Request>) -> Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        let idle = self.idle_rings.lock().pop();
        let mut ring = idle.unwrap_or_else(|| self.new_ring());
        let mut outcome = Ok(());
        for request in requests {
            // SAFETY: the loop below ends only when every request has been reported.
            unsafe { ring.push(self, request, 0) };
        }
        ring.poll_briefly(self);
        while !ring.is_empty() {
            ring.turn(self, true, |_, one| {
                if outcome.is_ok() {
                    outcome = one;
                }
            });
        }
        let mut idle = self.idle_rings.lock();
        if idle.len() < IDLE_RINGS_MAX {
            idle.push(ring);
        }
        outcome
    }
}

impl Member {
    fn flush(&self) -> Result<()> {
        if !self.unflushed.swap(false, SeqCst) {
            return Ok(());
        }
        self.flushes.fetch_add(1, Relaxed);
        let failed = |error| format!("{}: flush failed: {error}", self.device.name());
        self.device.flush().map_err(|error| Error::new(libc::EIO, failed(error)))
    }
}
