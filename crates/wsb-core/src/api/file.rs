//! Open files.

use std::ffi::OsStr;
use std::io::{self, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use super::Volume;
use crate::data::{Advice, Allocate, Engine, FileType, Habits, Inode};
use crate::error::{Error, Result};
use crate::namespace::{InodeId, Inodes, Metadata, NewNode, Pin, check_regular};

/// A copy moves this much at a time, cut to end on a multiple of it so that pages fill whole.
const COPY_BYTES: u64 = 1 << 20;

/// How to open a file, as with [`std::fs::OpenOptions`].
#[derive(Clone, Debug)]
pub struct OpenOptions {
    read: bool,
    write: bool,
    append: bool,
    truncate: bool,
    create: bool,
    create_new: bool,
    mode: u16,
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self::new()
    }
}

macro_rules! switches {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, on: bool) -> &mut Self {
            self.$name = on;
            self
        }
    )*};
}

impl OpenOptions {
    /// Options with every switch off.
    pub fn new() -> Self {
        Self {
            read: false,
            write: false,
            append: false,
            truncate: false,
            create: false,
            create_new: false,
            mode: 0o666,
        }
    }

    switches! {
        /// Allow reading.
        read,
        /// Allow writing.
        write,
        /// Allow writing, and send every [`io::Write`] call to the end of the file.
        append,
        /// Empty the file.
        truncate,
        /// Create the file if it is missing.
        create,
        /// Create the file, and fail if the name is taken.
        create_new,
    }

    /// The permission bits of a new file, before a umask of 022. The default is 666.
    pub fn mode(&mut self, mode: u16) -> &mut Self {
        self.mode = mode;
        self
    }

    /// Opens a regular file.
    pub fn open(&self, volume: &Volume, path: impl AsRef<Path>) -> Result<File> {
        let writable = self.write || self.append;
        if writable {
            volume.engine().store.check_writable()?;
        } else if !self.read || self.truncate || self.create || self.create_new {
            return Err(Error::invalid(
                "open needs read or write access, and write access to create or truncate",
            ));
        }
        let create = |leaf: super::paths::Leaf| {
            volume.inodes.make_pinned(
                &leaf.directory,
                Some(&leaf.name),
                &NewNode::owned(FileType::File, self.mode),
            )
        };
        let (pin, is_new) = loop {
            let leaf = volume.leaf(path.as_ref())?;
            if self.create_new {
                break (create(leaf)?, true);
            }
            // Another thread may make or remove the name between the lookup and the next step.
            let (opened, lost_race) = match volume.follow(leaf, &mut 0)? {
                (leaf, Err(error)) if error.errno() == libc::ENOENT && self.create => {
                    (create(leaf), libc::EEXIST)
                }
                (_, found) => (volume.inodes.pin(InodeId(found?.id)), libc::ESTALE),
            };
            match opened {
                Err(error) if error.errno() == lost_race => {}
                opened => break (opened?, lost_race == libc::EEXIST),
            }
        };
        let file = File { readable: self.read, writable, appends: self.append, ..File::new(pin)? };
        if self.truncate && !is_new {
            file.set_len(0)?;
        }
        Ok(file)
    }
}

/// An open regular file. It stays usable after its last name is removed.
///
/// Threads may share it: calls on different ranges run in parallel. Reads leave the access time
/// alone unless [`File::mark_accessed`] is called.
///
/// ```
/// # use wsb_core::{FormatOptions, Options, Volume};
/// # let directory = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR"))?;
/// # let image = directory.path().join("volume.img");
/// # Volume::format(&[&image], &FormatOptions { size_bytes: Some(64 << 20), ..Default::default() })?;
/// # let volume = Volume::open(&[&image], &Options::default())?;
/// let file = volume.create_file("table")?;
/// file.write_all_at(b"row", 1_000_003)?;
/// file.sync_all()?;
///
/// let mut row = [0; 4];
/// file.read_exact_at(&mut row, 1_000_002)?;
/// assert_eq!(&row, b"\0row");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct File {
    pub(super) pin: Pin,
    position: u64,
    readable: bool,
    writable: bool,
    appends: bool,
    habits: Habits,
}

impl Inodes {
    /// Opens a regular file for reading and writing.
    pub fn open(&self, id: InodeId) -> Result<File> {
        File::new(self.pin(id)?)
    }

    /// Makes and opens a regular file under a name that is not taken.
    pub fn create(&self, directory: InodeId, name: &OsStr, node: &NewNode<'_>) -> Result<File> {
        self.create_file(directory, Some(name), node)
    }

    /// Makes and opens a regular file that has no name until it is [linked](Inodes::link).
    pub fn create_unnamed(&self, directory: InodeId, node: &NewNode<'_>) -> Result<File> {
        self.create_file(directory, None, node)
    }

    fn create_file(
        &self,
        directory: InodeId,
        name: Option<&OsStr>,
        node: &NewNode<'_>,
    ) -> Result<File> {
        File::new(self.make_pinned(
            &*self.directory(directory)?,
            name,
            &NewNode { file_type: FileType::File, ..*node },
        )?)
    }
}

impl File {
    fn new(pin: Pin) -> Result<Self> {
        check_regular(&pin.inode)?;
        Ok(Self {
            pin,
            position: 0,
            readable: true,
            writable: true,
            appends: false,
            habits: Habits::default(),
        })
    }

    /// The file's inode number.
    pub fn id(&self) -> InodeId {
        self.pin.id()
    }

    /// The file's size.
    pub fn len(&self) -> u64 {
        self.pin.inode.size()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The file's attributes.
    pub fn metadata(&self) -> Metadata {
        Metadata::of(&self.pin.inode)
    }

    /// Reads at an offset. The count is short only at the end of the file.
    pub fn read_at(&self, target: &mut [u8], offset: u64) -> Result<usize> {
        self.check_readable()?;
        self.run(|engine, inode| engine.read(inode, target, offset, self.habits.reader()))
    }

    /// Fills `target` from an offset, or fails.
    pub fn read_exact_at(&self, target: &mut [u8], offset: u64) -> Result<()> {
        let is_whole = self.read_at(target, offset)? == target.len();
        if is_whole {
            Ok(())
        } else {
            Err(Error::new(libc::ENODATA, "the file ends before the range to read"))
        }
    }

    /// Writes at an offset. The count is short only if space ran out.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<usize> {
        self.change(|engine, inode| engine.write(inode, bytes, offset))
    }

    /// Writes all of `bytes` at an offset, or fails.
    pub fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let mut written = 0;
        while written < bytes.len() {
            written += self.write_at(&bytes[written..], offset + written as u64)?;
        }
        Ok(())
    }

    /// Writes at the end of the file, without interleaving with other appends.
    pub fn append(&self, bytes: &[u8]) -> Result<usize> {
        self.change(|engine, inode| Ok(engine.append(inode, bytes)?.1))
    }

    /// Makes the file's content, attributes and name durable.
    pub fn sync_all(&self) -> Result<()> {
        self.run(Engine::sync_file)
    }

    /// The same as [`File::sync_all`], since attributes share the data's commit.
    pub fn sync_data(&self) -> Result<()> {
        self.sync_all()
    }

    /// [`File::read_at`] as a future, for any runtime. One thread can keep many in flight.
    pub async fn read_at_async(&self, target: &mut [u8], offset: u64) -> Result<usize> {
        self.check_readable()?;
        let Pin { inodes, inode } = &self.pin;
        let read = inodes.engine.read_async(inode, target, offset, self.habits.reader());
        read.await.map_err(|error| self.name_in(error))
    }

    /// [`File::write_at`] as a future, which waits when memory or the devices are behind. If it is
    /// dropped, a prefix of `bytes` may have been written.
    pub async fn write_at_async(&self, bytes: &[u8], offset: u64) -> Result<usize> {
        self.begin_change()?;
        let Pin { inodes, inode } = &self.pin;
        inodes.engine.write_async(inode, bytes, offset).await.map_err(|error| self.name_in(error))
    }

    /// [`File::sync_all`] as a future. It covers the writes that returned before it was first polled.
    pub async fn sync_async(&self) -> Result<()> {
        let Pin { inodes, inode } = &self.pin;
        inodes.engine.sync_async(inode).await.map_err(|error| self.name_in(error))
    }

    /// Says how a range will be read, as `posix_fadvise` does. A `len` of 0 reaches to the end.
    pub fn advise(&self, offset: u64, len: u64, advice: Advice) -> Result<()> {
        let end = if len == 0 { u64::MAX } else { offset.saturating_add(len) };
        self.run(|engine, inode| engine.advise(inode, &self.habits, offset..end, advice))
    }

    /// Shrinks the file, or extends it with a hole.
    pub fn set_len(&self, len: u64) -> Result<()> {
        self.change(|engine, inode| engine.set_len(inode, len))
    }

    /// Reserves, zeroes or frees a range.
    pub fn allocate(&self, offset: u64, len: u64, action: Allocate) -> Result<()> {
        self.change(|engine, inode| engine.allocate(inode, offset, len, action))
    }

    /// The first offset from `offset` on that is not in a hole, or `ENXIO`.
    pub fn seek_data(&self, offset: u64) -> Result<u64> {
        self.run(|engine, inode| engine.seek(inode, offset, true))
    }

    /// The first offset from `offset` on that is in a hole or at the end; `ENXIO` from the end on.
    pub fn seek_hole(&self, offset: u64) -> Result<u64> {
        self.run(|engine, inode| engine.seek(inode, offset, false))
    }

    /// Copies up to `len` bytes of `source` to `offset`. The count is short at the end of the source,
    /// or if space ran out. Ranges of one file must not overlap.
    pub fn copy_from(
        &self,
        offset: u64,
        source: &File,
        source_offset: u64,
        len: u64,
    ) -> Result<u64> {
        let len = len.min(source.len().saturating_sub(source_offset));
        if Arc::ptr_eq(&self.pin.inode, &source.pin.inode) && offset.abs_diff(source_offset) < len {
            return Err(Error::invalid("the ranges to copy overlap"));
        }
        let (mut buffer, mut copied) = (vec![0; len.min(COPY_BYTES) as usize], 0);
        while copied < len {
            let wanted = (len - copied).min(COPY_BYTES - (offset + copied) % COPY_BYTES) as usize;
            let read = source.read_at(&mut buffer[..wanted], source_offset + copied)?;
            match self.write_at(&buffer[..read], offset + copied) {
                Ok(0) => break,
                Ok(written) => copied += written as u64,
                Err(error) if copied > 0 && error.errno() == libc::ENOSPC => break,
                Err(error) => return Err(error),
            }
        }
        Ok(copied)
    }

    /// Notes a read, by the rule of `relatime`.
    pub fn mark_accessed(&self) {
        self.pin.inodes.note_access(&self.pin.inode);
    }

    /// Clears set-uid, and set-gid if the file is group-executable or the writer is not `in_group`,
    /// as a write by an unprivileged user must. Returns whether the mode changed.
    pub fn drop_privileges(&self, in_group: bool) -> Result<bool> {
        self.pin.inodes.drop_set_id(&self.pin.inode, in_group)
    }

    fn check_readable(&self) -> Result<()> {
        if self.readable {
            Ok(())
        } else {
            Err(Error::new(libc::EBADF, "the file is not open for reading"))
        }
    }

    fn begin_change(&self) -> Result<()> {
        if !self.writable {
            return Err(Error::new(libc::EBADF, "the file is not open for writing"));
        }
        self.pin.inodes.drop_capability(&self.pin.inode)
    }

    pub(super) fn change<T>(
        &self,
        action: impl FnOnce(&Engine, &Arc<Inode>) -> Result<T>,
    ) -> Result<T> {
        self.begin_change()?;
        self.run(action)
    }

    fn run<T>(&self, action: impl FnOnce(&Engine, &Arc<Inode>) -> Result<T>) -> Result<T> {
        action(&self.pin.inodes.engine, &self.pin.inode).map_err(|error| self.name_in(error))
    }

    /// Says which file a fault hit.
    #[cold]
    fn name_in(&self, error: Error) -> Error {
        if error.errno() != libc::EIO {
            return error;
        }
        let error = error.about(self.pin.inodes.describe(self.pin.inode.id).display());
        tracing::error!("{error}");
        error
    }
}

impl io::Read for File {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        let count = self.read_at(target, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl io::Write for File {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (offset, count) = if self.appends {
            self.change(|engine, inode| engine.append(inode, bytes))?
        } else {
            (self.position, self.write_at(bytes, self.position)?)
        };
        self.position = offset + count as u64;
        Ok(count)
    }

    /// Does nothing, as for [`std::fs::File`]. [`File::sync_all`] makes data durable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl io::Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(change) => self.len().checked_add_signed(change),
            SeekFrom::Current(change) => self.position.checked_add_signed(change),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
