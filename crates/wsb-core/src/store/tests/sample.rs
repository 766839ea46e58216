//! The sample volume, which has one of everything that the format can store: what it holds, and
//! how it is made. The fixture is a copy that was made once, so its content must not change.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use super::subject::{DEVICE_BYTES, Subject};
use super::tree::{Item, Tree};
use crate::simulator::{Simulator, Snapshot};
use crate::units::{BLOCK_BYTES, PAGE_BYTES};
use crate::{
    Allocate, FileType, FormatOptions, InodeId, NewNode, OpenOptions, Result, SetAttributes,
    SetTime, Step, Volume, XattrMode,
};

pub const OWNER: (u32, u32) = (1234, 5678);
pub const RESERVED_BYTES: usize = 24 * BLOCK_BYTES;
pub const SPARSE_START: usize = 3 * PAGE_BYTES + 2 * BLOCK_BYTES;
/// These differ from their final content until the log changes them.
const PATCHES: [std::ops::Range<usize>; 2] = [100..400, 8000..8500];

/// Bytes that compress well, though no two blocks are alike.
pub fn text(name: &str, len: usize) -> Vec<u8> {
    let block =
        |number| format!("{name} {number}\n").into_bytes().into_iter().cycle().take(BLOCK_BYTES);
    (0..).flat_map(block).take(len).collect()
}

pub fn expected() -> Tree {
    let mut tree = Tree::new();
    let mut add = |path: &[u8], file_type, mode, content| {
        let modified = UNIX_EPOCH + Duration::new(1_700_000_000 + tree.len() as u64, 123_456_789);
        let item = Item { file_type, mode, links: 1, modified, content, xattrs: [].into() };
        tree.insert(PathBuf::from(OsStr::from_bytes(path)), item);
    };
    for directory in ["/data", "/data/empty", "/logged", "/tiny"] {
        add(directory.as_bytes(), FileType::Directory, 0o750, Vec::new());
    }
    for path in (0..60).map(|number| format!("/tiny/{number:02}")) {
        add(path.as_bytes(), FileType::File, 0o644, text(&path, 900));
    }
    for (path, len) in [
        ("/data/large", 2 * PAGE_BYTES + 6000),
        ("/data/patched", 3 * BLOCK_BYTES),
        ("/data/shrunk", 5000),
        ("/logged/new", PAGE_BYTES),
        ("/logged/renamed", 7000),
        ("/nothing", 0),
    ] {
        add(path.as_bytes(), FileType::File, 0o640, text(path, len));
    }
    let sparse = [vec![0; SPARSE_START], text("sparse", BLOCK_BYTES), vec![0; 10_000]].concat();
    add(b"/data/sparse", FileType::File, 0o600, sparse);
    add(b"/data/reserved", FileType::File, 0o600, vec![0; RESERVED_BYTES]);
    add(b"/not \xff UTF-8", FileType::File, 0o755, b"odd name".into());
    add(b"/link", FileType::Symlink, 0o777, b"data/large".into());
    add(b"/pipe", FileType::Fifo, 0o620, Vec::new());
    add(b"/twin", FileType::File, 0o444, b"two names".into());

    let twin = tree.get_mut(Path::new("/twin")).unwrap();
    twin.links = 2;
    let twin = twin.clone();
    tree.insert("/data/twin".into(), twin);
    tree.get_mut(Path::new("/data/large")).unwrap().xattrs =
        [("user.colour".into(), b"blue".into()), ("archive.long".into(), text("xattr", 9000))]
            .into();
    tree
}

/// Makes the volume, and returns its devices as a crash leaves them.
pub fn build() -> Result<Snapshot> {
    let (subject, tree) = (Subject(Simulator::new(&[DEVICE_BYTES; 2], 1)), expected());
    let label = "sample".to_owned();
    Volume::format_on(subject.0.devices(), &FormatOptions { label, ..FormatOptions::default() })?;
    let volume = subject.open()?;
    let content = |path: &str| &tree[Path::new(path)].content;
    let edit = |path: &str| OpenOptions::new().write(true).open(&volume, path);

    for (path, item) in tree.iter().filter(|(path, _)| !path.ends_with("new") && *path != "/twin") {
        make(&volume, path, item)?;
    }
    for patch in PATCHES {
        edit("/data/patched")?.write_all_at(&vec![b'?'; patch.len()], patch.start as u64)?;
    }
    edit("/data/shrunk")?.append(&text("cut off", 20_000))?;
    edit("/data/reserved")?.allocate(
        0,
        RESERVED_BYTES as u64,
        Allocate::Reserve { keep_size: true },
    )?;
    volume.wait_idle()?;
    volume.rename("/logged/renamed", "/before")?;
    volume.write("/deleted", text("deleted", 9000))?;
    volume.wait_idle()?;

    // From here on, changes are only in the log.
    volume.step(Step::Evict)?;
    for patch in PATCHES {
        let file = edit("/data/patched")?;
        file.write_all_at(&content("/data/patched")[patch.clone()], patch.start as u64)?;
        file.sync_all()?;
    }
    edit("/data/shrunk")?.set_len(content("/data/shrunk").len() as u64)?;
    volume.rename("/before", "/logged/renamed")?;
    volume.remove_file("/deleted")?;
    volume.hard_link("/data/twin", "/twin")?;
    make(&volume, Path::new("/logged/new"), &tree[Path::new("/logged/new")])?;
    volume.sync()?;
    for (path, item) in tree.iter().filter(|(path, _)| path.parent() != Some(Path::new("/tiny"))) {
        set_time(&volume, path, item)?;
    }
    volume.sync()?;

    // The last commit holds only an orphan, so the tree is the same if it is torn.
    let orphan =
        volume.inodes().create_unnamed(InodeId::ROOT, &NewNode::owned(FileType::File, 0o600))?;
    orphan.write_all_at(&text("orphan", 2 * BLOCK_BYTES), 0)?;
    volume.sync()?;
    Ok(subject.0.snapshot())
}

fn make(volume: &Volume, path: &Path, item: &Item) -> Result<()> {
    let (&Item { file_type, mode, .. }, (uid, gid), inodes) = (item, OWNER, volume.inodes());
    let target = if file_type == FileType::Symlink { &item.content[..] } else { &[] };
    let node = NewNode { file_type, mode, umask: 0, uid, gid, rdev: 0, target };
    let directory = volume.metadata(path.parent().unwrap())?.id;
    let id = inodes.make(directory, path.file_name().unwrap(), &node)?.id;
    if file_type == FileType::File {
        let file = inodes.open(id)?;
        for (block, bytes) in item.content.chunks(BLOCK_BYTES).enumerate() {
            if bytes[0] != 0 {
                file.write_all_at(bytes, (block * BLOCK_BYTES) as u64)?;
            }
        }
        if file.len() < item.content.len() as u64 {
            file.set_len(item.content.len() as u64)?;
        }
    }
    for (name, value) in &item.xattrs {
        inodes.set_xattr(id, name, value, XattrMode::Create)?;
    }
    set_time(volume, path, item)
}

fn set_time(volume: &Volume, path: &Path, item: &Item) -> Result<()> {
    let wanted = SetAttributes { modified: Some(SetTime::At(item.modified)), ..Default::default() };
    volume.inodes().set_attributes(volume.symlink_metadata(path)?.id, &wanted).map(drop)
}
