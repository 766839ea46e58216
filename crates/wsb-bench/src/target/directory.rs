//! Buffered system calls on a directory: the kernel peers, the mount, or anything else.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{self, Advice, AtFlags, OFlags};

use super::{Overlapped, Target, TargetFile};
use crate::plan::Mode;

pub struct Directory(File);

impl Directory {
    pub fn new(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub(super) fn open_with(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        Ok(fs::openat(&self.0, path, flags | OFlags::CLOEXEC, 0o644.into())?.into())
    }
}

impl Target for Directory {
    type File = File;

    fn open(&self, path: &Path, mode: Mode) -> io::Result<File> {
        let flags = match mode {
            Mode::Read => OFlags::RDONLY,
            Mode::Write => OFlags::WRONLY,
            Mode::ReadWrite => OFlags::RDWR,
            Mode::Create => OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
        };
        self.open_with(path, flags)
    }

    fn stat(&self, path: &Path) -> io::Result<Option<u64>> {
        Ok(Some(fs::statat(&self.0, path, AtFlags::empty())?.st_size as u64))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        Ok(fs::unlinkat(&self.0, path, AtFlags::empty())?)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        Ok(fs::mkdirat(&self.0, path, 0o755.into())?)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(fs::syncfs(&self.0)?)
    }

    fn evict(&self, path: &Path) -> io::Result<()> {
        match self.open(path, Mode::Read) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => Ok(fs::fadvise(file?, 0, None, Advice::DontNeed)?),
        }
    }
}

impl TargetFile for File {
    fn write(&mut self, bytes: &'static [u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn read(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(bytes, offset)
    }

    fn read_overlapped(&mut self, reads: Overlapped<'_>) -> io::Result<()> {
        reads.on_ring(&tokio_uring::fs::File::from_std(self.try_clone()?))
    }

    fn fsync(&mut self) -> io::Result<()> {
        self.sync_all()
    }
}
