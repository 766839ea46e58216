//! Removing and moving names.

use std::ffi::OsStr;
use std::sync::Arc;

use super::directory::{Entry, check_name};
use super::locks::Change;
use super::{InodeId, Inodes, Pin};
use crate::data::{FileType, Inode};
use crate::error::{Error, Result};

/// What a rename does when the new name is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    /// The old owner of the name loses it.
    Replace,
    /// The rename fails with `EEXIST`.
    NoReplace,
    /// The two swap names. The new name must be taken.
    Exchange,
}

/// A name in a directory, and what it stood for before anything was locked.
struct Place<'a> {
    directory: &'a Inode,
    name: &'a [u8],
    found: Option<(Entry, Arc<Inode>)>,
}

impl Place<'_> {
    fn occupant(&self) -> Result<(u64, &Arc<Inode>)> {
        self.found
            .as_ref()
            .map(|(entry, inode)| (entry.cookie, inode))
            .ok_or(Error::code(libc::ENOENT))
    }
}

impl Inodes {
    /// Removes a name of anything but a directory. If it was the last, the inode lives on for as
    /// long as the pin does.
    pub fn unlink(&self, directory: InodeId, name: &OsStr) -> Result<Option<Pin>> {
        self.remove(directory, name, false)
    }

    /// Removes an empty directory, which lives on for as long as the pin does.
    pub fn remove_dir(&self, directory: InodeId, name: &OsStr) -> Result<Option<Pin>> {
        self.remove(directory, name, true)
    }

    /// Moves a name atomically. Returns a pin on an inode that lost its last name by that.
    ///
    /// A file that takes another's name is committed first, so a crash leaves the old content or
    /// the whole of the new.
    pub fn rename(
        &self,
        directory: InodeId,
        name: &OsStr,
        new_directory: InodeId,
        new_name: &OsStr,
        mode: RenameMode,
    ) -> Result<Option<Pin>> {
        let (directory, new_directory) =
            (self.directory(directory)?, self.directory(new_directory)?);
        let (name, new_name) = (check_name(name)?, check_name(new_name)?);
        self.begin_change(false)?;
        loop {
            let (from, to) = (self.place(&directory, name)?, self.place(&new_directory, new_name)?);
            let (_, source) = from.occupant()?;
            let is_same_file = to.occupant().is_ok_and(|(_, target)| target.id == source.id);
            // The lookups may have seen the file before and after another thread's rename.
            if is_same_file && self.lock_places([&from, &to])?.is_none() {
                continue;
            }
            match (mode, &to.found) {
                (RenameMode::NoReplace, Some(_)) => return Err(Error::code(libc::EEXIST)),
                (RenameMode::Exchange, None) => return Err(Error::code(libc::ENOENT)),
                _ if is_same_file => return Ok(None),
                (RenameMode::Exchange, Some((_, target))) => {
                    [source, target].into_iter().try_for_each(|it| self.engine.commit(it))?
                }
                (_, Some(_)) => self.engine.commit(source)?,
                (_, None) if new_name.len() > name.len() => self.engine.require_space(1)?,
                (_, None) => {}
            }
            let _moving = (directory.id != new_directory.id).then(|| self.moving.lock());
            let obstacle = self.check_ancestry(&from, &to, mode);
            if let Some(mut change) = self.lock_places([&from, &to])? {
                obstacle?;
                let orphan = move_entry(&mut change, &from, &to, mode)?;
                return self.finish(change, orphan);
            }
        }
    }

    fn remove(&self, directory: InodeId, name: &OsStr, is_directory: bool) -> Result<Option<Pin>> {
        let (directory, name) = (self.directory(directory)?, check_name(name)?);
        self.begin_change(false)?;
        loop {
            let place = self.place(&directory, name)?;
            let (cookie, inode) = place.occupant()?;
            if let Some(mut change) = self.lock_places([&place])? {
                drop_link(&mut change, inode, is_directory)?;
                change.remove_entry(&directory, name, inode, cookie);
                return self.finish(change, Some(inode));
            }
        }
    }

    fn place<'a>(&self, directory: &'a Inode, name: &'a [u8]) -> Result<Place<'a>> {
        Ok(Place { directory, name, found: self.resolve(directory, name)? })
    }

    /// Locks the places' directories and inodes. `None` if a name has changed since it was read.
    fn lock_places<'a, const N: usize>(
        &self,
        places: [&'a Place<'_>; N],
    ) -> Result<Option<Change<'a>>> {
        let inodes = places.into_iter().flat_map(|place| {
            place.found.iter().map(|(_, inode)| &**inode).chain([place.directory])
        });
        let change = Change::lock(inodes);
        for place in places {
            if self.entry(place.directory, place.name)?
                != place.found.as_ref().map(|(entry, _)| *entry)
            {
                return Ok(None);
            }
        }
        change.map(Some)
    }

    /// Logs the change, and pins the inode that lost a name if that was its last.
    fn finish(&self, mut change: Change<'_>, unnamed: Option<&Arc<Inode>>) -> Result<Option<Pin>> {
        change.log(&self.engine)?;
        let orphan = unnamed.filter(|inode| change.record(inode).links == 0);
        Ok(orphan.map(|inode| self.pin_locked(inode, change.attributes(inode))))
    }

    /// Refuses to move a directory below itself.
    fn check_ancestry(&self, from: &Place<'_>, to: &Place<'_>, mode: RenameMode) -> Result<()> {
        if from.directory.id == to.directory.id {
            return Ok(());
        }
        let upward = if mode == RenameMode::Exchange { libc::EINVAL } else { libc::ENOTEMPTY };
        for (moved, below, errno) in [(from, to, libc::EINVAL), (to, from, upward)] {
            let Some((_, moved)) =
                moved.found.as_ref().filter(|(_, it)| it.file_type == FileType::Directory)
            else {
                continue;
            };
            let (mut at, mut seen) = (below.directory.id, foldhash::HashSet::default());
            while seen.insert(at) {
                if at == moved.id {
                    return Err(Error::code(errno));
                }
                at = self.engine.inode(at)?.attributes().record.parent;
            }
        }
        Ok(())
    }
}

/// Returns the inode that lost its name to the move.
fn move_entry<'a>(
    change: &mut Change<'_>,
    from: &Place<'_>,
    to: &'a Place<'_>,
    mode: RenameMode,
) -> Result<Option<&'a Arc<Inode>>> {
    change.check_present(to.directory)?;
    let ((cookie, source), target) = (from.occupant()?, to.occupant().ok());
    let replaced = target.map(|(_, inode)| inode).filter(|_| mode != RenameMode::Exchange);
    if let Some(replaced) = replaced {
        drop_link(change, replaced, source.file_type == FileType::Directory)?;
    }
    change.remove_entry(from.directory, from.name, source, cookie);
    if let Some((target_cookie, target)) = target {
        change.remove_entry(to.directory, to.name, target, target_cookie);
        if mode == RenameMode::Exchange {
            change.add_entry(from.directory, from.name, target, Some(cookie));
            change.record(target).parent = from.directory.id;
        }
    }
    // Within a directory the entry keeps its place, or a loop that renames what it lists never ends.
    let kept_cookie = (from.directory.id == to.directory.id).then_some(cookie);
    change.add_entry(
        to.directory,
        to.name,
        source,
        target.map(|(cookie, _)| cookie).or(kept_cookie),
    );
    change.record(source).parent = to.directory.id;
    Ok(replaced)
}

fn drop_link(change: &mut Change<'_>, inode: &Inode, must_be_directory: bool) -> Result<()> {
    let record = change.record(inode);
    record.links = match (must_be_directory, inode.file_type == FileType::Directory) {
        (true, false) => return Err(Error::code(libc::ENOTDIR)),
        (false, true) => return Err(Error::code(libc::EISDIR)),
        (true, true) if record.size > 0 => return Err(Error::code(libc::ENOTEMPTY)),
        (true, true) => 0,
        (false, false) => record.links.saturating_sub(1),
    };
    Ok(())
}
