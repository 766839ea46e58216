//! The engine on real image files, watched through the volume's counters.

mod discard;
mod futures;
mod reads;
mod writes;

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

/// An image that holds `content` as "file".
fn holding(content: &[u8]) -> Images {
    let images = Images::new(1);
    images.open(256 * MIB, true).write("file", content).unwrap();
    images
}

fn bytes_read(volume: &Volume) -> usize {
    volume.stats().devices.iter().map(|device| device.read_bytes as usize).sum()
}
