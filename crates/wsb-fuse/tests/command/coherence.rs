//! Cached handles, direct handles and mappings of one file agree, whatever the kernel offers.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use memmap2::{MmapMut, MmapRaw};
use rustix::fs::SeekFrom;

use crate::harness::{KERNELS, KIB, MIB, Scratch, assert_holds, noise, open};

/// Runs `test` on a new mount for each way in which handles can be treated.
fn with_each_kernel(test: impl Fn(&Scratch)) {
    need!(Fuse);
    for options in KERNELS {
        println!("with -o {options}");
        test(&Scratch::mounted(options));
    }
}

fn map(file: &File) -> MmapMut {
    // SAFETY: the tests change the file only between their uses of the slice.
    unsafe { MmapMut::map_mut(file) }.unwrap()
}

/// Runs `main` while another thread repeats `noise`.
fn while_repeating<T>(noise: impl Fn() + Sync, main: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                noise();
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(main));
        is_done.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

#[test]
fn every_way_of_writing_is_seen_by_every_way_of_reading() {
    with_each_kernel(|scratch| {
        let path = scratch.file("file");
        let mut model = noise(0, MIB);
        fs::write(&path, &model).unwrap();
        let (reader, both) = (File::open(&path).unwrap(), open(&path));
        let direct = File::options().write(true).custom_flags(libc::O_DIRECT).open(&path).unwrap();
        let mut mapping = map(&both);
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..300 {
            let piece = noise(round, random.usize(1..20 * KIB));
            let offset = random.usize(..MIB - piece.len());
            let range = offset..offset + piece.len();
            match round % 3 {
                0 => both.write_all_at(&piece, offset as u64).unwrap(),
                1 => direct.write_all_at(&piece, offset as u64).unwrap(),
                _ => mapping[range.clone()].copy_from_slice(&piece),
            }
            model[range.clone()].copy_from_slice(&piece);
            for handle in [&reader, &both] {
                let mut found = vec![0; piece.len()];
                handle.read_exact_at(&mut found, offset as u64).unwrap();
                assert!(found == piece, "a read missed round {round}");
            }
            assert!(mapping[..] == model, "the mapping missed round {round}");
        }
        drop((mapping, reader, both, direct));
        scratch.remount();
        assert_holds(&path, &model);
    });
}

#[test]
fn a_racing_reader_never_leaves_a_stale_page() {
    with_each_kernel(|scratch| {
        let writer = open(&scratch.file("file"));
        writer.set_len(8 * KIB as u64).unwrap();
        let reader = File::open(scratch.file("file")).unwrap();
        let read = || {
            let mut bytes = [0; 4];
            reader.read_exact_at(&mut bytes, 100).unwrap();
            u32::from_le_bytes(bytes)
        };
        let write_and_read = || {
            for count in 1..1500u32 {
                writer.write_all_at(&count.to_le_bytes(), 100).unwrap();
                assert_eq!(read(), count);
            }
        };
        while_repeating(|| _ = read(), write_and_read);
    });
}

#[test]
fn stores_and_writes_racing_in_one_page_all_last() {
    with_each_kernel(|scratch| {
        let file = open(&scratch.file("file"));
        file.set_len(4 * KIB as u64).unwrap();
        let mapping = MmapRaw::map_raw(&file).unwrap();
        // SAFETY: the byte lies in the mapping, which outlives it, and is only used atomically.
        let counter = unsafe { AtomicU8::from_ptr(mapping.as_mut_ptr()) };
        let stored = AtomicU8::new(0);
        let store = || assert_eq!(counter.fetch_add(1, Relaxed), stored.fetch_add(1, Relaxed));
        let written = noise(1, 2000);
        while_repeating(store, || {
            for (index, byte) in written.iter().enumerate() {
                file.write_all_at(&[*byte], 1 + index as u64).unwrap();
            }
        });
        let expected = [&[stored.into_inner()][..], &written, &[0; 2095]].concat();
        drop((mapping, file));
        scratch.remount();
        assert_holds(&scratch.file("file"), &expected);
    });
}

#[test]
fn seek_data_finds_a_store_that_is_not_written_back() {
    with_each_kernel(|scratch| {
        let file = open(&scratch.file("sparse"));
        file.set_len(8 * MIB as u64).unwrap();
        let mut mapping = map(&file);
        mapping[5 * MIB] = 1;
        let start = rustix::fs::seek(&file, SeekFrom::Data(0)).unwrap();
        let end = rustix::fs::seek(&file, SeekFrom::Hole(start)).unwrap();
        assert!((start..end).contains(&(5 * MIB as u64)), "data is at {start}..{end}");
    });
}

#[test]
fn appends_through_many_handles_arrive_whole_and_in_order() {
    with_each_kernel(|scratch| {
        let line = |writer, index: usize| format!("{writer} {index} {}", "x".repeat(index * 31));
        let append_lines = |writer| {
            let path = scratch.file("log");
            let mut file = File::options().append(true).create(true).open(path).unwrap();
            for index in 0..200 {
                file.write_all((line(writer, index) + "\n").as_bytes()).unwrap();
                file.metadata().unwrap();
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|id| _ = scope.spawn(move || append_lines(id))));
        let log = fs::read_to_string(scratch.file("log")).unwrap();
        for writer in 0..4 {
            let own = log.lines().filter(|line| line.starts_with(&format!("{writer} ")));
            assert!(own.eq((0..200).map(|index| line(writer, index))), "writer {writer}");
        }
    });
}
