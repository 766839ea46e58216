//! Operations on names and directories.

use std::ffi::OsStr;
use std::time::Duration;

use fuser::{FopenFlags, OpenFlags};
use wsb_core::{DirEntry, FileType, InodeId, Metadata, NewNode, Pin, RenameMode};

use super::attributes::SET_GID;
use super::caller::Caller;
use super::leasing::{CACHE_TIME, Described};
use super::{Cached, Result, Translator};

impl Translator {
    /// Returns `None` for a name that does not exist, which the kernel may remember.
    pub(super) fn lookup(&self, directory: InodeId, name: &OsStr) -> Result<Option<Metadata>> {
        match self.volume.inodes().lookup(directory, name) {
            Err(error) if error.errno() == libc::ENOENT => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub(super) fn make(
        &self,
        caller: Caller,
        directory: InodeId,
        name: &OsStr,
        node: NewNode<'_>,
    ) -> Result<Described> {
        let node = self.vet(caller, directory, node)?;
        Ok((self.with_space(|| self.volume.inodes().make(directory, name, &node))?, CACHE_TIME))
    }

    /// Makes and opens a regular file; without a name, for `O_TMPFILE`.
    pub(super) fn create(
        &self,
        caller: Caller,
        directory: InodeId,
        name: Option<&OsStr>,
        node: NewNode<'_>,
        flags: OpenFlags,
    ) -> Result<(Metadata, FopenFlags)> {
        let inodes = self.volume.inodes();
        let node = self.vet(caller, directory, node)?;
        let file = self.with_space(|| match name {
            Some(name) => inodes.create(directory, name, &node),
            None => inodes.create_unnamed(directory, &node),
        })?;
        if name.is_none() {
            self.nameless.keep(inodes.pin(file.id())?);
        }
        Ok((file.metadata(), self.add_handle(file, flags)))
    }

    /// Keeps an outsider from making a set-gid program in a set-gid directory. Kernels before
    /// 6.0 leave that to the file system.
    fn vet<'a>(
        &self,
        caller: Caller,
        directory: InodeId,
        mut node: NewNode<'a>,
    ) -> Result<NewNode<'a>> {
        const SET_GID_PROGRAM: u16 = SET_GID | libc::S_IXGRP as u16;
        if node.mode & SET_GID_PROGRAM == SET_GID_PROGRAM && node.file_type != FileType::Directory {
            let parent = self.volume.inodes().metadata(directory)?;
            if parent.mode & SET_GID != 0 && !caller.acts_as_member(parent.gid) {
                node.mode &= !SET_GID;
            }
        }
        Ok(node)
    }

    pub(super) fn link(&self, id: InodeId, directory: InodeId, name: &OsStr) -> Result<Described> {
        let metadata = self.with_space(|| self.volume.inodes().link(id, directory, name))?;
        self.nameless.release(id);
        // The kernel takes these attributes even if a lease has begun meanwhile.
        Ok((self.refreshed(metadata)?.0, Duration::ZERO))
    }

    /// Runs an unlink, rmdir or rename, and keeps the inode whose last name it takes.
    pub(super) fn remove_name(
        &self,
        remove: impl Fn(&wsb_core::Inodes) -> wsb_core::Result<Option<Pin>>,
    ) -> Result<()> {
        if let Some(pin) = self.with_space(|| remove(self.volume.inodes()))? {
            self.nameless.keep(pin);
        }
        Ok(())
    }

    pub(super) fn rename(
        &self,
        from: (InodeId, &OsStr),
        to: (InodeId, &OsStr),
        mode: RenameMode,
    ) -> Result<()> {
        if self.leases.is_in_use() {
            // What replaces a file must be whole after a crash.
            for (directory, name) in [from, to] {
                if let Some(node) = self.lookup(directory, name)? {
                    self.leases.settle(node.id);
                }
            }
        }
        self.remove_name(|inodes| inodes.rename(from.0, from.1, to.0, to.1, mode))?;
        if from.0 != to.0 {
            self.refresh_parent_entry(to);
            if matches!(mode, RenameMode::Exchange) {
                self.refresh_parent_entry(from);
            }
        }
        Ok(())
    }

    /// The kernel keeps the listing of a moved directory, although its ".." has changed.
    fn refresh_parent_entry(&self, (directory, name): (InodeId, &OsStr)) {
        if let Ok(Some(moved)) = self.lookup(directory, name)
            && moved.file_type == FileType::Directory
        {
            self.invalidate(moved.id, Cached::Listing);
        }
    }

    pub(super) fn read_link(&self, id: InodeId) -> Result<Vec<u8>> {
        self.mark_accessed(id);
        Ok(self.volume.inodes().read_link(id)?)
    }

    /// Offers `add` the entries after `cookie`, dots included, until it says that it is full.
    pub(super) fn list(
        &self,
        directory: InodeId,
        cookie: u64,
        mut add: impl FnMut(&DirEntry) -> bool,
    ) -> Result<()> {
        let inodes = self.volume.inodes();
        if cookie == 0 {
            self.mark_accessed(directory);
        }
        let dots = [(".", 1), ("..", 2)].into_iter().filter(|dot| dot.1 > cookie);
        let dots = dots.map(|(name, cookie)| {
            let Metadata { id, file_type, .. } = inodes.lookup(directory, name.as_ref())?;
            Ok(DirEntry { name: name.into(), id, file_type, cookie })
        });
        for (index, entry) in dots.chain(inodes.read_dir(directory, cookie)?).enumerate() {
            match entry {
                Ok(entry) if add(&entry) => break,
                Ok(_) => {}
                Err(error) if index == 0 => return Err(error.into()),
                // The entries so far go out; the next request starts at the error.
                Err(_) => break,
            }
        }
        Ok(())
    }

    fn mark_accessed(&self, id: InodeId) {
        if self.keeps_access_times {
            // The read itself reports an inode that cannot be loaded.
            _ = self.volume.inodes().mark_accessed(id);
        }
    }
}
