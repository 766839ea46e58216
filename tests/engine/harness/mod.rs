//! What the tests share. A `workload` is a list of operations; the `driver` makes each on the engine
//! and on the `model`; the `oracle` knows which states a crash may then leave; `observe` reads a
//! volume back into a model; `explore` puts these together for every crash point.

pub mod content;
pub mod driver;
pub mod explore;
pub mod model;
pub mod observe;
pub mod oracle;
pub mod workload;

use std::sync::Arc;
use std::time::Duration;

use wsb_core::simulator::Simulator;
use wsb_core::{FileType, FormatOptions, Options, Space, Step, Volume};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const BLOCK: u64 = 4 * KIB;
pub const PAGE: u64 = 256 * KIB;
/// The smallest device. Its log holds 2 MiB.
pub const SMALL_DEVICE: u64 = 16 * MIB;
/// The least memory that a stepped volume accepts.
pub const TINY_MEMORY: u64 = 2 * MIB;

/// Devices that hold an empty volume.
pub fn formatted(sizes_bytes: &[u64], seed: u64) -> Simulator {
    formatted_as(sizes_bytes, false, seed)
}

/// The same, and the first is a fast device if there are others.
pub fn formatted_with_fast(sizes_bytes: &[u64], seed: u64) -> Simulator {
    formatted_as(sizes_bytes, sizes_bytes.len() > 1, seed)
}

fn formatted_as(sizes_bytes: &[u64], first_is_fast: bool, seed: u64) -> Simulator {
    let simulator = Simulator::new(sizes_bytes, seed);
    let options = FormatOptions { first_is_fast, ..FormatOptions::default() };
    Volume::format_on(simulator.devices(), &options).expect("format");
    simulator
}

/// Lets migration run its course, and expects it to leave the devices alone from then on.
#[track_caller]
pub fn migrate_fully(volume: &Volume) {
    let requests_after_steps = || {
        (0..500).for_each(|_| volume.step(Step::Migrate).expect("migrate"));
        volume.sync().expect("sync");
        volume.stats().devices.iter().map(|device| device.reads + device.writes).sum::<u64>()
    };
    assert_eq!(requests_after_steps(), requests_after_steps(), "migration does not stop");
}

pub fn with_memory(memory_bytes: u64) -> Options {
    Options { memory_bytes: Some(memory_bytes), ..Options::default() }
}

/// Opens without background threads. Dropping the volume is then a crash.
#[track_caller]
pub fn open_stepped(simulator: &Simulator, memory_bytes: u64) -> Arc<Volume> {
    Arc::new(Volume::open_stepped(simulator.devices(), &with_memory(memory_bytes)).expect("open"))
}

/// Opens with the least memory, slow devices, and background threads that commit all the time.
pub fn open_racing(simulator: &Simulator) -> Arc<Volume> {
    for device in 0..simulator.devices().len() {
        simulator.slow_down(device, Duration::from_micros(200 << (2 * device)));
    }
    let options = Options { durable_within: Duration::from_millis(5), ..with_memory(16 * MIB) };
    Arc::new(Volume::open_on(simulator.devices(), &options).expect("open"))
}

#[track_caller]
pub fn assert_clean(simulator: &Simulator) {
    let report = Volume::check_on(simulator.devices()).expect("check");
    assert!(report.is_clean(), "check found {:#?}", report.problems);
}

/// Deletes everything, closes the volume, and expects all the space of an `empty` one back.
#[track_caller]
pub fn assert_nothing_leaks(simulator: &Simulator, volume: &Volume, empty: &Space) {
    for entry in volume.read_dir("/").unwrap() {
        let entry = entry.unwrap();
        match entry.file_type {
            FileType::Directory => volume.remove_dir_all(&entry.name).unwrap(),
            _ => volume.remove_file(&entry.name).unwrap(),
        }
    }
    volume.wait_idle().unwrap();
    let space = volume.space();
    assert_eq!(space.files, empty.files);
    // The catalog's last few keys may be left in separate leaves, under a branch.
    let missing_bytes = empty.available_bytes.abs_diff(space.available_bytes);
    assert!(missing_bytes <= 4 * BLOCK, "{missing_bytes} bytes did not come back");
    volume.close().unwrap();
    assert_clean(simulator);
    let read_only = Options { read_only: true, ..with_memory(TINY_MEMORY) };
    let stored = Volume::open_stepped(simulator.devices(), &read_only).unwrap().space();
    assert_eq!(space.available_bytes, stored.available_bytes, "the running count has drifted");
}

/// Bytes that depend on the seed and are never zero, so that none can pass for a hole.
pub fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    let mut random = fastrand::Rng::with_seed(seed);
    for chunk in bytes.chunks_mut(8) {
        let word = random.u64(..) | 0x0101_0101_0101_0101;
        chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]);
    }
    bytes
}

/// A number from the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    let parse = |text: String| text.replace([',', '_'], "").parse().ok();
    std::env::var(name)
        .map_or(Some(default), parse)
        .unwrap_or_else(|| panic!("{name} must be a number"))
}

/// Says where a test was if it panics, wherever the panic began.
pub struct Context<F: Fn() -> String>(pub F);

impl<F: Fn() -> String> Drop for Context<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("  in {}", self.0());
        }
    }
}
