//! Operations by path, shaped like those of `std::fs`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{File, OpenOptions, Volume};
use crate::data::{FileType, Inode};
use crate::error::{Error, Result};
use crate::namespace::{InodeId, Metadata, NewNode, ReadDir, RenameMode, check_name};

const SYMLINKS_MAX: u32 = 40;

/// The last name of a path, and the directory that holds it.
pub(super) struct Leaf {
    pub directory: Arc<Inode>,
    pub name: OsString,
}

impl Leaf {
    fn directory_id(&self) -> InodeId {
        InodeId(self.directory.id)
    }
}

impl Volume {
    /// Opens a file for reading.
    pub fn open_file(&self, path: impl AsRef<Path>) -> Result<File> {
        OpenOptions::new().read(true).open(self, path)
    }

    /// Opens a file for reading and writing, after creating or emptying it.
    pub fn create_file(&self, path: impl AsRef<Path>) -> Result<File> {
        OpenOptions::new().read(true).write(true).create(true).truncate(true).open(self, path)
    }

    /// The whole content of a file.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let (file, mut content) = (self.open_file(path)?, Vec::new());
        let len = file.len() as usize;
        content.try_reserve_exact(len).map_err(|_| Error::code(libc::ENOMEM))?;
        content.resize(len, 0);
        let len = file.read_at(&mut content, 0)?;
        content.truncate(len);
        Ok(content)
    }

    /// Makes `content` the whole content of a file.
    pub fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        self.create_file(path)?.write_all_at(content.as_ref(), 0)
    }

    /// Makes a directory.
    pub fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.make(path.as_ref(), &NewNode::owned(FileType::Directory, 0o777))
    }

    /// Makes a directory and those above it, as far as they are missing.
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut prefix = PathBuf::new();
        path.as_ref().iter().try_for_each(|name| {
            prefix.push(name);
            let is_there =
                || self.metadata(&prefix).is_ok_and(|found| found.file_type == FileType::Directory);
            if is_there() {
                Ok(())
            } else {
                self.create_dir(&prefix)
                    .or_else(|error| if is_there() { Ok(()) } else { Err(error) })
            }
        })
    }

    /// Makes a symbolic link. An absolute target starts at the volume's root.
    pub fn symlink(&self, target: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        let target = target.as_ref().as_os_str().as_bytes();
        self.make(link.as_ref(), &NewNode { target, ..NewNode::owned(FileType::Symlink, 0o777) })
    }

    /// Gives a file another name.
    pub fn hard_link(&self, original: impl AsRef<Path>, link: impl AsRef<Path>) -> Result<()> {
        let (original, link) = (self.symlink_metadata(original)?.id, self.leaf(link.as_ref())?);
        self.inodes.link(original, link.directory_id(), &link.name).map(drop)
    }

    /// Removes a name of anything but a directory.
    pub fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let leaf = self.leaf(path.as_ref())?;
        self.inodes.unlink(leaf.directory_id(), &leaf.name).map(drop)
    }

    /// Removes an empty directory.
    pub fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        let leaf = self.leaf(path.as_ref())?;
        self.inodes.remove_dir(leaf.directory_id(), &leaf.name).map(drop)
    }

    /// Removes a directory and all below it. Symbolic links are removed, not followed.
    pub fn remove_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let leaf = self.leaf(path.as_ref())?;
        check_name(&leaf.name)?;
        let top = self.inodes.lookup(leaf.directory_id(), &leaf.name)?;
        if top.file_type == FileType::Symlink {
            return self.remove_file(path);
        }
        let mut open =
            vec![(leaf.directory_id(), leaf.name, top.id, self.inodes.read_dir(top.id, 0)?)];
        while let Some((parent, name, directory, entries)) = open.last_mut() {
            let directory = *directory;
            match entries.next().transpose()? {
                Some(entry) if entry.file_type == FileType::Directory => {
                    if open.iter().any(|(_, _, above, _)| *above == entry.id) {
                        return Err(Error::damage("a directory is inside itself")
                            .about(path.as_ref().display()));
                    }
                    open.push((
                        directory,
                        entry.name,
                        entry.id,
                        self.inodes.read_dir(entry.id, 0)?,
                    ));
                }
                Some(entry) => drop(self.inodes.unlink(directory, &entry.name)?),
                None => {
                    self.inodes.remove_dir(*parent, name)?;
                    open.pop();
                }
            }
        }
        Ok(())
    }

    /// Moves a name atomically, in place of any that is there.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (self.leaf(from.as_ref())?, self.leaf(to.as_ref())?);
        self.inodes
            .rename(
                from.directory_id(),
                &from.name,
                to.directory_id(),
                &to.name,
                RenameMode::Replace,
            )
            .map(drop)
    }

    /// A symbolic link's target.
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        Ok(OsString::from_vec(self.inodes.read_link(self.symlink_metadata(path)?.id)?).into())
    }

    /// The attributes of what a path leads to.
    pub fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(Metadata::of(&*self.follow(self.leaf(path.as_ref())?, &mut 0)?.1?))
    }

    /// The same, without following a symbolic link at the end of the path.
    pub fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        let leaf = self.leaf(path.as_ref())?;
        Ok(Metadata::of(&*self.inodes.child(&leaf.directory, &leaf.name)?))
    }

    /// Lists a directory.
    pub fn read_dir(&self, path: impl AsRef<Path>) -> Result<ReadDir> {
        self.inodes.read_dir(self.metadata(path)?.id, 0)
    }

    fn make(&self, path: &Path, node: &NewNode<'_>) -> Result<()> {
        let leaf = self.leaf(path)?;
        if matches!(leaf.name.as_bytes(), b"." | b"..") {
            return Err(Error::code(libc::EEXIST));
        }
        self.inodes.make(leaf.directory_id(), &leaf.name, node).map(drop)
    }

    pub(super) fn leaf(&self, path: &Path) -> Result<Leaf> {
        self.walk(self.inodes.inode(InodeId::ROOT)?, path.as_os_str().as_bytes(), &mut 0)
    }

    /// Follows symbolic links to their last leaf, and returns it with the outcome of looking it up.
    pub(super) fn follow(
        &self,
        mut leaf: Leaf,
        symlinks: &mut u32,
    ) -> Result<(Leaf, Result<Arc<Inode>>)> {
        loop {
            match self.inodes.child(&leaf.directory, &leaf.name) {
                Ok(link) if link.file_type == FileType::Symlink => {
                    *symlinks += 1;
                    if *symlinks > SYMLINKS_MAX {
                        return Err(Error::code(libc::ELOOP));
                    }
                    leaf = self.walk(
                        leaf.directory,
                        &self.inodes.read_link(InodeId(link.id))?,
                        symlinks,
                    )?;
                }
                found => return Ok((leaf, found)),
            }
        }
    }

    fn walk(&self, start: Arc<Inode>, path: &[u8], symlinks: &mut u32) -> Result<Leaf> {
        let mut directory =
            if path.starts_with(b"/") { self.inodes.inode(InodeId::ROOT)? } else { start };
        let mut names =
            path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(OsStr::from_bytes);
        let last = names.next_back().unwrap_or(OsStr::new("."));
        for name in names {
            directory = self.follow(Leaf { directory, name: name.to_owned() }, symlinks)?.1?;
        }
        if directory.file_type == FileType::Directory {
            Ok(Leaf { directory, name: last.to_owned() })
        } else {
            Err(Error::code(libc::ENOTDIR))
        }
    }
}
