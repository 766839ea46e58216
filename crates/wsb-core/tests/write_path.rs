//! The write path on real image files, watched through the volume's counters.

use std::path::PathBuf;

use tempfile::TempDir;
use wsb_core::{FormatOptions, Options, Stats, Volume};

const MIB: usize = 1 << 20;

struct Images {
    _directory: TempDir,
    paths: Vec<PathBuf>,
}

impl Images {
    fn new(count: usize) -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let paths: Vec<_> =
            (0..count).map(|number| directory.path().join(format!("{number}.img"))).collect();
        Volume::format(
            &paths,
            &FormatOptions { size_bytes: Some(256 << 20), ..Default::default() },
        )
        .unwrap();
        Self { _directory: directory, paths }
    }

    /// The timer is out of the way, so that the counters show only what the test did.
    fn open(&self, memory_bytes: usize, io_uring: bool) -> Volume {
        let durable_within = std::time::Duration::from_secs(3600);
        let options = Options {
            memory_bytes: Some(memory_bytes as u64),
            io_uring,
            durable_within,
            ..Default::default()
        };
        Volume::open(&self.paths, &options).unwrap()
    }

    fn assert_holds(&self, path: &str, content: &[u8]) {
        assert!(self.open(64 * MIB, true).read(path).unwrap() == content);
        assert_eq!(Volume::check(&self.paths, &mut |_, _| {}).unwrap().problems, [""; 0]);
    }
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn reads(stats: &Stats) -> u64 {
    stats.devices.iter().map(|device| device.reads).sum()
}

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
        let (images, content) = (Images::new(2), noise(96 * MIB, 2));
        let volume = images.open(1024 * MIB, io_uring);
        let file = volume.create_file("file").unwrap();
        content.chunks(MIB).for_each(|chunk| assert_eq!(file.append(chunk).unwrap(), MIB));
        file.sync_all().unwrap();

        let stats = volume.stats();
        assert_eq!((stats.direct_bytes, stats.scrap_bytes), (content.len() as u64, 0));
        assert_eq!((stats.dirty_bytes, stats.patches), (0, 0));
        assert_eq!(stats.cached_bytes, 16 << 20, "only the start of a stream stays cached");
        assert!(stats.peak_buffer_bytes <= 64 << 20);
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
fn streams_are_read_ahead_and_random_reads_are_not() {
    let (images, content) = (Images::new(1), noise(64 * MIB, 5));
    images.open(256 * MIB, true).write("file", &content).unwrap();
    let bytes_read = |offsets: &mut dyn Iterator<Item = usize>| {
        let volume = images.open(256 * MIB, true);
        let (file, mut block) = (volume.open_file("file").unwrap(), [0; 4096]);
        for offset in offsets {
            file.read_exact_at(&mut block, offset as u64).unwrap();
            assert!(block == content[offset..][..4096]);
        }
        let device = volume.stats().devices.remove(0);
        (device.reads, device.read_bytes)
    };
    let two_streams = (0..32 * MIB).step_by(4096).flat_map(|offset| [offset, offset + 32 * MIB]);
    let (requests, bytes) = bytes_read(&mut two_streams.into_iter());
    assert!(requests < 128 && bytes < 66 << 20, "{requests} requests read {bytes} bytes");
    let (_, bytes) = bytes_read(&mut (0..1000).map(|number| number * 7919 % 16_384 * 4096));
    assert!(bytes < 5 << 20, "{bytes} bytes were read");
}
