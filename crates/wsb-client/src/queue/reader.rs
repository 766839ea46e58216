//! The daemon's end of the ring, which trusts nothing in it.
//!
//! The head is the reader's own. The tail and each record are copied once and then checked. A
//! client can still change a payload while it is applied, which spoils only its own write.

use core::sync::atomic::Ordering::{Release, SeqCst};

use super::{AT_END, LINE_BYTES, Queue, REVOKED, RING_BYTES, Record, WRITE_BYTES_MAX, Write};

/// The one reader of a ring, for the length of a lease.
pub struct Reader {
    queue: Queue,
    head: u64,
    tail: u64,
    /// The checked copy of the record at the head.
    next: Option<Record>,
    is_revoked: bool,
    is_malformed: bool,
}

impl Reader {
    /// Empties the ring and lets the client publish.
    pub fn begin(queue: Queue) -> Self {
        queue.header().head.0.store(0, SeqCst);
        queue.header().tail.0.store(0, SeqCst);
        Self { queue, head: 0, tail: 0, next: None, is_revoked: false, is_malformed: false }
    }

    /// Ends the lease. The next [`drain`] applies all that was published.
    pub fn revoke(&mut self) {
        if !core::mem::replace(&mut self.is_revoked, true) {
            self.accept_tail(self.queue.header().tail.0.fetch_or(REVOKED, SeqCst));
        }
    }

    /// Whether the lease has ended.
    pub fn is_revoked(&self) -> bool {
        self.is_revoked
    }

    /// Whether it ended because the client broke the format.
    pub fn is_malformed(&self) -> bool {
        self.is_malformed
    }

    /// The bytes of the ring that have been applied.
    pub fn position(&self) -> u64 {
        self.head
    }

    fn accept_tail(&mut self, tail: u64) {
        if (self.tail..=self.head + RING_BYTES as u64).contains(&tail) {
            self.tail = tail;
        } else {
            self.reject();
        }
    }

    fn reject(&mut self) {
        self.queue.header().tail.0.fetch_or(REVOKED, SeqCst);
        (self.is_revoked, self.is_malformed) = (true, true);
        (self.tail, self.next) = (self.head, None);
    }

    fn peek(&mut self) -> Option<Record> {
        if self.next.is_none() && self.head < self.tail {
            // SAFETY: strides are whole lines, so the head is on a line inside the ring.
            let record = unsafe { self.queue.ring_at(self.head).cast::<Record>().read_volatile() };
            let room =
                (self.tail - self.head).min(RING_BYTES as u64 - self.head % RING_BYTES as u64);
            if record.length <= WRITE_BYTES_MAX as u64
                && (record.offset == AT_END || record.offset <= i64::MAX as u64 - record.length)
                && record.stride(self.head) as u64 <= room
            {
                self.next = Some(record);
            } else {
                self.reject();
            }
        }
        self.next
    }

    /// The stamp of the next record, unless it is later than `now_ns` and can wait.
    fn due_stamp(&mut self, now_ns: u64) -> Option<u64> {
        let stamp_ns = self.peek()?.stamp_ns;
        (stamp_ns <= now_ns || self.is_revoked).then_some(stamp_ns.min(now_ns))
    }
}

/// Applies the writes of one file's queues that had returned before this call, oldest first.
///
/// The clock is read before the tails. So if a write is applied, then any that returned before it
/// began has an older stamp and is seen too.
///
/// If `apply` returns false, every lease is revoked
/// before more room is given to any.
pub fn drain<T: AsMut<Reader>>(
    leases: &mut [T],
    clock_ns: impl Fn() -> u64,
    mut apply: impl FnMut(Write, &[u8]) -> bool,
) {
    let mut now_ns = clock_ns();
    for reader in leases.iter_mut().map(T::as_mut).filter(|reader| !reader.is_revoked) {
        reader.accept_tail(reader.queue.header().tail.0.load(SeqCst));
    }
    loop {
        let readers = leases.iter_mut().map(T::as_mut).enumerate();
        let due = readers.filter_map(|(index, reader)| Some((reader.due_stamp(now_ns)?, index)));
        let Some((_, index)) = due.min() else { return };
        let reader = leases[index].as_mut();
        let Some(record) = reader.next.take() else { return };
        let start = reader.queue.ring_at(reader.head).wrapping_add(LINE_BYTES);
        // SAFETY: `peek` found that the payload lies inside the ring.
        let payload = unsafe { core::slice::from_raw_parts(start, record.length as usize) };
        reader.head += record.stride(reader.head) as u64;
        let offset = Some(record.offset).filter(|at| *at != AT_END);
        if !payload.is_empty() && !apply(Write { offset, time_ns: record.time_ns }, payload) {
            leases.iter_mut().for_each(|lease| lease.as_mut().revoke());
            now_ns = clock_ns();
        }
        let reader = leases[index].as_mut();
        reader.queue.header().head.0.store(reader.head, Release);
    }
}

impl AsMut<Reader> for Reader {
    fn as_mut(&mut self) -> &mut Reader {
        self
    }
}
