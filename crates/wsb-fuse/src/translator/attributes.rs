//! Operations on modes, owners, times and extended attributes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use fuser::SetAttr;
use rustix::thread::CapabilitySet;
use wsb_core::{FileType, InodeId, SetAttributes, SetTime, XattrMode};

use super::caller::Caller;
use super::leasing::Described;
use super::{Refusal, Result, Translator, convert};
use crate::control::{INFO_ATTRIBUTE, SOCKET_ATTRIBUTE, STATUS_ATTRIBUTE};

pub const SET_GID: u16 = libc::S_ISGID as u16;
pub const SET_ID_BITS: u16 = libc::S_ISUID as u16 | SET_GID;
const ACCESS_ACL: &str = "system.posix_acl_access";

/// Refuses names outside the namespaces for which the kernel checks who may use them.
fn stored_name(name: &OsStr) -> Result<&OsStr> {
    let prefixes: [&[u8]; 3] = [b"user.", b"trusted.", b"security."];
    match prefixes.iter().find_map(|prefix| name.as_bytes().strip_prefix(*prefix)) {
        Some([]) => Err(Refusal(libc::EINVAL)),
        None if name != ACCESS_ACL && name != "system.posix_acl_default" => {
            Err(Refusal(libc::EOPNOTSUPP))
        }
        _ => Ok(name),
    }
}

impl Translator {
    /// `drops_set_id` is the kernel's word that this change of owner or size costs set-id bits.
    pub(super) fn set_attributes(
        &self,
        caller: Caller,
        id: InodeId,
        asked: &SetAttr,
        drops_set_id: bool,
    ) -> Result<Described> {
        let inodes = self.volume.inodes();
        let mut changes = SetAttributes {
            mode: asked.mode.map(|mode| mode.bits()),
            uid: asked.uid,
            gid: asked.gid,
            len: asked.size,
            accessed: asked.atime.map(convert::time),
            // ftruncate and O_TRUNC come without a time, and set it even if the size stays.
            modified: asked.mtime.map(convert::time).or(asked.size.map(|_| SetTime::Now)),
        };
        // chown(-1, -1) arrives empty, and without the check of ownership that a mode needs.
        let is_empty = *asked == SetAttr::default();
        if changes.mode.is_none() && (drops_set_id || is_empty) {
            let old = inodes.metadata(id)?;
            if old.mode & SET_ID_BITS != 0
                && old.file_type != FileType::Directory
                && (drops_set_id || caller.acts_as_owner(old.uid))
            {
                changes.mode = Some(old.unprivileged_mode(caller.acts_as_member(old.gid)));
            }
        }
        let change = || self.with_space(|| inodes.set_attributes(id, &changes));
        self.refreshed(self.leases.change_attributes(id, change)?)
    }

    pub(super) fn get_xattr(&self, id: InodeId, name: &OsStr) -> Result<Vec<u8>> {
        match name.to_str() {
            Some(SOCKET_ATTRIBUTE) => Ok(self.control.token().into()),
            Some(STATUS_ATTRIBUTE) => {
                serde_json::to_vec(&self.status()).map_err(|_| Refusal(libc::EIO))
            }
            Some(INFO_ATTRIBUTE) => {
                serde_json::to_vec(&self.volume.info()).map_err(|_| Refusal(libc::EIO))
            }
            _ => {
                // A write removes the file's capabilities.
                self.leases.settle(id);
                Ok(self.volume.inodes().get_xattr(id, stored_name(name)?)?)
            }
        }
    }

    /// Returns the names that the caller may see, each ended by a zero byte.
    pub(super) fn list_xattrs(&self, caller: Caller, id: InodeId) -> Result<Vec<u8>> {
        self.leases.settle(id);
        let mut names = self.volume.inodes().list_xattrs(id)?;
        let is_trusted = |name: &OsStr| name.as_bytes().starts_with(b"trusted.");
        if names.iter().any(|name| is_trusted(name)) && !caller.has(CapabilitySet::SYS_ADMIN) {
            names.retain(|name| !is_trusted(name));
        }
        Ok(names.iter().flat_map(|name| name.as_bytes().iter().chain(&[0])).copied().collect())
    }

    pub(super) fn remove_xattr(&self, id: InodeId, name: &OsStr) -> Result<()> {
        let name = stored_name(name)?;
        Ok(self.leases.change_attributes(id, || self.volume.inodes().remove_xattr(id, name))?)
    }

    /// `drops_set_gid` is the kernel's word that an ACL is set from outside the file's group.
    pub(super) fn set_xattr(
        &self,
        id: InodeId,
        name: &OsStr,
        value: &[u8],
        mode: XattrMode,
        drops_set_gid: bool,
    ) -> Result<()> {
        let (inodes, name) = (self.volume.inodes(), stored_name(name)?);
        // The kernel also says so for a default ACL, which leaves the mode alone.
        if drops_set_gid && name == ACCESS_ACL {
            let old_mode = inodes.metadata(id)?.mode;
            if old_mode & SET_GID != 0 {
                let mode = Some(old_mode & !SET_GID);
                inodes.set_attributes(id, &SetAttributes { mode, ..SetAttributes::default() })?;
            }
        }
        self.leases
            .change_attributes(id, || self.with_space(|| inodes.set_xattr(id, name, value, mode)))
    }
}
