//! Block devices: the trait they implement, and the batched I/O that the layers above use.

mod discard;
mod file;
mod queue;
mod request;
mod set;
mod signature;
#[cfg(feature = "simulator")]
pub mod simulator;

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Instant;

pub(crate) use file::{open_all, peek};
pub(crate) use queue::{Destination, Payload, Queue};
pub(crate) use set::{Devices, FlushTicket};
pub(crate) use signature::foreign_content;

/// Storage for a volume. Offsets, lengths and buffer addresses are multiples of 4096.
///
/// A completed write is visible to later reads at once, but until a flush it may be lost or torn by
/// sector, in any order.
pub trait Device: Send + Sync {
    /// What messages call the device.
    fn name(&self) -> &str;

    /// The device's capacity.
    fn size_bytes(&self) -> u64;

    /// Fills all of `buffers`.
    fn read(&self, offset: u64, buffers: &mut [IoSliceMut<'_>]) -> io::Result<()>;

    /// Writes all of `buffers`. With `durable`, this write, and only it, survives power loss.
    fn write(&self, offset: u64, buffers: &[IoSlice<'_>], durable: bool) -> io::Result<()>;

    /// Makes every write that has completed durable.
    fn flush(&self) -> io::Result<()>;

    /// Says that these bytes are not needed. Until they are written again, they may read as anything.
    fn discard(&self, _bytes: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// For a device that simulates its speed: books a request of this size, and says when it ends.
    /// The request is carried out then, so one thread can keep many such devices busy.
    fn due(&self, _bytes: usize) -> Option<Instant> {
        None
    }

    /// The descriptor through which io_uring may do the reads and writes.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
