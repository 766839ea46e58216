//! What is written through a mount is there after a remount, on each kind of device.

use std::fs;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::harness::{KERNELS, LoopDevice, MIB, Scratch, assert_fails, assert_holds, noise, open};

/// Writes small files and three times `--memory` of unaligned pieces, then mounts `again`.
fn round_trip(scratch: &Scratch, first: &str, again: &str) {
    scratch.succeeds(&format!("mount --memory 16M {first} mnt"));
    let small = |index: usize| scratch.file(&format!("{}/{index}", index % 7));
    let small_content = |index: usize| noise(index as u64, index * index % 20_000);
    for index in 0..300 {
        fs::create_dir_all(small(index).parent().unwrap()).unwrap();
        fs::write(small(index), small_content(index)).unwrap();
    }
    let mut model = noise(0, 24 * MIB);
    fs::write(scratch.file("large"), &model).unwrap();
    let file = open(&scratch.file("large"));
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..200 {
        let piece = noise(round, random.usize(700..if round % 12 == 0 { 3_000_000 } else { 9000 }));
        let offset = random.usize(..model.len() - piece.len());
        file.write_all_at(&piece, offset as u64).unwrap();
        model[offset..][..piece.len()].copy_from_slice(&piece);
    }
    drop(file);
    assert_holds(&scratch.file("large"), &model);
    scratch.succeeds("umount mnt");

    assert!(scratch.succeeds(&format!("check {again}")).contains("clean: 301 files"));
    scratch.succeeds(&format!("mount {again} mnt"));
    assert_holds(&scratch.file("large"), &model);
    (0..300).for_each(|index| assert_holds(&small(index), &small_content(index)));
    scratch.succeeds("umount mnt");
}

#[test]
fn on_an_image_with_each_kernel_and_back_end() {
    need!(Fuse);
    for options in KERNELS.into_iter().chain(["no_io_uring"]) {
        round_trip(&Scratch::formatted(), &format!("-o {options} a.img"), "a.img");
    }
}

#[test]
fn on_block_devices_of_both_sector_sizes() {
    need!(Root);
    for sector_bytes in [512, 4096] {
        let scratch = Scratch::new();
        let device = LoopDevice::new(&scratch, sector_bytes);
        scratch.succeeds(&format!("format {}", device.0));
        round_trip(&scratch, &device.0, &device.0);
    }
}

#[test]
fn on_two_devices_named_in_either_order() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("format --size 128M a.img b.img");
    round_trip(&scratch, "b.img a.img", "a.img b.img");
}

#[test]
fn create_makes_what_is_missing_and_never_formats_again() {
    need!(Fuse);
    let scratch = Scratch::new();
    fs::remove_dir(scratch.path("mnt")).unwrap();
    scratch.succeeds("mount --create 64M a.img mnt/");
    fs::write(scratch.file("kept"), "kept").unwrap();
    scratch.succeeds("umount mnt/");
    scratch.succeeds("mount --create 1G a.img mnt");
    assert_holds(&scratch.file("kept"), b"kept");
    assert_eq!(scratch.path("a.img").metadata().unwrap().len(), 64 << 20);
}

#[test]
fn a_read_only_mount_changes_no_byte() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("mount --create 32M a.img mnt");
    fs::write(scratch.file("kept"), "kept").unwrap();
    scratch.succeeds("umount mnt");
    let before = fs::read(scratch.path("a.img")).unwrap();
    scratch.succeeds("mount -o ro a.img mnt");
    assert_holds(&scratch.file("kept"), b"kept");
    assert_fails(fs::write(scratch.file("new"), ""), Errno::ROFS);
    scratch.succeeds("umount mnt");
    assert_holds(&scratch.path("a.img"), &before);
}

#[test]
fn stats_count_what_was_written() {
    need!(Fuse);
    let scratch = Scratch::formatted();
    scratch.succeeds("mount --memory 64M -o kernel=5.15,no_io_uring a.img mnt");
    let file = open(&scratch.file("file"));
    file.write_all_at(&noise(1, 8 * MIB + 100), 0).unwrap();
    file.sync_all().unwrap();
    let stats = scratch.stats();
    let count = |name: &str| stats[name].as_u64().unwrap() as usize;
    assert_eq!(count("direct_bytes") + count("scrap_bytes"), 8 * MIB + 100);
    assert_eq!(count("memory_limit_bytes"), 64 * MIB);
    assert_eq!(count("durable_within_ms"), 1000);
    assert_eq!(stats["direct_handles"], false);
    assert_eq!(stats["backend"], "pread/pwrite");
    assert!(stats["write_amplification"].as_f64().unwrap() >= 1.0);
    assert!(stats["devices"][0]["written_bytes"].as_u64().unwrap() >= 8 << 20);
    assert!(scratch.succeeds("stats mnt/file").contains("limit 64.00 MiB"));
}

#[test]
fn a_full_volume_refuses_writes_and_can_be_emptied_and_refilled() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("mount --create 64M a.img mnt");
    let promised = rustix::fs::statvfs(scratch.path("mnt")).unwrap();
    let promised_bytes = promised.f_bavail * promised.f_frsize;
    for round in 0..3 {
        let content = noise(round, 64 * MIB);
        assert_fails(fs::write(scratch.file("filler"), &content), Errno::NOSPC);
        let length = scratch.file("filler").metadata().unwrap().len();
        assert!(length.abs_diff(promised_bytes) < promised_bytes / 10, "{length} in round {round}");
        open(&scratch.file("filler")).sync_all().unwrap();
        assert_holds(&scratch.file("filler"), &content[..length as usize]);
        fs::remove_file(scratch.file("filler")).unwrap();
    }
    scratch.remount();
}
