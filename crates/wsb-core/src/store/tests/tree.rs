//! The content of a volume or of a host directory, in a form that can be compared.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{FileType, Result, Volume};

/// Everything below a root, by its path from there with a leading slash.
pub type Tree = BTreeMap<PathBuf, Item>;

#[derive(Clone, PartialEq)]
pub struct Item {
    pub file_type: FileType,
    pub mode: u16,
    /// Left at 1 for a directory, since hosts differ.
    pub links: u32,
    pub modified: SystemTime,
    /// A file's bytes or a link's target.
    pub content: Vec<u8>,
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
}

/// The paths that only one of the trees has, or that they disagree on.
pub fn differences(one: &Tree, other: &Tree) -> Vec<PathBuf> {
    let changed = one.keys().filter(|path| one.get(*path) != other.get(*path));
    changed.chain(other.keys().filter(|path| !one.contains_key(*path))).cloned().collect()
}

pub fn assert_same(one: &Tree, other: &Tree) {
    assert_eq!(differences(one, other), [""; 0].map(PathBuf::from), "the trees differ");
}

pub fn read_item(volume: &Volume, path: &Path) -> Result<Item> {
    let (metadata, inodes) = (volume.symlink_metadata(path)?, volume.inodes());
    let content = match metadata.file_type {
        FileType::File => volume.read(path)?,
        FileType::Symlink => inodes.read_link(metadata.id)?,
        _ => Vec::new(),
    };
    let with_value = |name: OsString| Ok((name.clone(), inodes.get_xattr(metadata.id, &name)?));
    Ok(Item {
        file_type: metadata.file_type,
        mode: metadata.mode,
        links: if metadata.file_type == FileType::Directory { 1 } else { metadata.links },
        modified: metadata.modified,
        content,
        xattrs: inodes
            .list_xattrs(metadata.id)?
            .into_iter()
            .map(with_value)
            .collect::<Result<_>>()?,
    })
}

pub fn of_volume(volume: &Volume) -> Tree {
    gather(
        |path| volume.read_dir(path).unwrap().map(|entry| entry.unwrap().name).collect(),
        |path| read_item(volume, path).unwrap(),
    )
}

/// Leaves out extended attributes, which not every host has.
pub fn of_directory(root: &Path) -> Tree {
    let on_host = |path: &Path| root.join(path.strip_prefix("/").unwrap());
    let read = |path: &Path| {
        let (path, metadata) = (on_host(path), fs::symlink_metadata(on_host(path)).unwrap());
        let (file_type, content) = match metadata.file_type() {
            it if it.is_file() => (FileType::File, fs::read(path).unwrap()),
            it if it.is_dir() => (FileType::Directory, Vec::new()),
            it if it.is_fifo() => (FileType::Fifo, Vec::new()),
            _ => (FileType::Symlink, fs::read_link(path).unwrap().into_os_string().into_vec()),
        };
        Item {
            file_type,
            mode: metadata.mode() as u16 & 0o7777,
            links: if metadata.is_dir() { 1 } else { metadata.nlink() as u32 },
            modified: metadata.modified().unwrap(),
            content,
            xattrs: BTreeMap::new(),
        }
    };
    gather(
        |path| fs::read_dir(on_host(path)).unwrap().map(|it| it.unwrap().file_name()).collect(),
        read,
    )
}

pub fn without_xattrs(mut tree: Tree) -> Tree {
    tree.values_mut().for_each(|item| item.xattrs.clear());
    tree
}

fn gather(list: impl Fn(&Path) -> Vec<OsString>, read: impl Fn(&Path) -> Item) -> Tree {
    let (mut tree, mut open) = (Tree::new(), vec![PathBuf::from("/")]);
    while let Some(directory) = open.pop() {
        for path in list(&directory).into_iter().map(|name| directory.join(name)) {
            let item = read(&path);
            open.extend((item.file_type == FileType::Directory).then(|| path.clone()));
            tree.insert(path, item);
        }
    }
    tree
}
