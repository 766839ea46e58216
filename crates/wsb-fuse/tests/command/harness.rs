//! Scratch volumes, and ways to run the command and to act as other users.

use std::fmt::Debug;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_wsb-fuse");
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const NOBODY: u32 = 65534;
/// Mount options for each way in which handles can be treated.
pub const KERNELS: [&str; 3] = ["defaults", "kernel=6.19", "kernel=5.15"];

#[derive(Clone, Copy, Debug)]
pub enum Need {
    Fuse,
    /// Root, with FUSE and loop devices.
    Root,
}

/// Returns from the test unless the machine meets the need.
macro_rules! need {
    ($need:ident) => {
        if !crate::harness::is_met(crate::harness::Need::$need) {
            return;
        }
    };
}

pub fn is_met(need: Need) -> bool {
    let opens = |path| fs::File::options().read(true).write(true).open(path).is_ok();
    let is_root = rustix::process::geteuid().is_root();
    let met = opens("/dev/fuse")
        && match need {
            Need::Fuse => is_root || Command::new("fusermount3").arg("-V").output().is_ok(),
            Need::Root => is_root && opens("/dev/loop-control"),
        };
    if !met {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI must provide {need:?}");
        let test = std::thread::current();
        // Unlike eprintln, this is not captured.
        _ = writeln!(std::io::stderr(), "skipped {}: needs {need:?}", test.name().unwrap());
    }
    met
}

/// A temporary directory, in which commands run, with the mount point `mnt`.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("wsb-test-").tempdir().unwrap();
        set_mode(directory.path(), 0o755);
        fs::create_dir(directory.path().join("mnt")).unwrap();
        Self(directory)
    }

    /// With an empty volume in `a.img`.
    pub fn formatted() -> Self {
        let scratch = Self::new();
        scratch.succeeds("format --size 256M a.img");
        scratch
    }

    /// With that volume mounted.
    pub fn mounted(options: &str) -> Self {
        let scratch = Self::formatted();
        scratch.succeeds(&format!("mount -o {options} a.img mnt"));
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A path on the mount.
    pub fn file(&self, name: &str) -> PathBuf {
        self.path("mnt").join(name)
    }

    /// `wsb-fuse` with the words of `line`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(line.split(' ')).current_dir(self.0.path());
        command
    }

    /// Runs `wsb-fuse` with the words of `line`, and requires the exit code.
    #[track_caller]
    pub fn exits(&self, line: &str, code: i32) -> String {
        printed(line, &self.command(line).output().unwrap(), code)
    }

    #[track_caller]
    pub fn succeeds(&self, line: &str) -> String {
        self.exits(line, 0)
    }

    /// Requires the exit code, and a message that holds `cause`.
    #[track_caller]
    pub fn refuses(&self, line: &str, code: i32, cause: &str) {
        let message = self.exits(line, code);
        assert!(message.contains(cause), "`{line}` did not mention '{cause}': {message}");
    }

    /// Runs a shell script, in which `$WSB` is the command, and requires success.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script]).env("WSB", PROGRAM).current_dir(self.0.path());
        printed(script, &shell.output().unwrap(), 0)
    }

    /// Like [`Self::shell`], in a mount namespace of its own with an empty `/dev`.
    #[track_caller]
    pub fn shell_without_devices(&self, script: &str) -> String {
        // The namespace starts with copies of other tests' mounts, which would keep those alive.
        let prelude = "set -e
            umount -a -l -t fuseblk.wsb,fuse.wsb || true
            mount -t tmpfs -o mode=755 none /dev
            mknod -m 666 /dev/null c 1 3";
        fs::write(self.path("script"), format!("{prelude}\n{script}")).unwrap();
        self.shell("unshare --mount sh script")
    }

    /// Starts a daemon in the foreground and waits for its mount.
    pub fn start_daemon(&self, arguments: &str) -> Child {
        let line = format!("mount --foreground {arguments} mnt");
        let mut daemon = self.command(&line).stderr(Stdio::piped()).spawn().unwrap();
        wait_until("the mount", || {
            assert!(daemon.try_wait().unwrap().is_none(), "`{line}` ended");
            self.command("stats mnt").output().unwrap().status.success()
        });
        daemon
    }

    pub fn stats(&self) -> serde_json::Value {
        let output = self.command("stats --json mnt").output().unwrap();
        serde_json::from_str(&printed("stats", &output, 0)).unwrap()
    }

    pub fn daemon(&self) -> Pid {
        Pid::from_raw(self.stats()["pid"].as_i64().unwrap() as i32).unwrap()
    }

    /// The mount's line in the mount table.
    pub fn mount_entry(&self) -> Option<String> {
        let point = format!(" {} ", self.path("mnt").display());
        let table = fs::read_to_string("/proc/self/mounts").unwrap();
        table.lines().find(|line| line.contains(&point)).map(String::from)
    }

    /// Unmounts `a.img`, requires it to be clean and mounts it again.
    #[track_caller]
    pub fn remount(&self) {
        self.succeeds("umount mnt");
        self.succeeds("check a.img");
        self.succeeds("mount a.img mnt");
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.mount_entry().is_some() {
            let unmounted = self.command("umount mnt").status().unwrap().success();
            if !unmounted {
                _ = Command::new("umount").arg("-l").arg(self.path("mnt")).status();
            }
            assert!(unmounted || std::thread::panicking(), "the last unmount failed");
        }
    }
}

#[track_caller]
fn printed(what: &str, output: &Output, code: i32) -> String {
    let text = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(code), "`{what}` printed: {text}");
    text
}

/// A loop device over a new file in the scratch directory.
pub struct LoopDevice(pub String);

impl LoopDevice {
    pub fn new(scratch: &Scratch, sector_bytes: usize) -> Self {
        let script = format!("truncate -s 256M disk; losetup -f --show -b {sector_bytes} disk");
        Self(scratch.shell(&script).trim().into())
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        _ = Command::new("losetup").args(["-d", &self.0]).status();
    }
}

/// Sends a signal to a daemon, and waits until it has let go of everything.
pub fn end_daemon(pid: Pid, signal: Signal) {
    rustix::process::kill_process(pid, signal).unwrap();
    wait_until("the daemon's end", || {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        threads.into_iter().all(|thread| {
            fs::read_dir(thread.path().join("fd")).map_or(true, |files| files.count() == 0)
        })
    });
}

/// The limit only turns a hang into a failure.
#[track_caller]
pub fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_done() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `work` on a thread that is `nobody`, with these supplementary groups.
pub fn as_nobody(groups: &[u32], work: impl FnOnce() + Send) {
    let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            rustix::thread::set_thread_groups(&groups).unwrap();
            rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
            rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
            work();
        });
    });
}

/// Repeatable bytes, none of them zero, so that data never looks like a hole.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte |= 1);
    bytes
}

/// Opens a file for reading and writing, and creates it if need be.
pub fn open(path: &Path) -> fs::File {
    fs::File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
}

pub fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

#[track_caller]
pub fn assert_holds(path: &Path, expected: &[u8]) {
    let found = fs::read(path).unwrap();
    if found != expected {
        let at = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{path:?} has {} bytes for {}, first wrong at {at:?}", found.len(), expected.len());
    }
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T, impl Into<std::io::Error>>, errno: Errno) {
    let error = outcome.map_err(Into::into).unwrap_err();
    assert_eq!(Errno::from_io_error(&error), Some(errno));
}
