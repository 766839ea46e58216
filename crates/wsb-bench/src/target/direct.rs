//! The baselines that bypass the page cache, on tokio-uring: the raw device, direct I/O with
//! read-modify-write, and the hybrid that buffers only small requests.

use std::cell::{Cell, LazyCell};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustix::fs::OFlags;
use tokio_uring::Runtime;
use tokio_uring::buf::BoundedBuf;

use super::{Directory, Overlapped, Target, TargetFile};
use crate::plan::{BLOCK_BYTES, CALL_BYTES_MAX, MIB, Mode, Plan, pieces};

const BLOCK: usize = BLOCK_BYTES as usize;
/// The raw device is kept this busy, so that it shows its bandwidth rather than its latency.
const IN_FLIGHT_BYTES_MAX: u64 = 8 * MIB;
const IN_FLIGHT_REQUESTS_MAX: usize = 64;
/// The kernel hands larger requests to a worker thread.
const REQUEST_BYTES_MAX: u64 = MIB;

thread_local! {
    static RUNTIME: LazyCell<io::Result<Runtime>> =
        LazyCell::new(|| Runtime::new(&tokio_uring::builder()));
    /// Holds the whole blocks around an unaligned request.
    static BOUNCE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub(super) fn block_on<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    RUNTIME.with(|runtime| match &**runtime {
        Ok(runtime) => runtime.block_on(work),
        Err(error) => Err(io::Error::other(format!("io_uring is not available: {error}"))),
    })
}

/// The whole blocks around a request, in this thread's aligned buffer.
struct Blocks {
    buffer: Vec<u8>,
    /// Where they lie in `buffer`, and where they start in the file.
    window: Range<usize>,
    offset: u64,
    /// Where the request itself lies in `buffer`.
    request: Range<usize>,
}

impl Blocks {
    fn around(offset: u64, len: usize) -> Self {
        let mut buffer = BOUNCE.take();
        if buffer.is_empty() {
            buffer = vec![0; CALL_BYTES_MAX as usize + 3 * BLOCK];
        }
        let (start, head) = (buffer.as_ptr().align_offset(BLOCK), (offset % BLOCK_BYTES) as usize);
        Self {
            buffer,
            window: start..start + (head + len).next_multiple_of(BLOCK),
            offset: offset - head as u64,
            request: start + head..start + head + len,
        }
    }

    /// Reads a part of the window, with zeros past the end of the file; returns the bytes found.
    async fn load(
        &mut self,
        file: &tokio_uring::fs::File,
        part: Range<usize>,
    ) -> io::Result<usize> {
        let offset = self.offset + (part.start - self.window.start) as u64;
        let slice = std::mem::take(&mut self.buffer).slice(part.clone());
        let (found, slice) = file.read_at(slice, offset).await;
        self.buffer = slice.into_inner();
        let found = found?;
        self.buffer[part.start + found..part.end].fill(0);
        Ok(found)
    }

    async fn store(&mut self, file: &tokio_uring::fs::File) -> io::Result<()> {
        let slice = std::mem::take(&mut self.buffer).slice(self.window.clone());
        let (result, slice) = file.write_all_at(slice, self.offset).await;
        self.buffer = slice.into_inner();
        result
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        BOUNCE.set(std::mem::take(&mut self.buffer));
    }
}

fn read_direct(file: &tokio_uring::fs::File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut blocks = Blocks::around(offset, bytes.len());
    let window = blocks.window.clone();
    if window.start + block_on(blocks.load(file, window.clone()))? < blocks.request.end {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    bytes.copy_from_slice(&blocks.buffer[blocks.request.clone()]);
    Ok(())
}

/// A directory whose requests of `threshold_bytes` and more bypass the page cache.
pub struct Direct {
    pub directory: Directory,
    pub threshold_bytes: u64,
}

pub struct DirectFile {
    buffered: File,
    direct: tokio_uring::fs::File,
    threshold_bytes: u64,
}

impl Target for Direct {
    type File = DirectFile;

    fn open(&self, path: &Path, mode: Mode) -> io::Result<DirectFile> {
        let buffered = self.directory.open(path, mode)?;
        let direct = self.directory.open_with(path, OFlags::RDWR | OFlags::DIRECT)?;
        let direct = tokio_uring::fs::File::from_std(direct);
        Ok(DirectFile { buffered, direct, threshold_bytes: self.threshold_bytes })
    }

    fn stat(&self, path: &Path) -> io::Result<Option<u64>> {
        self.directory.stat(path)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.directory.remove(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        self.directory.create_dir(path)
    }

    fn sync(&self) -> io::Result<()> {
        self.directory.sync()
    }
}

impl DirectFile {
    async fn read_modify_write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut blocks = Blocks::around(offset, bytes.len());
        let (window, request) = (blocks.window.clone(), blocks.request.clone());
        let last = window.end - BLOCK..window.end;
        let ragged_end = request.end < window.end;
        if request.start > window.start && !(ragged_end && window.len() == BLOCK) {
            blocks.load(&self.direct, window.start..window.start + BLOCK).await?;
        }
        let found = if ragged_end { blocks.load(&self.direct, last.clone()).await? } else { BLOCK };
        blocks.buffer[request.clone()].copy_from_slice(bytes);
        blocks.store(&self.direct).await?;
        if found < BLOCK {
            // The padding of the last block went past the end of the file.
            let end = request.end.max(last.start + found) - window.start;
            self.buffered.set_len(blocks.offset + end as u64)?;
        }
        Ok(())
    }
}

impl TargetFile for DirectFile {
    fn write(&mut self, bytes: &'static [u8], offset: u64) -> io::Result<()> {
        let len = bytes.len() as u64;
        if len < self.threshold_bytes {
            self.buffered.write(bytes, offset)
        } else if (offset | len).is_multiple_of(BLOCK_BYTES) {
            block_on(async { self.direct.write_all_at(bytes, offset).await.0 })
        } else {
            block_on(self.read_modify_write(bytes, offset))
        }
    }

    fn read(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        if (bytes.len() as u64) < self.threshold_bytes {
            return self.buffered.read(bytes, offset);
        }
        read_direct(&self.direct, bytes, offset)
    }

    fn read_overlapped(&mut self, reads: Overlapped<'_>) -> io::Result<()> {
        reads.on_ring(&self.direct)
    }

    fn fsync(&mut self) -> io::Result<()> {
        self.buffered.sync_all()
    }
}

/// A bare device standing in for one file. Writes go out without a copy and do not wait.
pub struct Raw(pub PathBuf);

impl Raw {
    /// Lets scans keep the device as busy as writes do.
    pub fn overlap_scans(plan: &mut Plan) {
        for script in plan.threads.iter_mut().filter(|script| script.only_reads()) {
            let reads: Vec<_> = script.reads().collect();
            if let [(_, len), ..] = reads[..]
                && reads.is_sorted()
            {
                script.reads_in_flight =
                    (IN_FLIGHT_BYTES_MAX as usize / len).clamp(1, IN_FLIGHT_REQUESTS_MAX);
            }
        }
    }
}

pub struct RawFile {
    device: Rc<tokio_uring::fs::File>,
    /// Each write yields its range when it is done.
    writes: FuturesUnordered<LocalBoxFuture<'static, io::Result<Range<u64>>>>,
    in_flight: Vec<Range<u64>>,
}

impl Target for Raw {
    type File = RawFile;

    fn open(&self, _: &Path, _: Mode) -> io::Result<RawFile> {
        let flags = OFlags::RDWR | OFlags::DIRECT | OFlags::CLOEXEC;
        let device = File::from(rustix::fs::open(&self.0, flags, 0.into())?);
        let device = Rc::new(tokio_uring::fs::File::from_std(device));
        Ok(RawFile { device, writes: FuturesUnordered::new(), in_flight: Vec::new() })
    }

    fn stat(&self, _: &Path) -> io::Result<Option<u64>> {
        Ok(None)
    }

    fn remove(&self, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn create_dir(&self, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }
}

impl RawFile {
    fn wait_while(&mut self, busy: impl Fn(&[Range<u64>]) -> bool) -> io::Result<()> {
        block_on(async {
            while busy(&self.in_flight)
                && let Some(done) = self.writes.next().await
            {
                let done = done?;
                self.in_flight.retain(|range| *range != done);
            }
            Ok(())
        })
    }

    fn start_write(&mut self, bytes: &'static [u8], offset: u64) -> io::Result<()> {
        let range = offset..offset + bytes.len() as u64;
        self.wait_while(|in_flight| {
            let in_flight_bytes: u64 = in_flight.iter().map(|other| other.end - other.start).sum();
            in_flight_bytes >= IN_FLIGHT_BYTES_MAX
                || in_flight.len() >= IN_FLIGHT_REQUESTS_MAX
                || in_flight.iter().any(|other| other.start < range.end && range.start < other.end)
        })?;
        self.in_flight.push(range.clone());
        let device = Rc::clone(&self.device);
        let write = async move { device.write_all_at(bytes, offset).await.0.map(|()| range) };
        self.writes.push(write.boxed_local());
        Ok(())
    }

    fn drain(&mut self) -> io::Result<()> {
        self.wait_while(|_| true)
    }
}

impl TargetFile for RawFile {
    fn write(&mut self, bytes: &'static [u8], offset: u64) -> io::Result<()> {
        let start =
            |(at, len)| self.start_write(&bytes[at as usize..][..len as usize], offset + at);
        pieces(bytes.len() as u64, REQUEST_BYTES_MAX).try_for_each(start)
    }

    fn read(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.drain()?;
        read_direct(&self.device, bytes, offset)
    }

    fn read_overlapped(&mut self, reads: Overlapped<'_>) -> io::Result<()> {
        reads.on_ring(&self.device)
    }

    fn fsync(&mut self) -> io::Result<()> {
        self.drain()?;
        block_on(self.device.sync_all())
    }

    fn close(mut self) -> io::Result<()> {
        self.drain()
    }
}
