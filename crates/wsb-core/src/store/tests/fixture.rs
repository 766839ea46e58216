//! The format-1 fixture: the sample volume as an early release wrote it, which must always open.

use std::fs;
use std::io::{IoSlice, Read};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use ruzstd::decoding::StreamingDecoder;

use super::subject::{DEVICE_BYTES, Subject};
use super::{sample, tree};
use crate::simulator::{Simulator, Snapshot};
use crate::store::{Key, Kind};
use crate::{Options, Volume};

/// The fixture, whose log has not been replayed.
pub static CRASHED: LazyLock<Snapshot> = LazyLock::new(|| {
    if std::env::var_os("WSB_REFRESH_FIXTURE").is_some() {
        refresh();
    }
    let simulator = Simulator::new(&[DEVICE_BYTES; 2], 1);
    for (number, device) in simulator.devices().iter().enumerate() {
        let (compressed, mut image) = (fs::read(image_path(number)).unwrap(), Vec::new());
        StreamingDecoder::new(&compressed[..]).unwrap().read_to_end(&mut image).unwrap();
        device.write(0, &[IoSlice::new(&image)], true).unwrap();
    }
    simulator.snapshot()
});

/// The fixture after it was recovered and closed.
pub static CLOSED: LazyLock<Snapshot> = LazyLock::new(|| {
    let subject = Subject::of(&CRASHED);
    subject.open().unwrap().close().unwrap();
    subject.0.snapshot()
});

fn image_path(device: usize) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/format-1-{device}.img.zst"))
}

fn refresh() {
    let directory = tempfile::tempdir().unwrap();
    let images = Subject::of(&sample::build().unwrap()).save(directory.path());
    for (device, image) in images.iter().enumerate() {
        let compressed =
            Command::new("zstd").arg("-19c").arg(image).output().expect("zstd is needed");
        assert!(compressed.status.success());
        fs::write(image_path(device), compressed.stdout).unwrap();
    }
}

fn assert_opens_whole(snapshot: &Snapshot) {
    let (subject, directory) = (Subject::of(snapshot), tempfile::tempdir().unwrap());
    let images = subject.save(directory.path());
    let check = || {
        let report = Volume::check(&images, &mut |_, _| {}).unwrap();
        assert!(report.is_clean(), "{report:?}");
        report.files
    };
    let files_with_orphan = check();

    let volume = Volume::open(&[&images[1], &images[0]], &Options::default()).unwrap();
    tree::assert_same(&tree::of_volume(&volume), &sample::expected());
    let metadata = |path: &str| volume.metadata(path).unwrap();
    assert_eq!(metadata("/twin").id, metadata("/data/twin").id);
    assert_eq!((metadata("/pipe").uid, metadata("/pipe").gid), sample::OWNER);
    assert_eq!(metadata("/data/reserved").allocated_bytes, sample::RESERVED_BYTES as u64);
    let sparse = volume.open_file("/data/sparse").unwrap();
    assert_eq!(sparse.seek_data(0).unwrap(), sample::SPARSE_START as u64);
    volume.write("/added", sample::text("added", 100_000)).unwrap();
    drop((sparse, volume));
    assert_eq!(check(), files_with_orphan, "one file came, and the orphan went");
}

#[test]
fn the_fixture_opens_whole() {
    assert_opens_whole(&CRASHED);
}

#[test]
fn a_volume_made_today_opens_whole() {
    assert_opens_whole(&sample::build().unwrap());
}

#[test]
fn the_fixture_has_every_structure() {
    let subject = Subject::of(&CRASHED);
    assert!(subject.commits().len() > 3, "an unreplayed log");
    assert!(subject.nodes(subject.superblock().catalog).len() > 3, "a catalog with branches");
    assert!(!subject.superblock().ledger.is_empty_tree());
    let kinds: Vec<_> =
        subject.entries().iter().map(|(key, _)| key).filter_map(Key::kind).collect();
    use Kind::*;
    for kind in [FreeMap, Cleanup, Inode, Entry, Listing, Xattr, Target, Page] {
        assert!(kinds.contains(&kind), "{kind:?}");
    }
    let patched = &subject.maps("/data/patched")[0];
    assert_ne!(patched.patched() & patched.mapped(), 0, "patches over blocks");
    assert_eq!(subject.maps("/tiny/00")[0].mapped(), 0, "a file in the catalog");
    let blocks = subject.blocks("/data/large");
    assert!((0..2).all(|device| blocks.iter().any(|block| block.device() == device)));
}
