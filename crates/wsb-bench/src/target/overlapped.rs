//! Reads that one thread keeps in flight together.

use std::cell::RefCell;
use std::io;

use futures_util::future::try_join_all;
use quanta::Clock;
use tokio_uring::buf::{BoundedBuf, IoBuf, IoBufMut};

/// Memory that outlives any request.
pub struct Buffer(pub &'static mut [u8]);

// SAFETY: the bytes are initialised, and are never moved or freed.
unsafe impl IoBuf for Buffer {
    fn stable_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    fn bytes_init(&self) -> usize {
        self.0.len()
    }

    fn bytes_total(&self) -> usize {
        self.0.len()
    }
}

// SAFETY: as above.
unsafe impl IoBufMut for Buffer {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    unsafe fn set_init(&mut self, _: usize) {}
}

/// Each buffer always has one read in flight.
pub struct Overlapped<'a> {
    pub buffers: Vec<Buffer>,
    pub clock: &'a Clock,
    /// Each read's offset and length, and the place for the ticks that it took.
    pub reads: &'a mut dyn Iterator<Item = ((u64, usize), &'a mut u64)>,
}

impl Overlapped<'_> {
    /// `read` is given a buffer, an offset and a length.
    pub async fn run(
        self,
        read: impl AsyncFn(Buffer, u64, usize) -> (io::Result<usize>, Buffer),
    ) -> io::Result<()> {
        let reads = RefCell::new(self.reads);
        let next = || reads.borrow_mut().next();
        let keep_busy = async |mut buffer| {
            while let Some(((offset, len), ticks)) = next() {
                let (started, count);
                started = self.clock.raw();
                (count, buffer) = read(buffer, offset, len).await;
                *ticks = self.clock.raw().saturating_sub(started);
                if count? != len {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            Ok(())
        };
        try_join_all(self.buffers.into_iter().map(keep_busy)).await.map(drop)
    }

    pub fn on_ring(self, file: &tokio_uring::fs::File) -> io::Result<()> {
        super::direct::block_on(self.run(async |buffer, offset, len| {
            let (count, slice) = file.read_at(buffer.slice(..len), offset).await;
            (count, slice.into_inner())
        }))
    }
}
