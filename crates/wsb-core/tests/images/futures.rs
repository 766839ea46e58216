//! The futures, on tokio and tokio-uring, with and without io_uring.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use wsb_core::{File, OpenOptions, Volume};

use crate::{MIB, holding, noise};

const TASKS: usize = 64;
const SHARE_BYTES: usize = MIB;

fn open(volume: &Volume) -> File {
    OpenOptions::new().read(true).write(true).open(volume, "file").unwrap()
}

/// Reads, writes and syncs in one share of the file, and returns what that holds afterwards.
async fn work(file: &File, task: usize, mut share: Vec<u8>) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(task as u64);
    for _ in 0..24 {
        let len = 1 + random.usize(..SHARE_BYTES) / (1 << random.u32(..12));
        let start = random.usize(..=SHARE_BYTES - len);
        let (offset, expected) = ((task * SHARE_BYTES + start) as u64, &mut share[start..][..len]);
        match random.u8(..20) {
            0 => file.sync_async().await.unwrap(),
            1..8 => {
                random.fill(expected);
                assert_eq!(file.write_at_async(expected, offset).await.unwrap(), len);
            }
            _ => {
                let mut found = vec![0; len];
                assert_eq!(file.read_at_async(&mut found, offset).await.unwrap(), len);
                assert!(found == expected, "{len} bytes at {offset}");
            }
        }
    }
    share
}

/// `run` does the work on each share of the content.
fn check_runtime(run: impl Fn(File, &[u8]) -> Vec<Vec<u8>>) {
    for io_uring in [true, false] {
        let content = noise(TASKS * SHARE_BYTES, 20);
        let images = holding(&content);
        let volume = images.open(32 * MIB, io_uring);
        let content = run(open(&volume), &content).concat();
        drop(volume);
        images.assert_holds("file", &content);
    }
}

async fn on_one_thread(file: File, content: &[u8]) -> Vec<Vec<u8>> {
    let shares = content.chunks(SHARE_BYTES).enumerate();
    join_all(shares.map(|(task, share)| work(&file, task, share.into()))).await
}

#[test]
fn futures_run_on_tokio_threads() {
    check_runtime(|file, content| {
        let (file, runtime) = (Arc::new(file), tokio::runtime::Runtime::new().unwrap());
        let tasks = content.chunks(SHARE_BYTES).enumerate().map(|(task, share)| {
            let (file, share) = (Arc::clone(&file), share.to_vec());
            runtime.spawn(async move { work(&file, task, share).await }).map(Result::unwrap)
        });
        runtime.block_on(join_all(tasks))
    });
}

#[test]
fn futures_run_on_tokio_uring() {
    check_runtime(|file, content| tokio_uring::start(on_one_thread(file, content)));
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}

#[test]
fn one_thread_has_many_reads_in_flight() {
    let content = noise(64 * MIB, 21);
    let images = holding(&content);
    let volume = images.open(256 * MIB, true);
    let file = &open(&volume);
    file.read_exact_at(&mut [0], 0).unwrap();
    let mut reads: Vec<_> = (1..=64)
        .map(|number| {
            Box::pin(async move {
                let mut block = [0; 4096];
                file.read_at_async(&mut block, number * 200 * 4096).await.map(|_| block)
            })
        })
        .collect();
    let before = volume.stats().devices.remove(0);
    assert!(reads.iter_mut().all(|read| read.now_or_never().is_none()), "a first poll never waits");
    // Nobody polls the futures, and yet their reads are made.
    while volume.stats().devices[0].reads < before.reads + 64 {
        std::thread::yield_now();
    }
    for (number, block) in (1..).zip(block_on(join_all(reads))) {
        assert!(block.unwrap() == content[number * 200 * 4096..][..4096]);
    }
    assert_eq!(volume.stats().devices[0].read_bytes - before.read_bytes, 64 * 4096);
}

#[test]
fn dropped_futures_harm_nothing_and_hold_no_memory() {
    let mut content = noise(64 * MIB, 22);
    let images = holding(&content);
    let volume = images.open(16 * MIB, true);
    let (file, mut random) = (open(&volume), fastrand::Rng::with_seed(23));
    for _ in 0..3000 {
        let (offset, mut buffer) = (random.usize(..63 * MIB), vec![0; 300_000]);
        let is_done = file.read_at_async(&mut buffer, offset as u64).now_or_never().is_some();
        assert!(!is_done || buffer == content[offset..][..buffer.len()]);
    }
    let new = noise(32 * MIB, 24);
    file.write_at_async(&new, 0).now_or_never();
    file.sync_async().now_or_never();
    let mut found = vec![0; 65 * MIB];
    assert_eq!(block_on(file.read_at_async(&mut found, 0)).unwrap(), content.len());
    let written = found.iter().zip(&new).take_while(|(found, new)| found == new).count();
    content[..written].copy_from_slice(&new[..written]);
    assert!(found[..content.len()] == content, "the write left a prefix of {written} bytes");
    assert!(volume.stats().peak_buffer_bytes <= 16 << 20, "{:?}", volume.stats());
    drop((file, volume));
    images.assert_holds("file", &content);
}

#[test]
fn futures_that_are_left_alone_hold_up_no_other_and_stay_within_the_memory() {
    let content = noise(128 * MIB, 26);
    let images = holding(&content);
    for io_uring in [true, false] {
        let volume = images.open(16 * MIB, io_uring);
        let (file, mut found) = (open(&volume), vec![0; 127 * MIB]);
        file.read_exact_at(&mut [0], 0).unwrap();
        let pieces = found.chunks_mut(MIB / 4).zip((0..).step_by(MIB / 4));
        let mut reads: Vec<_> = pieces
            .map(|(piece, offset)| Box::pin(file.read_at_async(piece, offset).fuse()))
            .collect();
        for read in &mut reads {
            read.now_or_never();
        }
        let mut last = [0; 100];
        block_on(file.read_at_async(&mut last, 127 << 20)).unwrap();
        assert!(last == content[127 * MIB..][..100]);
        assert!(volume.stats().peak_buffer_bytes <= 16 << 20, "{:?}", volume.stats());
    }
}

#[test]
fn futures_fail_as_the_blocking_calls_do() {
    let content = noise(MIB, 25);
    let images = holding(&content);
    let image = std::fs::File::options().read(true).write(true).open(&images.paths[0]).unwrap();
    let holds_start = |offset: &u64| {
        let mut start = [0; 16];
        image.read_exact_at(&mut start, *offset).unwrap();
        start == content[..16]
    };
    image.write_all_at(b"damage", (0..).step_by(4096).find(holds_start).unwrap()).unwrap();

    let volume = images.open(64 * MIB, true);
    let error = block_on(open(&volume).read_at_async(&mut [0; 10], 100)).unwrap_err();
    assert!(error.to_string().contains("/file") && error.errno() == libc::EIO, "{error}");
    let errno =
        |file: File, offset| block_on(file.write_at_async(b"x", offset)).unwrap_err().errno();
    assert_eq!(errno(volume.open_file("file").unwrap(), 0), libc::EBADF);
    assert_eq!(errno(open(&volume), u64::MAX), libc::EFBIG);
    let file = open(&volume);
    let written = block_on(file.write_at_async(&vec![1; 300 * MIB], MIB as u64)).unwrap();
    assert!(written > 200 * MIB && file.len() == (MIB + written) as u64, "{written}");
    assert_eq!(errno(file, 400 << 20), libc::ENOSPC);
}
