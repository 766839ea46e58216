//! Formatting, opening and closing a volume.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use crate::data::Engine;
use crate::device::{Device, open_all, peek};
use crate::error::{Error, Result};
use crate::namespace::{Inodes, root_directory};
use crate::options::{FormatOptions, Options};
use crate::stats::{Space, Stats};
use crate::store::{Access, Info, Store, check_device_size};
use crate::sync::Mutex;
use crate::units::MIB;

const MEMORY_BYTES_MIN: u64 = 16 * MIB;
/// Frames are numbered in 32 bits.
const MEMORY_BYTES_MAX: u64 = 8 << 40;

/// An open file system. Threads share it by reference.
///
/// Paths start at the volume's root, with or without a leading `/`. No permission is checked.
/// Dropping the volume closes it. The devices are free once its files are dropped too, and any wait
/// that a dropped future had begun is over.
///
/// ```
/// use wsb_core::{FormatOptions, Options, Volume};
///
/// # let directory = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR"))?;
/// # let image = directory.path().join("volume.img");
/// Volume::format(&[&image], &FormatOptions { size_bytes: Some(64 << 20), ..Default::default() })?;
/// let volume = Volume::open(&[&image], &Options::default())?;
/// volume.create_dir("notes")?;
/// volume.write("notes/today", b"flush in two stages")?;
/// volume.close()?;
/// drop(volume);
///
/// let volume = Volume::open(&[&image], &Options::default())?;
/// assert_eq!(volume.read("notes/today")?, b"flush in two stages");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Volume {
    pub(super) inodes: Inodes,
    /// `None` if background work is stepped by hand.
    threads: Mutex<Option<Vec<JoinHandle<()>>>>,
    access: Access,
}

impl Volume {
    /// Makes an empty volume on block devices or image files, of at least 16 MiB each.
    ///
    /// If any device is refused, none is changed.
    pub fn format(devices: &[impl AsRef<Path>], options: &FormatOptions) -> Result<()> {
        let mut created = Vec::new();
        let outcome = create_images(devices, options.size_bytes, &mut created)
            .and_then(|()| Store::format(open_all(devices, true)?, options, root_directory()));
        if outcome.is_err() {
            created.iter().for_each(|image| drop(fs::remove_file(image)));
        }
        outcome
    }

    /// Opens the volume that the devices make up, in any order, and recovers it if it was not closed.
    ///
    /// This starts threads, so a process that wants to fork should do so first.
    pub fn open(devices: &[impl AsRef<Path>], options: &Options) -> Result<Self> {
        let memory_bytes = checked_memory_bytes(options)?;
        Self::recover(open_all(devices, !options.read_only)?, options, memory_bytes)?.started()
    }

    /// Describes a volume from the superblocks of some or all of its devices, which may be in use.
    pub fn inspect(devices: &[impl AsRef<Path>]) -> Result<Info> {
        Store::inspect(devices.iter().map(|path| peek(path.as_ref())).collect::<Result<_>>()?)
    }

    /// Describes this volume as it is now.
    pub fn info(&self) -> Info {
        self.engine().store.info()
    }

    /// Grows the volume by a block device or an image file, which every later opening needs too.
    ///
    /// `force` overwrites a volume or another file system on it. If the device is refused, the
    /// volume is unchanged. After a crash in the middle, opening says whether the device belongs.
    pub fn add_device(&self, device: impl AsRef<Path>, force: bool) -> Result<()> {
        self.engine().store.check_writable()?;
        self.engine().store.add_device(open_all(&[device], true)?.remove(0), force)
    }

    /// Makes everything that has been done so far durable.
    pub fn sync(&self) -> Result<()> {
        self.engine().sync_all()
    }

    /// Syncs, and finishes the work that the background would do later: merging patches and
    /// checkpointing the catalog.
    pub fn wait_idle(&self) -> Result<()> {
        self.engine().quiesce()
    }

    /// Makes everything durable and ends the volume's threads. Later changes fail.
    pub fn close(&self) -> Result<()> {
        let (engine, mut threads) = (self.engine(), self.threads.lock());
        engine.store.refuse_changes("the volume is closed");
        engine.stop();
        for thread in threads.iter_mut().flat_map(|threads| threads.drain(..)) {
            let _ = thread.join();
        }
        if self.access == Access::ReadWrite {
            engine.sync_all()?;
        }
        engine.store.close()
    }

    /// Counts of the work done since the volume was opened.
    pub fn stats(&self) -> Stats {
        self.engine().stats()
    }

    /// How full the volume is.
    pub fn space(&self) -> Space {
        self.engine().store.space()
    }

    /// The operations by inode number.
    pub fn inodes(&self) -> &Inodes {
        &self.inodes
    }

    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.inodes.engine
    }

    pub(super) fn recover(
        devices: Vec<Arc<dyn Device>>,
        options: &Options,
        memory_bytes: u64,
    ) -> Result<Self> {
        let access = if options.read_only { Access::ReadOnly } else { Access::ReadWrite };
        let engine = Engine::open(devices, options, memory_bytes as usize, access)?;
        Ok(Self { inodes: Inodes::new(Arc::new(engine)), threads: Mutex::new(None), access })
    }

    fn started(self) -> Result<Self> {
        *self.threads.lock() = Some(self.engine().start()?);
        Ok(self)
    }
}

/// Volumes on devices of the caller's making.
#[cfg(feature = "simulator")]
impl Volume {
    /// Like [`Volume::format`].
    pub fn format_on(devices: Vec<Arc<dyn Device>>, options: &FormatOptions) -> Result<()> {
        Store::format(devices, options, root_directory())
    }

    /// Like [`Volume::open`].
    pub fn open_on(devices: Vec<Arc<dyn Device>>, options: &Options) -> Result<Self> {
        Self::recover(devices, options, checked_memory_bytes(options)?)?.started()
    }

    /// Opens a volume that has no threads and so behaves repeatably. It works with as little as
    /// 2 MiB of memory. Dropping it is a crash, not a close.
    pub fn open_stepped(devices: Vec<Arc<dyn Device>>, options: &Options) -> Result<Self> {
        Self::recover(devices, options, options.memory_limit_bytes().max(2 * MIB))
    }

    /// Like [`Volume::add_device`].
    pub fn add_device_on(&self, device: Arc<dyn Device>, force: bool) -> Result<()> {
        self.engine().store.add_device(device, force)
    }

    /// Does one piece of background work.
    pub fn step(&self, step: crate::data::Step) -> Result<()> {
        self.engine().step(step)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if self.threads.get_mut().as_ref().is_some_and(|threads| !threads.is_empty())
            && let Err(error) = self.close()
        {
            tracing::error!("cannot close the volume: {error}");
        }
    }
}

fn checked_memory_bytes(options: &Options) -> Result<u64> {
    match options.memory_limit_bytes() {
        bytes if options.memory_bytes.is_none() => {
            Ok(bytes.clamp(MEMORY_BYTES_MIN, MEMORY_BYTES_MAX))
        }
        bytes @ MEMORY_BYTES_MIN..=MEMORY_BYTES_MAX => Ok(bytes),
        bytes => Err(Error::invalid(format!(
            "the memory limit must be from 16 MiB to 8 TiB, not {bytes} bytes"
        ))),
    }
}

fn create_images(
    devices: &[impl AsRef<Path>],
    size_bytes: Option<u64>,
    created: &mut Vec<PathBuf>,
) -> Result<()> {
    let Some(size_bytes) = size_bytes else { return Ok(()) };
    check_device_size(size_bytes)?;
    let mut create = |path: &Path| -> std::io::Result<()> {
        // An image holds every user's files, so only its owner may read it.
        let image = match fs::File::options().write(true).mode(0o600).create_new(true).open(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(()),
            image => image?,
        };
        created.push(path.to_owned());
        image.set_len(size_bytes)?;
        image.sync_all()?;
        fs::File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()
    };
    let mut paths = devices.iter().map(AsRef::as_ref);
    paths
        .try_for_each(|path| create(path).map_err(|error| Error::from(error).about(path.display())))
}
