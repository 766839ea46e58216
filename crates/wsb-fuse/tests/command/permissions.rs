//! Other users get the access, and lose the set-id bits, that they would on XFS.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, chown};
use std::path::Path;

use rustix::fs::{FallocateFlags, XattrFlags};
use rustix::io::Errno;

use crate::harness::{KERNELS, NOBODY, Scratch, as_nobody, assert_fails, open, set_mode};

const TEAM: u32 = 54_321;

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

fn make_file(path: &Path, uid: u32, mode: u32) {
    fs::write(path, "content").unwrap();
    chown(path, Some(uid), Some(TEAM)).unwrap();
    set_mode(path, mode);
}

/// Sets an ACL that gives the owner everything, `nobody` these rights and the rest none.
fn set_acl(path: &Path, attribute: &str, rights: u16) {
    let entries =
        [(0x01u16, 7, !0), (0x02, rights, NOBODY), (0x04, 0, !0), (0x10, 7, !0), (0x20, 0, !0)];
    let mut value = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        value.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    rustix::fs::setxattr(path, attribute, &value, XattrFlags::empty()).unwrap();
}

#[test]
fn others_enter_only_with_allow_other_and_then_obey_modes() {
    need!(Root);
    let private = Scratch::mounted("defaults");
    as_nobody(&[], || assert_fails(fs::read_dir(private.path("mnt")), Errno::ACCESS));

    let scratch = Scratch::mounted("allow_other");
    let path = scratch.file("team");
    make_file(&path, 0, 0o640);
    set_mode(&scratch.path("mnt"), 0o1777);
    as_nobody(&[], || assert_fails(fs::read(&path), Errno::ACCESS));
    as_nobody(&[TEAM], || {
        assert_eq!(fs::read(&path).unwrap(), b"content");
        assert_fails(fs::write(&path, ""), Errno::ACCESS);
        assert_fails(fs::remove_file(&path), Errno::PERM);
        fs::write(scratch.file("own"), "").unwrap();
    });
    assert_eq!(scratch.file("own").metadata().unwrap().uid(), NOBODY);
}

#[test]
fn a_default_acl_is_inherited_in_place_of_the_umask() {
    need!(Root);
    let scratch = Scratch::mounted("allow_other");
    scratch.shell("umask 027; touch mnt/plain; mkdir -m 755 mnt/shared");
    set_acl(&scratch.file("shared"), "system.posix_acl_default", 4);
    scratch.shell("umask 077; touch mnt/shared/file");
    let path = scratch.file("shared/file");
    assert_eq!((mode(&scratch.file("plain")), mode(&path)), (0o640, 0o660));
    as_nobody(&[], || {
        File::open(&path).unwrap();
        assert_fails(fs::write(&path, ""), Errno::ACCESS);
    });
    set_mode(&path, 0o600);
    as_nobody(&[], || assert_fails(File::open(&path), Errno::ACCESS));
}

#[test]
fn changing_a_file_costs_its_set_id_bits_and_capabilities() {
    need!(Root);
    let changes: [fn(&Path); 5] = [
        |path| open(path).write_all_at(b"x", 0).unwrap(),
        |path| open(path).set_len(1).unwrap(),
        |path| _ = File::create(path).unwrap(),
        |path| rustix::fs::fallocate(open(path), FallocateFlags::empty(), 0, 100).unwrap(),
        |path| {
            let (from, to) = (Some(&mut 0), Some(&mut 4));
            rustix::fs::copy_file_range(open(path), from, open(path), to, 1).unwrap();
        },
    ];
    // Version 2 of the attribute, permitting CAP_NET_RAW.
    let capabilities = [0x0200_0000u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes).concat();
    for kernel in KERNELS {
        let scratch = Scratch::mounted(&format!("allow_other,{kernel}"));
        let path = scratch.file("program");
        for (index, change) in changes.into_iter().enumerate() {
            println!("change {index} with -o {kernel}");
            for (groups, before, after) in
                [(&[TEAM][..], 0o6777, 0o777), (&[TEAM], 0o6766, 0o2766), (&[], 0o2766, 0o766)]
            {
                make_file(&path, 0, before);
                change(&path);
                assert_eq!(mode(&path), before, "root keeps the bits");
                as_nobody(groups, || change(&path));
                assert_eq!(mode(&path), after);
            }
            let name = "security.capability";
            let held = open(&path);
            held.write_all_at(b"content", 0).unwrap();
            rustix::fs::setxattr(&path, name, &capabilities, XattrFlags::empty()).unwrap();
            as_nobody(&[], || change(&path));
            assert_fails(rustix::fs::getxattr(&path, name, &mut [0; 64]), Errno::NODATA);
        }
    }
}

#[test]
fn set_gid_needs_membership_of_the_group() {
    need!(Root);
    let scratch = Scratch::mounted("allow_other");
    chown(scratch.path("mnt"), None, Some(TEAM)).unwrap();
    set_mode(&scratch.path("mnt"), 0o2777);
    for (groups, kept) in [(&[TEAM][..], 0o2000), (&[], 0)] {
        let path = scratch.file(&format!("made-{kept}"));
        as_nobody(groups, || {
            File::options().write(true).create_new(true).mode(0o2710).open(&path).unwrap();
        });
        assert_eq!((mode(&path) & 0o2000, path.metadata().unwrap().gid()), (kept, TEAM));

        make_file(&path, NOBODY, 0o2700);
        as_nobody(groups, || set_acl(&path, "system.posix_acl_access", 4));
        assert_eq!(mode(&path), kept | 0o770);

        make_file(&path, NOBODY, 0o6700);
        as_nobody(groups, || chown(&path, None, Some(NOBODY)).unwrap());
        assert_eq!(mode(&path), kept | 0o700);
    }
}

#[test]
fn an_empty_chown_drops_set_id_bits_only_for_the_owner() {
    need!(Root);
    let scratch = Scratch::mounted("allow_other");
    let path = scratch.file("program");
    for (owner, after) in [(0, 0o4755), (NOBODY, 0o755)] {
        make_file(&path, owner, 0o4755);
        as_nobody(&[], || _ = chown(&path, None, None));
        assert_eq!(mode(&path), after);
    }
}

#[test]
fn trusted_attributes_are_listed_only_to_root() {
    need!(Root);
    let scratch = Scratch::mounted("allow_other");
    let path = scratch.file("file");
    make_file(&path, NOBODY, 0o644);
    for name in ["trusted.a", "user.b"] {
        rustix::fs::setxattr(&path, name, b"", XattrFlags::empty()).unwrap();
    }
    let listed_bytes = || rustix::fs::listxattr(&path, &mut [0; 64]).unwrap();
    assert_eq!(listed_bytes(), "trusted.a\0user.b\0".len());
    as_nobody(&[], || assert_eq!(listed_bytes(), "user.b\0".len()));
}
