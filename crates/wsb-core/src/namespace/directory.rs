//! Directory entries. Each is stored twice: by name for lookups, and by cookie for listings.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::locks::Change;
use super::{InodeId, Inodes, Metadata};
use crate::data::{Engine, FileType, Inode};
use crate::error::{Error, Result};
use crate::store::{INDEX_MAX, Key, Kind, Reader};

const NAME_BYTES_MAX: usize = 255;
/// The cookies below this are left for "." and "..".
pub(crate) const FIRST_COOKIE: u64 = 3;
const ENTRIES_PER_READ: usize = 64;

/// What a name in a directory stands for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Entry {
    pub id: u64,
    pub cookie: u64,
}

impl Entry {
    pub fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = Reader(value);
        let fields = reader
            .take::<[u64; 2]>()
            .filter(|[_, cookie]| reader.is_empty() && *cookie <= INDEX_MAX);
        fields.map(|[id, cookie]| Self { id, cookie }).ok_or_else(malformed)
    }
}

fn malformed() -> Error {
    Error::damage("a directory entry is malformed")
}

/// One entry of a directory listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DirEntry {
    /// The name, which is any bytes but `/` and NUL.
    pub name: OsString,
    /// The inode that it names.
    pub id: InodeId,
    /// That inode's type.
    pub file_type: FileType,
    /// Where a listing goes on after this entry. It stays valid however the directory changes.
    pub cookie: u64,
}

pub(crate) fn decode_listing(key: &Key, value: &[u8]) -> Result<DirEntry> {
    let mut reader = Reader(value);
    let (id, file_type) =
        reader.take().zip(reader.take().and_then(FileType::decode)).ok_or_else(malformed)?;
    let name = check_name(OsStr::from_bytes(reader.0)).map_err(|_| malformed())?;
    Ok(DirEntry {
        name: OsString::from_vec(name.to_vec()),
        id: InodeId(id),
        file_type,
        cookie: key.index(),
    })
}

/// The entries of a directory, oldest first, without "." and "..". An entry that is there for the
/// whole listing appears exactly once.
pub struct ReadDir {
    engine: Arc<Engine>,
    directory: u64,
    /// The first cookie that has not been read, or `None` at the end.
    next_cookie: Option<u64>,
    ready: std::vec::IntoIter<Result<DirEntry>>,
}

impl Iterator for ReadDir {
    type Item = Result<DirEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.ready.len() == 0 {
            let from = self.next_cookie.take()?.min(INDEX_MAX);
            let mut entries = Vec::new();
            for stored in self.engine.store.catalog.scan(Key::range(
                self.directory,
                Kind::Listing,
                from..INDEX_MAX,
            )) {
                if let Ok((key, _)) = &stored
                    && entries.len() >= ENTRIES_PER_READ
                {
                    self.next_cookie = Some(key.index().max(from + 1));
                    break;
                }
                entries.push(stored.and_then(|(key, value)| decode_listing(&key, &value)));
            }
            self.ready = entries.into_iter();
        }
        self.ready.next()
    }
}

/// The bytes of a name that an entry can have.
pub(crate) fn check_name(name: &OsStr) -> Result<&[u8]> {
    match name.as_bytes() {
        name if name.len() > NAME_BYTES_MAX => Err(Error::code(libc::ENAMETOOLONG)),
        b"" => Err(Error::code(libc::ENOENT)),
        name if matches!(name, b"." | b"..") || name.contains(&b'/') || name.contains(&0) => {
            Err(Error::code(libc::EINVAL))
        }
        name => Ok(name),
    }
}

impl Inodes {
    /// The inode that a name in a directory stands for. "." and ".." work too.
    pub fn lookup(&self, directory: InodeId, name: &OsStr) -> Result<Metadata> {
        Ok(Metadata::of(&*self.child(&self.directory(directory)?, name)?))
    }

    /// Lists a directory from the entry after a cookie on; 0 lists all of it.
    pub fn read_dir(&self, directory: InodeId, after_cookie: u64) -> Result<ReadDir> {
        let (engine, directory) = (Arc::clone(&self.engine), self.directory(directory)?.id);
        Ok(ReadDir {
            engine,
            directory,
            next_cookie: Some(after_cookie.saturating_add(1)),
            ready: Vec::new().into_iter(),
        })
    }

    /// A path of the inode, for messages.
    pub(crate) fn describe(&self, id: u64) -> PathBuf {
        self.describe_all(&BTreeSet::from([id])).into_values().collect()
    }

    /// A path for each inode, or failing that its number. It searches their directories, and the
    /// whole tree for those that are not where they last got a name.
    pub(crate) fn describe_all(&self, ids: &BTreeSet<u64>) -> BTreeMap<u64, PathBuf> {
        let record = |id: u64| Some(self.engine.inode(id).ok()?.attributes().record);
        let mut likely = BTreeSet::new();
        for id in ids {
            let ancestors = std::iter::successors(Some(*id), |at| Some(record(*at)?.parent));
            ancestors.take_while(|at| likely.insert(*at)).for_each(drop);
        }
        let mut paths =
            BTreeMap::from_iter(ids.get(&InodeId::ROOT.0).map(|root| (*root, PathBuf::from("/"))));
        let is_orphan = |id: u64| {
            record(id).is_some_and(|record| record.links == 0)
                && matches!(
                    self.engine.store.catalog.get(&Key::new(0, Kind::Cleanup, id & INDEX_MAX)),
                    Ok(Some(_))
                )
        };
        let named = ids.iter().filter(|id| !is_orphan(**id)).count();
        for only_likely in [true, false] {
            let (mut open, mut seen) = (vec![(InodeId::ROOT, PathBuf::from("/"))], BTreeSet::new());
            while let Some((directory, path)) = open.pop().filter(|_| paths.len() < named) {
                for entry in self.read_dir(directory, 0).into_iter().flatten().flatten() {
                    let InodeId(id) = entry.id;
                    if ids.contains(&id) {
                        paths.entry(id).or_insert_with(|| path.join(&entry.name));
                    }
                    if entry.file_type == FileType::Directory
                        && (!only_likely || likely.contains(&id))
                        && seen.insert(id)
                    {
                        open.push((entry.id, path.join(&entry.name)));
                    }
                }
            }
        }
        ids.iter()
            .map(|id| (*id, paths.remove(id).unwrap_or_else(|| format!("inode {id}").into())))
            .collect()
    }

    pub(crate) fn directory(&self, id: InodeId) -> Result<Arc<Inode>> {
        Some(self.inode(id)?)
            .filter(|inode| inode.file_type == FileType::Directory)
            .ok_or(Error::code(libc::ENOTDIR))
    }

    pub(crate) fn child(&self, directory: &Arc<Inode>, name: &OsStr) -> Result<Arc<Inode>> {
        match name.as_bytes() {
            _ if directory.file_type != FileType::Directory => Err(Error::code(libc::ENOTDIR)),
            b"." => Ok(Arc::clone(directory)),
            b".." => {
                let parent = directory.attributes().record.parent;
                self.engine.inode(parent)
            }
            _ => {
                Ok(self.resolve(directory, check_name(name)?)?.ok_or(Error::code(libc::ENOENT))?.1)
            }
        }
    }

    pub(super) fn entry(&self, directory: &Inode, name: &[u8]) -> Result<Option<Entry>> {
        let value =
            self.engine.store.catalog.get(&Key::named(directory.id, Kind::Entry, 0, name))?;
        value.map(|value| Entry::decode(&value)).transpose()
    }

    /// An entry and its inode, as they were at some moment during the call.
    pub(super) fn resolve(
        &self,
        directory: &Inode,
        name: &[u8],
    ) -> Result<Option<(Entry, Arc<Inode>)>> {
        let mut vanished = None;
        while let Some(entry) = self.entry(directory, name)? {
            match self.engine.inode(entry.id) {
                Err(error) if error.errno() != libc::ESTALE => return Err(error),
                Err(_) if vanished.replace(entry) == Some(entry) => {
                    return Err(Error::damage(format!(
                        "an entry names inode {}, which does not exist",
                        entry.id
                    )));
                }
                Err(_) => {}
                Ok(inode) => return Ok(Some((entry, inode))),
            }
        }
        Ok(None)
    }
}

impl Change<'_> {
    /// Fails if the directory has been removed, so that nothing can be added to it.
    pub(super) fn check_present(&mut self, directory: &Inode) -> Result<()> {
        if self.record(directory).links == 0 { Err(Error::code(libc::ENOENT)) } else { Ok(()) }
    }

    /// Gives `child` a name. Taking over a replaced entry's cookie keeps listings from repeating it.
    pub(super) fn add_entry(
        &mut self,
        directory: &Inode,
        name: &[u8],
        child: &Inode,
        cookie: Option<u64>,
    ) {
        let now = self.now;
        let record = self.record(directory);
        let cookie = cookie.unwrap_or(record.end);
        (record.end, record.size, record.modified) =
            (record.end.max(cookie + 1), record.size + 1, now);
        record.links = record.links.saturating_add((child.file_type == FileType::Directory).into());
        self.transaction
            .put(Key::named(directory.id, Kind::Entry, 0, name), [child.id, cookie].as_bytes());
        let listing = [child.id.as_bytes(), &[child.file_type as u8], name].concat();
        self.transaction.put(Key::new(directory.id, Kind::Listing, cookie), listing);
    }

    pub(super) fn remove_entry(
        &mut self,
        directory: &Inode,
        name: &[u8],
        child: &Inode,
        cookie: u64,
    ) {
        let now = self.now;
        let record = self.record(directory);
        (record.size, record.modified) = (record.size.saturating_sub(1), now);
        record.links = record.links.saturating_sub((child.file_type == FileType::Directory).into());
        self.transaction.delete(Key::named(directory.id, Kind::Entry, 0, name));
        self.transaction.delete(Key::new(directory.id, Kind::Listing, cookie));
    }
}
