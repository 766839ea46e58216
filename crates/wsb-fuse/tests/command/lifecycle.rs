//! The ways in which a mount begins and ends.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, Signal};

use crate::harness::{
    MIB, Scratch, assert_fails, assert_holds, end_daemon, noise, open, wait_until,
};

#[test]
fn signals_unmount_and_keep_unsynced_data() {
    need!(Fuse);
    let scratch = Scratch::formatted();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let content = noise(signal.as_raw() as u64, MIB + 5);
        let daemon = scratch.start_daemon("a.img");
        fs::write(scratch.file("unsynced"), &content).unwrap();
        end_daemon(scratch.daemon(), signal);
        let output = daemon.wait_with_output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(scratch.mount_entry(), None);
        scratch.succeeds("mount a.img mnt");
        assert_holds(&scratch.file("unsynced"), &content);
        scratch.succeeds("umount mnt");
    }
}

#[test]
fn a_busy_mount_resists_umount_but_not_a_signal() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let mut file = open(&scratch.file("held"));
    file.write_all(b"before ").unwrap();
    scratch.refuses("umount mnt", 1, "busy");
    file.write_all(b"after").unwrap();
    end_daemon(scratch.daemon(), Signal::TERM);
    assert_eq!(scratch.mount_entry(), None);
    assert_fails(file.write_all(b"too late"), Errno::NOTCONN);
    scratch.succeeds("mount a.img mnt");
    assert_holds(&scratch.file("held"), b"before after");
}

#[test]
fn plain_umount_waits_for_durability_and_frees_the_loop_device() {
    need!(Root);
    let scratch = Scratch::formatted();
    let mut daemon = scratch.start_daemon("a.img");
    let entry = scratch.mount_entry().unwrap();
    assert!(entry.contains(" fuseblk.wsb "), "{entry}");
    let source = entry.split(' ').next().unwrap().replace("/dev", "/sys/block");
    let sequence = || fs::read_to_string(format!("{source}/diskseq")).unwrap();
    let attached_sequence = sequence();
    fs::write(scratch.file("unsynced"), noise(1, MIB + 5)).unwrap();
    // Another test's fork can hold the file open for a moment.
    scratch.shell("umount mnt || { sleep 1; umount mnt; }");
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    wait_until("the loop device's release", || sequence() != attached_sequence);
    scratch.succeeds("mount a.img mnt");
    assert_holds(&scratch.file("unsynced"), &noise(1, MIB + 5));
}

#[test]
fn syncfs_makes_everything_durable_or_else_the_timer_does() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    fs::write(scratch.file("file"), noise(1, 100_000)).unwrap();
    rustix::fs::syncfs(fs::File::open(scratch.path("mnt")).unwrap()).unwrap();
    if scratch.stats()["durable_within_ms"] == 1000 {
        wait_until("the timer's flush", || scratch.stats()["dirty_bytes"] == 0);
        open(&scratch.file("barrier")).sync_all().unwrap();
    }
    end_daemon(scratch.daemon(), Signal::KILL);
    scratch.succeeds("mount a.img mnt");
    assert_holds(&scratch.file("file"), &noise(1, 100_000));
}

#[test]
fn umount_clears_a_dead_mount() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let _held = open(&scratch.file("held"));
    end_daemon(scratch.daemon(), Signal::KILL);
    scratch.refuses("stats mnt", 1, "died");
    assert!(scratch.succeeds("umount mnt/").contains("died"));
    assert_eq!(scratch.mount_entry(), None);
}

#[test]
fn umount_reports_a_failed_final_flush() {
    need!(Fuse);
    let scratch = Scratch::formatted();
    scratch.shell(r#"trap '' XFSZ; "$WSB" mount -o no_io_uring a.img mnt"#);
    let file = open(&scratch.file("file"));
    file.write_all_at(b"synced", 0).unwrap();
    file.sync_all().unwrap();
    // From here on, each of the daemon's writes to its image fails.
    let nothing = Rlimit { current: Some(0), maximum: Some(0) };
    rustix::process::prlimit(Some(scratch.daemon()), Resource::Fsize, nothing).unwrap();
    file.write_all_at(b" and lost", 6).unwrap();
    drop(file);
    scratch.refuses("umount mnt", 1, "the final flush failed");
    scratch.succeeds("mount a.img mnt");
    assert_holds(&scratch.file("file"), b"synced");
}

#[test]
fn a_user_mounts_through_fusermount_and_root_can_unmount_that() {
    need!(Root);
    let output = Scratch::new().shell_without_devices(
        r#"mknod -m 666 /dev/fuse c 10 229
        cp "$WSB" wsb-fuse
        chown nobody . mnt
        user() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
        trap 'umount -l mnt 2>/dev/null || true' EXIT
        user ./wsb-fuse mount --create 64M a.img mnt
        grep "$PWD/mnt" /proc/self/mounts
        user sh -c 'echo written by a user >mnt/file'
        user ./wsb-fuse stats mnt
        user ./wsb-fuse umount mnt
        user ./wsb-fuse check a.img
        user ./wsb-fuse mount a.img mnt
        user cat mnt/file
        ./wsb-fuse umount mnt
        ./wsb-fuse check a.img"#,
    );
    for expected in [" fuse.wsb ", "user_id=65534", "within 1000 ms", "written by a user"] {
        assert!(output.contains(expected), "no '{expected}' in {output}");
    }
}

#[test]
fn root_without_loop_devices_gets_a_plain_mount() {
    need!(Root);
    let output = Scratch::formatted().shell_without_devices(
        r#"mknod /dev/fuse c 10 229
        "$WSB" mount a.img mnt
        grep "$PWD/mnt" /proc/self/mounts
        "$WSB" umount mnt"#,
    );
    assert!(output.contains(" fuse.wsb ") && output.contains("no loop device"), "{output}");
}

#[test]
fn a_streak_of_writes_leaves_no_thread_lowered_or_pinned() {
    need!(Fuse);
    let (scratch, content) = (Scratch::mounted("defaults"), noise(1, 32 * MIB));
    let mut file = open(&scratch.file("streak"));
    // The image is sparse, so io_uring starts workers, which inherit from the thread that submits.
    for (index, part) in content.chunks(MIB).enumerate() {
        part.chunks(MIB >> (index % 9)).for_each(|chunk| file.write_all(chunk).unwrap());
        file.sync_data().unwrap();
    }
    let daemon = scratch.daemon();
    let cores = rustix::thread::sched_getaffinity(Some(daemon)).unwrap();
    wait_until("every thread to be free", || {
        fs::read_dir(format!("/proc/{daemon}/task")).unwrap().all(|task| {
            let id = task.unwrap().file_name().to_str().unwrap().parse().unwrap();
            // SAFETY: the call takes a plain number.
            let policy = unsafe { libc::sched_getscheduler(id) };
            let allowed = rustix::thread::sched_getaffinity(rustix::process::Pid::from_raw(id));
            policy != libc::SCHED_IDLE && allowed.is_ok_and(|allowed| allowed == cores)
        })
    });
    drop(file);
    scratch.remount();
    assert_holds(&scratch.file("streak"), &content);
}
