//! The memory that a client shares with the daemon: a header, a ring of writes, and room for the
//! answer to one read.
//!
//! The client copies a record into the ring and *publishes* it by a compare-and-swap on the tail.
//! The daemon *revokes* by setting a bit in the same word. So a write is either in the part that
//! the daemon will apply, or it fails and the client makes the system call, and neither side ever
//! waits for the other to find out. Reads and syncs are *calls*: they bypass the ring, one at a time.

mod call;
#[cfg(all(test, not(feature = "model-check")))]
mod fuzz;
#[cfg(all(test, feature = "model-check"))]
mod models;
mod reader;
#[cfg(test)]
mod sample;
mod writer;

use core::ptr::NonNull;
use core::sync::atomic::Ordering::SeqCst;
#[cfg(not(all(test, feature = "model-check")))]
use core::sync::atomic::{AtomicU32, AtomicU64};

#[cfg(all(test, feature = "model-check"))]
use shuttle::sync::atomic::{AtomicU32, AtomicU64};

pub use self::call::Call;
use self::call::CallSlot;
pub use self::reader::{Reader, drain};
pub use self::writer::{Pushed, Writer};

/// The header's share, which is a whole number of pages on any machine.
pub const HEADER_BYTES: usize = 64 << 10;
/// The ring's share.
pub const RING_BYTES: usize = 2 << 20;
/// The longest read.
pub const READ_BYTES_MAX: usize = 256 << 10;
/// The whole of the shared memory.
pub const QUEUE_BYTES: usize = HEADER_BYTES + RING_BYTES + READ_BYTES_MAX;
/// The longest write in one record.
pub const WRITE_BYTES_MAX: usize = 1 << 20;
/// The most space on the volume that the writes in a full ring can need.
pub const SPACE_BYTES_MAX: u64 = (RING_BYTES / RING_BYTES_PER_BLOCK * BLOCK_BYTES) as u64;

const BLOCK_BYTES: usize = 4096;
/// A record takes at least this much of the ring for each block that it may touch.
const RING_BYTES_PER_BLOCK: usize = 512;
/// Records and their payloads start on cache lines.
const LINE_BYTES: usize = 64;
/// In the tail: nothing more can be published.
const REVOKED: u64 = 1 << 63;
/// In place of an offset: the end of the file.
const AT_END: u64 = u64::MAX;

#[derive(Default)]
#[repr(C, align(128))]
struct Line<T>(T);

/// The start of the shared memory. Words that different sides write are on different lines.
#[derive(Default)]
#[repr(C)]
pub struct Header {
    /// The bytes ever published, and [`REVOKED`].
    tail: Line<AtomicU64>,
    /// The bytes ever applied.
    head: Line<AtomicU64>,
    doorbell: Line<Doorbell>,
    terms: Line<Terms>,
    call: Line<CallSlot>,
}

/// How the client gets the daemon's attention.
#[derive(Default)]
#[repr(C)]
pub struct Doorbell {
    /// A futex that counts up.
    pub rings: AtomicU32,
    /// Nonzero while the daemon waits on the futex.
    pub has_sleeper: AtomicU32,
    /// Where the client last rang from.
    pub core: AtomicU32,
}

/// What the daemon tells the client.
#[derive(Default)]
#[repr(C)]
pub struct Terms {
    /// A robust futex with the id of the thread that serves the queue. The kernel clears the id
    /// when that thread ends, however it ends.
    pub server: AtomicU32,
    /// Nonzero if queued writes may make the file longer.
    pub may_extend: AtomicU32,
    /// The size of the file, apart from what is still queued.
    pub size: AtomicU64,
}

/// What precedes a payload. A length of zero skips to the start of the ring.
#[derive(Clone, Copy)]
#[repr(C)]
struct Record {
    stamp_ns: u64,
    offset: u64,
    length: u64,
    time_ns: i64,
}

/// A write, apart from its bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    /// Where in the file. An append has none.
    pub offset: Option<u64>,
    /// The time of day, which becomes the file's modification time.
    pub time_ns: i64,
}

impl Record {
    /// The bytes that the record takes at `position`. Its length is at most [`WRITE_BYTES_MAX`].
    fn stride(&self, position: u64) -> usize {
        let length = self.length as usize;
        if length == 0 {
            return RING_BYTES - position as usize % RING_BYTES;
        }
        let start = if self.offset == AT_END { BLOCK_BYTES - 1 } else { self.offset as usize };
        let blocks = (start % BLOCK_BYTES + length).div_ceil(BLOCK_BYTES);
        (LINE_BYTES + length.next_multiple_of(LINE_BYTES)).max(blocks * RING_BYTES_PER_BLOCK)
    }
}

/// One side's view of the shared memory.
#[derive(Clone, Copy)]
pub struct Queue(NonNull<u8>);

// SAFETY: the memory is made for sharing; the header is atomics, which hand the rest over.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// # Safety
    /// `memory` is page-aligned, starts with a header (zeros are one), and has [`QUEUE_BYTES`]
    /// for as long as the view or anything made from it is used.
    pub unsafe fn new(memory: NonNull<u8>) -> Self {
        Self(memory)
    }

    /// Where the memory starts.
    pub fn memory(&self) -> NonNull<u8> {
        self.0
    }

    /// The doorbell.
    pub fn doorbell(&self) -> &Doorbell {
        &self.header().doorbell.0
    }

    /// The terms of the lease.
    pub fn terms(&self) -> &Terms {
        &self.header().terms.0
    }

    /// Whether a thread of the daemon still serves the queue.
    pub fn is_served(&self) -> bool {
        const THREAD_ID_BITS: u32 = (1 << 30) - 1;
        self.terms().server.load(SeqCst) & THREAD_ID_BITS != 0
    }

    /// Whether the queue holds a lease.
    pub fn is_leased(&self) -> bool {
        self.header().tail.0.load(SeqCst) & REVOKED == 0 && self.is_served()
    }

    /// The [`READ_BYTES_MAX`] bytes in which a read is answered.
    pub fn read_buffer(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(HEADER_BYTES + RING_BYTES)
    }

    fn header(&self) -> &Header {
        // SAFETY: by the contract of `new`; any bytes are valid atomics.
        unsafe { self.0.cast().as_ref() }
    }

    fn ring_at(&self, position: u64) -> *mut u8 {
        self.0.as_ptr().wrapping_add(HEADER_BYTES + position as usize % RING_BYTES)
    }
}
