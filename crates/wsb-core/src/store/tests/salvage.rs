//! What salvage brings out of particular kinds of damage, and what it lists as lost.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use zerocopy::IntoBytes;

use super::fixture::{CLOSED, CRASHED};
use super::sample;
use super::subject::{DEVICE_BYTES, Subject};
use super::tree::{self, Tree};
use crate::simulator::Fault;
use crate::store::{Key, Kind};
use crate::units::{BLOCK_BYTES, PAGE_BYTES};
use crate::{FileType, NewNode, Volume};

fn expected() -> Tree {
    tree::without_xattrs(sample::expected())
}

fn salvaged(subject: &Subject) -> (Tree, Vec<String>) {
    let out_dir = tempfile::tempdir().unwrap();
    let report = subject.salvage(out_dir.path()).unwrap();
    (tree::of_directory(out_dir.path()), report.lost)
}

/// Fails if a file differs from the sample's and the list of losses does not say so.
pub fn assert_losses_are_listed(copied: &Tree, lost: &[String]) {
    let is_listed =
        |path: &Path| lost.iter().any(|it| it.starts_with(&format!("{}: ", path.display())));
    let expected = expected();
    for path in tree::differences(&expected, copied) {
        let is_explained = match (expected.get(&path), copied.get(&path)) {
            // The loss is listed under one of the names.
            (Some(item), _) if item.links > 1 => !lost.is_empty(),
            (Some(_), Some(_)) => is_listed(&path),
            _ => path == Path::new("/lost+found") || path.ancestors().any(is_listed),
        };
        let is_earlier_state = lost.iter().any(|it| it.starts_with("the latest changes are lost"));
        assert!(is_explained || is_earlier_state, "{path:?} is not in {lost:#?}");
    }
}

#[test]
fn a_sound_volume_is_copied_whole() {
    let directory = tempfile::tempdir().unwrap();
    let (images, out_dir) =
        (Subject::of(&CRASHED).save(directory.path()), directory.path().join("out"));
    let mut steps = Vec::new();
    let report =
        Volume::salvage(&images, &out_dir, &mut |done, total| steps.push((done, total))).unwrap();
    assert_eq!((report.files, &report.lost[..]), (72, &[][..]));
    assert!(steps.is_sorted() && steps[0].0 < steps[0].1);
    assert!(steps.last().is_some_and(|(done, total)| done == total && *total >= report.bytes));
    tree::assert_same(&tree::of_directory(&out_dir), &expected());

    let sparse = fs::metadata(out_dir.join("data/sparse")).unwrap();
    assert!(sparse.blocks() * 512 < sparse.len() / 4, "holes are kept");
    let me = NewNode::owned(FileType::File, 0);
    assert_eq!(sparse.uid(), if me.uid == 0 { sample::OWNER.0 } else { me.uid });
    let mut colour = [0; 4];
    let got = rustix::fs::getxattr(out_dir.join("data/large"), "user.colour", &mut colour);
    assert!(got == Err(rustix::io::Errno::NOTSUP) || colour == *b"blue", "{got:?}");

    let again = Volume::salvage(&images, &out_dir, &mut |_, _| {});
    assert_eq!(again.unwrap_err().errno(), libc::ENOTEMPTY);
    tree::assert_same(&tree::of_directory(&out_dir), &expected());
}

#[test]
fn damaged_blocks_become_holes() {
    let (subject, mut expected) = (Subject::of(&CRASHED), expected());
    let (blocks, large) =
        (subject.blocks("/data/large"), expected.get_mut(Path::new("/data/large")));
    let content = &mut large.unwrap().content;
    for block in [63, 64, 129] {
        subject.spoil(blocks[block]);
        content.chunks_mut(BLOCK_BYTES).nth(block).unwrap().fill(0);
    }
    let (copied, lost) = salvaged(&subject);
    tree::assert_same(&copied, &expected);
    let ranges = ["258048 to 266239", "528384 to 530287"];
    assert_eq!(lost, ranges.map(|range| format!("/data/large: bytes {range} are damaged")));
}

#[test]
fn a_damaged_log_gives_the_state_before_the_damage() {
    let subject = Subject::of(&CRASHED);
    subject.spoil(subject.commits()[2][0]);
    let (copied, lost) = salvaged(&subject);
    std::assert_matches!(&lost[..], [only] if only.starts_with("the latest changes are lost"));
    let patched = Path::new("/data/patched");
    assert!(copied[patched].content == expected()[patched].content, "two commits were intact");
    assert!(copied.contains_key(Path::new("/before")) && !copied.contains_key(Path::new("/twin")));
}

#[test]
fn the_ledger_and_the_free_maps_are_not_needed() {
    let [bad_ledger, bad_map] = [(); 2].map(|()| Subject::of(&CRASHED));
    let superblock = bad_ledger.superblock();
    bad_ledger.spoil(superblock.ledger.addresses[0]);
    let (leaf, keys) = bad_map.nodes(superblock.catalog).swap_remove(1);
    assert_eq!(keys[0].kind(), Some(Kind::FreeMap));
    let first_entry = |bytes: &[u8]| usize::from(u16::from_le_bytes([bytes[4], bytes[5]]));
    bad_map.forge_node(leaf, |bytes| {
        let value = first_entry(bytes) + 17;
        bytes[value..][..512].fill(0);
    });
    for subject in [bad_ledger, bad_map] {
        let (copied, lost) = salvaged(&subject);
        tree::assert_same(&copied, &expected());
        assert_eq!(lost, [""; 0]);
        assert!(!subject.check().is_ok_and(|report| report.is_clean()));
    }
}

#[test]
fn a_damaged_root_falls_back_on_the_checkpoint_before() {
    for snapshot in [&CRASHED, &CLOSED] {
        let subject = Subject::of(snapshot);
        subject.spoil(subject.superblock().catalog.addresses[0]);
        let (copied, lost) = salvaged(&subject);
        tree::assert_same(&copied, &expected());
        std::assert_matches!(&lost[..], [only] if only.starts_with("the last checkpoint is lost"));
    }
}

#[test]
fn files_whose_directory_is_lost_go_to_lost_and_found() {
    let subject = Subject::of(&CLOSED);
    let [tiny, file] = ["/tiny", "/tiny/59"].map(|path| subject.id(path));
    subject.spoil(subject.leaf_with(&Key::new(1, Kind::Inode, 0)));
    let (copied, lost) = salvaged(&subject);
    assert_losses_are_listed(&copied, &lost);
    let places = [format!("/lost+found/{tiny}/59"), format!("/lost+found/{file}")];
    let found = places.iter().find_map(|place| copied.get(Path::new(place)));
    assert!(found == expected().get(Path::new("/tiny/59")));
}

#[test]
fn a_damaged_map_loses_only_its_pages() {
    let (subject, pages) = (Subject::of(&CLOSED), 80);
    let volume = subject.open().unwrap();
    let file = volume.create_file("/scattered").unwrap();
    let piece = |page: usize| sample::text(&page.to_string(), 1000);
    (0..pages)
        .for_each(|page| file.write_all_at(&piece(page), (page * PAGE_BYTES) as u64).unwrap());
    volume.close().unwrap();
    let middle = subject.entries().into_iter().nth_back(pages / 2).unwrap().0;
    subject.spoil(subject.leaf_with(&middle));

    let (copied, lost) = salvaged(&subject);
    let copied_pages = copied[Path::new("/scattered")].content.chunks(PAGE_BYTES).enumerate();
    let missing: Vec<_> = copied_pages
        .filter(|(page, bytes)| bytes[..1000] != piece(*page))
        .map(|(page, _)| page)
        .collect();
    assert!((1..=16).contains(&missing.len()));

    // The next page's patch is intact, but the damaged leaf could have held its map.
    let (first, last) =
        (missing[0] * PAGE_BYTES, (missing[missing.len() - 1] + 2) * PAGE_BYTES - 1);
    assert!(
        lost[1].starts_with(&format!("/scattered: bytes {first} to {last} may be")),
        "{lost:?}"
    );
}

#[test]
fn a_failed_read_is_tried_again_by_block() {
    let strikes = |spared: &u64| {
        let subject = Subject::of(&CRASHED);
        subject.0.inject(Fault::ReadError, *spared);
        tree::assert_same(&salvaged(&subject).0, &expected());
        subject.0.struck().is_some()
    };
    // Fails each read in turn, from the first after the volume is open to the last.
    let reads = (8..).take_while(strikes).count();
    assert!(reads >= 10, "only {reads} reads were made to fail");
}

#[test]
fn a_missing_truncated_stale_or_nameless_device_loses_only_its_share() {
    let subject = Subject::of(&CLOSED);
    let other = 1 - subject.superblock().catalog.addresses[0].device();
    for fault in ["is missing", "truncated", "stale", "not a WSBuffer volume"] {
        let directory = tempfile::tempdir().unwrap();
        let (mut images, out_dir) =
            (subject.save(directory.path()).to_vec(), directory.path().join("out"));
        let resize = |len| fs::File::options().write(true).open(&images[other])?.set_len(len);
        match fault {
            "is missing" => drop(images.remove(other)),
            "truncated" => resize(PAGE_BYTES as u64 + 5000).unwrap(),
            "stale" => {
                let old = tempfile::tempdir().unwrap();
                fs::rename(&Subject::of(&CRASHED).save(old.path())[other], &images[other]).unwrap();
            }
            _ => {
                let mut image = fs::read(&images[other]).unwrap();
                image[..PAGE_BYTES].fill(0);
                image[DEVICE_BYTES as usize - PAGE_BYTES..].fill(0);
                fs::write(&images[other], image).unwrap();
            }
        }
        let report = Volume::salvage(&images, &out_dir, &mut |_, _| {}).unwrap();
        assert!(report.lost[0].contains(fault) && report.files > 0, "{fault}: {report:?}");
        assert_losses_are_listed(&tree::of_directory(&out_dir), &report.lost);
        assert!(fault != "not a WSBuffer volume" || report.lost.len() == 1, "{report:?}");
    }
}

#[test]
fn nothing_leads_outside_the_output_directory() {
    let (subject, directory) = (Subject::of(&CLOSED), tempfile::tempdir().unwrap());
    let (outside, out_dir) = (directory.path().join("outside"), directory.path().join("out"));
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "untouched").unwrap();
    let volume = subject.open().unwrap();
    for (target, link) in [("", "/lost+found"), ("", "/to-directory"), ("file", "/to-file")] {
        volume.symlink(outside.join(target), link).unwrap();
    }
    volume.create_dir_all("/late/child").unwrap();
    volume.write("/late/file", "overwritten").unwrap();
    volume.close().unwrap();
    let absolute = outside.join("absolute").into_os_string().into_encoded_bytes();
    for name in [&b"../outside/relative"[..], &absolute, b"to-directory/through"] {
        subject.forge_entry("/", name, "/nothing");
    }
    subject.forge_entry("/", b"..", "/late");
    // A directory and a file that share their names with links, and have no other.
    let ids = ["/late", "/late/file"].map(|path| subject.id(path));
    let entries = subject.entries();
    subject.forge_commit(|_, transaction| {
        for (id, name) in ids.into_iter().zip([&b"to-directory"[..], b"to-file"]) {
            let names = entries.iter().filter(|(key, value)| {
                matches!(key.kind(), Some(Kind::Entry | Kind::Listing))
                    && value.starts_with(id.as_bytes())
            });
            names
                .filter(|(key, _)| &*key.name != b"..")
                .for_each(|(key, _)| transaction.delete(key.clone()));
            transaction.put(Key::named(1, Kind::Entry, 0, name), [id, 0].as_bytes());
        }
    });

    let before = tree::of_directory(directory.path());
    subject.salvage(&out_dir).unwrap();
    let changed = tree::differences(&before, &tree::of_directory(directory.path()));
    assert!(changed.iter().all(|path| path.starts_with("/out")), "{changed:?}");
    let refuge = |id: u64| out_dir.join(format!("lost+found.1/{id}"));
    assert!(refuge(ids[0]).join("child").is_dir());
    assert_eq!(fs::read(refuge(ids[1])).unwrap(), b"overwritten");
}

#[test]
fn a_tree_too_deep_for_the_host_goes_on_in_lost_and_found() {
    let (subject, out_dir) = (Subject::of(&CLOSED), tempfile::tempdir().unwrap());
    let (volume, path) = (subject.open().unwrap(), PathBuf::from_iter(vec!["d".repeat(250); 20]));
    volume.create_dir_all(&path).unwrap();
    volume.write(path.join("bottom"), "deep").unwrap();
    volume.close().unwrap();
    subject.salvage(out_dir.path()).unwrap();
    let copied = tree::of_directory(&out_dir.path().join("lost+found"));
    assert!(copied.iter().any(|(path, item)| path.ends_with("bottom") && item.content == b"deep"));
}
