//! Growing a mounted volume, and a volume with a fast device.

use std::fs;

use crate::harness::{LoopDevice, MIB, Scratch, assert_holds, noise, wait_until};

#[test]
fn add_grows_a_mounted_volume() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("mount --create 16M a.img mnt");
    scratch.succeeds("format --size 64M b.img");
    scratch.shell("truncate -s 1M tiny.img; truncate -s 16M mnt/inner.img");
    for (device, cause) in [
        ("missing.img", "No such file"),
        ("tiny.img", "too small"),
        ("b.img", "--force"),
        ("--force a.img", "in use"),
        ("mnt/inner.img", "of the volume itself"),
    ] {
        scratch.refuses(&format!("add {device} mnt"), 1, cause);
    }
    scratch.succeeds("add --force b.img mnt");
    let content = noise(1, 40 * MIB);
    fs::write(scratch.file("large"), &content).unwrap();
    scratch.succeeds("umount mnt");

    scratch.refuses("mount a.img mnt", 1, "a device is missing");
    scratch.succeeds("check a.img b.img");
    scratch.succeeds("mount -o ro b.img a.img mnt");
    assert_holds(&scratch.file("large"), &content);
    scratch.refuses("add tiny.img mnt", 1, "read-only");
    scratch.succeeds("umount mnt");
}

#[test]
fn a_loop_device_over_a_file_of_the_volume_is_refused() {
    need!(Root);
    let scratch = Scratch::mounted("");
    let device = scratch.shell("truncate -s 16M mnt/inner.img; losetup -f --show mnt/inner.img");
    let device = LoopDevice(device.trim().into());
    scratch.refuses(&format!("add {} mnt", device.0), 1, "of the volume itself");
    drop(device);
    wait_until("the detaching", || scratch.shell("losetup -j mnt/inner.img").is_empty());
}

#[test]
fn small_synced_writes_go_to_the_fast_device() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("format --size 64M big.img --fast fast.img");
    scratch.succeeds("mount big.img fast.img mnt");
    scratch.shell("dd if=/dev/urandom of=mnt/journal bs=100 count=200 oflag=sync");
    let devices = &scratch.stats()["devices"];
    assert!(devices[0]["name"].as_str().unwrap().ends_with("fast.img"));
    assert!(devices[0]["writes"].as_u64() >= Some(200) && devices[1]["writes"].as_u64() < Some(20));
    scratch.succeeds("umount mnt");
}
