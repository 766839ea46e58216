//! Making inodes, and giving them further names.

use std::ffi::OsStr;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::acl::{ACCESS_ACL, Acl, DEFAULT_ACL};
use super::directory::{FIRST_COOKIE, check_name};
use super::locks::Change;
use super::xattr::put_xattr;
use super::{InodeId, Inodes, Metadata, Pin};
use crate::data::{FileType, Inode, InodeRecord, SET_GID, Timestamp};
use crate::error::{Error, Result};
use crate::store::{Key, Kind, Tally, Transaction};

const TARGET_BYTES_MAX: usize = 4095;
const LINKS_MAX: u32 = i32::MAX as u32;

/// What a new inode is to be.
#[derive(Clone, Copy, Debug)]
pub struct NewNode<'a> {
    /// Its type.
    pub file_type: FileType,
    /// Its permission bits, before `umask` or the directory's default ACL applies.
    pub mode: u16,
    /// Bits to clear, unless the directory has a default ACL.
    pub umask: u16,
    /// Its owner.
    pub uid: u32,
    /// Its group, unless the directory is set-gid.
    pub gid: u32,
    /// The device that a device node stands for.
    pub rdev: u32,
    /// A symbolic link's target.
    pub target: &'a [u8],
}

impl NewNode<'_> {
    /// An inode that the calling process owns, with a umask of 022.
    pub fn owned(file_type: FileType, mode: u16) -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Self { file_type, mode, umask: 0o022, uid, gid, rdev: 0, target: &[] }
    }

    fn record(&self, parent: u64, now: Timestamp) -> InodeRecord {
        let (links, size, end) = match self.file_type {
            FileType::Directory => (2, 0, FIRST_COOKIE),
            FileType::Symlink => (1, self.target.len() as u64, 0),
            _ => (1, 0, 0),
        };
        let is_device = matches!(self.file_type, FileType::CharDevice | FileType::BlockDevice);
        InodeRecord {
            type_code: self.file_type as u8,
            mode: if self.file_type == FileType::Symlink { 0o777 } else { self.mode & 0o7777 },
            links,
            uid: self.uid,
            gid: self.gid,
            rdev: if is_device { self.rdev } else { 0 },
            size,
            end,
            parent,
            accessed: now,
            modified: now,
            changed: now,
            created: now,
            ..InodeRecord::default()
        }
    }
}

/// The content of a new volume.
pub(crate) fn root_directory() -> Transaction {
    let InodeId(root) = InodeId::ROOT;
    let record = NewNode::owned(FileType::Directory, 0o755).record(root, Timestamp::now());
    let mut transaction = Transaction::default();
    transaction.put(Key::new(root, Kind::Inode, 0), record.as_bytes());
    transaction.tally(Tally { held_blocks: 0, inodes: 1 });
    transaction
}

impl Inodes {
    /// Makes an inode of any type under a name that is not taken.
    pub fn make(&self, directory: InodeId, name: &OsStr, node: &NewNode<'_>) -> Result<Metadata> {
        Ok(Metadata::of(&self.make_pinned(&*self.directory(directory)?, Some(name), node)?.inode))
    }

    /// Gives an inode that is not a directory another name, or an unnamed file its first.
    pub fn link(&self, id: InodeId, directory: InodeId, name: &OsStr) -> Result<Metadata> {
        let (inode, directory, name) =
            (self.inode(id)?, self.directory(directory)?, check_name(name)?);
        self.begin_change(true)?;
        let mut change = Change::lock([&*inode, &*directory])?;
        self.check_vacant(&mut change, &directory, name)?;
        let record = change.record(&inode);
        if inode.file_type == FileType::Directory {
            return Err(Error::code(libc::EPERM));
        } else if record.links >= LINKS_MAX {
            return Err(Error::code(libc::EMLINK));
        }
        (record.links, record.parent) = (record.links + 1, directory.id);
        change.add_entry(&directory, name, &inode, None);
        change.log(&self.engine)?;
        drop(change);
        Ok(Metadata::of(&inode))
    }

    /// A symbolic link's target.
    pub fn read_link(&self, id: InodeId) -> Result<Vec<u8>> {
        if self.inode(id)?.file_type != FileType::Symlink {
            return Err(Error::code(libc::EINVAL));
        }
        let target = self.engine.store.catalog.get(&Key::new(id.0, Kind::Target, 0))?;
        Ok(target.ok_or(Error::code(libc::ESTALE))?.to_vec())
    }

    /// Without a name, the inode lives only as long as it is pinned.
    pub(crate) fn make_pinned(
        &self,
        directory: &Inode,
        name: Option<&OsStr>,
        node: &NewNode<'_>,
    ) -> Result<Pin> {
        let name = name.map(check_name).transpose()?;
        match node.target.len() {
            0 if node.file_type == FileType::Symlink => return Err(Error::code(libc::ENOENT)),
            ..=TARGET_BYTES_MAX => self.begin_change(true)?,
            _ => return Err(Error::code(libc::ENAMETOOLONG)),
        }
        let mut change = Change::lock([directory])?;
        match name {
            Some(name) => self.check_vacant(&mut change, directory, name)?,
            None => change.check_present(directory)?,
        }
        let parent = *change.record(directory);
        let mut record = node.record(directory.id, change.now);
        let xattrs = self.inherit(directory, &parent, node, &mut record)?;
        record.links = if name.is_some() { record.links } else { 0 };

        // Nobody else can find the new inode before the log has it, so its lock is out of order.
        let inode = self.engine.new_inode(record, node.file_type);
        let transaction = &mut change.transaction;
        transaction.tally(Tally { held_blocks: 0, inodes: 1 });
        xattrs
            .iter()
            .for_each(|(name, value)| put_xattr(transaction, inode.id, name, Some(value), None));
        if node.file_type == FileType::Symlink {
            transaction.put(Key::new(inode.id, Kind::Target, 0), node.target);
        }
        let pin = self.put_and_pin(&inode, transaction);
        match name {
            Some(name) => {
                change.add_entry(directory, name, &inode, None);
                change.log(&self.engine)?;
            }
            None => self.engine.store.append(std::mem::take(transaction))?,
        }
        Ok(pin)
    }

    fn put_and_pin(&self, inode: &Arc<Inode>, transaction: &mut Transaction) -> Pin {
        let mut attributes = inode.attributes();
        inode.put(&mut attributes, transaction);
        self.pin_locked(inode, &mut attributes)
    }

    fn check_vacant(&self, change: &mut Change<'_>, directory: &Inode, name: &[u8]) -> Result<()> {
        change.check_present(directory)?;
        self.entry(directory, name)?.map_or(Ok(()), |_| Err(Error::code(libc::EEXIST)))
    }

    /// Applies the directory's group and default ACL, or the umask. Returns the ACLs to store.
    fn inherit(
        &self,
        directory: &Inode,
        parent: &InodeRecord,
        node: &NewNode<'_>,
        record: &mut InodeRecord,
    ) -> Result<Vec<(&'static [u8], Vec<u8>)>> {
        let is_directory = node.file_type == FileType::Directory;
        if parent.mode & SET_GID != 0 {
            record.gid = parent.gid;
            record.mode |= if is_directory { SET_GID } else { 0 };
        }
        let mut xattrs = Vec::new();
        if node.file_type == FileType::Symlink {
            return Ok(xattrs);
        }
        let Some(default) = self.stored_xattr(directory, parent, DEFAULT_ACL)? else {
            record.mode &= !(node.umask & 0o777);
            return Ok(xattrs);
        };
        let mut access = Acl::decode(&default)?;
        record.mode &= !0o777 | access.mode();
        access.set_mode(record.mode);
        xattrs.extend(access.is_extended().then(|| (ACCESS_ACL, access.encode())));
        xattrs.extend(is_directory.then_some((DEFAULT_ACL, default)));
        record.flags |= if xattrs.is_empty() { 0 } else { InodeRecord::HAS_XATTRS };
        Ok(xattrs)
    }
}
