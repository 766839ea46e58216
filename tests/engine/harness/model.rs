//! A POSIX directory tree in memory: what each operation should do, or why it should fail.

use std::collections::BTreeMap;
use std::sync::Arc;

use libc::{EEXIST, EINVAL, EISDIR, ENODATA, ENOENT, ENOTDIR, ENOTEMPTY};
use wsb_core::{Allocate, FileType, RenameMode, XattrMode};

use super::content::Content;
use super::workload::{HANDLES, Handle, Operation};

/// Tells nodes apart without trusting inode numbers. The engine stores it as the owner.
pub type Serial = u32;
/// The error numbers that POSIX allows, when an operation must fail.
pub type Refusal = &'static [i32];

pub const NEW_MODE: u16 = 0o750;

#[derive(Clone, Debug, PartialEq)]
pub struct Attributes {
    pub file_type: FileType,
    pub mode: u16,
    pub target: Vec<u8>,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone)]
pub struct Node {
    pub attributes: Arc<Attributes>,
    pub content: Content,
}

#[derive(Clone, Default)]
pub struct Model {
    pub paths: Arc<BTreeMap<String, Serial>>,
    /// Every node that has a name or is open.
    pub nodes: BTreeMap<Serial, Node>,
    pub handles: [Option<Serial>; HANDLES],
}

/// What an operation needs besides its arguments.
pub struct Inputs<'a> {
    /// For the node that it makes, if any.
    pub serial: Serial,
    /// The data, link target or attribute value that it stores, if any.
    pub bytes: &'a [u8],
}

pub fn parent_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// What follows `ancestor` in `path`, if `path` is it or lies below it.
fn below<'a>(path: &'a str, ancestor: &str) -> Option<&'a str> {
    path.strip_prefix(ancestor).filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn refuse_if(condition: bool, refusal: Refusal) -> Result<(), Refusal> {
    if condition { Err(refusal) } else { Ok(()) }
}

impl Model {
    pub fn content(&self, handle: Handle) -> Option<&Content> {
        Some(&self.nodes[&self.handles[handle]?].content)
    }

    /// The link count that `stat` should give for the node at `path`.
    pub fn links(&self, path: &str) -> usize {
        let serial = self.paths[path];
        if self.is_directory(serial) {
            2 + self.children(path).filter(|&(_, child)| self.is_directory(child)).count()
        } else {
            self.paths.values().filter(|&&other| other == serial).count()
        }
    }

    pub fn children(&self, directory: &str) -> impl Iterator<Item = (&str, Serial)> {
        let entries = self.paths.iter().map(|(path, &serial)| (path.as_str(), serial));
        entries.filter(move |(path, _)| parent_of(path) == directory)
    }

    /// Whether both have the same names for the same nodes, with the same attributes.
    pub fn same_namespace(&self, other: &Model) -> bool {
        let same = |serial| self.nodes[serial].attributes == other.nodes[serial].attributes;
        self.paths == other.paths && self.paths.values().all(same)
    }

    pub fn close_all(&mut self) {
        self.handles = [None; HANDLES];
        self.collect_garbage();
    }

    /// Changes nothing if it refuses.
    pub fn apply(&mut self, operation: Operation, inputs: &Inputs) -> Result<(), Refusal> {
        use Operation::*;
        match operation {
            Open(handle, path) => {
                match self.find(path)? {
                    None => self.make(Some(path), FileType::File, inputs)?,
                    Some(serial) => refuse_if(self.file_type(serial) != FileType::File, &[EEXIST])?,
                }
                self.handles[handle] = Some(self.paths[path]);
            }
            OpenUnnamed(handle) => {
                self.make(None, FileType::File, inputs)?;
                self.handles[handle] = Some(inputs.serial);
            }
            Close(handle) => self.handles[handle] = None,
            MakeDirectory(path) => self.make(Some(path), FileType::Directory, inputs)?,
            Symlink(path, _) => self.make(Some(path), FileType::Symlink, inputs)?,
            Link(handle, path) => {
                if let Some(serial) = self.handles[handle] {
                    self.name(path, serial)?;
                }
            }
            Unlink(path) => {
                refuse_if(self.is_directory(self.existing(path)?), &[EISDIR])?;
                Arc::make_mut(&mut self.paths).remove(path);
            }
            RemoveDirectory(path) => {
                refuse_if(!self.is_directory(self.existing(path)?), &[ENOTDIR])?;
                refuse_if(self.children(path).next().is_some(), &[ENOTEMPTY])?;
                Arc::make_mut(&mut self.paths).remove(path);
            }
            Rename(from, to, mode) => self.rename(from, to, mode)?,
            Chmod(path, mode) => self.attributes_mut(path)?.mode = mode,
            SetXattr(path, name, _, mode) => {
                let xattrs = &mut self.attributes_mut(path)?.xattrs;
                let exists = xattrs.contains_key(name);
                refuse_if(exists && matches!(mode, XattrMode::Create), &[EEXIST])?;
                refuse_if(!exists && matches!(mode, XattrMode::Replace), &[ENODATA])?;
                xattrs.insert(name.into(), inputs.bytes.into());
            }
            RemoveXattr(path, name) => {
                refuse_if(self.attributes_mut(path)?.xattrs.remove(name).is_none(), &[ENODATA])?;
            }
            Write(handle, offset, _) => self.edit(handle, |file| file.write(offset, inputs.bytes)),
            Append(handle, _) => self.edit(handle, |file| file.write(file.len, inputs.bytes)),
            SetLen(handle, len) => self.edit(handle, |file| file.set_len(len)),
            Fallocate(handle, offset, len, how) => self.edit(handle, |file| {
                if !matches!(how, Allocate::Reserve { .. }) {
                    file.zero(offset..offset + len);
                }
                if let Allocate::Reserve { keep_size: false }
                | Allocate::Zero { keep_size: false } = how
                {
                    file.set_len(file.len.max(offset + len));
                }
            }),
            SyncPath(path) => _ = self.existing(path)?,
            Read(..) | Seek(..) | Fsync(_) | Fdatasync(_) | Sync | Background(_) => {}
            OverwriteBallast | Unmount => {}
        }
        self.collect_garbage();
        Ok(())
    }

    fn file_type(&self, serial: Serial) -> FileType {
        self.nodes[&serial].attributes.file_type
    }

    fn is_directory(&self, serial: Serial) -> bool {
        self.file_type(serial) == FileType::Directory
    }

    /// Refuses unless the parent of `path` is a directory.
    fn find(&self, path: &str) -> Result<Option<Serial>, Refusal> {
        let parent = parent_of(path);
        refuse_if(!parent.is_empty() && !self.is_directory(self.existing(parent)?), &[ENOTDIR])?;
        Ok(self.paths.get(path).copied())
    }

    fn existing(&self, path: &str) -> Result<Serial, Refusal> {
        self.find(path)?.ok_or(&[ENOENT])
    }

    fn attributes_mut(&mut self, path: &str) -> Result<&mut Attributes, Refusal> {
        let serial = self.existing(path)?;
        Ok(Arc::make_mut(&mut self.nodes.get_mut(&serial).expect("it has a name").attributes))
    }

    fn edit(&mut self, handle: Handle, change: impl FnOnce(&mut Content)) {
        if let Some(node) = self.handles[handle].and_then(|serial| self.nodes.get_mut(&serial)) {
            change(&mut node.content);
        }
    }

    fn name(&mut self, path: &str, serial: Serial) -> Result<(), Refusal> {
        refuse_if(self.find(path)?.is_some(), &[EEXIST])?;
        Arc::make_mut(&mut self.paths).insert(path.into(), serial);
        Ok(())
    }

    fn make(
        &mut self,
        path: Option<&str>,
        file_type: FileType,
        inputs: &Inputs,
    ) -> Result<(), Refusal> {
        if let Some(path) = path {
            self.name(path, inputs.serial)?;
        }
        let mode = if file_type == FileType::Symlink { 0o777 } else { NEW_MODE };
        let attributes =
            Attributes { file_type, mode, target: inputs.bytes.into(), xattrs: BTreeMap::new() };
        let node = Node { attributes: Arc::new(attributes), content: Content::default() };
        self.nodes.insert(inputs.serial, node);
        Ok(())
    }

    fn rename(&mut self, from: &str, to: &str, mode: RenameMode) -> Result<(), Refusal> {
        let (source, target) = (self.find(from)?, self.find(to)?);
        let source = source.ok_or(&[ENOENT][..])?;
        let exchange = matches!(mode, RenameMode::Exchange);
        refuse_if(exchange && target.is_none(), &[ENOENT])?;
        refuse_if(matches!(mode, RenameMode::NoReplace) && target.is_some(), &[EEXIST])?;
        if target == Some(source) {
            return Ok(());
        }
        refuse_if(below(to, from).is_some(), &[EINVAL, ENOTDIR, ENOTEMPTY])?;
        refuse_if(exchange && below(from, to).is_some(), &[EINVAL])?;
        refuse_if(below(from, to).is_some(), &[ENOTEMPTY, EISDIR])?;
        if let Some(target) = target.filter(|_| !exchange) {
            refuse_if(self.is_directory(source) && !self.is_directory(target), &[ENOTDIR])?;
            refuse_if(!self.is_directory(source) && self.is_directory(target), &[EISDIR])?;
            refuse_if(self.children(to).next().is_some(), &[ENOTEMPTY])?;
        }
        let moved = self.paths.iter().filter_map(|(path, &serial)| {
            match (below(path, from), below(path, to)) {
                (Some(rest), _) => Some((format!("{to}{rest}"), serial)),
                (_, Some(rest)) => exchange.then(|| (format!("{from}{rest}"), serial)),
                _ => Some((path.clone(), serial)),
            }
        });
        self.paths = Arc::new(moved.collect());
        Ok(())
    }

    fn collect_garbage(&mut self) {
        let mut live: Vec<_> = self.paths.values().chain(self.handles.iter().flatten()).collect();
        live.sort();
        self.nodes.retain(|serial, _| live.binary_search(&serial).is_ok());
    }
}
