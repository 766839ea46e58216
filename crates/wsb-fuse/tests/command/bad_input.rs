//! Bad input gets a message that names the cause, and changes nothing.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::harness::{KIB, LoopDevice, MIB, Scratch, assert_holds, noise, open};

#[test]
fn sizes_are_binary_however_they_are_typed() {
    let scratch = Scratch::new();
    for size in ["64M", "64m", "64MB", "64MiB", "0.0625G", "65536k", "67108864"] {
        scratch.succeeds(&format!("format --size {size} {size}.img"));
        assert_eq!(scratch.path(&format!("{size}.img")).metadata().unwrap().len(), 64 << 20);
    }
    for size in ["big", "4X", "1..5G", "99999999999T"] {
        scratch.refuses(&format!("format --size {size} bad.img"), 2, "such as 512M");
    }
    for size in ["0", "1M"] {
        scratch.refuses(&format!("format --size {size} bad.img"), 1, "16 MiB");
    }
    assert!(!scratch.path("bad.img").exists());
}

#[test]
fn format_overwrites_only_when_forced() {
    let scratch = Scratch::new();
    scratch.succeeds("format --size 16M volume.img");
    let mut xfs = vec![0; 16 * MIB];
    xfs[..4].copy_from_slice(b"XFSB");
    fs::write(scratch.path("xfs.img"), xfs).unwrap();
    for image in ["volume.img", "xfs.img"] {
        let before = fs::read(scratch.path(image)).unwrap();
        scratch.refuses(&format!("format {image}"), 1, "force");
        scratch.refuses(&format!("format --size 16M new.img {image}"), 1, "force");
        assert_holds(&scratch.path(image), &before);
        assert!(!scratch.path("new.img").exists());
        scratch.succeeds(&format!("format --force {image}"));
        scratch.succeeds(&format!("check {image}"));
    }
    scratch.refuses("format missing.img", 1, "missing.img");
    scratch.refuses("format --force volume.img ./volume.img", 1, "volume.img");
}

#[test]
fn a_device_in_use_is_refused_even_when_forced() {
    need!(Root);
    let scratch = Scratch::formatted();
    let device = LoopDevice::new(&scratch, 512);
    scratch.succeeds(&format!("format {}", device.0));
    fs::create_dir(scratch.path("other")).unwrap();
    for name in ["a.img", &device.0] {
        scratch.succeeds(&format!("mount {name} mnt"));
        fs::write(scratch.file("kept"), "kept").unwrap();
        scratch.refuses(&format!("format --force {name}"), 1, "in use");
        scratch.refuses(&format!("mount {name} other"), 1, "in use");
        scratch.refuses(&format!("check {name}"), 8, "in use");
        scratch.succeeds("umount mnt");
        assert!(scratch.succeeds(&format!("check {name}")).contains("clean: 1 files"));
    }
}

#[test]
fn missing_foreign_truncated_and_garbage_devices_are_named() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("format --size 32M a.img b.img");
    scratch.succeeds("format --size 32M foreign.img");
    scratch.succeeds("format --size 32M short.img");
    open(&scratch.path("short.img")).set_len(20 << 20).unwrap();
    let garbage = noise(1, 32 * MIB);
    fs::write(scratch.path("garbage.img"), &garbage).unwrap();
    fs::write(scratch.path("empty.img"), "").unwrap();
    for (devices, cause) in [
        ("absent.img", "absent.img"),
        ("a.img", "missing"),
        ("a.img foreign.img", "foreign.img"),
        ("short.img", "short.img"),
        ("garbage.img", "garbage.img"),
        ("empty.img", "empty.img"),
        ("/dev/null", "/dev/null"),
    ] {
        scratch.refuses(&format!("mount {devices} mnt"), 1, cause);
        assert_eq!(scratch.mount_entry(), None);
    }
    scratch.refuses("mount --create 32M garbage.img new/mnt", 1, "garbage.img");
    scratch.refuses("check garbage.img", 8, "garbage.img");
    assert_holds(&scratch.path("garbage.img"), &garbage);
    assert!(!scratch.path("new").exists());
}

#[test]
fn bad_mount_arguments_leave_nothing_behind() {
    need!(Fuse);
    let scratch = Scratch::formatted();
    scratch.refuses("mount a.img", 2, "required");
    scratch.refuses("mount a.img nowhere", 1, "nowhere");
    scratch.refuses("mount a.img a.img", 1, "not a directory");
    scratch.refuses("mount mnt a.img", 1, "devices first");
    scratch.refuses("mount -o ro,fast a.img mnt", 1, "unknown mount option 'fast'");
    scratch.refuses("mount -o kernel=4.19 a.img mnt", 1, "5.15");
    scratch.refuses("mount --create 64M a.img new.img new", 1, "never formats");
    scratch.refuses("mount --create 1M new.img new/mnt", 1, "16 MiB");
    scratch.refuses("mount --create 64M --memory 1M new.img new/mnt", 1, "memory");
    assert!(!scratch.path("new.img").exists() && !scratch.path("new").exists());
    scratch.refuses("umount mnt", 1, "not a WSBuffer mount");
    scratch.refuses("stats mnt", 1, "not a WSBuffer mount");

    scratch.succeeds("mount a.img mnt");
    scratch.refuses("mount --create 64M new.img mnt", 1, "already mounted");
    fs::create_dir(scratch.file("inner")).unwrap();
    scratch.refuses("umount mnt/inner", 1, "not its mount point");
}

#[test]
fn a_missing_or_forbidden_fuse_device_is_explained() {
    need!(Root);
    let scratch = Scratch::new();
    let messages = scratch.shell_without_devices(
        r#"if "$WSB" mount --create 64M a.img new; then exit 1; fi
        mknod -m 600 /dev/fuse c 10 229
        cp "$WSB" wsb-fuse
        chown nobody .
        if setpriv --reuid 65534 ./wsb-fuse mount --create 64M a.img new; then exit 1; fi"#,
    );
    assert!(messages.contains("modprobe fuse"), "{messages}");
    assert!(messages.contains("/dev/fuse: Permission denied"), "{messages}");
    assert!(!scratch.path("a.img").exists() && !scratch.path("new").exists());
}

#[test]
fn damage_is_reported_as_fsck_does_and_spares_other_files() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("mount --create 64M a.img mnt");
    let (hurt, spared) = (noise(1, MIB), noise(2, MIB));
    fs::write(scratch.file("hurt"), &hurt).unwrap();
    fs::write(scratch.file("spared"), &spared).unwrap();
    scratch.succeeds("umount mnt");
    let image = fs::read(scratch.path("a.img")).unwrap();
    let block = image.chunks(4 * KIB).position(|block| block == &hurt[..4 * KIB]).unwrap();
    open(&scratch.path("a.img")).write_all_at(&[0], (block * 4 * KIB) as u64).unwrap();

    let report = scratch.exits("check a.img", 4);
    assert!(report.contains("hurt") && !report.contains("spared"), "{report}");
    assert!(scratch.exits("salvage a.img out", 4).contains("hurt"));
    assert_holds(&scratch.path("out/spared"), &spared);
    scratch.refuses("check absent.img", 8, "absent.img");
    scratch.refuses("check", 16, "DEVICE");
    scratch.succeeds("mount a.img mnt");
    crate::harness::assert_fails(fs::read(scratch.file("hurt")), rustix::io::Errno::IO);
    assert_holds(&scratch.file("spared"), &spared);
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("format --size 16M a.img");
    let mut image = fs::read(scratch.path("a.img")).unwrap();
    // In each superblock the version follows the magic.
    let superblocks = image.chunks_mut(4 * KIB).filter(|block| block.starts_with(b"WSBuffer"));
    superblocks.for_each(|block| block[8] = 99);
    fs::write(scratch.path("a.img"), &image).unwrap();
    scratch.refuses("mount a.img mnt", 1, "format version 99");
    scratch.refuses("check a.img", 8, "format version 99");
    scratch.refuses("format a.img", 1, "force");
    assert_holds(&scratch.path("a.img"), &image);
}

#[test]
fn salvage_copies_out_of_a_volume_that_will_not_mount() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("mount --create 64M a.img mnt");
    fs::write(scratch.file("file"), noise(1, MIB + 1)).unwrap();
    scratch.succeeds("umount mnt");
    assert!(scratch.succeeds("salvage a.img whole").contains("copied 1 files"));
    scratch.refuses("salvage a.img whole", 1, "not empty");

    open(&scratch.path("a.img")).set_len(60 << 20).unwrap();
    scratch.refuses("mount a.img mnt", 1, "a.img");
    scratch.refuses("salvage a.img rest", 4, "a.img");
    assert_holds(&scratch.path("rest/file"), &noise(1, MIB + 1));
}
