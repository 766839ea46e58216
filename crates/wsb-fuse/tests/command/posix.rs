//! Each kind of request is translated: names, listings, times, attributes and sparse data.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File, FileTimes};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, symlink};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{
    AtFlags, CWD, Dir, FallocateFlags, FileType, Mode, OFlags, RenameFlags, SeekFrom, XattrFlags,
};
use rustix::io::Errno;
use rustix::process::Signal;

use crate::harness::{
    KIB, MIB, Scratch, assert_fails, assert_holds, end_daemon, noise, open, wait_until,
};

#[test]
fn every_kind_of_name_survives_a_remount() {
    need!(Root);
    let scratch = Scratch::mounted("defaults");
    let odd = scratch.path("mnt").join(OsStr::from_bytes(&[b"\xff\n", &[b'n'; 253][..]].concat()));
    fs::write(&odd, "odd").unwrap();
    assert_fails(fs::write(scratch.file(&"n".repeat(256)), ""), Errno::NAMETOOLONG);
    fs::hard_link(&odd, scratch.file("link")).unwrap();
    symlink("up/".repeat(1000), scratch.file("symlink")).unwrap();
    let device = rustix::fs::makedev(259, 70_000);
    for (name, kind, number) in [
        ("fifo", FileType::Fifo, 0),
        ("socket", FileType::Socket, 0),
        ("block", FileType::BlockDevice, device),
    ] {
        rustix::fs::mknodat(CWD, scratch.file(name), kind, Mode::RUSR, number).unwrap();
    }
    let inode = odd.metadata().unwrap().ino();

    scratch.remount();
    let status = |name| scratch.file(name).symlink_metadata().unwrap();
    assert_eq!((status("link").ino(), status("link").nlink()), (inode, 2));
    assert_holds(&odd, b"odd");
    assert_eq!(fs::read_link(scratch.file("symlink")).unwrap().as_os_str(), &*"up/".repeat(1000));
    assert!(status("fifo").file_type().is_fifo() && status("socket").file_type().is_socket());
    assert_eq!(status("block").rdev(), device);
}

#[test]
fn rename_honours_its_flags() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let rename = |from, to, flags| {
        rustix::fs::renameat_with(CWD, scratch.file(from), CWD, scratch.file(to), flags)
    };
    fs::write(scratch.file("a"), "file").unwrap();
    fs::create_dir_all(scratch.file("b/inner")).unwrap();
    assert_fails(rename("a", "b", RenameFlags::NOREPLACE), Errno::EXIST);
    rename("a", "b", RenameFlags::EXCHANGE).unwrap();
    rename("b", "c", RenameFlags::NOREPLACE).unwrap();
    scratch.remount();
    assert_holds(&scratch.file("c"), b"file");
    assert!(scratch.file("a/inner").is_dir() && !scratch.file("b").exists());
}

#[test]
fn a_moved_directory_lists_its_new_parent() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let listed_parent = |name| {
        let listing = Dir::new(File::open(scratch.file(name)).unwrap()).unwrap();
        let entries: Vec<_> = listing.map(Result::unwrap).collect();
        entries.iter().find(|entry| entry.file_name() == c"..").unwrap().ino()
    };
    fs::create_dir_all(scratch.file("old/moved")).unwrap();
    assert_eq!(listed_parent("old/moved"), scratch.file("old").metadata().unwrap().ino());
    fs::rename(scratch.file("old/moved"), scratch.file("moved")).unwrap();
    assert_eq!(listed_parent("moved"), scratch.path("mnt").metadata().unwrap().ino());
}

#[test]
fn nameless_files_live_while_they_are_held_and_no_longer() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let free_blocks = || rustix::fs::statvfs(scratch.path("mnt")).unwrap().f_bavail;
    let all_but_a_few = free_blocks() - 256;
    let content = noise(1, 8 * MIB);
    fs::write(scratch.file("file"), &content).unwrap();
    fs::create_dir(scratch.file("directory")).unwrap();
    let hold =
        |name| rustix::fs::open(scratch.file(name), OFlags::PATH | OFlags::CLOEXEC, 0.into());
    let (file, directory) = (hold("file").unwrap(), hold("directory").unwrap());
    fs::remove_file(scratch.file("file")).unwrap();
    fs::remove_dir(scratch.file("directory")).unwrap();
    assert_eq!(rustix::fs::fstat(&directory).unwrap().st_nlink, 0);
    assert_holds(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref(), &content);
    assert!(free_blocks() < all_but_a_few);
    drop((file, directory));
    wait_until("the space of a forgotten file", || free_blocks() > all_but_a_few);

    let orphan = open(&scratch.file("orphan"));
    orphan.write_all_at(&content, 0).unwrap();
    fs::remove_file(scratch.file("orphan")).unwrap();
    orphan.sync_all().unwrap();
    end_daemon(scratch.daemon(), Signal::KILL);
    scratch.succeeds("mount a.img mnt");
    wait_until("the space of an orphan", || free_blocks() > all_but_a_few);
}

#[test]
fn a_temporary_file_can_be_given_a_name() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let mut options = File::options();
    let draft = match options.write(true).custom_flags(libc::O_TMPFILE).open(scratch.path("mnt")) {
        // FUSE has it from Linux 6.1 on.
        Err(_) if rustix::system::uname().release() < c"6.1" => return,
        draft => draft.unwrap(),
    };
    draft.write_all_at(b"draft", 0).unwrap();
    assert_eq!(fs::read_dir(scratch.path("mnt")).unwrap().count(), 0);
    let path = format!("/proc/self/fd/{}", draft.as_raw_fd());
    rustix::fs::linkat(CWD, path, CWD, scratch.file("final"), AtFlags::SYMLINK_FOLLOW).unwrap();
    assert_eq!(draft.metadata().unwrap().nlink(), 1);
    drop(draft);
    scratch.remount();
    assert_holds(&scratch.file("final"), b"draft");
}

#[test]
fn a_listing_shows_each_lasting_entry_once_while_others_change() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let mut unseen: BTreeSet<_> = (0..600).map(|index| format!("{index:_<200}")).collect();
    unseen.iter().for_each(|name| fs::write(scratch.file(name), name).unwrap());
    scratch.remount();
    for entry in fs::read_dir(scratch.path("mnt")).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if !name.starts_with("new") {
            assert!(unseen.remove(&name), "{name} was listed twice");
            let metadata = entry.metadata().unwrap();
            assert_eq!((metadata.len(), metadata.ino()), (200, entry.ino()));
            fs::rename(entry.path(), scratch.file(&format!("new{name}"))).unwrap();
        }
    }
    assert_eq!(unseen.len(), 0);
    assert_eq!(scratch.shell("ls -a mnt").lines().count(), 602);
}

#[test]
fn times_keep_their_nanoseconds_and_follow_use() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let path = scratch.file("file");
    let start = SystemTime::now() - Duration::from_secs(1);
    let old = UNIX_EPOCH - Duration::new(86_400, 123_456_789);
    let age = || open(&path).set_times(FileTimes::new().set_accessed(old).set_modified(old));
    fs::write(&path, noise(1, 2 * MIB + 1)).unwrap();
    age().unwrap();
    let born = path.metadata().unwrap().created().ok();
    // FUSE has birth times from Linux 6.6 on.
    assert!(born > Some(start) || rustix::system::uname().release() < c"6.6");

    scratch.remount();
    let metadata = path.metadata().unwrap();
    assert_eq!((metadata.accessed().unwrap(), metadata.modified().unwrap()), (old, old));
    assert_eq!(metadata.created().ok(), born);
    fs::read(&path).unwrap();
    assert!(path.metadata().unwrap().accessed().unwrap() > start);
    for _ in ["shrinks", "is empty already"] {
        age().unwrap();
        File::create(&path).unwrap();
        assert!(path.metadata().unwrap().modified().unwrap() > start);
    }
}

#[test]
fn extended_attributes_answer_probes_and_refuse_unknown_namespaces() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let path = scratch.file("file");
    fs::write(&path, "").unwrap();
    let set = |name, value: &[u8], flags| rustix::fs::setxattr(&path, name, value, flags);
    let get = |name, room_bytes| rustix::fs::getxattr(&path, name, &mut vec![0; room_bytes][..]);
    assert_fails(set("user.a", b"", XattrFlags::REPLACE), Errno::NODATA);
    set("user.a", &noise(1, 3000), XattrFlags::CREATE).unwrap();
    assert_fails(set("user.a", b"", XattrFlags::CREATE), Errno::EXIST);
    for name in ["system.other", "system.wsb.status", "other.a"] {
        assert_fails(set(name, b"", XattrFlags::empty()), Errno::OPNOTSUPP);
    }
    scratch.remount();
    assert_eq!(rustix::fs::getxattr_query(&path, "user.a"), Ok(3000));
    assert_fails(get("user.a", 2999), Errno::RANGE);
    let mut names = [0; 7];
    assert_eq!(rustix::fs::listxattr(&path, &mut names), Ok(7));
    assert_eq!(&names, b"user.a\0");
    rustix::fs::removexattr(&path, "user.a").unwrap();
    assert_fails(get("user.a", 0), Errno::NODATA);
}

#[test]
fn holes_copies_and_allocation_see_unflushed_data() {
    need!(Fuse);
    const FAR: u64 = 5 << 40;
    let scratch = Scratch::mounted("defaults");
    let (sparse, copy) = (open(&scratch.file("sparse")), open(&scratch.file("copy")));
    let mut model = noise(1, MIB + 321);
    sparse.write_all_at(&model, FAR).unwrap();
    assert_eq!(rustix::fs::seek(&sparse, SeekFrom::Data(0)), Ok(FAR));
    assert_eq!(rustix::fs::seek(&sparse, SeekFrom::Hole(FAR)), Ok(FAR + model.len() as u64));
    assert_fails(rustix::fs::seek(&sparse, SeekFrom::Data(2 * FAR)), Errno::NXIO);
    assert!((2048..4096).contains(&sparse.metadata().unwrap().blocks()));

    let copied = rustix::fs::copy_file_range(&sparse, Some(&mut { FAR }), &copy, None, 2 * MIB);
    assert_eq!(copied, Ok(model.len()));
    let allocate = |flags, offset: usize, length: usize| {
        rustix::fs::fallocate(&copy, flags, offset as u64, length as u64).unwrap();
    };
    allocate(FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 1001, 300 * KIB);
    model[1001..][..300 * KIB].fill(0);
    allocate(FallocateFlags::ZERO_RANGE, MIB - 5, MIB + 5);
    model.resize(2 * MIB, 0);
    model[MIB - 5..].fill(0);
    allocate(FallocateFlags::KEEP_SIZE, 0, 8 * MIB);
    assert!(copy.metadata().unwrap().blocks() * 512 >= 8 << 20);
    assert_holds(&scratch.file("copy"), &model);
    drop((sparse, copy));
    scratch.remount();
    assert_holds(&scratch.file("copy"), &model);
}

#[test]
fn programs_run_and_locks_exclude() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    assert_eq!(scratch.shell("cp /bin/echo mnt; mnt/echo it runs"), "it runs\n");
    let (first, second) = (open(&scratch.file("lock")), open(&scratch.file("lock")));
    first.lock().unwrap();
    assert!(second.try_lock().is_err());
    first.unlock().unwrap();
    second.try_lock().unwrap();
}

/// An NFS file handle: `struct file_handle` with room for its bytes.
#[repr(C)]
struct Handle {
    length: u32,
    kind: i32,
    bytes: [u8; 64],
}

#[test]
fn exported_handles_outlive_the_mount_but_not_the_file() {
    need!(Root);
    let scratch = Scratch::mounted("defaults");
    fs::create_dir_all(scratch.file("outer/inner")).unwrap();
    let mut handle = Handle { length: 64, kind: 0, bytes: [0; 64] };
    let inner = File::open(scratch.file("outer/inner")).unwrap();
    let (fd, flags, mut mount_id) = (inner.as_raw_fd(), libc::AT_EMPTY_PATH, 0);
    // SAFETY: the path ends in a zero, and the handle has the room that it declares.
    let outcome = unsafe {
        libc::name_to_handle_at(fd, c"".as_ptr(), (&raw mut handle).cast(), &mut mount_id, flags)
    };
    assert_eq!(outcome, 0);
    drop(inner);
    let mut resolve = || {
        let root = File::open(scratch.path("mnt")).unwrap();
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the kernel filled in the handle, and a new descriptor has no other owner.
        let directory: File = unsafe {
            match libc::open_by_handle_at(root.as_raw_fd(), (&raw mut handle).cast(), flags) {
                -1 => return Err(std::io::Error::last_os_error()),
                fd => std::os::fd::FromRawFd::from_raw_fd(fd),
            }
        };
        fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd()))
    };
    scratch.remount();
    assert_eq!(resolve().unwrap(), scratch.file("outer/inner"));
    fs::remove_dir(scratch.file("outer/inner")).unwrap();
    scratch.remount();
    assert_fails(resolve(), Errno::STALE);
}
