//! Promise 5: `ENOSPC` comes from the call that needs space, a full volume stays usable, nearly all
//! of it holds data, and what is deleted comes back.

use std::sync::Arc;

use libc::ENOSPC;
use wsb_core::simulator::Simulator;
use wsb_core::{Allocate, File, Result, Space, Volume};

use crate::harness::content::Content;
use crate::harness::observe::{assert_same_content, read_content};
use crate::harness::*;

const RESERVE: Allocate = Allocate::Reserve { keep_size: false };

struct Fixture {
    simulator: Simulator,
    volume: Arc<Volume>,
    empty: Space,
}

impl Fixture {
    fn new(sizes_bytes: &[u64]) -> Self {
        let simulator = formatted(sizes_bytes, 0);
        let volume =
            Arc::new(Volume::open_on(simulator.devices(), &with_memory(32 * MIB)).unwrap());
        Self { empty: volume.space(), simulator, volume }
    }

    /// Repeats `step` until it is refused, and returns how often it worked. The refusal must be
    /// honest, and what was accepted must reach the devices.
    fn fill(&self, step_bytes: u64, mut step: impl FnMut(u64) -> Result<()>) -> u64 {
        let (count, error) = (0..).find_map(|index| Some((index, step(index).err()?))).unwrap();
        assert_eq!(error.errno(), ENOSPC, "{error}");
        let available_bytes = self.volume.space().available_bytes;
        assert!(
            available_bytes < step_bytes + PAGE,
            "refused with {available_bytes} bytes available"
        );
        self.volume.sync().unwrap();
        count
    }

    fn fill_with_one_file(&self, path: &str) -> File {
        let (file, bytes) = (self.volume.create_file(path).unwrap(), pattern(0, MIB));
        self.fill(MIB, |index| file.write_all_at(&bytes, index * MIB));
        file
    }

    /// Removes every file, and expects the space to hold data again.
    fn empty_and_refill(&self) {
        for entry in self.volume.read_dir("/").unwrap() {
            self.volume.remove_file(entry.unwrap().name).unwrap();
        }
        self.volume.wait_idle().unwrap();
        let len = self.fill_with_one_file("refill").len();
        assert!(len + 2 * PAGE > self.empty.available_bytes, "only {len} bytes fit again");
        assert_nothing_leaks(&self.simulator, &self.volume, &self.empty);
    }

    fn assert_survives_a_crash(&self, path: &str, expected: &Content) {
        self.volume.sync().unwrap();
        let rebooted = self.simulator.snapshot().cut_power(0).start(0);
        assert_clean(&rebooted);
        let volume = open_stepped(&rebooted, TINY_MEMORY);
        assert_same_content(
            &read_content(&volume.open_file(path).unwrap()).unwrap(),
            expected,
            path,
        );
    }
}

/// Overwrites `file` several times over in requests of every size, some of them synced.
fn overwrite_at_random(file: &File, model: &mut Content) {
    let mut random = fastrand::Rng::with_seed(0);
    for index in 0..6000 {
        let len_max = [300, 300, 3 * BLOCK, 3 * BLOCK, 3 * BLOCK, PAGE / 2][index % 6];
        let len = random.u64(1..if index % 200 == 0 { 2 * MIB } else { len_max });
        let (offset, bytes) = (random.u64(..=model.len - len), pattern(random.u64(..), len));
        file.write_all_at(&bytes, offset)
            .unwrap_or_else(|error| panic!("overwrite {index}: {error}"));
        model.write(offset, &bytes);
        if random.u8(..8) == 0 {
            file.sync_data().unwrap();
        }
    }
}

#[test]
fn data_fills_85_percent_of_one_gibibyte() {
    let fixture = Fixture::new(&[GIB]);
    let len = fixture.fill_with_one_file("large").len();
    println!("{len} bytes fit, and {} were promised", fixture.empty.available_bytes);
    assert!(len >= GIB / 100 * 85, "only {len} bytes fit");
    assert!(len.abs_diff(fixture.empty.available_bytes) < GIB / 100, "{len} bytes fit");
    assert_nothing_leaks(&fixture.simulator, &fixture.volume, &fixture.empty);
}

/// This reserves the space and writes only samples, since the simulator keeps data in memory.
#[test]
fn reservations_fill_97_percent_of_100_gibibytes() {
    let fixture = Fixture::new(&[100 * GIB]);
    let [file, rest] = ["large", "rest"].map(|path| fixture.volume.create_file(path).unwrap());
    fixture.fill(64 * MIB, |index| file.allocate(index * 64 * MIB, 64 * MIB, RESERVE));
    println!("{} bytes were reserved, and {} promised", file.len(), fixture.empty.available_bytes);
    assert!(file.len() >= 97 * GIB, "only {} bytes fit", file.len());
    assert!(file.len().abs_diff(fixture.empty.available_bytes) < GIB, "{} bytes fit", file.len());
    fixture.fill(BLOCK, |index| rest.allocate(index * BLOCK, BLOCK, RESERVE));
    for offset in (0..97).map(|index| index * GIB + index) {
        file.write_all_at(&pattern(offset, PAGE), offset).unwrap();
    }
    file.sync_all().unwrap();
    drop((file, rest));
    assert_nothing_leaks(&fixture.simulator, &fixture.volume, &fixture.empty);
}

#[test]
fn a_full_volume_can_be_overwritten_truncated_and_emptied() {
    for sizes_bytes in [&[SMALL_DEVICE][..], &[48 * MIB, SMALL_DEVICE]] {
        let fixture = Fixture::new(sizes_bytes);
        let file = fixture.fill_with_one_file("large");
        fixture.fill(1, |_| file.append(b"x").map(drop));
        let mut model = read_content(&file).unwrap();
        overwrite_at_random(&file, &mut model);
        fixture.assert_survives_a_crash("large", &model);

        file.allocate(1000, MIB, Allocate::Punch).unwrap();
        model.zero(1000..1000 + MIB);
        file.set_len(model.len / 2 + 1).unwrap();
        model.set_len(model.len / 2 + 1);
        // No wait: a write that needs freed space must get it.
        fixture.volume.write("second", pattern(1, model.len / 2)).unwrap();
        fixture.assert_survives_a_crash("large", &model);
        drop(file);
        fixture.empty_and_refill();
    }
}

#[test]
fn reserved_ranges_can_be_written_when_the_rest_is_full() {
    let fixture = Fixture::new(&[32 * MIB]);
    let file = fixture.volume.create_file("reserved").unwrap();
    file.allocate(0, 12 * MIB, RESERVE).unwrap();
    drop(file);
    // The reservation must outlast a crash.
    fixture.volume.sync().unwrap();
    let simulator = fixture.simulator.snapshot().cut_power(0).start(0);
    let fixture =
        Fixture { volume: open_stepped(&simulator, 4 * MIB), simulator, empty: fixture.empty };

    let rest = fixture.fill_with_one_file("rest");
    assert!(rest.len() <= fixture.empty.available_bytes - 12 * MIB, "{} bytes fit", rest.len());
    let file =
        fixture.volume.inodes().open(fixture.volume.metadata("reserved").unwrap().id).unwrap();
    let mut model = read_content(&file).unwrap();
    overwrite_at_random(&file, &mut model);
    fixture.assert_survives_a_crash("reserved", &model);
    drop((file, rest));
    fixture.empty_and_refill();
}

#[test]
fn small_files_fill_a_volume() {
    let fixture = Fixture::new(&[32 * MIB]);
    let content = |index: u64| pattern(index, 1 + index * 997 % 12_000);
    let count =
        fixture.fill(12_000, |index| fixture.volume.write(index.to_string(), content(index)));
    assert!(count * 6000 > fixture.empty.available_bytes / 3, "only {count} files fit");
    for index in 0..count {
        assert!(fixture.volume.read(index.to_string()).unwrap() == content(index), "file {index}");
    }
    // Freeing every other file leaves no whole slot, and large writes must use what there is.
    (0..count).step_by(2).for_each(|index| fixture.volume.remove_file(index.to_string()).unwrap());
    let len = fixture.fill_with_one_file("large").len();
    assert!(len > fixture.empty.available_bytes / 4, "only {len} bytes fit in the gaps");
    fixture.empty_and_refill();
}

#[test]
fn sparse_writes_fill_a_volume() {
    let fixture = Fixture::new(&[32 * MIB]);
    let file = fixture.volume.create_file("sparse").unwrap();
    let mut model = Content::default();
    let count = fixture.fill(2 * BLOCK, |index| {
        let (offset, bytes) = (index * (PAGE + 1111), pattern(index, 300));
        let count = file.write_at(&bytes, offset)?;
        model.write(offset, &bytes[..count]);
        Ok(())
    });
    assert!(count * BLOCK > fixture.empty.available_bytes / 3, "only {count} writes fit");
    fixture.assert_survives_a_crash("sparse", &model);
    drop(file);
    fixture.empty_and_refill();
}

#[test]
fn empty_files_fill_a_volume() {
    let fixture = Fixture::new(&[SMALL_DEVICE]);
    let count =
        fixture.fill(BLOCK, |index| fixture.volume.create_file(format!("{index:x<40}")).map(drop));
    let space = fixture.volume.space();
    assert_eq!(space.files, fixture.empty.files + count);
    assert!(
        count >= fixture.empty.available_files / 2,
        "{count} of {} fit",
        fixture.empty.available_files
    );
    assert!(space.available_files < count / 50, "{} more were promised", space.available_files);
    fixture.empty_and_refill();
}

#[test]
fn available_space_follows_writes_and_can_all_be_used() {
    let fixture = Fixture::new(&[64 * MIB]);
    let available_bytes = || fixture.volume.space().available_bytes;
    fixture.volume.write("first", pattern(0, 10 * MIB)).unwrap();
    for _ in ["dirty", "on the device"] {
        let used_bytes = fixture.empty.available_bytes - available_bytes();
        assert!((10 * MIB..11 * MIB).contains(&used_bytes), "{used_bytes} bytes in use");
        fixture.volume.wait_idle().unwrap();
    }
    let (before, file) = (available_bytes(), fixture.volume.create_file("second").unwrap());
    assert_eq!(file.allocate(0, before + MIB, RESERVE).unwrap_err().errno(), ENOSPC);
    assert!(
        file.is_empty() && before - available_bytes() <= BLOCK,
        "a refused reservation left a trace"
    );
    file.write_all_at(&pattern(1, before / 100 * 99), 0).unwrap();
    file.sync_all().unwrap();
}

#[test]
fn a_refused_reservation_takes_nothing() {
    let fixture = Fixture::new(&[64 * MIB]);
    let file = fixture.volume.create_file("file").unwrap();
    file.allocate(0, 40 * MIB, RESERVE).unwrap();
    assert_eq!(file.allocate(30 * MIB, 45 * MIB, RESERVE).unwrap_err().errno(), ENOSPC);
    assert_eq!(file.metadata().allocated_bytes, 40 * MIB);
    file.allocate(MIB, 45 * MIB, RESERVE).unwrap();
}
