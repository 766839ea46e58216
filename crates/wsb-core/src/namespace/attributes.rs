//! Reading and changing an inode's mode, owner, size and times.

use std::sync::Arc;
use std::time::SystemTime;

use super::acl::{ACCESS_ACL, Acl};
use super::locks::Change;
use super::xattr::{CAPABILITY, put_xattr};
use super::{InodeId, Inodes};
use crate::data::{FileType, Inode, SET_GID, SET_UID, Timestamp};
use crate::error::{Error, Result};
use crate::units::BLOCK_BYTES;

const DAY_NANOSECONDS: i64 = 86_400 * 1_000_000_000;
const GROUP_EXECUTE: u16 = 0o010;

/// What `stat` tells of an inode.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Metadata {
    /// Its number.
    pub id: InodeId,
    /// Its type.
    pub file_type: FileType,
    /// The permission, set-id and sticky bits.
    pub mode: u16,
    /// Its names; for a directory, two more than its subdirectories.
    pub links: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// The device that a device node stands for.
    pub rdev: u32,
    /// The bytes of a file or of a link's target, or the entries of a directory.
    pub len: u64,
    /// The space that is written or reserved, whether or not it has been flushed.
    pub allocated_bytes: u64,
    /// The last read, by the rule of `relatime`.
    pub accessed: SystemTime,
    /// The last change of content.
    pub modified: SystemTime,
    /// The last change of content or attributes.
    pub changed: SystemTime,
    /// Its birth.
    pub created: SystemTime,
}

impl Metadata {
    /// The mode that is left after a change of owner, or a write by an unprivileged user who is
    /// `in_group` or not.
    pub fn unprivileged_mode(&self, in_group: bool) -> u16 {
        without_set_id(self.mode, in_group)
    }

    pub(crate) fn of(inode: &Inode) -> Self {
        let record = inode.attributes().record;
        Self {
            id: InodeId(inode.id),
            file_type: inode.file_type,
            mode: record.mode,
            links: record.links,
            uid: record.uid,
            gid: record.gid,
            rdev: record.rdev,
            len: if inode.file_type == FileType::File { inode.size() } else { record.size },
            allocated_bytes: inode.held_blocks().saturating_mul(BLOCK_BYTES as u64),
            accessed: record.accessed.into(),
            modified: record.modified.into(),
            changed: record.changed.into(),
            created: record.created.into(),
        }
    }
}

/// A new value for a time. Times are kept from 1677 to 2262, and others are clamped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SetTime {
    /// The current time.
    Now,
    /// A given time.
    At(SystemTime),
}

/// The attributes to change.
#[derive(Clone, Copy, Debug, Default)]
pub struct SetAttributes {
    /// The permission, set-id and sticky bits. An ACL follows them.
    pub mode: Option<u16>,
    /// The owner.
    pub uid: Option<u32>,
    /// The group.
    pub gid: Option<u32>,
    /// A regular file's size.
    pub len: Option<u64>,
    /// The time of the last read.
    pub accessed: Option<SetTime>,
    /// The time of the last change of content.
    pub modified: Option<SetTime>,
}

impl Inodes {
    /// An inode's attributes.
    pub fn metadata(&self, id: InodeId) -> Result<Metadata> {
        Ok(Metadata::of(&*self.inode(id)?))
    }

    /// Changes attributes, and returns all of them.
    pub fn set_attributes(&self, id: InodeId, wanted: &SetAttributes) -> Result<Metadata> {
        let pin = self.pin(id)?;
        let inode = &pin.inode;
        self.begin_change(false)?;
        if wanted.len.is_some() || wanted.uid.or(wanted.gid).is_some() {
            self.drop_capability(inode)?;
        }
        if let Some(len) = wanted.len {
            check_regular(inode)?;
            self.engine.set_len(inode, len)?;
        }
        let mut change = Change::lock([&**inode])?;
        let (now, before) = (change.now, *change.record(inode));
        if let Some(mode) = wanted.mode
            && let Some(stored) = self.stored_xattr(inode, &before, ACCESS_ACL)?
        {
            let mut acl = Acl::decode(&stored)?;
            acl.set_mode(mode);
            put_xattr(
                &mut change.transaction,
                inode.id,
                ACCESS_ACL,
                Some(&acl.encode()),
                Some(&stored),
            );
        }
        let time = |wanted: Option<SetTime>, old| match wanted {
            None => old,
            Some(SetTime::Now) => now,
            Some(SetTime::At(time)) => time.into(),
        };
        let record = change.record(inode);
        record.mode = wanted.mode.map_or(record.mode, |mode| mode & 0o7777);
        (record.uid, record.gid) =
            (wanted.uid.unwrap_or(record.uid), wanted.gid.unwrap_or(record.gid));
        (record.accessed, record.modified) =
            (time(wanted.accessed, record.accessed), time(wanted.modified, record.modified));
        change.log(&self.engine)?;
        drop(change);
        Ok(Metadata::of(inode))
    }

    /// Notes a read: moves the access time if it is no later than the last change, or a day old.
    pub fn mark_accessed(&self, id: InodeId) -> Result<()> {
        self.note_access(&self.inode(id)?);
        Ok(())
    }

    pub(crate) fn note_access(&self, inode: &Arc<Inode>) {
        let (now, mut attributes) = (Timestamp::now(), inode.attributes());
        let record = &attributes.record;
        let is_due = record.accessed <= record.modified.max(record.changed)
            || now.0.saturating_sub(record.accessed.0) >= DAY_NANOSECONDS;
        if is_due
            && record.accessed != now
            && !attributes.deleted
            && self.engine.store.check_writable().is_ok()
        {
            (attributes.record.accessed, attributes.unlogged) = (now, true);
            self.engine.mark_dirty(inode);
        }
    }

    /// Clears the set-id bits as a write by an unprivileged user must. Returns whether any was set.
    pub(crate) fn drop_set_id(&self, inode: &Inode, in_group: bool) -> Result<bool> {
        if !inode.has_set_id() {
            return Ok(false);
        }
        self.engine.store.check_writable()?;
        let mut change = Change::lock([inode])?;
        let mode = &mut change.record(inode).mode;
        let before = std::mem::replace(mode, without_set_id(*mode, in_group));
        let is_changed = *mode != before;
        if is_changed {
            change.log(&self.engine)?;
        }
        Ok(is_changed)
    }

    /// Removes file capabilities, which no change of content or owner may keep.
    pub(crate) fn drop_capability(&self, inode: &Inode) -> Result<()> {
        if !inode.has_capability() || inode.file_type == FileType::Directory {
            return Ok(());
        }
        match self.change_xattr(inode, CAPABILITY, None, super::XattrMode::Any) {
            Err(error) if error.errno() == libc::ENODATA => Ok(()),
            outcome => outcome,
        }
    }
}

/// Set-gid without group execution makes no program, so members of the group may leave it.
fn without_set_id(mode: u16, in_group: bool) -> u16 {
    mode & !if mode & GROUP_EXECUTE != 0 || !in_group { SET_UID | SET_GID } else { SET_UID }
}

pub(crate) fn check_regular(inode: &Inode) -> Result<()> {
    match inode.file_type {
        FileType::File => Ok(()),
        FileType::Directory => Err(Error::code(libc::EISDIR)),
        _ => Err(Error::code(libc::EINVAL)),
    }
}
