//! The write path.

use crate::{Images, MIB, noise, reads};

#[test]
fn cold_partial_writes_issue_no_read() {
    let (images, mut content) = (Images::new(1), noise(64 * MIB, 1));
    images.open(256 * MIB, true).write("file", &content).unwrap();

    let volume = images.open(256 * MIB, true);
    let file = wsb_core::OpenOptions::new().write(true).open(&volume, "file").unwrap();
    let before = reads(&volume.stats());
    for (seed, offset) in (777..63 * MIB).step_by(100_003).enumerate() {
        let bytes = noise(4100, seed as u64);
        file.write_all_at(&bytes, offset as u64).unwrap();
        content[offset..][..bytes.len()].copy_from_slice(&bytes);
    }
    assert_eq!(reads(&volume.stats()), before);
    file.sync_all().unwrap();
    assert!(volume.stats().patches > 1000);

    volume.wait_idle().unwrap();
    assert!(volume.stats().fills > 0, "stage 1 merges the patches afterwards");
    drop((file, volume));
    images.assert_holds("file", &content);
}

#[test]
fn aligned_large_writes_leave_no_scraps() {
    for io_uring in [true, false] {
        let (images, content) = (Images::new(2), noise(160 * MIB, 2));
        let volume = images.open(1024 * MIB, io_uring);
        let file = volume.create_file("file").unwrap();
        content.chunks(MIB).for_each(|chunk| assert_eq!(file.append(chunk).unwrap(), MIB));
        file.sync_all().unwrap();

        let stats = volume.stats();
        assert_eq!((stats.direct_bytes, stats.scrap_bytes), (content.len() as u64, 0));
        assert_eq!((stats.dirty_bytes, stats.patches), (0, 0));
        assert_eq!(stats.cached_bytes, 16 << 20, "only the start of a stream stays cached");
        // That start, what is faulted in ahead, and each device's queue: 16 MiB each. The writer fills
        // a second lane while the background holds the first.
        assert!(stats.peak_buffer_bytes <= 100 << 20, "{stats:?}");
        assert!(
            stats.devices.iter().all(|device| device.written_bytes > 16 << 20),
            "both devices share the load"
        );
        drop((file, volume));
        images.assert_holds("file", &content);
    }
}

#[test]
fn a_small_sync_is_one_write_to_the_log() {
    let images = Images::new(1);
    let volume = images.open(64 * MIB, true);
    let file = volume.create_file("file").unwrap();
    let before = volume.stats();
    file.append(&noise(4096, 3)).unwrap();
    file.sync_all().unwrap();
    let after = volume.stats();
    assert_eq!(after.log_commits, before.log_commits + 1);
    assert_eq!(
        (after.devices[0].flushes, reads(&after)),
        (before.devices[0].flushes, reads(&before))
    );
}

#[test]
fn sparse_blocks_are_packed_into_large_writes() {
    let (images, mut content) = (Images::new(1), vec![0; 64 * MIB]);
    let volume = images.open(16 * MIB, true);
    let file = volume.create_file("file").unwrap();
    file.set_len(content.len() as u64).unwrap();
    let mut random = fastrand::Rng::with_seed(4);
    for seed in 0..8000 {
        let (offset, bytes) = (random.usize(..content.len() / 4096) * 4096, noise(4096, seed));
        file.write_all_at(&bytes, offset as u64).unwrap();
        content[offset..][..4096].copy_from_slice(&bytes);
    }
    file.sync_all().unwrap();
    let stats = volume.stats();
    assert!(stats.devices[0].writes < 800, "{stats:?}");
    assert!(stats.peak_buffer_bytes <= 16 << 20, "{stats:?}");
    drop((file, volume));
    images.assert_holds("file", &content);
}

#[test]
fn pages_that_are_handed_over_last_whenever_they_are_submitted() {
    let (images, content) = (Images::new(1), noise(4 * MIB, 4));
    let volume = images.open(256 * MIB, true);
    let (file, mut batches) = (volume.create_file("file").unwrap(), Vec::new());
    let keep = |pages| {
        batches.push(pages);
        Ok(())
    };
    assert_eq!(file.write_handing_over(&content, 0, keep).unwrap(), content.len());
    assert_eq!((batches.len(), volume.stats().flushes), (4, 0));
    assert!(volume.read("file").unwrap() == content);

    let mut submit_next = || batches.pop().unwrap().submit();
    submit_next().unwrap();
    file.set_len(5 * MIB as u64 / 2 + 1).unwrap();
    submit_next().unwrap();
    file.sync_all().unwrap();
    assert_eq!(volume.stats().dirty_bytes, 0);
    submit_next().unwrap();
    volume.close().unwrap();
    submit_next().unwrap_err();
    drop((file, volume));
    images.assert_holds("file", &content[..=5 * MIB / 2]);
}
