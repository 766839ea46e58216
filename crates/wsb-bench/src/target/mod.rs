//! What a workload needs of the thing it runs on. Calls are dispatched statically.

mod direct;
mod directory;
mod embedded;
mod overlapped;

use std::io;
use std::path::Path;

use crate::plan::Mode;
pub use direct::{Direct, Raw};
pub use directory::Directory;
pub use embedded::{Ablation, Embedded};
pub use overlapped::{Buffer, Overlapped};

/// A file system, or something that stands in for one. Paths are relative to its root.
pub trait Target: Sync {
    type File: TargetFile;

    fn open(&self, path: &Path, mode: Mode) -> io::Result<Self::File>;
    /// The file's length, if the target keeps one.
    fn stat(&self, path: &Path) -> io::Result<Option<u64>>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// Makes everything durable.
    fn sync(&self) -> io::Result<()>;

    /// Makes everything durable and finishes all background work.
    fn wait_idle(&self) -> io::Result<()> {
        self.sync()
    }

    /// Drops a synced file from any cache that would outlive this process.
    fn evict(&self, _path: &Path) -> io::Result<()> {
        Ok(())
    }

    /// The engine's counters, if it runs in this process.
    fn stats(&self) -> Option<wsb_core::Stats> {
        None
    }

    /// Reports the errors that dropping the target would hide.
    fn close(&self) -> io::Result<()> {
        Ok(())
    }
}

/// An open file, used by one thread. Transfers are whole or fail.
pub trait TargetFile {
    fn write(&mut self, bytes: &'static [u8], offset: u64) -> io::Result<()>;
    fn read(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
    fn read_overlapped(&mut self, reads: Overlapped<'_>) -> io::Result<()>;
    fn fsync(&mut self) -> io::Result<()>;

    /// Waits for any writes that are still in flight.
    fn close(self) -> io::Result<()>
    where
        Self: Sized,
    {
        Ok(())
    }
}
