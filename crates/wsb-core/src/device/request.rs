//! Vectored device requests, and the ring that runs many of them at once.
//!
//! Without io_uring the ring runs each request with a plain system call when it is reaped, or when
//! a device that simulates its speed says that it is due.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::slice;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, opcode};

use super::Device;
use super::set::Devices;
use crate::error::{Error, Result};
use crate::units::{BLOCK_BYTES, BlockAddress};

const RING_ENTRIES: usize = 256;
/// About what a fast device needs for one request. Waking a sleeping core would add a fifth to it.
const POLL_TIME: Duration = Duration::from_micros(200);
/// The kernel hands larger requests to a worker thread.
const REQUEST_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Read,
    Write,
    /// A write that is on stable media when it completes.
    DurableWrite,
    /// A flush of the device's cache, which moves no bytes.
    Flush,
}

/// One transfer between consecutive blocks and scattered memory.
pub(super) struct Request {
    pub direction: Direction,
    pub start: BlockAddress,
    pub bytes: usize,
    /// When it began and its device's Bcount then, if it serves to measure the device's speed.
    pub began: Option<(Instant, u64)>,
    due: Option<Instant>,
    vectors: Vec<libc::iovec>,
}

// SAFETY: the vectors are only addresses; `Ring::push` demands that the memory stays available.
unsafe impl Send for Request {}

impl Request {
    /// A request with no buffers yet.
    pub fn new(direction: Direction, start: BlockAddress) -> Self {
        Self { direction, start, bytes: 0, began: None, due: None, vectors: Vec::new() }
    }

    /// Turns buffers into as few requests as their addresses allow.
    pub fn gather(
        direction: Direction,
        pieces: impl Iterator<Item = (BlockAddress, *mut [u8])>,
    ) -> Vec<Self> {
        let mut requests = Vec::<Self>::new();
        for (start, memory) in pieces {
            let vector = libc::iovec { iov_base: memory.cast(), iov_len: memory.len() };
            match requests.last_mut() {
                Some(last)
                    if last.start.plus(last.bytes / BLOCK_BYTES) == start
                        && last.bytes + vector.iov_len <= REQUEST_BYTES_MAX =>
                {
                    last.append(vector);
                }
                _ => requests.push(Self {
                    bytes: memory.len(),
                    vectors: vec![vector],
                    ..Self::new(direction, start)
                }),
            }
        }
        requests
    }

    fn append(&mut self, vector: libc::iovec) {
        self.bytes += vector.iov_len;
        match self.vectors.last_mut() {
            Some(last) if last.iov_base.wrapping_byte_add(last.iov_len) == vector.iov_base => {
                last.iov_len += vector.iov_len;
            }
            _ => self.vectors.push(vector),
        }
    }

    pub fn offset(&self) -> u64 {
        self.start.block() * BLOCK_BYTES as u64
    }

    /// # Safety
    /// As for [`Ring::push`].
    unsafe fn run_now(&self, device: &dyn Device) -> io::Result<()> {
        let parts =
            self.vectors.iter().map(|vector| (vector.iov_base.cast::<u8>(), vector.iov_len));
        if self.direction == Direction::Flush {
            device.flush()
        } else if self.direction == Direction::Read {
            let buffer = |(start, len)| {
                // SAFETY: the caller gives this request sole use of the memory.
                IoSliceMut::new(unsafe { slice::from_raw_parts_mut(start, len) })
            };
            device.read(self.offset(), &mut parts.map(buffer).collect::<Vec<_>>())
        } else {
            let buffer = |(start, len): (*mut u8, _)| {
                // SAFETY: the caller keeps the memory alive and unchanged.
                IoSlice::new(unsafe { slice::from_raw_parts(start, len) })
            };
            device.write(
                self.offset(),
                &parts.map(buffer).collect::<Vec<_>>(),
                self.direction == Direction::DurableWrite,
            )
        }
    }
}

/// Requests in flight, each with its owner's tag.
pub(super) struct Ring {
    uring: Option<IoUring>,
    waiting: VecDeque<(Request, u64)>,
    /// Requests for blocks that do not exist, which a damaged map can name.
    refused: Vec<(u64, Error)>,
    /// Requests that the kernel has, by their `user_data`.
    submitted: Vec<Option<(Request, u64)>>,
    vacant: Vec<usize>,
}

impl Ring {
    pub fn open_uring() -> io::Result<IoUring> {
        IoUring::builder().dontfork().build(RING_ENTRIES as u32)
    }

    pub fn new(uring: Option<IoUring>) -> Self {
        Self {
            uring,
            waiting: VecDeque::new(),
            refused: Vec::new(),
            submitted: Vec::new(),
            vacant: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.refused.is_empty() && self.in_kernel() == 0
    }

    pub fn queued(&self) -> usize {
        self.waiting.len()
    }

    fn in_kernel(&self) -> usize {
        self.submitted.len() - self.vacant.len()
    }

    /// Queues a request.
    ///
    /// # Safety
    /// Until [`Ring::turn`] reports the request, its memory must stay allocated; nothing may change
    /// the memory of a write, and nothing may touch the memory of a read.
    pub unsafe fn push(&mut self, devices: &Devices, mut request: Request, tag: u64) {
        match devices.begin(&mut request) {
            Ok(()) if self.uring.is_some() => self.waiting.push_back((request, tag)),
            Ok(()) => {
                request.due = devices.device(request.start).due(request.bytes);
                let place = self.waiting.partition_point(|(other, _)| other.due <= request.due);
                self.waiting.insert(place, (request, tag));
            }
            Err(error) => self.refused.push((tag, error)),
        }
    }

    /// Submits what is queued and reports what has finished; with `wait`, at least one request.
    pub fn turn(&mut self, devices: &Devices, wait: bool, mut done: impl FnMut(u64, Result<()>)) {
        // SAFETY: `push` demands this of every request that has not been reported.
        let run_now = |request: &Request| unsafe { request.run_now(devices.device(request.start)) };
        self.fill_submission_queue(devices);
        let wait_count = usize::from(wait && self.refused.is_empty() && !self.is_empty());
        self.refused.drain(..).for_each(|(tag, error)| done(tag, Err(error)));
        let Some(uring) = &mut self.uring else {
            let is_due = |due: Instant| due <= Instant::now();
            let due_count = self.waiting.partition_point(|(it, _)| it.due.is_some_and(is_due));
            for (request, tag) in self.waiting.drain(..wait_count.max(due_count)) {
                request.due.into_iter().for_each(wait_until);
                done(tag, devices.end(&request, run_now(&request)));
            }
            return;
        };
        let wait_count = if uring.completion().is_empty() { wait_count } else { 0 };
        if wait_count > 0 || !uring.submission().is_empty() {
            enter(uring, wait_count);
        }
        for completion in uring.completion() {
            let place = completion.user_data() as usize;
            let (request, tag) = self.submitted[place].take().expect("one completion a request");
            self.vacant.push(place);
            let outcome = match completion.result() {
                count if count as usize == request.bytes => Ok(()),
                // A short transfer, or one that lost its submitting thread, says nothing of the device.
                count if count >= 0 => run_now(&request),
                error => match -error {
                    libc::ECANCELED | libc::EINTR | libc::EAGAIN | libc::EFAULT => {
                        run_now(&request)
                    }
                    errno => Err(io::Error::from_raw_os_error(errno)),
                },
            };
            done(tag, devices.end(&request, outcome));
        }
    }

    pub fn submit(&mut self, devices: &Devices) {
        self.fill_submission_queue(devices);
        if let Some(uring) = &mut self.uring
            && !uring.submission().is_empty()
        {
            enter(uring, 0);
        }
    }

    pub fn watch(&self) -> Option<OwnedFd> {
        // SAFETY: the ring keeps its descriptor open while it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.uring.as_ref()?.as_raw_fd()) }
            .try_clone_to_owned()
            .ok()
    }

    /// Submits what is queued, and watches for a completion for a moment instead of sleeping.
    pub fn poll_briefly(&mut self, devices: &Devices) {
        self.submit(devices);
        let Some(uring) = self.uring.as_mut().filter(|_| self.refused.is_empty()) else { return };
        let started = Instant::now();
        while uring.completion().is_empty() && started.elapsed() < POLL_TIME {
            std::thread::yield_now();
        }
    }

    /// Forgets the requests that have not started, and waits for the others.
    pub fn abandon(&mut self, devices: &Devices) {
        self.waiting.clear();
        while !self.is_empty() {
            self.turn(devices, true, |_, _| {});
        }
    }

    fn fill_submission_queue(&mut self, devices: &Devices) {
        let room = RING_ENTRIES - self.in_kernel();
        let Some(uring) = &mut self.uring else { return };
        let mut queue = uring.submission();
        for (request, tag) in self.waiting.drain(..room.min(self.waiting.len())) {
            let descriptor = devices.device(request.start).descriptor();
            let descriptor = Fd(descriptor.expect("rings serve only real devices").as_raw_fd());
            let (vectors, count) = (request.vectors.as_ptr(), request.vectors.len() as u32);
            let offset = request.offset();
            let write = || opcode::Writev::new(descriptor, vectors, count).offset(offset);
            let entry = match request.direction {
                Direction::Read => {
                    opcode::Readv::new(descriptor, vectors, count).offset(offset).build()
                }
                Direction::Write => write().build(),
                Direction::DurableWrite => write().rw_flags(libc::RWF_DSYNC).build(),
                Direction::Flush => {
                    opcode::Fsync::new(descriptor).flags(FsyncFlags::DATASYNC).build()
                }
            };
            let place = self.vacant.pop().unwrap_or_else(|| {
                self.submitted.push(None);
                self.submitted.len() - 1
            });
            self.submitted[place] = Some((request, tag));
            // SAFETY: `submitted` keeps the vectors until completion, and `push` demands the rest.
            unsafe { queue.push(&entry.user_data(place as u64)) }.expect("the queue has room");
        }
    }
}

/// Polls at the end, as a wait for a real device does at the start, since sleeps run over.
fn wait_until(due: Instant) {
    std::thread::sleep(due.saturating_duration_since(Instant::now() + POLL_TIME));
    while Instant::now() < due {
        std::thread::yield_now();
    }
}

fn enter(uring: &IoUring, wait_count: usize) {
    while let Err(error) = uring.submit_and_wait(wait_count) {
        if !matches!(error.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::ENOMEM)) {
            // Returning or unwinding would free buffers that the kernel may still be using.
            eprintln!("wsb-core: io_uring failed with requests in flight: {error}");
            std::process::abort();
        }
    }
}
