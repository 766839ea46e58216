//! Seeded fuzzing of the decoders, through all that reads or changes a volume.
//!
//! Raw damage must never give wrong bytes. Damage behind valid checksums may, but must not cause a
//! panic, a hang or a runaway allocation. `WSB_FUZZ_SEEDS=1000..9000` chooses other seeds.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use fastrand::Rng;
use zerocopy::IntoBytes;

use super::fixture::{CLOSED, CRASHED};
use super::salvage::assert_losses_are_listed;
use super::subject::Subject;
use super::{sample, tree};
use crate::store::{INDEX_MAX, Key, Kind, Tally};
use crate::units::{BLOCK_BYTES, BlockAddress, PAGE_BYTES, checksum};
use crate::{
    Allocate, FileType, InodeId, NewNode, RenameMode, SetAttributes, Step, Volume, XattrMode,
};

const HANG: Duration = Duration::from_secs(60);
/// The index of a device's groups takes up to 64 MiB, at the largest size that it can claim.
const HEAP_BYTES_MAX: u64 = 200 << 20;

/// Runs a case for each seed, and names those that panic, hang or take too much memory.
fn fuzz(count: u64, case: fn(&mut Rng)) {
    let parse = |seeds: String| -> Option<Range<u64>> {
        let (start, end) = seeds.split_once("..")?;
        Some(start.parse().ok()?..end.parse().ok()?)
    };
    let chosen = std::env::var("WSB_FUZZ_SEEDS").ok();
    let mut failures = Vec::new();
    for seed in chosen.map_or(0..count, |it| parse(it).expect("WSB_FUZZ_SEEDS is like 0..100")) {
        let (sender, receiver) = mpsc::channel();
        let run = move || {
            sender.send(allocation_counter::measure(|| case(&mut Rng::with_seed(seed))).bytes_max)
        };
        std::thread::Builder::new().name(format!("seed {seed}")).spawn(run).unwrap();
        match receiver.recv_timeout(HANG) {
            Ok(..HEAP_BYTES_MAX) => {}
            Ok(bytes) => failures.push(format!("seed {seed} takes {bytes} bytes")),
            Err(RecvTimeoutError::Disconnected) => failures.push(format!("seed {seed} panics")),
            Err(RecvTimeoutError::Timeout) => panic!("seed {seed} hangs, after {failures:?}"),
        }
    }
    assert_eq!(failures, [""; 0]);
}

fn either_sample(random: &mut Rng) -> Subject {
    Subject::of(if random.bool() { &CRASHED } else { &CLOSED })
}

/// Mostly a number at which some arithmetic or some limit turns.
fn edge(random: &mut Rng) -> u64 {
    let base = match random.u8(..4) {
        0 => 0,
        1 => random.u64(..100),
        2 => 1 << random.choice([8, 12, 16, 31, 32, 45, 55, 56, 63]).unwrap(),
        _ => random.u64(..) >> random.u32(..64),
    };
    base.wrapping_add_signed(random.i64(-2..=1))
}

/// Changes a few of the numbers in `bytes`.
fn mutate(bytes: &mut [u8], random: &mut Rng) {
    for _ in 0..random.usize(1..=3) {
        let width = 1 << random.usize(..4);
        let Some(field) = random.choice(bytes.chunks_mut(width)) else { return };
        let mut old = 0u64;
        old.as_mut_bytes()[..field.len()].copy_from_slice(field);
        let new = match random.u8(..4) {
            0 => old ^ 1 << random.usize(..8 * field.len()),
            1 => old.wrapping_add_signed(random.i64(-3..=3)),
            _ => edge(random),
        };
        field.copy_from_slice(&new.as_bytes()[..field.len()]);
    }
}

/// Opens, checks, salvages, reads and changes a volume, where any error is a fair answer.
fn exercise(subject: &Subject, random: &mut Rng) {
    let directory = tempfile::tempdir().unwrap();
    let _ = subject.salvage(&directory.path().join("out"));
    assert!(directory.path().read_dir().unwrap().all(|entry| entry.unwrap().file_name() == "out"));
    let was_clean = subject.check().is_ok_and(|report| report.is_clean());
    match subject.open() {
        Ok(volume) => {
            use_everything(&volume, random);
            let _ = if random.bool() { volume.close() } else { volume.sync() };
        }
        Err(error) => assert!(!was_clean, "`check` passed a volume that does not open: {error}"),
    }
    let after = subject.check();
    assert!(!was_clean || after.as_ref().is_ok_and(|it| it.is_clean()), "`check` missed {after:?}");
    drop(subject.open());
}

fn use_everything(volume: &Volume, random: &mut Rng) {
    let (inodes, mut open, mut seen) = (volume.inodes(), vec![InodeId::ROOT], BTreeSet::new());
    while let Some(directory) = open.pop() {
        let entries: Vec<_> =
            inodes.read_dir(directory, 0).into_iter().flatten().flatten().collect();
        let _ = inodes.lookup(directory, "..".as_ref());
        let _ =
            inodes.make(directory, "made".as_ref(), &NewNode::owned(FileType::Directory, 0o755));
        for entry in entries {
            let (id, name) = (entry.id, &entry.name);
            let _ = (inodes.lookup(directory, name), inodes.read_link(id));
            for xattr in inodes.list_xattrs(id).into_iter().flatten() {
                let _ = inodes.get_xattr(id, &xattr);
            }
            use_file(volume, id, random);
            let _ = match random.u8(..8) {
                0 => inodes.unlink(directory, name).map(drop),
                1 => inodes.remove_dir(directory, name).map(drop),
                2 => inodes.link(id, InodeId::ROOT, "linked".as_ref()).map(drop),
                3 => inodes
                    .rename(directory, name, InodeId::ROOT, "nothing".as_ref(), RenameMode::Replace)
                    .map(drop),
                4 => inodes.set_xattr(id, "archive.long".as_ref(), b"short", XattrMode::Any),
                5 => inodes
                    .set_attributes(id, &SetAttributes { mode: Some(0o700), ..Default::default() })
                    .map(drop),
                _ => Ok(()),
            };
            open.extend(seen.insert(id).then_some(id));
        }
        let step = random.choice([Step::Fill, Step::Commit, Step::Merge, Step::Evict]).unwrap();
        let _ = (random.u8(..8) == 0).then(|| volume.step(step));
    }
    let _ = (volume.write("/fresh", [7; PAGE_BYTES + 5000]), volume.wait_idle());
    let _ = (volume.space(), volume.stats());
    for top in ["/data", "/logged", "/tiny"] {
        let _ = random.bool().then(|| volume.remove_dir_all(top));
    }
}

fn use_file(volume: &Volume, id: InodeId, random: &mut Rng) {
    let Ok(file) = volume.inodes().open(id) else { return };
    let mut buffer = vec![0; file.len().min(4 * PAGE_BYTES as u64) as usize];
    let _ =
        (file.read_at(&mut buffer, 0), file.read_at(&mut [0; 100], file.len().saturating_sub(50)));
    let _ = (file.seek_data(0), file.seek_hole(0), file.metadata());
    let (offset, len) = (random.u64(..=buffer.len() as u64), random.usize(1..3 * BLOCK_BYTES));
    let _ = match random.u8(..8) {
        0 | 1 => file.write_all_at(&vec![1; len], offset),
        2 => file.append(&vec![2; len]).map(drop),
        3 => file.set_len(offset),
        4 => {
            file.allocate(offset, random.choice([len as u64, file.len()]).unwrap(), Allocate::Punch)
        }
        5 => file.allocate(offset, len as u64, Allocate::Reserve { keep_size: random.bool() }),
        _ => Ok(()),
    };
    let _ = (random.u8(..8) == 0).then(|| file.sync_all());
}

#[test]
fn raw_damage_never_gives_wrong_bytes() {
    fuzz(100, |random| {
        let subject = either_sample(random);
        let (superblock, mut commits) = (subject.superblock(), subject.commits());
        // Damage to the last commit passes for a torn write.
        commits.pop();
        let nodes =
            [superblock.catalog, superblock.ledger].map(|root| subject.nodes(root)).concat();
        let mut targets = vec![
            Subject::superblock_copies(superblock.generation).to_vec(),
            nodes.iter().flat_map(|(node, _)| node.blocks()).copied().collect(),
            ["/data/large", "/data/patched", "/logged/new"].map(|it| subject.blocks(it)).concat(),
            commits.concat(),
        ];
        targets.retain(|blocks| !blocks.is_empty());
        let mut pick = || {
            let blocks = random.choice(&targets).unwrap();
            *random.choice(blocks).unwrap()
        };
        for (block, other) in
            [(pick(), pick()), (pick(), pick())].into_iter().take(random.usize(1..=2))
        {
            let misdirected = subject.read(&[other]);
            subject.edit(&[block], |bytes| match random.u8(..4) {
                0 => bytes.fill(0),
                1 => random.fill(bytes),
                2 => bytes.copy_from_slice(&misdirected),
                _ => mutate(&mut bytes[..64], random),
            });
        }

        let is_clean = subject.check().is_ok_and(|report| report.is_clean());
        if let Ok(volume) = Subject::of(&subject.0.snapshot()).open() {
            for (path, item) in sample::expected() {
                match tree::read_item(&volume, &path) {
                    Ok(read) => assert!(read == item, "{path:?} is wrong"),
                    Err(error) => {
                        assert!(error.errno() == libc::EIO && !is_clean, "{path:?}: {error}")
                    }
                }
            }
        }
        let out_dir = tempfile::tempdir().unwrap();
        if let Ok(report) = subject.salvage(out_dir.path()) {
            assert_losses_are_listed(&tree::of_directory(out_dir.path()), &report.lost);
        }
        exercise(&subject, random);
    });
}

#[test]
fn forged_superblocks() {
    fuzz(150, |random| {
        let subject = either_sample(random);
        let copies = Subject::superblock_copies(subject.superblock().generation);
        // All the copies, those of one device, or one. The fields end with the second device's.
        let count = random.choice([4, 4, 2, 1]).unwrap();
        let start = random.choice([0, 104, 104]).unwrap();
        for copy in &copies[..count] {
            subject.forge_superblock(*copy, |bytes| {
                mutate(&mut bytes[start..336], &mut random.clone())
            });
        }
        exercise(&subject, random);
    });
}

#[test]
fn each_superblock_field_at_its_extremes() {
    const FIELDS: u64 = (336 - 104) / 8;
    fuzz(2 * FIELDS, |random| {
        let (subject, seed) = (Subject::of(&CRASHED), random.get_seed());
        let (start, byte) = (104 + 8 * (seed / 2 % FIELDS) as usize, [0, 0xff][seed as usize % 2]);
        for copy in Subject::superblock_copies(subject.superblock().generation) {
            subject.forge_superblock(copy, |bytes| bytes[start..][..8].fill(byte));
        }
        exercise(&subject, random);
    });
}

#[test]
fn forged_commits() {
    fuzz(100, |random| {
        let subject = Subject::of(&CRASHED);
        subject.edit(&random.choice(subject.commits()).unwrap(), |bytes| {
            let body_end =
                |bytes: &[u8]| 32 + u32::from_le_bytes(bytes[4..8].try_into().unwrap()) as usize;
            let part =
                random.choice([4..24, 32..100, 32..body_end(bytes), 32..body_end(bytes)]).unwrap();
            mutate(&mut bytes[part], random);
            let body_sum = checksum(&bytes[32..body_end(bytes).min(bytes.len())]);
            bytes[24..28].copy_from_slice(body_sum.as_bytes());
            let header_sum = checksum(&bytes[..28]);
            bytes[28..32].copy_from_slice(header_sum.as_bytes());
        });
        exercise(&subject, random);
    });
}

#[test]
fn forged_nodes() {
    fuzz(150, |random| {
        let subject = either_sample(random);
        let superblock = subject.superblock();
        let nodes = subject.nodes(
            random.choice([superblock.ledger, superblock.catalog, superblock.catalog]).unwrap(),
        );
        // The root and the first leaf have the most structure.
        let (node, keys) =
            &nodes[random.choice([0, 1, random.clone().usize(..9)]).unwrap() % nodes.len()];
        subject.forge_node(*node, |bytes| {
            let offset = |entry: usize| {
                usize::from(u16::from_le_bytes([bytes[4 + 2 * entry], bytes[5 + 2 * entry]]))
            };
            let entry = random.usize(..keys.len());
            let (start, end) = (offset(entry), offset(entry + 1));
            let part = random
                .choice([0..offset(0), start..start + 17, start + 17..end, start + 17..end])
                .unwrap();
            mutate(&mut bytes[part], random);
        });
        exercise(&subject, random);
    });
}

#[test]
fn forged_values() {
    fuzz(300, |random| {
        let subject = either_sample(random);
        let (mut entries, tiny) =
            (subject.entries(), subject.id("/tiny/01")..subject.id("/tiny/59"));
        entries.retain(|(key, _)| key.kind() != Some(Kind::FreeMap) && !tiny.contains(&key.inode));
        let blocks = subject.blocks("/data/large");
        subject.forge_commit(|_, transaction| {
            for _ in 0..random.usize(1..=3) {
                use Kind::*;
                let kind = random.choice([
                    Cleanup, Inode, Inode, Inode, Entry, Listing, Xattr, Target, Page, Page,
                ]);
                let alike: Vec<_> = entries.iter().filter(|(key, _)| key.kind() == kind).collect();
                let (Some(kind), Some((key, value))) = (kind, random.choice(alike)) else {
                    continue;
                };
                let (mut key, mut value, other) =
                    (key.clone(), value.to_vec(), random.choice(&entries).unwrap());
                let block = random.choice([
                    blocks[7],
                    blocks[100].plus(640),
                    BlockAddress(edge(&mut random.clone())),
                ]);
                match random.u8(..14) {
                    0 => value.resize(random.usize(..value.len() + 20), 0),
                    1 => key.inode = other.0.inode,
                    2 => key = Key::named(key.inode, kind, edge(random) & INDEX_MAX, &key.name),
                    3 => key = Key::new(0, Cleanup, other.0.inode),
                    4 => drop(other.0.inode.write_to_prefix(&mut value)),
                    5 => transaction.claim(block),
                    6 => transaction.release(block),
                    7 => transaction.tally(Tally {
                        held_blocks: edge(random) as i64,
                        inodes: edge(random) as i64,
                    }),
                    8 => transaction.delete(other.0.clone()),
                    _ => mutate(value.chunks_mut(56).next().unwrap_or_default(), random),
                }
                transaction.put(key, value);
            }
        });
        exercise(&subject, random);
    });
}
