//! Operations on open files.
//!
//! Read-only handles use the kernel's page cache. Writable ones bypass it where the kernel keeps
//! the two coherent, and otherwise write through it. Either way the kernel's idea of a file's
//! size is exact, so the offset that it gives an `O_APPEND` write is the end of the file. Only a
//! client's queue can change that, and `leases` then moves the write.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;

use fuser::{FopenFlags, OpenAccMode, OpenFlags, Whence, WriteFlags};
use rustix::thread::CapabilitySet;
use wsb_core::{Allocate, File, FullPages, InodeId};

use super::attributes::SET_ID_BITS;
use super::caller::Caller;
use super::open_files::is_read_write;
use super::{Cached, Refusal, Result, Translator};

/// One copy request holds a thread and cannot be interrupted, so longer copies come back short.
const COPY_BYTES_MAX: u64 = 1 << 30;

/// A position in an open file.
#[derive(Clone, Copy)]
pub struct Position {
    pub id: InodeId,
    pub offset: u64,
}

impl Translator {
    pub(super) fn open(&self, id: InodeId, flags: OpenFlags) -> Result<FopenFlags> {
        Ok(self.add_handle(self.volume.inodes().open(id)?, flags))
    }

    /// Registers a handle and chooses how the kernel treats it.
    pub(super) fn add_handle(&self, file: File, flags: OpenFlags) -> FopenFlags {
        let (id, is_read_only) = (file.id(), flags.acc_mode() == OpenAccMode::O_RDONLY);
        let is_direct = !is_read_only && self.features().direct_handles;
        self.open_files.add(file, flags, is_direct);
        self.leases.opened(id, is_direct);
        let keep_cache = FopenFlags::FOPEN_KEEP_CACHE;
        if is_read_only {
            keep_cache | FopenFlags::FOPEN_NOFLUSH
        } else if is_direct {
            keep_cache | FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
        } else {
            keep_cache
        }
    }

    /// Reads and passes the outcome to `answer`. `fills_cache` tells a read for the kernel's page
    /// cache from one for the caller's own buffer.
    pub(super) fn read(
        &self,
        at: Position,
        size_bytes: usize,
        flags: OpenFlags,
        fills_cache: bool,
        answer: impl FnOnce(Result<&[u8]>),
    ) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let read_into = |buffer: &mut [u8]| {
            let open = self.open_files.get(at.id)?;
            if fills_cache {
                open.unseen_writes.begin_fill(at.offset..at.offset + size_bytes as u64);
                open.may_be_mapped.fetch_or(is_read_write(flags), Relaxed);
                self.leases.will_fill_cache(at.id);
            } else {
                self.leases.settle(at.id);
            }
            let read_bytes = self.latencies.read.time(|| open.file.read_at(buffer, at.offset))?;
            if self.keeps_access_times && flags.0 & libc::O_NOATIME == 0 {
                open.file.mark_accessed();
            }
            Ok(read_bytes)
        };
        BUFFER.with_borrow_mut(|buffer| {
            if buffer.len() < size_bytes {
                *buffer = vec![0; size_bytes];
            }
            answer(read_into(&mut buffer[..size_bytes]).map(|read_bytes| &buffer[..read_bytes]));
        });
    }

    pub(super) fn write(
        &self,
        caller: Caller,
        at: Position,
        data: &[u8],
        kind: WriteFlags,
        flags: OpenFlags,
        hand_over: impl Fn(FullPages) -> wsb_core::Result<()>,
    ) -> Result<usize> {
        let open = self.open_files.get(at.id)?;
        if kind.contains(WriteFlags::FUSE_WRITE_CACHE) {
            open.unseen_writes.write_back(at.offset..at.offset + data.len() as u64, |part| {
                let bytes = (part.start - at.offset) as usize..(part.end - at.offset) as usize;
                let write = || open.file.write_all_at(&data[bytes.clone()], part.start);
                self.latencies.write.time(|| self.with_space(write))
            })?;
            return Ok(data.len());
        }
        if kind.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
            self.drop_set_id(caller, &open.file)?;
        }
        let appends = flags.0 & libc::O_APPEND != 0;
        let write_at = |offset| open.file.write_handing_over(data, offset, &hand_over);
        let write = || self.with_space(|| self.leases.write(at.id, at.offset, appends, write_at));
        let write = || self.latencies.write.time(write);
        let written_bytes = if self.features().direct_handles {
            let written_bytes = open.unseen_writes.write_direct(at.offset, write);
            self.leases.announce_size(at.id);
            let written_bytes = written_bytes?;
            // On this path the kernel sends no fsync.
            if flags.0 & libc::O_DSYNC != 0 {
                self.sync_file(at.id, flags.0 & libc::O_SYNC != libc::O_SYNC)?;
            }
            written_bytes
        } else {
            write()?
        };
        if written_bytes < data.len() && flags.0 & libc::O_DIRECT != 0 {
            // The kernel would turn the short count into EIO.
            return Err(Refusal(libc::ENOSPC));
        }
        Ok(written_bytes)
    }

    pub(super) fn sync_file(&self, id: InodeId, only_data: bool) -> Result<()> {
        let file = &self.open_files.get(id)?.file;
        self.leases.settle_for_sync(id)?;
        let sync = || if only_data { file.sync_data() } else { file.sync_all() };
        Ok(self.latencies.fsync.time(sync)?)
    }

    pub(super) fn allocate(
        &self,
        caller: Caller,
        at: Position,
        length: u64,
        how: Allocate,
    ) -> Result<()> {
        let file = &self.open_files.get(at.id)?.file;
        self.drop_set_id_unless_privileged(caller, file)?;
        self.with_space(|| self.leases.change(at.id, || file.allocate(at.offset, length, how)))
    }

    pub(super) fn copy(
        &self,
        caller: Caller,
        from: Position,
        to: Position,
        length: u64,
    ) -> Result<u64> {
        let source = &self.open_files.get(from.id)?.file;
        let target = &self.open_files.get(to.id)?.file;
        self.drop_set_id_unless_privileged(caller, target)?;
        let length = length.min(COPY_BYTES_MAX);
        self.leases.settle(from.id);
        let copy = || target.copy_from(to.offset, source, from.offset, length);
        self.with_space(|| self.leases.change(to.id, copy))
    }

    pub(super) fn seek(&self, from: Position, whence: Whence) -> Result<u64> {
        let open = self.open_files.get(from.id)?;
        self.leases.settle(from.id);
        let length = open.file.len();
        // The kernel does not write mapped pages back first. Calling a hole data is allowed;
        // the opposite makes copies lose bytes.
        let all_is_data = open.may_be_mapped.load(Relaxed) && from.offset < length;
        Ok(match whence {
            Whence::Data if all_is_data => from.offset,
            Whence::Hole if all_is_data => length,
            Whence::Data => open.file.seek_data(from.offset)?,
            Whence::Hole => open.file.seek_hole(from.offset)?,
        })
    }

    /// For requests that, unlike writes, do not say whether the caller may keep set-id bits.
    fn drop_set_id_unless_privileged(&self, caller: Caller, file: &File) -> Result<()> {
        if file.metadata().mode & SET_ID_BITS == 0 || caller.has(CapabilitySet::FSETID) {
            return Ok(());
        }
        self.drop_set_id(caller, file)
    }

    fn drop_set_id(&self, caller: Caller, file: &File) -> Result<()> {
        let metadata = file.metadata();
        if metadata.mode & SET_ID_BITS != 0
            && file.drop_privileges(caller.acts_as_member(metadata.gid))?
        {
            self.invalidate(metadata.id, Cached::Attributes);
        }
        Ok(())
    }
}
