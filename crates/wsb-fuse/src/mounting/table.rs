//! Finds a WSBuffer mount in the kernel's table, questions its daemon and removes it.
//!
//! Finding and removing send the daemon no request, so they also work on a dead mount.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, StatxAttributes, StatxFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags};

use super::SUBTYPE;

/// A process that has just been told to end keeps the mount busy for a moment.
const BUSY_WAIT: Duration = Duration::from_secs(1);
const ATTRIBUTE_BYTES_MAX: usize = 64 << 10;

/// A path on a mounted WSBuffer volume.
pub struct Mount {
    /// The path, absolute and without symbolic links.
    pub path: PathBuf,
    /// Whether the path is the mount point itself.
    pub is_mount_point: bool,
    /// The `st_dev` of the volume's files, which no other mounted file system shares.
    pub device_number: u64,
    owner: (Uid, Gid),
}

impl Mount {
    /// Returns the WSBuffer mount that `path` is on, if it is on one.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .with_context(|| path.display().to_string())?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let status = rustix::fs::statx(&handle, "", flags, StatxFlags::empty())
            .with_context(|| path.display().to_string())?;
        let table = std::fs::read("/proc/self/mountinfo").context("cannot read the mount table")?;
        let prefix = format!("{} ", status.stx_mnt_id);
        let table = String::from_utf8_lossy(&table);
        let line = table.lines().find(|line| line.starts_with(&prefix));
        let Some(owner) = line.and_then(owner_if_ours) else { return Ok(None) };
        Ok(Some(Self {
            path: std::fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd()))?,
            is_mount_point: status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            device_number: rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor),
            owner,
        }))
    }

    /// Like [`Self::find`], for a path that must be on a WSBuffer mount.
    pub fn require(path: &Path) -> Result<Self> {
        Self::find(path)?.ok_or_else(|| {
            let advice = if path.is_dir() {
                "`findmnt -t fuseblk.wsb,fuse.wsb` lists those that are"
            } else {
                "name the directory that the volume is mounted on, not a device"
            };
            anyhow!("{} is not a WSBuffer mount; {advice}", path.display())
        })
    }

    /// Reads one of the daemon's hidden attributes, or returns `None` if the daemon has died.
    pub fn ask(&self, attribute: &str) -> Result<Option<Vec<u8>>> {
        let read = || {
            let mut value = vec![0; ATTRIBUTE_BYTES_MAX];
            let length = rustix::fs::getxattr(&self.path, attribute, &mut value[..])?;
            value.truncate(length);
            Ok(value)
        };
        let answer = match read() {
            Err(Errno::ACCESS) if rustix::process::geteuid().is_root() => self.as_owner(read),
            // A daemon that is killed while it receives a request fails that one with EIO.
            Err(Errno::IO) => read(),
            answer => answer,
        };
        match answer {
            Ok(value) => Ok(Some(value)),
            Err(Errno::NOTCONN | Errno::CONNABORTED) => Ok(None),
            Err(error) => bail!("cannot ask the daemon of {}: {error}", self.path.display()),
        }
    }

    /// Without `allow_other` the kernel admits only the owner's ids, so root takes them on a
    /// thread of its own.
    fn as_owner<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T, Errno> + Send,
    ) -> Result<T, Errno> {
        let (uid, gid) = self.owner;
        let switch_and_work = || {
            rustix::thread::set_thread_res_gid(gid, gid, gid)?;
            rustix::thread::set_thread_res_uid(uid, uid, uid)?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(switch_and_work).join().unwrap_or(Err(Errno::IO)))
    }

    /// Replaces the mount's generic flags.
    pub fn remount(&self, flags: MountFlags) -> Result<()> {
        rustix::mount::mount_remount(&self.path, flags, "")
            .with_context(|| format!("cannot remount {}", self.path.display()))
    }

    /// Unmounts, unless the mount is in use.
    pub fn unmount(&self) -> Result<()> {
        let deadline = Instant::now() + BUSY_WAIT;
        loop {
            match self.remove(UnmountFlags::empty()) {
                Err(_) if Instant::now() < deadline => std::thread::sleep(BUSY_WAIT / 20),
                outcome => return outcome,
            }
        }
    }

    /// Takes the mount out of the tree even if it is in use.
    pub fn detach(&self) -> Result<()> {
        self.remove(UnmountFlags::DETACH)
    }

    fn remove(&self, flags: UnmountFlags) -> Result<()> {
        let path = self.path.display();
        match rustix::mount::unmount(&self.path, flags | UnmountFlags::NOFOLLOW) {
            Err(Errno::PERM) => {
                let output = Command::new("fusermount3")
                    .args([if flags.contains(UnmountFlags::DETACH) { "-uz" } else { "-u" }, "--"])
                    .arg(&self.path)
                    .output()
                    .context("cannot run fusermount3")?;
                let complaint = String::from_utf8_lossy(&output.stderr);
                ensure!(output.status.success(), "{}", complaint.trim_end());
                Ok(())
            }
            Err(Errno::BUSY) => bail!("{path} is busy; `fuser -vm {path}` shows who uses it"),
            outcome => outcome.with_context(|| format!("cannot unmount {path}")),
        }
    }
}

/// Reads a line of mountinfo, which ends in ` - TYPE SOURCE OPTIONS` with spaces escaped.
fn owner_if_ours(line: &str) -> Option<(Uid, Gid)> {
    let (kind, rest) = line.split_once(" - ")?.1.split_once(' ')?;
    let is_ours = matches!(kind.split_once('.')?, ("fuse" | "fuseblk", SUBTYPE));
    let options = rest.rsplit(' ').next()?;
    let id = |key| options.split(',').find_map(|option| option.strip_prefix(key)?.parse().ok());
    is_ours.then_some((Uid::from_raw(id("user_id=")?), Gid::from_raw(id("group_id=")?)))
}
