//! The client's end of the ring.

use core::sync::atomic::Ordering::{Acquire, SeqCst};

use super::{AT_END, LINE_BYTES, Queue, RING_BYTES, Record, WRITE_BYTES_MAX, Write};

/// What became of a write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pushed {
    /// The daemon will apply it.
    Published,
    /// There is no room until the daemon has applied more.
    Full,
    /// The lease is over, and the daemon will never see the write.
    Revoked,
}

/// The one writer of a ring. The default fits a lease that has just begun.
#[derive(Default)]
pub struct Writer {
    tail: u64,
    /// Read again only when room is short, since the daemon keeps changing its line.
    known_head: u64,
}

impl Writer {
    /// The bytes of the ring that this lease has used.
    pub fn position(&self) -> u64 {
        self.tail
    }

    /// Queues a write of 1 to [`WRITE_BYTES_MAX`] bytes, which `fill` copies to the address that
    /// it is given.
    pub fn push(
        &mut self,
        queue: &Queue,
        Write { offset, time_ns }: Write,
        length: usize,
        clock_ns: impl FnOnce() -> u64,
        fill: impl FnOnce(*mut u8),
    ) -> Pushed {
        assert!((1..=WRITE_BYTES_MAX).contains(&length));
        let record = Record {
            stamp_ns: 0,
            offset: offset.unwrap_or(AT_END),
            length: length as u64,
            time_ns,
        };
        if self.tail as usize % RING_BYTES + record.stride(self.tail) > RING_BYTES {
            match self.publish(queue, Record { length: 0, ..record }, |_| 0) {
                Pushed::Published => {}
                failure => return failure,
            }
        }
        self.publish(queue, record, |payload| {
            fill(payload);
            clock_ns()
        })
    }

    fn publish(
        &mut self,
        queue: &Queue,
        record: Record,
        fill_and_stamp: impl FnOnce(*mut u8) -> u64,
    ) -> Pushed {
        let (header, end) = (queue.header(), self.tail + record.stride(self.tail) as u64);
        let fits = |head: u64| end.wrapping_sub(head) <= RING_BYTES as u64;
        if !fits(self.known_head) {
            self.known_head = header.head.0.load(Acquire);
            if !fits(self.known_head) {
                return if queue.is_leased() { Pushed::Full } else { Pushed::Revoked };
            }
        }
        let start = queue.ring_at(self.tail);
        let stamp_ns = fill_and_stamp(start.wrapping_add(LINE_BYTES));
        // SAFETY: the tail is on a line inside the ring, and the daemon is done with that line.
        unsafe { start.cast::<Record>().write(Record { stamp_ns, ..record }) };
        if header.tail.0.compare_exchange(self.tail, end, SeqCst, SeqCst).is_err() {
            return Pushed::Revoked;
        }
        self.tail = end;
        Pushed::Published
    }
}
