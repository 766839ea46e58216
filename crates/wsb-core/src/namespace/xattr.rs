//! Extended attributes. A value is stored in chunks, and a chunk that is not full is its last.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::acl::{ACCESS_ACL, Acl, DEFAULT_ACL};
use super::locks::Change;
use super::{InodeId, Inodes};
use crate::data::{FileType, Inode, InodeRecord};
use crate::error::{Error, Result};
use crate::store::{Key, Kind, Transaction};
use crate::units::BLOCK_BYTES;

pub(super) const CAPABILITY: &[u8] = b"security.capability";
const NAME_BYTES_MAX: usize = 255;
const VALUE_BYTES_MAX: usize = 65536;
const CHUNK_BYTES: usize = 4000;

/// Whether setting an extended attribute may create it, replace it, or both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XattrMode {
    /// Either.
    Any,
    /// Fail with `EEXIST` if it is there.
    Create,
    /// Fail with `ENODATA` if it is not.
    Replace,
}

/// Replaces the chunks of the `old` value with those of the `new` one.
pub(super) fn put_xattr(
    transaction: &mut Transaction,
    inode: u64,
    name: &[u8],
    new: Option<&[u8]>,
    old: Option<&[u8]>,
) {
    let chunks = |value: Option<&[u8]>| value.map_or(0, |value| value.len() / CHUNK_BYTES + 1);
    for number in 0..chunks(new).max(chunks(old)) {
        let chunk = new
            .and_then(|value| value.get(number * CHUNK_BYTES..))
            .map(|rest| rest[..rest.len().min(CHUNK_BYTES)].into());
        transaction.set(Key::named(inode, Kind::Xattr, number as u64, name), chunk);
    }
}

fn check_name(name: &OsStr) -> Result<&[u8]> {
    Some(name.as_bytes())
        .filter(|name| (1..=NAME_BYTES_MAX).contains(&name.len()))
        .ok_or(Error::code(libc::ERANGE))
}

impl Inodes {
    /// The value of an extended attribute, or `ENODATA`.
    pub fn get_xattr(&self, id: InodeId, name: &OsStr) -> Result<Vec<u8>> {
        let inode = self.inode(id)?;
        let attributes = inode.attributes();
        self.stored_xattr(&inode, &attributes.record, check_name(name)?)?
            .ok_or(Error::code(libc::ENODATA))
    }

    /// The names of an inode's extended attributes.
    pub fn list_xattrs(&self, id: InodeId) -> Result<Vec<OsString>> {
        let inode = self.inode(id)?;
        if inode.attributes().record.flags & InodeRecord::HAS_XATTRS == 0 {
            return Ok(Vec::new());
        }
        let first_chunks = self.engine.store.catalog.scan(Key::range(id.0, Kind::Xattr, 0..1));
        first_chunks.map(|entry| Ok(OsString::from_vec(entry?.0.name.into()))).collect()
    }

    /// Sets an extended attribute, of at most 64 KiB. Setting the access ACL changes the mode too.
    pub fn set_xattr(
        &self,
        id: InodeId,
        name: &OsStr,
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        if value.len() > VALUE_BYTES_MAX {
            return Err(Error::code(libc::E2BIG));
        }
        self.begin_change(false)?;
        self.engine.require_space(1 + 2 * (value.len() / BLOCK_BYTES) as u64)?;
        self.change_xattr(&*self.inode(id)?, check_name(name)?, Some(value), mode)
    }

    /// Removes an extended attribute.
    pub fn remove_xattr(&self, id: InodeId, name: &OsStr) -> Result<()> {
        self.change_xattr(&*self.inode(id)?, check_name(name)?, None, XattrMode::Any)
    }

    pub(super) fn change_xattr(
        &self,
        inode: &Inode,
        name: &[u8],
        mut value: Option<&[u8]>,
        mode: XattrMode,
    ) -> Result<()> {
        self.engine.store.check_writable()?;
        let mut change = Change::lock([inode])?;
        let record = change.record(inode);
        let old = self.stored_xattr(inode, record, name)?;
        let is_acl = name == ACCESS_ACL || name == DEFAULT_ACL;
        if old.is_some() && mode == XattrMode::Create {
            return Err(Error::code(libc::EEXIST));
        } else if old.is_none() && !is_acl && (mode == XattrMode::Replace || value.is_none()) {
            return Err(Error::code(libc::ENODATA));
        }
        if let Some(acl) = value.filter(|_| is_acl).map(Acl::decode).transpose()? {
            if name == DEFAULT_ACL && inode.file_type != FileType::Directory {
                return Err(Error::code(libc::EACCES));
            } else if name == ACCESS_ACL {
                record.mode = record.mode & !0o777 | acl.mode();
                value = value.filter(|_| acl.is_extended());
            }
        }
        record.flags |= if value.is_some() { InodeRecord::HAS_XATTRS } else { 0 };
        if name == CAPABILITY {
            record.flags &= !InodeRecord::HAS_CAPABILITY;
            record.flags |= if value.is_some() { InodeRecord::HAS_CAPABILITY } else { 0 };
        }
        put_xattr(&mut change.transaction, inode.id, name, value, old.as_deref());
        change.log(&self.engine)
    }

    /// The caller holds the inode's attributes, so that the chunks are of one value.
    pub(super) fn stored_xattr(
        &self,
        inode: &Inode,
        record: &InodeRecord,
        name: &[u8],
    ) -> Result<Option<Vec<u8>>> {
        let mut value = None::<Vec<u8>>;
        if record.flags & InodeRecord::HAS_XATTRS == 0 {
            return Ok(value);
        }
        for number in 0..=(VALUE_BYTES_MAX / CHUNK_BYTES) as u64 {
            let Some(chunk) =
                self.engine.store.catalog.get(&Key::named(inode.id, Kind::Xattr, number, name))?
            else {
                break;
            };
            value.get_or_insert_default().extend_from_slice(&chunk);
            if chunk.len() < CHUNK_BYTES {
                break;
            }
        }
        Ok(value)
    }
}
