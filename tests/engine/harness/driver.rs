//! Makes each operation on the engine and on the model, compares the outcomes, and keeps the history.

use std::ffi::OsStr;
use std::sync::Arc;

use libc::{EIO, ENOSPC, ENOTDIR, ENXIO, EROFS};
use wsb_core::simulator::Simulator;
use wsb_core::{File, FileType, InodeId, NewNode, Result, SetAttributes, Volume};

use super::content::Content;
use super::model::{Inputs, Model, NEW_MODE, Serial, parent_of};
use super::observe::{assert_same_content, assert_same_tree, observe, read_content};
use super::oracle::History;
use super::workload::{HANDLES, Handle, Operation};
use super::{Context, pattern};

pub struct Driver {
    pub history: History,
    /// Whether operations that need new space may fail with `ENOSPC`.
    pub may_run_out: bool,
    /// How many did.
    pub refused_for_space: u64,
    files: [Option<File>; HANDLES],
    volume: Arc<Volume>,
    simulator: Simulator,
    root: InodeId,
    random: fastrand::Rng,
}

impl Driver {
    /// Works below `root`, which must hold `durable`.
    pub fn new(
        simulator: &Simulator,
        volume: &Arc<Volume>,
        root: InodeId,
        durable: Model,
        seed: u64,
    ) -> Self {
        Self {
            history: History::new(durable),
            may_run_out: false,
            refused_for_space: 0,
            files: Default::default(),
            volume: Arc::clone(volume),
            simulator: simulator.clone(),
            root,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn file(&self, handle: Handle) -> Option<&File> {
        self.files[handle].as_ref()
    }

    /// Stops at the first `EIO` or `EROFS`. Panics at any other departure from the model.
    pub fn run(&mut self, workload: &[Operation]) -> Result<()> {
        for (index, &operation) in workload.iter().enumerate() {
            let _context = Context(|| format!("operation {index}, {operation:?}"));
            self.run_one(operation)?;
        }
        Ok(())
    }

    /// Compares the whole tree and every open file with the model.
    pub fn verify(&self) -> Result<()> {
        let model = self.history.latest();
        assert_same_tree(&observe(&self.volume, self.root)?, model);
        for handle in 0..HANDLES {
            if let Some((file, expected)) = self.file(handle).zip(model.content(handle)) {
                assert_same_content(&read_content(file)?, expected, "an open file");
            }
        }
        Ok(())
    }

    fn run_one(&mut self, operation: Operation) -> Result<()> {
        use Operation::*;
        if self.is_unspecified(operation) {
            return Ok(());
        }
        let len = match operation {
            Write(.., len) | Append(_, len) | Symlink(_, len) | SetXattr(_, _, len, _) => len,
            _ => 0,
        };
        let bytes = pattern(self.random.u64(..), len);
        let mut inputs = Inputs { serial: self.random.u32(..Serial::MAX), bytes: &bytes };

        let began = self.simulator.clock();
        let outcome = self.call(operation, &mut inputs);
        let returned = outcome.is_ok().then(|| self.simulator.clock());

        let errno = outcome.as_ref().err().map(|error| error.errno());
        if errno == Some(ENOSPC) || inputs.bytes.len() < bytes.len() {
            assert!(self.may_run_out && self.needs_space(operation), "out of space: {outcome:?}");
            self.refused_for_space += 1;
            if errno.is_some() {
                return Ok(());
            }
        }
        let mut model = self.history.latest().clone();
        match (model.apply(operation, &inputs), errno) {
            (Ok(()), None | Some(EIO | EROFS)) => {
                self.history.push(operation, began, returned, model)
            }
            (Err(refusal), Some(errno)) if refusal.contains(&errno) => return Ok(()),
            (Err(_), Some(EIO | EROFS)) => {}
            (expected, _) => panic!("the engine gave {outcome:?}, the model {expected:?}"),
        }
        outcome
    }

    /// Operations that the kernel refuses before they can reach a file system.
    fn is_unspecified(&self, operation: Operation) -> bool {
        let model = self.history.latest();
        match operation {
            Operation::Chmod(path, _)
            | Operation::SetXattr(path, ..)
            | Operation::RemoveXattr(path, _) => {
                let node = model.paths.get(path).map(|serial| &model.nodes[serial]);
                node.is_some_and(|node| node.attributes.file_type == FileType::Symlink)
            }
            _ => false,
        }
    }

    /// Deleting, truncating, overwriting and syncing must work on a full volume.
    fn needs_space(&self, operation: Operation) -> bool {
        use Operation::*;
        match operation {
            Write(handle, offset, len) => {
                self.history.latest().content(handle).is_some_and(|content| {
                    let old = content.read(offset, len);
                    (old.len() as u64) < len || old.contains(&0)
                })
            }
            Open(..) | OpenUnnamed(_) | MakeDirectory(_) | Symlink(..) | Link(..) | Rename(..) => {
                true
            }
            SetXattr(..) | Append(..) | Fallocate(..) => true,
            _ => false,
        }
    }

    fn lookup(&self, path: &str) -> Result<InodeId> {
        if path.is_empty() {
            return Ok(self.root);
        }
        let (directory, name) = self.locate(path)?;
        Ok(self.volume.inodes().lookup(directory, name)?.id)
    }

    /// The directory that holds `path`, and the name in it.
    fn locate<'a>(&self, path: &'a str) -> Result<(InodeId, &'a OsStr)> {
        let directory = self.lookup(parent_of(path))?;
        let name = path.rsplit('/').next().unwrap_or(path).as_ref();
        // Like the kernel's path walk, find a parent that is no directory before anything else.
        match self.volume.inodes().lookup(directory, name) {
            Err(error) if error.errno() == ENOTDIR => Err(error),
            Err(error) if error.errno() == EIO => Err(error),
            _ => Ok((directory, name)),
        }
    }

    /// Shortens `inputs.bytes` to what a short write took.
    fn call(&mut self, operation: Operation, inputs: &mut Inputs) -> Result<()> {
        use Operation::*;
        let volume = Arc::clone(&self.volume);
        let inodes = volume.inodes();
        let (uid, bytes) = (inputs.serial, inputs.bytes);
        let node = |file_type, mode| NewNode {
            file_type,
            mode,
            umask: 0,
            uid,
            gid: 0,
            rdev: 0,
            target: bytes,
        };
        match operation {
            Open(handle, path) => {
                let (directory, name) = self.locate(path)?;
                self.files[handle] = Some(match inodes.lookup(directory, name) {
                    Ok(found) if found.file_type == FileType::File => inodes.open(found.id)?,
                    _ => inodes.create(directory, name, &node(FileType::File, NEW_MODE))?,
                });
            }
            OpenUnnamed(handle) => {
                self.files[handle] =
                    Some(inodes.create_unnamed(self.root, &node(FileType::File, NEW_MODE))?);
            }
            Close(handle) => self.files[handle] = None,
            MakeDirectory(path) => {
                let (directory, name) = self.locate(path)?;
                inodes.make(directory, name, &node(FileType::Directory, NEW_MODE))?;
            }
            Symlink(path, _) => {
                let (directory, name) = self.locate(path)?;
                inodes.make(directory, name, &node(FileType::Symlink, 0o777))?;
            }
            Unlink(path) => drop(
                self.locate(path).and_then(|(directory, name)| inodes.unlink(directory, name))?,
            ),
            RemoveDirectory(path) => {
                drop(
                    self.locate(path)
                        .and_then(|(directory, name)| inodes.remove_dir(directory, name))?,
                );
            }
            Rename(from, to, mode) => {
                let (from, to) = (self.locate(from)?, self.locate(to)?);
                inodes.rename(from.0, from.1, to.0, to.1, mode)?;
            }
            Chmod(path, mode) => {
                let change = SetAttributes { mode: Some(mode), ..SetAttributes::default() };
                inodes.set_attributes(self.lookup(path)?, &change)?;
            }
            SetXattr(path, name, _, mode) => {
                inodes.set_xattr(self.lookup(path)?, name.as_ref(), bytes, mode)?
            }
            RemoveXattr(path, name) => inodes.remove_xattr(self.lookup(path)?, name.as_ref())?,
            SyncPath(path) => inodes.sync(self.lookup(path)?)?,
            Sync => volume.sync()?,
            Background(step) => volume.step(step)?,
            OverwriteBallast => {
                let ballast = inodes.open(volume.metadata("ballast")?.id)?;
                ballast.write_all_at(&vec![0; ballast.len() as usize], 0)?;
            }
            Unmount => volume.close()?,
            Link(handle, path) => self.with_file(handle, |file, _| {
                let (directory, name) = self.locate(path)?;
                inodes.link(file.id(), directory, name).map(drop)
            })?,
            Write(handle, offset, _) => self.with_file(handle, |file, _| {
                file.write_at(bytes, offset).map(|count| inputs.bytes = &bytes[..count])
            })?,
            Append(handle, _) => {
                self.with_file(handle, |file, _| {
                    file.append(bytes).map(|count| inputs.bytes = &bytes[..count])
                })?;
            }
            SetLen(handle, len) => self.with_file(handle, |file, _| file.set_len(len))?,
            Fallocate(handle, offset, len, how) => {
                self.with_file(handle, |file, _| file.allocate(offset, len, how))?
            }
            Read(handle, offset, len) => {
                self.with_file(handle, |file, model| check_read(file, model, offset, len))?
            }
            Seek(handle, offset) => {
                self.with_file(handle, |file, model| check_seek(file, model, offset))?
            }
            Fsync(handle) => self.with_file(handle, |file, _| file.sync_all())?,
            Fdatasync(handle) => self.with_file(handle, |file, _| file.sync_data())?,
        }
        Ok(())
    }

    fn with_file(
        &self,
        handle: Handle,
        call: impl FnOnce(&File, &Content) -> Result<()>,
    ) -> Result<()> {
        let open = self.file(handle).zip(self.history.latest().content(handle));
        open.map_or(Ok(()), |(file, content)| {
            assert_eq!(file.len(), content.len, "the length");
            call(file, content)
        })
    }
}

pub fn check_read(file: &File, model: &Content, offset: u64, len: u64) -> Result<()> {
    let mut found = vec![0xEE; len as usize];
    let count = file.read_at(&mut found, offset)?;
    let expected = model.read(offset, len);
    assert_eq!(count, expected.len(), "the bytes read");
    if found[..count] != expected {
        let index = found.iter().zip(&expected).position(|(found, expected)| found != expected);
        panic!("a read at {offset} is wrong from its byte {index:?}");
    }
    Ok(())
}

/// Zeros may count as data, but data never counts as a hole.
fn check_seek(file: &File, model: &Content, offset: u64) -> Result<()> {
    let or_none = |found: Result<u64>| match found {
        Err(error) if error.errno() == ENXIO => Ok(None),
        found => found.map(Some),
    };
    let (data, hole) = (or_none(file.seek_data(offset))?, or_none(file.seek_hole(offset))?);
    if offset >= model.len {
        assert_eq!((data, hole), (None, None), "seeking past the end");
        return Ok(());
    }
    let hole = hole.expect("the end of a file is a hole");
    assert!((offset..=model.len).contains(&hole), "a hole at {hole}");
    assert_ne!(model.next_data(hole), Some(hole), "a hole where data is");
    assert_ne!(data == Some(offset), hole == offset, "data at {data:?} and a hole at {hole}");
    match (data, model.next_data(offset)) {
        (Some(data), next) => {
            assert!((offset..=next.unwrap_or(model.len - 1)).contains(&data), "data at {data}")
        }
        (None, next) => assert_eq!(next, None, "data was skipped"),
    }
    Ok(())
}
