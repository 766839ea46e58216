//! A read, write or sync through a lease. `None` means that nothing has happened, and that the
//! caller makes the system call.
//!
//! The kernel keeps the descriptor's offset. Moving it with `lseek` reserves a range without a
//! FUSE request, and what is not used is given back.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::fence;

use super::descriptors::Descriptor;
use super::lease::{self, Held, Lease, Written};
use super::system::{self, IoVector, O_ACCMODE, O_APPEND, O_DSYNC, O_RDWR, SEEK_CUR, SEEK_SET};
use crate::queue::{
    Call, HEADER_BYTES, Pushed, READ_BYTES_MAX, RING_BYTES, WRITE_BYTES_MAX, Write,
};

/// The engine's page. Long writes are cut at its multiples, so that copying overlaps applying.
const PAGE_BYTES: usize = 256 << 10;
/// The daemon is woken each time that this much has been queued. Less waits for its timer.
const BATCH_BYTES: u64 = 128 << 10;
/// A writer waits this long for room. Then it makes the system call, and sleeps in that.
const ROOM_WAIT_NS: u64 = 2_000_000;
/// Linux cuts longer transfers short.
const TRANSFER_BYTES_MAX: usize = 0x7fff_0000;

/// The program's buffers for one call.
pub struct Buffers<'a> {
    vectors: &'a [IoVector],
    length: usize,
}

impl<'a> Buffers<'a> {
    /// Refuses what the kernel would refuse or treat specially.
    ///
    /// # Safety
    /// The vectors describe memory that may be read, and for a read also written.
    pub unsafe fn new(vectors: &'a [IoVector]) -> Option<Self> {
        let add = |sum: usize, vector: &IoVector| {
            sum.checked_add(vector.length).filter(|_| vector.length == 0 || !vector.start.is_null())
        };
        let length = vectors.iter().try_fold(0, add)?;
        (1..=TRANSFER_BYTES_MAX).contains(&length).then_some(Self { vectors, length })
    }

    /// The pieces that hold `length` bytes from `skipped` on.
    fn pieces(&self, mut skipped: usize, mut length: usize) -> impl Iterator<Item = IoVector> {
        self.vectors.iter().filter_map(move |vector| {
            let before = skipped.min(vector.length);
            let taken = length.min(vector.length - before);
            (skipped, length) = (skipped - before, length - taken);
            (taken > 0)
                .then(|| IoVector { start: vector.start.wrapping_add(before), length: taken })
        })
    }
}

/// A count, or an error number.
pub type Outcome = Result<usize, c_int>;

fn outcome(answer: i64) -> Outcome {
    usize::try_from(answer).map_err(|_| -answer as c_int)
}

/// Where a call's bytes go.
struct Range {
    start: u64,
    end: u64,
    /// Whether the descriptor's offset was moved past it.
    is_reserved: bool,
}

impl Range {
    /// The range at `offset`, if a file can have it.
    fn at(offset: i64, length: usize) -> Option<Self> {
        let end = offset.checked_add(length as i64).filter(|_| offset >= 0)?;
        Some(Self { start: offset as u64, end: end as u64, is_reserved: false })
    }

    /// The range at `offset`, or else reserved at the descriptor's, if it seems to end by `end_max`.
    fn take(
        descriptor: &Descriptor,
        offset: Option<i64>,
        length: usize,
        end_max: u64,
    ) -> Option<Self> {
        let seek = |bytes| system::lseek(descriptor.number, bytes, SEEK_CUR);
        if offset.is_some() || end_max != u64::MAX {
            let range = Self::at(offset.unwrap_or_else(|| seek(0)), length);
            if offset.is_some() || range.as_ref()?.end > end_max {
                return range.filter(|range| range.end <= end_max);
            }
        }
        let start = seek(length as i64) - length as i64;
        let range = Self { is_reserved: true, ..Self::at(start, length)? };
        if descriptor.is_replaced() {
            // There is no telling which of the two files the range is in.
            range.give_back(descriptor, 0);
            return None;
        }
        Some(range)
    }

    /// Gives back what was not used, unless somebody has reserved more: a hole beats an overwrite.
    fn give_back(&self, descriptor: &Descriptor, used_bytes: usize) {
        let unused_bytes = (self.end - self.start) as i64 - used_bytes as i64;
        if self.is_reserved
            && unused_bytes > 0
            && system::lseek(descriptor.number, 0, SEEK_CUR) == self.end as i64
        {
            system::lseek(descriptor.number, -unused_bytes, SEEK_CUR);
        }
    }
}

pub fn sync(descriptor: &Descriptor) -> Option<Outcome> {
    lease::call(&descriptor.hold(Lease::for_call)?.queue, Call::Sync).map(outcome)
}

pub fn read(descriptor: &Descriptor, buffers: &Buffers, offset: Option<i64>) -> Option<Outcome> {
    let length = buffers.length;
    if descriptor.flags & (O_ACCMODE | system::O_NOATIME) != O_RDWR || length > READ_BYTES_MAX {
        return None;
    }
    let held = descriptor.hold(Lease::for_call)?;
    // A shared offset must not pass the end of the file even for a moment.
    let end_max = offset.map_or_else(|| held.queue.terms().size.load(Relaxed), |_| u64::MAX);
    let range = Range::take(descriptor, offset, length, end_max)?;
    let answer = lease::call(&held.queue, Call::Read { offset: range.start, length });
    let read = answer.map(|answer| outcome(answer.min(length as i64)));
    let mut source = held.queue.read_buffer();
    for piece in buffers.pieces(0, read.and_then(Result::ok).unwrap_or(0)) {
        // SAFETY: the pieces are writable, and together no longer than the read buffer.
        unsafe { piece.start.copy_from_nonoverlapping(source, piece.length) };
        source = source.wrapping_add(piece.length);
    }
    // If we were stopped meanwhile, the daemon may have reclaimed the buffer, which zeroes it.
    fence(Acquire);
    let read = read.filter(|_| held.queue.is_served()).or_else(|| {
        // SAFETY: the buffers of a read are writable.
        let read = || unsafe { system::read_at(descriptor.number, buffers.vectors, range.start) };
        (!descriptor.is_replaced()).then(read)
    })?;
    range.give_back(descriptor, read.unwrap_or(0));
    Some(read)
}

pub fn write(descriptor: &Descriptor, buffers: &Buffers, offset: Option<i64>) -> Option<Outcome> {
    let held = descriptor.hold(Lease::for_write);
    let written = if descriptor.flags & O_APPEND == 0 {
        write_in_place(held?, descriptor, buffers, offset)?
    } else if held.as_ref().is_some_and(|held| !held.may_extend) {
        return None;
    } else {
        held.and_then(|held| append(held, descriptor, buffers, offset)).or_else(|| {
            // The kernel takes the descriptor's new offset from its own idea of the size.
            system::refresh_size(descriptor.number);
            None
        })?
    };
    if written.is_ok() && descriptor.flags & O_DSYNC != 0 {
        let synced = sync(descriptor).unwrap_or_else(|| system::sync(descriptor.number));
        return Some(synced.and(written));
    }
    Some(written)
}

/// On Linux `pwrite` appends too, but leaves the descriptor's offset alone.
fn append(
    mut held: Held<Written>,
    descriptor: &Descriptor,
    buffers: &Buffers,
    offset: Option<i64>,
) -> Option<Outcome> {
    let (size, length) = (held.end.max(held.queue.terms().size.load(Relaxed)), buffers.length);
    let end = Range::at(offset.unwrap_or(0), length).and(Range::at(size as i64, length))?.end;
    if length > WRITE_BYTES_MAX || !push(&mut held, buffers, None, 0, length) {
        return None;
    }
    held.end = end;
    if offset.is_none() && !descriptor.is_replaced() {
        system::lseek(descriptor.number, end as i64, SEEK_SET);
    }
    Some(Ok(length))
}

fn write_in_place(
    mut held: Held<Written>,
    descriptor: &Descriptor,
    buffers: &Buffers,
    offset: Option<i64>,
) -> Option<Outcome> {
    let end_max = if held.may_extend { u64::MAX } else { held.queue.terms().size.load(Relaxed) };
    let (range, mut done) = (Range::take(descriptor, offset, buffers.length, end_max)?, 0);
    while done < buffers.length && range.end <= end_max {
        let (at, mut part) = (range.start + done as u64, buffers.length - done);
        if part > PAGE_BYTES {
            part = PAGE_BYTES - at as usize % PAGE_BYTES;
        }
        if !push(&mut held, buffers, Some(at), done, part) {
            break;
        }
        done += part;
        held.end = held.end.max(at + part as u64);
    }
    drop(held);
    if done == buffers.length || descriptor.is_replaced() {
        return (done > 0).then_some(Ok(done));
    }
    let written = write_rest(descriptor, buffers, range.start, done);
    range.give_back(descriptor, written.unwrap_or(0));
    Some(written)
}

/// Has the kernel write what could not be queued, in the range that is reserved for it.
fn write_rest(descriptor: &Descriptor, buffers: &Buffers, start: u64, mut done: usize) -> Outcome {
    if done == 0 {
        return system::write_at(descriptor.number, buffers.vectors, start);
    }
    for piece in buffers.pieces(done, buffers.length - done) {
        let written = system::write_at(descriptor.number, &[piece], start + done as u64);
        done += written.unwrap_or(0);
        if written != Ok(piece.length) {
            break;
        }
    }
    Ok(done)
}

/// Queues `length` bytes from `skipped` on as one record. Returns whether that worked.
fn push(
    held: &mut Held<Written>,
    buffers: &Buffers,
    offset: Option<u64>,
    skipped: usize,
    length: usize,
) -> bool {
    let (queue, before) = (held.queue, held.writer.position());
    warm(held, before as usize + length);
    let fill = |mut target: *mut u8| {
        for piece in buffers.pieces(skipped, length) {
            // SAFETY: the pieces are readable, and the writer gives room for all of them.
            unsafe { target.copy_from_nonoverlapping(piece.start, piece.length) };
            target = target.wrapping_add(piece.length);
        }
    };
    let (write, mut deadline_ns) = (Write { offset, time_ns: system::time_of_day_ns() }, None);
    loop {
        match held.writer.push(&queue, write, length, system::clock_ns, fill) {
            Pushed::Published => break,
            Pushed::Revoked => return false,
            Pushed::Full => {
                let now_ns = system::clock_ns();
                let deadline_ns = *deadline_ns.get_or_insert_with(|| {
                    lease::ring_doorbell(&queue);
                    now_ns + ROOM_WAIT_NS
                });
                if now_ns > deadline_ns {
                    return false;
                }
                system::sched_yield();
            }
        }
    }
    if before / BATCH_BYTES != held.writer.position() / BATCH_BYTES {
        lease::ring_doorbell(&queue);
    }
    true
}

/// Faults in the ring ahead of its first lap, in steps, which is cheaper than page by page.
fn warm(held: &mut Held<Written>, needed_bytes: usize) {
    if held.warm_bytes < needed_bytes.min(RING_BYTES) {
        let goal = needed_bytes.next_multiple_of(HEADER_BYTES).min(RING_BYTES);
        let start = held.queue.memory().as_ptr().wrapping_add(HEADER_BYTES + held.warm_bytes);
        // SAFETY: the range is in the ring, and this advice changes no content.
        unsafe { system::madvise(start, goal - held.warm_bytes, system::MADV_POPULATE_WRITE) };
        held.warm_bytes = goal;
    }
}
