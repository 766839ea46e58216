//! What opening, reading and `check` make of particular kinds of damage.

use std::path::{Path, PathBuf};

use super::fixture::{CLOSED, CRASHED};
use super::subject::Subject;
use super::{sample, tree};
use crate::store::{Key, Kind, Purpose, Tally};
use crate::units::BlockAddress;
use crate::{Error, Options, Result, Volume};

fn assert_whole(subject: &Subject) {
    tree::assert_same(&tree::of_volume(&subject.open().unwrap()), &sample::expected());
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, errno: i32, words: &str) {
    let error: Error = outcome.err().expect("it should fail");
    assert!(error.errno() == errno && error.to_string().contains(words), "{error:?}");
}

#[track_caller]
fn assert_check_finds(subject: &Subject, words: &str, damaged_files: &[&str]) {
    let mut report = subject.check().unwrap();
    assert!(report.problems.iter().any(|problem| problem.contains(words)), "{report:?}");
    report.damaged_files.sort();
    assert_eq!(report.damaged_files, damaged_files.iter().map(PathBuf::from).collect::<Vec<_>>());
}

#[test]
fn damaged_data_affects_only_its_files() {
    let (subject, damaged) = (Subject::of(&CRASHED), ["/data/large", "/logged/new"]);
    damaged.iter().for_each(|path| subject.spoil(subject.blocks(path)[5]));
    assert_check_finds(&subject, "the data at offset 20480 fails its checksum", &damaged);

    let volume = subject.open().unwrap();
    for (path, item) in sample::expected() {
        if damaged.iter().any(|damaged| path == Path::new(damaged)) {
            assert_fails(volume.read(&path), libc::EIO, "simulated-");
            assert_fails(volume.read(&path), libc::EIO, path.to_str().unwrap());
            volume.remove_file(path).unwrap();
        } else {
            assert!(tree::read_item(&volume, &path).unwrap() == item, "{path:?}");
        }
    }
    volume.close().unwrap();
    assert!(subject.check().unwrap().is_clean(), "deleting the damaged files heals the volume");
}

#[test]
fn check_names_the_files_of_a_damaged_leaf() {
    let subject = Subject::of(&CLOSED);
    subject.spoil(subject.leaf_with(&Key::new(subject.id("/tiny/30"), Kind::Inode, 0)));
    let volume = subject.open().unwrap();
    let mut unreadable: Vec<_> = sample::expected().into_keys().collect();
    unreadable.retain(|path| tree::read_item(&volume, path).is_err());
    drop(volume);
    assert!((1..30).contains(&unreadable.len()));
    let unreadable: Vec<_> = unreadable.iter().map(|path| path.to_str().unwrap()).collect();
    assert_check_finds(&subject, "a catalog node fails its checksum", &unreadable);
}

#[test]
fn any_one_superblock_copy_may_be_lost_and_is_repaired() {
    let generation = Subject::of(&CRASHED).superblock().generation;
    for copy in [generation, generation + 1].map(Subject::superblock_copies).concat() {
        let subject = Subject::of(&CRASHED);
        subject.edit(&[copy], |bytes| bytes.fill(0xa5));
        assert_whole(&subject);
        assert!(subject.read(&[copy]).starts_with(b"WSBuffer"));
    }
}

#[test]
fn a_newer_format_is_refused() {
    for (offset, words) in [(8, "format version 3"), (16, "features")] {
        let subject = Subject::of(&CLOSED);
        for copy in Subject::superblock_copies(subject.superblock().generation) {
            subject.forge_superblock(copy, |bytes| bytes[offset] |= 2);
        }
        assert_fails(subject.open(), libc::ENOTSUP, words);
        assert_fails(subject.salvage(tempfile::tempdir().unwrap().path()), libc::ENOTSUP, words);
    }
}

#[test]
fn a_damaged_commit_is_refused_unless_it_is_the_last() {
    let commits = Subject::of(&CRASHED).commits();
    for (commit, offset) in commits.iter().flat_map(|commit| [(commit, 0), (commit, 40)]) {
        let subject = Subject::of(&CRASHED);
        subject.edit(commit, |bytes| bytes[offset] ^= 1);
        if Some(commit) == commits.last() {
            assert!(subject.check().unwrap().is_clean());
            assert_whole(&subject);
        } else {
            assert_fails(subject.open(), libc::EUCLEAN, "later commits depend on it");
            assert_fails(subject.check(), libc::EUCLEAN, "later commits depend on it");
        }
    }
}

#[test]
fn a_stale_or_missing_device_is_refused() {
    let (old, new) = (Subject::of(&CLOSED), Subject::of(&CLOSED));
    drop(new.open().unwrap());
    for stale in 0..2 {
        let mut devices = new.0.devices();
        devices[stale] = old.0.devices().remove(stale);
        let open = |devices| Volume::open_stepped(devices, &Options::default());
        assert_fails(open(devices.clone()), libc::EINVAL, &format!("simulated-{stale}: stale"));
        devices.remove(stale);
        assert_fails(open(devices), libc::ENODEV, "a device is missing");
    }
}

#[test]
fn check_finds_a_leaked_block() {
    let subject = Subject::of(&CLOSED);
    subject.forge_commit(|store, transaction| {
        let mut blocks = [BlockAddress::default()];
        store.allocate(1, Purpose::Packed, &mut blocks).unwrap();
        transaction.claim(blocks);
    });
    assert_check_finds(&subject, "is unused but not free", &[]);
}

#[test]
fn check_finds_a_used_block_that_is_free() {
    let subject = Subject::of(&CLOSED);
    let block = subject.blocks("/data/large")[0];
    subject.forge_commit(|_, transaction| transaction.release([block]));
    subject.open().unwrap().close().unwrap();
    assert_check_finds(&subject, "is in use but marked free", &[]);
}

#[test]
fn check_finds_a_block_that_is_reused_too_early() {
    let subject = Subject::of(&CLOSED);
    let block = subject.blocks("/data/large")[0];
    subject.forge_commit(|_, transaction| {
        transaction.release([block]);
        transaction.claim([block]);
    });
    assert_check_finds(&subject, "reused before a checkpoint", &[]);
}

#[test]
fn check_finds_a_block_with_two_users() {
    let subject = Subject::of(&CLOSED);
    let [from, to] =
        ["/data/large", "/logged/new"].map(|path| Key::new(subject.id(path), Kind::Page, 0));
    subject
        .forge_commit(|store, transaction| transaction.set(to, store.catalog.get(&from).unwrap()));
    assert_check_finds(&subject, "is used twice", &["/logged/new"]);
}

#[test]
fn check_finds_wrong_link_counts() {
    for (path, links) in
        [("/nothing", 2), ("/nothing", 0), ("/data/twin", 1), ("/data", 2), ("/", 9)]
    {
        let subject = Subject::of(&CLOSED);
        subject.forge_inode(path, |record| record.links = links);
        let report = subject.check().unwrap();
        assert!(report.problems.iter().any(|it| it.contains("link count")), "{report:?}");
        let [named] = &report.damaged_files[..] else { panic!("{report:?}") };
        assert_eq!(subject.id(named.to_str().unwrap()), subject.id(path));
    }
}

#[test]
fn a_directory_inside_itself_is_an_error_not_a_loop() {
    let subject = Subject::of(&CLOSED);
    subject.forge_entry("/data/empty", b"loop", "/data");
    assert_check_finds(&subject, "not in its parent exactly once", &["/data", "/data/empty"]);
    assert_fails(subject.open().unwrap().remove_dir_all("/data"), libc::EIO, "inside itself");
}

#[test]
fn a_cleanup_mark_without_an_inode_is_damage() {
    let subject = Subject::of(&CLOSED);
    subject.forge_commit(|_, transaction| transaction.put(Key::new(0, Kind::Cleanup, 999), []));
    assert_check_finds(&subject, "does not exist", &["inode 999"]);
    assert_fails(subject.open(), libc::EUCLEAN, "inode 999");
}

#[test]
fn check_finds_keys_that_a_delete_would_leave_behind() {
    for (path, kind, index) in [("/nothing", Kind::Page, 1 << 53), ("/link", Kind::Target, 1)] {
        let subject = Subject::of(&CLOSED);
        let key = Key::new(subject.id(path), kind, index);
        subject.forge_commit(|_, transaction| transaction.put(key, []));
        assert_check_finds(&subject, "a malformed key", &[path]);
    }
}

#[test]
fn check_finds_inode_numbers_that_would_be_reused() {
    let subject = Subject::of(&CLOSED);
    let newest = subject.id("/logged/new").to_le_bytes();
    for copy in Subject::superblock_copies(subject.superblock().generation) {
        subject.forge_superblock(copy, |bytes| bytes[264..272].copy_from_slice(&newest));
    }
    assert_check_finds(&subject, "would be given out again", &["/logged/new"]);
}

#[test]
fn impossible_totals_never_reach_the_superblock() {
    let subject = Subject::of(&CLOSED);
    subject
        .forge_commit(|_, transaction| transaction.tally(Tally { held_blocks: 0, inodes: -999 }));
    assert_fails(subject.open(), libc::EUCLEAN, "malformed");
    tree::assert_same(&tree::of_volume(&subject.open_as(true).unwrap()), &sample::expected());
}
