//! Block devices and image files, opened exclusively and with `O_DIRECT`.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, IoSlice, IoSliceMut, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::{ReadWriteFlags, preadv, pwritev2, retry_on_intr};

use super::Device;
use super::discard::Discard;
use crate::error::{Error, Result};
use crate::units::BLOCK_BYTES;

/// The ring of a process that just died can hold its device for a moment.
const BUSY_PATIENCE: Duration = Duration::from_secs(1);

struct FileDevice {
    name: String,
    file: File,
    size_bytes: u64,
    discard: Discard,
    /// Claims on other names for the same storage: a loop device's image, an image's loop devices.
    _aliases: Vec<File>,
}

/// Opens and claims every device, or none.
pub(crate) fn open_all(paths: &[impl AsRef<Path>], write: bool) -> Result<Vec<Arc<dyn Device>>> {
    let mut seen = Vec::new();
    let mut open = |path: &Path| -> Result<Arc<dyn Device>> {
        let metadata = fs::metadata(path)?;
        if seen.contains(&identity(&metadata)) {
            return Err(Error::invalid("the device is named twice"));
        }
        seen.push(identity(&metadata));
        let deadline = Instant::now() + BUSY_PATIENCE;
        loop {
            match FileDevice::open(path, &metadata, write) {
                Err(error) if error.errno() == libc::EBUSY && Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                opened => return Ok(Arc::new(opened?)),
            }
        }
    };
    let paths = paths.iter().map(AsRef::as_ref);
    paths.map(|path| open(path).map_err(|error| error.about(path.display()))).collect()
}

/// Opens a device for reading without claiming it, so also one that is in use.
pub(crate) fn peek(path: &Path) -> Result<Arc<dyn Device>> {
    let open = || -> Result<Arc<dyn Device>> {
        check_kind(&fs::metadata(path)?)?;
        // Without `O_NONBLOCK`, opening an optical drive would close its tray.
        let flags = libc::O_DIRECT | libc::O_NONBLOCK;
        let mut file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT).map_err(io::Error::from)?;
        let (name, size_bytes) = (path.display().to_string(), file.seek(SeekFrom::End(0))?);
        Ok(Arc::new(FileDevice {
            name,
            file,
            size_bytes,
            discard: Discard::Never,
            _aliases: Vec::new(),
        }))
    };
    open().map_err(|error| error.about(path.display()))
}

fn check_kind(metadata: &Metadata) -> Result<()> {
    let is_usable = metadata.file_type().is_block_device() || metadata.is_file();
    is_usable.then_some(()).ok_or(Error::new(libc::ENOTBLK, "not a block device or an image file"))
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    let is_block_device = metadata.file_type().is_block_device();
    if is_block_device { (metadata.rdev(), 0) } else { (metadata.dev(), metadata.ino()) }
}

impl FileDevice {
    fn open(path: &Path, metadata: &Metadata, write: bool) -> Result<Self> {
        let is_block_device = metadata.file_type().is_block_device();
        check_kind(metadata)?;
        let mut file = claim(path, is_block_device, write, libc::O_DIRECT)?;
        if is_block_device {
            let sector_bytes = rustix::fs::ioctl_blksszget(&file).map_err(io::Error::from)?;
            if sector_bytes as usize > BLOCK_BYTES {
                let limit = format!("sectors of {sector_bytes} bytes are over the limit of 4096");
                return Err(Error::invalid(limit));
            }
        }
        let mut aliases = Vec::new();
        for alias in aliases_of(metadata) {
            match claim(&alias, !is_block_device, false, 0) {
                Ok(claimed) => aliases.push(claimed),
                Err(error) if error.errno() == libc::EBUSY => {
                    return Err(error.about(alias.display()));
                }
                // An alias that we may not open cannot be checked.
                Err(_) => {}
            }
        }
        let size_bytes = file.seek(SeekFrom::End(0))?;
        let discard = Discard::for_device(metadata, &aliases);
        Ok(Self { name: path.display().to_string(), file, size_bytes, discard, _aliases: aliases })
    }
}

fn claim(path: &Path, is_block_device: bool, write: bool, flags: i32) -> Result<File> {
    let in_use = || Error::new(libc::EBUSY, "in use: it is mounted, or another program holds it");
    let flags = if is_block_device { flags | libc::O_EXCL } else { flags };
    let opened = OpenOptions::new().read(true).write(write).custom_flags(flags).open(path);
    let file = opened.map_err(|error| match error.raw_os_error() {
        Some(libc::EBUSY) => in_use(),
        Some(libc::EINVAL) => Error::invalid("its file system does not support O_DIRECT"),
        _ => error.into(),
    })?;
    if !is_block_device {
        match if write { file.try_lock() } else { file.try_lock_shared() } {
            Err(TryLockError::WouldBlock) => return Err(in_use()),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Ok(()) => {}
        }
    }
    Ok(file)
}

/// The image behind a loop device, or the loop devices in front of an image.
fn aliases_of(metadata: &Metadata) -> Vec<PathBuf> {
    let is_ours =
        |path: &Path| fs::metadata(path).is_ok_and(|it| identity(&it) == identity(metadata));
    let alias = |entry: fs::DirEntry| {
        let line = fs::read(entry.path().join("loop/backing_file")).ok()?;
        let image = PathBuf::from(std::ffi::OsStr::from_bytes(line.strip_suffix(b"\n")?));
        let device = Path::new("/dev").join(entry.file_name());
        if metadata.is_file() {
            is_ours(&image).then_some(device)
        } else {
            (is_ours(&device) && image.is_file()).then_some(image)
        }
    };
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(alias).collect()
}

/// How far a transfer moved, which must be some way.
fn progress(transfer: impl FnMut() -> rustix::io::Result<usize>) -> io::Result<usize> {
    match retry_on_intr(transfer)? {
        0 => Err(io::Error::other("the device ends here")),
        count => Ok(count),
    }
}

impl Device for FileDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn read(&self, mut offset: u64, mut buffers: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        while !buffers.is_empty() {
            let count = progress(|| preadv(&self.file, buffers, offset))?;
            IoSliceMut::advance_slices(&mut buffers, count);
            offset += count as u64;
        }
        Ok(())
    }

    fn write(&self, mut offset: u64, buffers: &[IoSlice<'_>], durable: bool) -> io::Result<()> {
        let flags = if durable { ReadWriteFlags::DSYNC } else { ReadWriteFlags::empty() };
        let mut buffers = &mut buffers.to_vec()[..];
        while !buffers.is_empty() {
            let count = progress(|| pwritev2(&self.file, buffers, offset, flags))?;
            IoSlice::advance_slices(&mut buffers, count);
            offset += count as u64;
        }
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        self.discard.run(&self.file, bytes)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}
