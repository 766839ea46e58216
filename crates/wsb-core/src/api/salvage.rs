//! Salvage: copying all that is readable out of a volume that may not open.
//!
//! Nothing that the volume holds can lead outside the output directory: a name is one component,
//! every node is created exclusively, only directories made here are entered, and no link is
//! followed. Directories stay private until their content is complete.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps, XattrFlags};

use super::Volume;
use super::check::MEMORY_BYTES;
use crate::data::{
    Engine, FileType, InodeRecord, PAGES_MAX, PageMap, SET_GID, SET_UID, StoredPages, Timestamp,
};
use crate::device::{Device, open_all};
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::namespace::{Entry, InodeId, Inodes, check_name, decode_listing};
use crate::options::Options;
use crate::store::{Access, Key, Kind, Store};
use crate::units::{BLOCK_BYTES, PAGE_BLOCKS, bits, block_range, has_bit, page_start};

/// What [`Volume::salvage`] did.
#[derive(Clone, Debug, Default)]
pub struct SalvageReport {
    /// The inodes other than directories that were copied, in whole or in part.
    pub files: u64,
    /// The file data that was copied, without holes.
    pub bytes: u64,
    /// What could not be copied, and why. Paths start at the output directory.
    pub lost: Vec<String>,
}

impl Volume {
    /// Copies all that is readable into `out_dir`, which must be empty or new, and lists the rest.
    /// The devices are never written, and some of them may be stale, truncated or left out.
    ///
    /// Holes, modes, times and links are kept, and owners and extended attributes where the caller
    /// may set them. Damaged data becomes a hole, and inodes that have lost their names go to
    /// `lost+found`. `progress` is told the bytes of file data that are done, and their total.
    pub fn salvage(
        devices: &[impl AsRef<Path>],
        out_dir: &Path,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<SalvageReport> {
        let report = salvage(open_all(devices, false)?, out_dir, progress)?;
        let synced = fs::File::open(out_dir).and_then(|it| Ok(rustix::fs::syncfs(it)?));
        synced.map(|()| report).map_err(|error| Error::from(error).about(out_dir.display()))
    }
}

pub(crate) fn salvage(
    devices: Vec<Arc<dyn Device>>,
    out_dir: &Path,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<SalvageReport> {
    let engine =
        Engine::open(devices, &Options::default(), MEMORY_BYTES as usize, Access::Salvage)?;
    let inodes = Inodes::new(Arc::new(engine));
    let store = &inodes.engine.store;
    prepare_output(out_dir).map_err(|error| error.about(out_dir.display()))?;
    let mut report = SalvageReport::default();
    let found = survey(store, &mut report.lost);
    let records = found.values().filter_map(|inode| inode.record).filter(|it| it.links > 0);
    let total_blocks = records.fold(0, |sum: u64, record| sum.saturating_add(record.held_blocks));
    let mut copier = Copier {
        inodes: &inodes,
        found: &found,
        out_dir,
        placed: BTreeMap::new(),
        directories: Vec::new(),
        buffer: BlockBuffer::zeroed(PAGE_BLOCKS),
        done_bytes: 0,
        total_bytes: total_blocks.saturating_mul(BLOCK_BYTES as u64),
        progress,
        report,
    };
    copier.copy_all().map_err(|error| error.about(out_dir.display()))?;
    let mut report = copier.report;
    report.lost.splice(..0, store.losses.lock().iter().map(Error::to_string));
    report.lost.dedup();
    Ok(report)
}

fn prepare_output(out_dir: &Path) -> Result<()> {
    fs::create_dir_all(out_dir)?;
    match fs::read_dir(out_dir)?.next() {
        None => Ok(()),
        Some(_) => Err(Error::new(libc::ENOTEMPTY, "the output directory is not empty")),
    }
}

/// What the catalog still has of an inode.
struct Found {
    record: Option<InodeRecord>,
    /// From the record, or else from the kind of keys that are left.
    file_type: FileType,
    /// A directory's entries. Each is stored twice, and either copy will do.
    entries: BTreeSet<(OsString, u64)>,
}

fn survey(store: &Store, lost: &mut Vec<String>) -> BTreeMap<u64, Found> {
    let mut found = BTreeMap::new();
    let mut note = |key: Key, value: &[u8]| -> Result<()> {
        let (record, file_type, entry) = match key.kind() {
            Some(Kind::Inode) => {
                let (record, file_type) = InodeRecord::decode(key.inode, value)?;
                (Some(record), file_type, None)
            }
            Some(Kind::Entry) => {
                let name = OsStr::from_bytes(&key.name);
                check_name(name).map_err(|_| Error::damage("an entry has an impossible name"))?;
                (None, FileType::Directory, Some((name.to_owned(), Entry::decode(value)?.id)))
            }
            Some(Kind::Listing) => {
                let listed = decode_listing(&key, value)?;
                (None, FileType::Directory, Some((listed.name, listed.id.0)))
            }
            Some(Kind::Target) => (None, FileType::Symlink, None),
            Some(Kind::Page) => (None, FileType::File, None),
            _ => return Ok(()),
        };
        let first = Found { record, file_type, entries: BTreeSet::new() };
        found.entry(key.inode).or_insert(first).entries.extend(entry);
        Ok(())
    };
    let scan = store.catalog.scan(Key::new(InodeId::ROOT.0, Kind::Inode, 0)..Key::everything().end);
    let outcomes = scan.map(|stored| stored.and_then(|(key, value)| note(key, &value)));
    lost.extend(outcomes.filter_map(Result::err).map(|error| error.to_string()));
    found
}

/// Methods take paths relative to the output directory, and fail only if it is of no more use.
struct Copier<'a> {
    inodes: &'a Inodes,
    found: &'a BTreeMap<u64, Found>,
    out_dir: &'a Path,
    /// Where each inode was first copied to.
    placed: BTreeMap<u64, PathBuf>,
    /// The directories that were made, parents first.
    directories: Vec<u64>,
    buffer: BlockBuffer,
    done_bytes: u64,
    total_bytes: u64,
    progress: &'a mut dyn FnMut(u64, u64),
    report: SalvageReport,
}

impl Copier<'_> {
    fn copy_all(&mut self) -> Result<()> {
        let (found, InodeId(root)) = (self.found, InodeId::ROOT);
        if found.get(&root).is_some_and(|root| root.file_type == FileType::Directory) {
            self.placed.insert(root, PathBuf::new());
            self.copy_below(root)?;
        } else {
            self.lose(Path::new(""), "the root directory is lost");
        }
        let named: BTreeSet<_> =
            found.values().flat_map(|inode| &inode.entries).map(|(_, id)| id).collect();
        // Those without a name go first, and bring along what is below them. Orphans were deleted.
        let (below, tops): (Vec<_>, Vec<_>) = found
            .iter()
            .filter(|(_, inode)| inode.record.is_none_or(|record| record.links > 0))
            .partition(|(id, _)| named.contains(id));
        let mut refuge = None;
        for (&id, _) in tops.into_iter().chain(below) {
            if !self.placed.contains_key(&id) {
                let refuge = match &refuge {
                    Some(refuge) => refuge,
                    None => refuge.insert(self.make_refuge()?),
                };
                let path = refuge.join(id.to_string());
                self.lose(&path, "its place in the tree is lost");
                if self.place(id, &path)? {
                    self.copy_below(id)?;
                }
            }
        }
        while let Some(id) = self.directories.pop() {
            self.copy_attributes(id)?;
        }
        (self.progress)(self.total_bytes, self.total_bytes);
        Ok(())
    }

    /// Makes `lost+found`, with a suffix if the volume has that name.
    fn make_refuge(&self) -> io::Result<PathBuf> {
        let mut name = PathBuf::from("lost+found");
        for attempt in 1u64.. {
            match make_private_directory(&self.out_dir.join(&name)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                outcome => return outcome.map(|()| name),
            }
            name.set_extension(attempt.to_string());
        }
        Err(ErrorKind::AlreadyExists.into())
    }

    fn copy_below(&mut self, top: u64) -> Result<()> {
        let mut open = vec![top];
        while let Some(id) = open.pop() {
            let (Found { record, entries, .. }, path) =
                (&self.found[&id], self.placed[&id].clone());
            match record.map(|record| record.size.saturating_sub(entries.len() as u64)) {
                Some(0) => {}
                Some(missing) => self.lose(&path, format!("{missing} of its entries are lost")),
                None => self.lose(&path, "some of its entries may be lost"),
            }
            for (name, child) in entries {
                if self.place(*child, &path.join(name))? {
                    open.push(*child);
                }
            }
        }
        Ok(())
    }

    /// Gives an inode a name. Returns whether that made a directory, which is still to be filled.
    fn place(&mut self, id: u64, path: &Path) -> Result<bool> {
        let Some(inode) = self.found.get(&id) else {
            self.lose(path, "its inode is lost");
            return Ok(false);
        };
        let (target, is_directory) =
            (self.out_dir.join(path), inode.file_type == FileType::Directory);
        if let Some(first) = self.placed.get(&id) {
            let linked = if is_directory {
                Err(io::Error::other("it is a second name of a directory"))
            } else {
                fs::hard_link(self.out_dir.join(first), target)
            };
            return self.attempt(path, linked).map(|_| false);
        }
        let made = self.make(id, inode, &target);
        let Some(file) = self.attempt(path, made)? else { return Ok(false) };
        self.placed.insert(id, path.to_owned());
        if is_directory {
            self.directories.push(id);
            return Ok(true);
        }
        if let Some(file) = file {
            let copied = self.copy_data(id, &file, path);
            self.attempt(path, copied)?;
        }
        self.report.files += 1;
        self.copy_attributes(id).map(|()| false)
    }

    /// Creates a node under a name that is not taken. A regular file is returned open.
    fn make(&self, id: u64, inode: &Found, target: &Path) -> io::Result<Option<fs::File>> {
        let special_type = match inode.file_type {
            FileType::File => {
                return fs::File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(target)
                    .map(Some);
            }
            FileType::Directory => return make_private_directory(target).map(|()| None),
            FileType::Symlink => {
                let stored =
                    self.inodes.engine.store.catalog.get(&Key::new(id, Kind::Target, 0))?;
                let content = stored.ok_or_else(|| io::Error::other("its target is lost"))?;
                return std::os::unix::fs::symlink(OsStr::from_bytes(&content), target)
                    .map(|()| None);
            }
            FileType::Fifo => rustix::fs::FileType::Fifo,
            FileType::Socket => rustix::fs::FileType::Socket,
            FileType::CharDevice => rustix::fs::FileType::CharacterDevice,
            FileType::BlockDevice => rustix::fs::FileType::BlockDevice,
        };
        let rdev = inode.record.map_or(0, |record| record.rdev.into());
        rustix::fs::mknodat(CWD, target, special_type, Mode::RUSR | Mode::WUSR, rdev)?;
        Ok(None)
    }

    fn copy_data(&mut self, id: u64, file: &fs::File, path: &Path) -> io::Result<()> {
        let catalog = &self.inodes.engine.store.catalog;
        let size = self.found[&id].record.map(|record| record.size);
        let mut copy = FileCopy { file, size, content_end: 0, damaged: Vec::new() };
        // A damaged node may hide anything from `sound_end` to the next page whose keys avoid it.
        let (mut unmapped, mut sound_end, mut is_in_doubt) = (Vec::new(), 0, false);
        for page in StoredPages::new(catalog, id, 0..PAGES_MAX) {
            let Ok((index, map)) = page else {
                is_in_doubt = true;
                continue;
            };
            if !is_in_doubt || PageMap::load(catalog, id, index).is_ok() {
                unmapped.extend(is_in_doubt.then(|| sound_end..page_start(index)));
                (sound_end, is_in_doubt) = (page_start(index + 1), false);
            }
            self.copy_page(&mut copy, index, &map)?;
        }
        unmapped.extend(is_in_doubt.then_some(sound_end..u64::MAX));
        let end = size.unwrap_or(copy.content_end);
        for (ranges, fault) in [
            (copy.damaged, "are damaged"),
            (unmapped, "may be missing or out of date, since their map is damaged"),
        ] {
            for range in ranges.into_iter().filter(|range| range.start < range.end.min(end)) {
                self.lose(
                    path,
                    format!("bytes {} to {} {fault}", range.start, range.end.min(end) - 1),
                );
            }
        }
        file.set_len(end)
    }

    fn copy_page(&mut self, copy: &mut FileCopy<'_>, index: u64, map: &PageMap) -> io::Result<()> {
        let frames = self.buffer.chunks_mut(BLOCK_BYTES).enumerate();
        let frames = frames.filter(|(block, _)| has_bit(map.mapped(), *block));
        let pieces =
            map.blocks().zip(frames).map(|((_, stored), (_, frame))| (stored.address, frame));
        // The checksums tell which blocks a failed read has spoiled.
        let _ = self.inodes.engine.store.devices.read(pieces);
        let mut intact = 0;
        for (block, stored) in map.blocks() {
            let start = page_start(index) + block_range(block).start as u64;
            if stored.matches(&self.buffer[block_range(block)]) {
                intact |= 1 << block;
            } else if let Some(last) = copy.damaged.last_mut().filter(|last| last.end == start) {
                last.end += BLOCK_BYTES as u64;
            } else {
                copy.damaged.push(start..start + BLOCK_BYTES as u64);
            }
        }
        let blocks: Vec<_> = bits(intact | map.patched()).collect();
        for &block in &blocks {
            let frame = &mut self.buffer[block_range(block)];
            if !has_bit(intact, block) {
                frame.fill(0);
            }
            map.apply_patch(block, frame);
        }
        for run in blocks.chunk_by(|block, next| block + 1 == *next) {
            let start = block_range(run[0]).start;
            let bytes = &self.buffer[start..][..run.len() * BLOCK_BYTES];
            self.report.bytes += copy.write(bytes, page_start(index) + start as u64)?;
        }
        self.done_bytes += u64::from(map.held().count_ones()) * BLOCK_BYTES as u64;
        (self.progress)(self.done_bytes.min(self.total_bytes), self.total_bytes);
        Ok(())
    }

    fn copy_attributes(&mut self, id: u64) -> Result<()> {
        let (inode, path) = (&self.found[&id], &self.placed[&id].clone());
        let Some(record) = inode.record else {
            self.lose(path, "its size, owner, mode, times and extended attributes are lost");
            return Ok(());
        };
        let target = &self.out_dir.join(path);
        // The owner goes first, since a change of owner clears set-id bits and capabilities.
        let is_owned =
            std::os::unix::fs::lchown(target, Some(record.uid), Some(record.gid)).is_ok();
        let about_xattrs = |error: Error| io::Error::from(error.about("extended attributes"));
        let names = self.inodes.list_xattrs(InodeId(id)).map_err(about_xattrs);
        // In reverse, `user.*` comes before the ACL, which may take away the right to set it.
        for name in self.attempt(path, names)?.into_iter().flatten().rev() {
            let value = self.inodes.get_xattr(InodeId(id), &name).map_err(about_xattrs);
            let Some(value) = self.attempt(path, value)? else { continue };
            match rustix::fs::lsetxattr(target, &name, &value, XattrFlags::empty()) {
                Ok(()) | Err(rustix::io::Errno::PERM | rustix::io::Errno::NOTSUP) => {}
                // `ENOSPC` here means only that the value is too large for the file system.
                Err(error) => self.lose(path, format!("attribute {}: {error}", name.display())),
            }
        }
        if inode.file_type != FileType::Symlink {
            let mode = record.mode & if is_owned { 0o7777 } else { 0o7777 & !(SET_UID | SET_GID) };
            self.attempt(path, fs::set_permissions(target, Permissions::from_mode(mode.into())))?;
        }
        let time = |Timestamp(nanoseconds)| Timespec {
            tv_sec: nanoseconds.div_euclid(1_000_000_000),
            tv_nsec: nanoseconds.rem_euclid(1_000_000_000),
        };
        let times = Timestamps {
            last_access: time(record.accessed),
            last_modification: time(record.modified),
        };
        let timed = rustix::fs::utimensat(CWD, target, &times, AtFlags::SYMLINK_NOFOLLOW);
        self.attempt(path, timed.map_err(io::Error::from)).map(drop)
    }

    /// Lists a failure as a loss, unless it means that nothing more can be written.
    fn attempt<T>(&mut self, path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
        let error = match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(error) => error,
        };
        if let Some(libc::ENOSPC | libc::EDQUOT | libc::EROFS | libc::EIO) = error.raw_os_error() {
            return Err(Error::from(error).about(path.display()));
        }
        self.lose(path, error);
        Ok(None)
    }

    fn lose(&mut self, path: &Path, what: impl std::fmt::Display) {
        self.report.lost.push(format!("/{}: {what}", path.display()));
    }
}

fn make_private_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

/// A regular file that is being written.
struct FileCopy<'a> {
    file: &'a fs::File,
    size: Option<u64>,
    /// The end of the last byte that is not zero, which stands in for a size that is lost.
    content_end: u64,
    damaged: Vec<Range<u64>>,
}

impl FileCopy<'_> {
    /// Writes those of the bytes that lie inside the file, and returns their count.
    fn write(&mut self, bytes: &[u8], offset: u64) -> io::Result<u64> {
        let count =
            self.size.map_or(u64::MAX, |size| size.saturating_sub(offset)).min(bytes.len() as u64);
        self.file.write_all_at(&bytes[..count as usize], offset)?;
        if let Some(last) = bytes.iter().rposition(|byte| *byte != 0) {
            self.content_end = offset + last as u64 + 1;
        }
        Ok(count)
    }
}
