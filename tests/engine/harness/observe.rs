//! Reads a directory tree back from a volume, as a model that can be compared with the expected one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use wsb_core::{File, FileType, InodeId, Metadata, Result, Volume};

use super::content::Content;
use super::model::{Attributes, Model, Node};
use super::{MIB, PAGE};

/// In longer files, only what `seek_data` points at is read.
const READ_WHOLE_BYTES_MAX: u64 = 8 * MIB;

pub fn observe(volume: &Volume, root: InodeId) -> Result<Model> {
    let inodes = volume.inodes();
    let mut model = Model::default();
    let mut links = Vec::new();
    let mut directories = vec![(root, String::new())];
    while let Some((directory, prefix)) = directories.pop() {
        for entry in inodes.read_dir(directory, 0)? {
            let entry = entry?;
            let path = format!("{prefix}{}", entry.name.display());
            let metadata = inodes.lookup(directory, &entry.name)?;
            assert_eq!((entry.id, entry.file_type), (metadata.id, metadata.file_type), "{path}");
            if metadata.file_type == FileType::Directory {
                assert_eq!(inodes.lookup(entry.id, "..".as_ref())?.id, directory, "{path}/..");
                directories.push((entry.id, format!("{path}/")));
            }
            model.nodes.insert(metadata.uid, read_node(volume, &metadata)?);
            let earlier = Arc::make_mut(&mut model.paths).insert(path.clone(), metadata.uid);
            assert_eq!(earlier, None, "{path} is listed twice");
            links.push((path, metadata.links));
        }
    }
    for (path, links) in links {
        assert_eq!(links as usize, model.links(&path), "the link count of {path}");
    }
    Ok(model)
}

fn read_node(volume: &Volume, metadata: &Metadata) -> Result<Node> {
    let (inodes, id) = (volume.inodes(), metadata.id);
    let Metadata { file_type, mode, .. } = *metadata;
    let mut attributes =
        Attributes { file_type, mode, target: Vec::new(), xattrs: BTreeMap::new() };
    for name in inodes.list_xattrs(id)? {
        attributes.xattrs.insert(name.display().to_string(), inodes.get_xattr(id, &name)?);
    }
    let mut content = Content::default();
    match file_type {
        FileType::File => content = read_content(&inodes.open(id)?)?,
        FileType::Symlink => attributes.target = inodes.read_link(id)?,
        _ => {}
    }
    assert!(file_type != FileType::File || content.len == metadata.len, "stat and read disagree");
    Ok(Node { attributes: Arc::new(attributes), content })
}

pub fn read_content(file: &File) -> Result<Content> {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; PAGE as usize]));
    let mut content = Content::default();
    let len = file.len();
    while content.len < len {
        let mut offset = content.len;
        if len > READ_WHOLE_BYTES_MAX {
            offset = match file.seek_data(offset) {
                Err(error) if error.errno() == libc::ENXIO => len - 1,
                found => found?,
            };
        }
        BUFFER.with_borrow_mut(|buffer| {
            let expected = (len - offset).min(PAGE) as usize;
            // A read must write its holes too.
            buffer[..expected].fill(0xEE);
            let read = file.read_at(buffer, offset);
            read.map(|count| {
                assert_eq!(count, expected, "a read at {offset} of {len} bytes");
                content.write(offset, &buffer[..count]);
            })
        })?;
    }
    Ok(content)
}

#[track_caller]
pub fn assert_same_content(found: &Content, expected: &Content, what: &str) {
    if found != expected {
        panic!(
            "{what}: found {found:?}, expected {expected:?}, differing in {:?}",
            found.difference(expected)
        );
    }
}

#[track_caller]
pub fn assert_same_tree(found: &Model, expected: &Model) {
    assert_eq!(found.paths, expected.paths);
    for (path, serial) in expected.paths.iter() {
        let (found, expected) = (&found.nodes[serial], &expected.nodes[serial]);
        assert_eq!(found.attributes, expected.attributes, "{path}");
        assert_same_content(&found.content, &expected.content, path);
    }
}
