//! A volume's devices, addressed by block: blocking batched I/O, flushes, and each one's Bcount.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::Device;
use super::request::{Direction, Request, Ring};
use crate::error::{Error, Result};
use crate::stats::DeviceStats;
use crate::sync::{AtomicBool, AtomicU64, Mutex};
use crate::units::{BLOCK_BYTES, BlockAddress, DEVICES_MAX, MIB, PAGE_BYTES};

/// A device with more than this in flight gains nothing from more.
const BUSY_BYTES: u64 = 4 * MIB;
/// A device is taken to be this slow until it has shown otherwise.
const UNMEASURED_NANOSECONDS_PER_MIB: u64 = 1_000_000_000;
const IDLE_RINGS_MAX: usize = 16;

pub(crate) struct Devices {
    /// The first `count` are set.
    members: Box<[OnceLock<Member>]>,
    count: AtomicUsize,
    use_uring: bool,
    /// Requests make progress while nobody waits for them.
    is_concurrent: bool,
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
    /// A moving average of how long writes waited for each MiB of Bcount, or 0 before the first.
    nanoseconds_per_mib: AtomicU64,
    discarded_bytes: AtomicU64,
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
        let set = Self {
            members: (0..DEVICES_MAX).map(|_| OnceLock::new()).collect(),
            count: AtomicUsize::new(0),
            use_uring: uring.is_some(),
            is_concurrent: uring.is_some() || devices.iter().all(|device| device.due(0).is_some()),
            idle_rings: Mutex::new(vec![Ring::new(uring)]),
            flushing: Mutex::new(Ok(())),
            flushes_begun: AtomicU64::new(0),
            flushes_done: AtomicU64::new(0),
        };
        devices.into_iter().for_each(|device| set.push(device));
        set
    }

    /// Fails if the device cannot be driven as the others are.
    pub fn check_newcomer(&self, device: &dyn Device) -> Result<()> {
        let fits = !self.use_uring || device.descriptor().is_some();
        fits.then_some(()).ok_or_else(|| Error::invalid("it cannot be driven through io_uring"))
    }

    /// Only one thread at a time may add a device.
    pub fn push(&self, device: Arc<dyn Device>) {
        self.members[self.count()].get_or_init(|| Member {
            device,
            // A crashed process may have left writes in the device's cache.
            unflushed: AtomicBool::new(true),
            bcount: AtomicU64::new(0),
            nanoseconds_per_mib: AtomicU64::new(0),
            discarded_bytes: AtomicU64::new(0),
            reads: Traffic::default(),
            writes: Traffic::default(),
            flushes: AtomicU64::new(0),
        });
        self.count.fetch_add(1, Release);
    }

    fn member(&self, number: usize) -> Option<&Member> {
        self.members.get(number)?.get()
    }

    fn known(&self, number: usize) -> &Member {
        self.member(number).expect("the device exists")
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().map_while(OnceLock::get)
    }

    pub fn count(&self) -> usize {
        self.count.load(Acquire)
    }

    pub fn backend(&self) -> &'static str {
        if self.use_uring { "io_uring" } else { "pread/pwrite" }
    }

    /// Queued requests run only when somebody waits for them.
    pub fn defers_io(&self) -> bool {
        !self.is_concurrent
    }

    /// How long a device would take over its Bcount and one more MiB. An idle device has no
    /// backlog, so one that was misjudged still gets work, and can prove itself.
    pub fn backlog(&self, device: usize) -> u64 {
        let member = self.known(device);
        match member.bcount.load(Relaxed) {
            0 => 0,
            bcount => (bcount + MIB)
                .saturating_mul(member.slowness().unwrap_or(UNMEASURED_NANOSECONDS_PER_MIB)),
        }
    }

    /// The sum of a queue of `depth_bytes` for each device. One of unknown speed gets one job,
    /// since what has been submitted to a slow device cannot be taken back.
    pub fn total_depth_bytes(&self, depth_bytes: usize) -> usize {
        let depth = |member: &Member| match member.slowness() {
            None if self.measures_speeds() => MIB as usize,
            _ => depth_bytes,
        };
        self.members().map(depth).sum()
    }

    fn measures_speeds(&self) -> bool {
        self.is_concurrent && self.count() > 1
    }

    pub fn is_busy(&self, device: usize) -> bool {
        self.known(device).bcount.load(Relaxed) > BUSY_BYTES
    }

    pub fn are_all_busy(&self) -> bool {
        (0..self.count()).all(|device| self.is_busy(device))
    }

    /// Names a block in a message.
    pub fn describe(&self, address: BlockAddress) -> String {
        let member = self.member(address.device());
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
            *outcome = self.flush_members();
            if outcome.is_ok() {
                self.flushes_done.store(number, SeqCst);
            }
        }
        outcome.clone()
    }

    pub fn flush_all(&self) -> Result<()> {
        self.flush(self.ticket())
    }

    /// Flushes the devices that have been written, side by side if there are several.
    fn flush_members(&self) -> Result<()> {
        let unflushed =
            self.members().enumerate().filter(|(_, it)| it.unflushed.swap(false, SeqCst));
        let flush = |(number, _)| Request::new(Direction::Flush, BlockAddress::new(number, 0));
        let requests: Vec<_> = unflushed.map(flush).collect();
        match &requests[..] {
            // The ring would hand it to a kernel thread.
            [only] if self.use_uring => self.end(only, self.device(only.start).flush()),
            // SAFETY: a flush has no memory.
            _ => unsafe { self.run(requests) },
        }
    }

    /// Returns whether the device did it. Nothing depends on that, so a failure is no error.
    pub fn discard(&self, start: BlockAddress, blocks: usize) -> bool {
        let (member, offset) = (self.known(start.device()), start.block() * BLOCK_BYTES as u64);
        let bytes = (blocks * BLOCK_BYTES) as u64;
        let outcome = member.device.discard(offset..offset + bytes);
        outcome.map(|()| member.discarded_bytes.fetch_add(bytes, Relaxed)).is_ok()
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
            discarded_bytes: member.discarded_bytes.load(Relaxed),
            in_flight_bytes: member.bcount.load(Relaxed),
        };
        self.members().map(stats).collect()
    }

    /// A ring that is out of descriptors or memory still works, through plain system calls.
    pub(super) fn new_ring(&self) -> Ring {
        Ring::new(self.use_uring.then(|| Ring::open_uring().ok()).flatten())
    }

    pub(super) fn device(&self, address: BlockAddress) -> &dyn Device {
        &*self.known(address.device()).device
    }

    pub(super) fn begin(&self, request: &mut Request) -> Result<()> {
        let end = request.start.block() + (request.bytes / BLOCK_BYTES) as u64;
        let member = self.member(request.start.device());
        let member = member.filter(|member| end <= member.device.size_bytes() / BLOCK_BYTES as u64);
        let outside = || Error::damage("outside the volume").about(self.describe(request.start));
        let bytes = request.bytes as u64;
        let bcount = member.ok_or_else(outside)?.bcount.fetch_add(bytes, Relaxed) + bytes;
        let is_sample = request.direction == Direction::Write && bcount >= PAGE_BYTES as u64;
        if is_sample && self.measures_speeds() {
            request.began = Some((Instant::now(), bcount));
        }
        Ok(())
    }

    pub(super) fn end(&self, request: &Request, outcome: io::Result<()>) -> Result<()> {
        let member = self.known(request.start.device());
        member.bcount.fetch_sub(request.bytes as u64, Relaxed);
        match request.direction {
            Direction::Read => member.reads.count(request.bytes),
            Direction::Flush => _ = member.flushes.fetch_add(1, Relaxed),
            Direction::Write | Direction::DurableWrite => {
                member.writes.count(request.bytes);
                member.unflushed.fetch_or(request.direction == Direction::Write, SeqCst);
            }
        }
        if let Some((began, bcount)) = request.began {
            let sample = (began.elapsed().as_nanos() * u128::from(MIB) / u128::from(bcount)) as u64;
            let average = member.slowness().unwrap_or(sample);
            member.nanoseconds_per_mib.store(average - average / 4 + sample / 4, Relaxed);
        }
        outcome.map_err(|error| self.failure(request, &error))
    }

    fn failure(&self, request: &Request, error: &io::Error) -> Error {
        let subject = match request.direction {
            Direction::Flush => format!("{}: flush", self.device(request.start).name()),
            Direction::Read => format!("{}: read", self.describe(request.start)),
            _ => format!("{}: write", self.describe(request.start)),
        };
        Error::new(libc::EIO, format!("{subject} failed: {error}"))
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
    fn slowness(&self) -> Option<u64> {
        Some(self.nanoseconds_per_mib.load(Relaxed)).filter(|it| *it > 0)
    }
}
