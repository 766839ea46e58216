//! Volumes of several devices: sharing the load, a fast device, and adding a device.

use wsb_core::Step::*;
use wsb_core::simulator::{Fault, Simulator};
use wsb_core::{FormatOptions, OpenOptions, Volume};

use crate::harness::explore::Explorer;
use crate::harness::workload::Operation::*;
use crate::harness::*;

const MEMORY: u64 = 32 * MIB;

/// The bytes that `work` writes to each device.
fn written_by(volume: &Volume, work: impl FnOnce()) -> Vec<u64> {
    let before = volume.stats().devices;
    work();
    let after = volume.stats().devices;
    after
        .iter()
        .zip(before)
        .map(|(after, before)| after.written_bytes - before.written_bytes)
        .collect()
}

#[test]
fn idle_devices_fill_in_proportion_to_their_size() {
    let volume = open_stepped(&formatted(&[64 * MIB, 256 * MIB], 0), MEMORY);
    let write = |number: u64| {
        volume.write(number.to_string(), vec![0; MIB as usize]).unwrap();
        volume.step(Reap).unwrap();
    };
    let written = written_by(&volume, || (0..100).for_each(write));
    assert!((17 * MIB..24 * MIB).contains(&written[0]), "{written:?}");
}

#[test]
fn background_flushing_leaves_no_queue_once_a_caller_has_waited_and_still_gets_done() {
    let read = |volume: &Volume| drop(volume.read("cold").unwrap());
    let fsync = |volume: &Volume| {
        OpenOptions::new().read(true).open(volume, "cold").unwrap().sync_all().unwrap()
    };
    let callers: [&dyn Fn(&Volume); 3] = [&|_| {}, &read, &fsync];
    for (caller, queued_bytes) in callers.into_iter().zip([8 * BLOCK, 0, 0]) {
        let simulator = formatted(&[SMALL_DEVICE], 0);
        let volume = open_stepped(&simulator, MEMORY);
        volume.write("cold", pattern(0, BLOCK)).and_then(|()| volume.close()).unwrap();
        let volume = open_stepped(&simulator, MEMORY);
        volume.write("dirty", pattern(1, 8 * BLOCK)).unwrap();
        caller(&volume);
        let written = written_by(&volume, || volume.step(Fill).unwrap());
        assert_eq!(volume.stats().devices[0].in_flight_bytes, queued_bytes);
        assert_eq!(written[0], 8 * BLOCK - queued_bytes);
    }
}

#[test]
fn the_fast_device_takes_the_log_and_small_blocks_and_the_others_take_pages() {
    let simulator = formatted_with_fast(&[SMALL_DEVICE, 64 * MIB, 64 * MIB], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let file = OpenOptions::new().write(true).create(true).open(&volume, "file").unwrap();
    let small = written_by(&volume, || {
        for turn in 0..20 {
            file.write_all_at(&pattern(turn, 5000), turn * PAGE).unwrap();
            file.sync_all().unwrap();
        }
        volume.step(Merge).unwrap();
        volume.sync().unwrap();
    });
    assert!(small[0] > 40 * BLOCK && small[1..] == [0, 0], "{small:?}");
    let large = written_by(&volume, || {
        file.write_all_at(&pattern(0, 8 * MIB + 2 * BLOCK), PAGE - BLOCK).unwrap();
        file.sync_all().unwrap();
    });
    assert!(large[0] < PAGE && large[1] + large[2] == 8 * MIB && large[1].min(large[2]) >= 3 * MIB);
}

#[test]
fn a_full_fast_device_overflows_and_is_drained_by_a_later_mount() {
    let simulator = formatted_with_fast(&[SMALL_DEVICE, 128 * MIB], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let (empty, room) = (volume.space(), volume.stats().devices[0].free_bytes);
    let content = |number: u64| pattern(number, 4 * BLOCK);
    for number in 0..1500 {
        volume.write(number.to_string(), content(number)).unwrap();
        if number % 50 == 0 {
            volume.sync().unwrap();
        }
    }
    volume.close().unwrap();
    assert!(volume.stats().devices[0].free_bytes < room / 4);

    let volume = open_stepped(&simulator, MEMORY);
    migrate_fully(&volume);
    let free_bytes = volume.stats().devices[0].free_bytes;
    assert!((room * 2 / 5..room * 3 / 4).contains(&free_bytes), "{free_bytes} of {room}");
    (0..1500)
        .for_each(|number| assert!(volume.read(number.to_string()).unwrap() == content(number)));
    assert_nothing_leaks(&simulator, &volume, &empty);
}

#[test]
fn files_that_pass_through_the_fast_device_leave_nothing_in_the_catalog() {
    let simulator = formatted_with_fast(&[64 * MIB; 2], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let empty = volume.space();
    // Files share a hint with 63 neighbours, so only one in 64 needs data.
    for number in 0..64 * 400 {
        volume.write("spool", pattern(number, 2 * BLOCK * u64::from(number % 64 == 0))).unwrap();
        if number % 64 == 0 {
            volume.sync().unwrap();
        }
        volume.remove_file("spool").unwrap();
    }
    migrate_fully(&volume);
    volume.wait_idle().unwrap();
    assert_eq!(volume.space(), empty);
}

#[test]
fn the_fast_device_counts_as_space() {
    let simulator = formatted_with_fast(&[SMALL_DEVICE; 2], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let empty = volume.space();
    for _ in 0..2 {
        volume.write("all", vec![0; (empty.available_bytes - PAGE) as usize]).unwrap();
        volume.sync().unwrap();
        migrate_fully(&volume);
    }
    assert_nothing_leaks(&simulator, &volume, &empty);
}

#[test]
fn a_fast_device_alone_is_refused() {
    let options = FormatOptions { first_is_fast: true, ..FormatOptions::default() };
    let refusal = Volume::format_on(Simulator::new(&[SMALL_DEVICE], 0).devices(), &options);
    assert!(refusal.unwrap_err().to_string().contains("at least one other device"));
}

#[test]
fn crashes_while_the_fast_device_is_drained() {
    let mut explorer = Explorer::on(formatted_with_fast(&[SMALL_DEVICE; 3], 0), 1, 0);
    #[rustfmt::skip]
    let stats = explorer.explore(&[
        Open(0, "a"), Open(1, "b"), Append(0, PAGE + 9000), Append(1, 3 * BLOCK), Sync, Write(0, 100, 5000),
        Fsync(0), Background(Merge), Sync, Background(Urge), Background(Migrate), Append(1, 100), Fsync(1),
        Background(Migrate), Background(Migrate), Background(Discard), Write(0, 0, 2 * BLOCK), Sync,
    ]);
    assert!(stats.migrated_bytes >= 5 * BLOCK);
}

fn add(simulator: &Simulator, volume: &Volume, device: usize) -> wsb_core::Result<()> {
    volume.add_device_on(simulator.devices().remove(device), false)
}

/// Opens the volume on some of the devices.
fn open_with(simulator: &Simulator, chosen: &[usize]) -> wsb_core::Result<Volume> {
    let devices = chosen.iter().map(|device| simulator.devices().remove(*device)).collect();
    Volume::open_stepped(devices, &with_memory(MEMORY))
}

#[test]
fn an_added_device_gives_its_space_at_once_and_is_needed_from_then_on() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let content = pattern(0, 40 * MIB);
    assert_eq!(volume.write("file", &content).unwrap_err().errno(), libc::ENOSPC);
    volume.remove_file("file").unwrap();
    volume.wait_idle().unwrap();
    simulator.plug_in(64 * MIB);
    add(&simulator, &volume, 1).unwrap();
    let empty = volume.space();
    volume.write("file", &content).unwrap();
    volume.sync().unwrap();

    let rebooted = simulator.snapshot().cut_power(0).start(0);
    assert_eq!(open_with(&rebooted, &[0]).err().unwrap().errno(), libc::ENODEV);
    assert!(open_with(&rebooted, &[1, 0]).unwrap().read("file").unwrap() == content);
    assert_nothing_leaks(&simulator, &volume, &empty);
}

#[test]
fn a_crash_in_adding_leaves_a_volume_that_opens_with_the_device_or_without() {
    let simulator = formatted(&[SMALL_DEVICE; 2], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let content = pattern(0, MIB + 100);
    volume.write("before", &content).and_then(|()| volume.sync()).unwrap();
    simulator.plug_in(SMALL_DEVICE);
    simulator.record(1);
    add(&simulator, &volume, 2).unwrap();
    let added_at = simulator.clock();
    volume.write("after", pattern(1, 4 * MIB)).and_then(|()| volume.wait_idle()).unwrap();

    let mut outcomes = std::collections::BTreeSet::new();
    for (point, seed) in
        simulator.take_recorded().iter().flat_map(|it| (0..8).map(move |seed| (it, seed)))
    {
        let _context = Context(|| format!("the crash at clock {}, seed {seed}", point.clock()));
        let opens = [&[0, 1][..], &[0, 1, 2]].map(|chosen| {
            let rebooted = point.cut_power(seed).start(0);
            let Ok(volume) = open_with(&rebooted, chosen) else { return false };
            assert!(volume.read("before").unwrap() == content);
            volume.close().unwrap();
            let devices = rebooted.devices()[..chosen.len()].to_vec();
            assert!(Volume::check_on(devices).unwrap().is_clean());
            // The choice is final.
            let other = if chosen.len() == 2 { &[0, 1, 2][..] } else { &[0, 1] };
            assert!(open_with(&rebooted, other).is_err());
            true
        });
        assert!(opens != [false; 2] && (point.clock() <= added_at || opens == [false, true]));
        outcomes.insert(opens);
    }
    assert_eq!(outcomes.len(), 3);
}

#[test]
fn a_device_that_fails_or_is_refused_leaves_the_volume_as_it_was() {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let volume = open_stepped(&simulator, MEMORY);
    let before = volume.space();
    [MIB, SMALL_DEVICE, SMALL_DEVICE]
        .into_iter()
        .for_each(|size_bytes| simulator.plug_in(size_bytes));
    let refusal = |device| add(&simulator, &volume, device).unwrap_err().to_string();
    assert!(refusal(0).contains("already holds a WSBuffer volume"));
    assert!(refusal(1).contains("too small"));
    // The last write fails, so the device has a superblock of the next generation.
    simulator.inject(Fault::WriteError, 3);
    assert!(refusal(2).starts_with("simulated-2"));
    assert_eq!(volume.space(), before);

    volume.write("file", b"kept").and_then(|()| volume.sync()).unwrap();
    let rebooted = || simulator.snapshot().cut_power(0).start(0);
    let complaint = |chosen: &[usize]| open_with(&rebooted(), chosen).err().unwrap().to_string();
    assert!(complaint(&[0, 2]).contains("adding it was interrupted"));
    assert_eq!(open_with(&rebooted(), &[0]).unwrap().read("file").unwrap(), b"kept");
    add(&simulator, &volume, 3).unwrap();
    assert!(complaint(&[0, 2]).contains("stale"));
}

#[test]
fn devices_are_added_while_threads_write() {
    let mut explorer = Explorer::new(&[SMALL_DEVICE], 0);
    let simulator = explorer.simulator.clone();
    let volume = open_racing(&simulator);
    let mut driver = explorer.drivers(&volume).remove(0);
    let workload = workload::random_workload(workload::Reach::Pages, 300, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| driver.run(&workload).and_then(|()| driver.verify()).unwrap());
        for device in 1..32 {
            simulator.plug_in(SMALL_DEVICE);
            add(&simulator, &volume, device).unwrap();
        }
    });
    volume.close().unwrap();
    explorer.judge_points(&[simulator.snapshot()], &[&driver.history]);
    let volume = open_stepped(&simulator, MEMORY);
    simulator.plug_in(SMALL_DEVICE);
    assert!(add(&simulator, &volume, 32).unwrap_err().to_string().contains("at most 32"));
}
