//! Growing a mounted volume, and a volume with a fast device.

use std::fs;

use crate::harness::{MIB, Scratch, assert_holds, noise};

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
