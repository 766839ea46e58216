//! The preload client. Each test starts itself again under `wsb-fuse run`, in a scratch directory.
//!
//! There, `std` and `libc` go through the library. `rustix` makes its own system calls, and so
//! stands for a process without it.

mod behaviour;
mod descriptors;
mod faults;
mod launcher;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::sync::atomic::AtomicU64;

use rustix::process::{Pid, WaitOptions};

use crate::harness::{Need, PROGRAM, Scratch, is_met, wait_until};

const IS_CLIENT: &str = "WSB_TEST_IS_CLIENT";

/// Runs `test` in a process that has the client, beside `a.img` and its mount on `mnt`.
fn under_client(test: impl FnOnce()) {
    if std::env::var_os(IS_CLIENT).is_some() {
        return test();
    }
    if !is_met(Need::Fuse) {
        return;
    }
    let scratch = Scratch::formatted();
    scratch.succeeds("mount --memory 256M a.img mnt");
    if scratch.stats()["direct_handles"] == false {
        return eprintln!("skipped: this kernel allows no leases");
    }
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let (program, name) = (program.display(), thread.name().unwrap());
    let line = format!("{IS_CLIENT}=1 \"$WSB\" run '{program}' --exact {name} --nocapture");
    assert!(scratch.shell(&line).contains("1 passed"));
    scratch.succeeds("umount mnt");
    scratch.succeeds("check a.img");
}

#[track_caller]
fn shell(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).env("WSB", PROGRAM).status().unwrap();
    assert!(status.success(), "`{script}` failed");
}

/// A number from the daemon's status, by its JSON pointer.
fn status(pointer: &str) -> u64 {
    let mut text = vec![0; 1 << 16];
    let length = rustix::fs::getxattr("mnt", "system.wsb.status", &mut text[..]).unwrap();
    let status: serde_json::Value = serde_json::from_slice(&text[..length]).unwrap();
    status.pointer(pointer).map_or(0, |number| number.as_u64().unwrap())
}

/// The writes that have come through queues.
fn queued_writes() -> u64 {
    rustix::fs::statfs("mnt").unwrap();
    status("/client/writes")
}

/// Uses the descriptor until it has a lease.
fn lease(file: &File) {
    wait_until("a lease", || {
        (0..64).for_each(|_| file.sync_data().unwrap());
        let syncs = status("/client/syncs");
        file.sync_data().unwrap();
        status("/client/syncs") > syncs
    });
}

fn open_with(path: &str, flags: i32) -> File {
    File::options().read(true).write(true).create(true).custom_flags(flags).open(path).unwrap()
}

/// Opens or creates a file for reading and writing, and gets a lease.
fn leased(path: &str, flags: i32) -> File {
    let file = open_with(path, flags);
    lease(&file);
    file
}

fn fork(work: impl FnOnce()) -> Pid {
    // SAFETY: the only other thread is the test runner's, which waits and holds no lock.
    unsafe {
        Pid::from_raw(libc::fork()).unwrap_or_else(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            libc::_exit(outcome.is_err().into())
        })
    }
}

/// Waits for a child, and returns its exit status unless it was killed.
fn join(child: Pid) -> Option<i32> {
    rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status()
}

/// A number that forked children share.
fn shared_counter() -> &'static AtomicU64 {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, zeroed and never unmapped.
    unsafe { &*mmap_anonymous(std::ptr::null_mut(), 8, access, MapFlags::SHARED).unwrap().cast() }
}
