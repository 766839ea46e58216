//! Mounts a FUSE connection: as `fuseblk` where that is allowed, otherwise as plain `fuse`.
//!
//! Only on `fuseblk` do `sync` and `umount` wait for the daemon.

use std::ffi::CString;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use fuser::{Config, Filesystem, MountOption, Session, SessionACL};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{getegid, geteuid};

use super::loop_device::LoopDevice;
use super::{MountOptions, SUBTYPE};
use crate::crew::Crew;

/// The way in which this process can mount.
pub enum Route {
    /// mount(2) of `fuseblk`, with this connection and source.
    Block(File, LoopDevice),
    /// Plain `fuse`, through fusermount3 unless mount(2) is allowed.
    Plain,
}

impl Route {
    /// Finds the best route, or says why there is none. Leaves nothing behind when dropped.
    pub fn choose() -> Result<Self> {
        let connection = File::options().read(true).write(true).open("/dev/fuse");
        let connection = connection.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => "mount as root, or give this user access to it",
                _ => "run `modprobe fuse`, or start the container with `--device /dev/fuse`",
            };
            anyhow!("cannot open /dev/fuse: {error}; {advice}")
        })?;
        if !geteuid().is_root() {
            return Ok(Self::Plain);
        }
        match LoopDevice::attach_empty() {
            Ok(source) => Ok(Self::Block(connection, source)),
            Err(error) => {
                tracing::warn!(
                    "no loop device ({error}), so sync(1) and umount(8) will not wait for this \
                     volume; fsync and `wsb-fuse umount` will"
                );
                Ok(Self::Plain)
            }
        }
    }

    /// Whether `sync` and `syncfs` will reach the daemon.
    pub fn passes_sync_on(&self, options: &MountOptions) -> bool {
        matches!(self, Self::Block(..)) && options.kernel.passes_sync_on()
    }

    /// Mounts `filesystem` on `directory` and completes the handshake with the kernel. A plain
    /// mount shows `name` as its source.
    pub fn attach<F: Filesystem>(
        self,
        filesystem: F,
        name: &Path,
        directory: &Path,
        options: &MountOptions,
    ) -> Result<Session<F>> {
        let mut config = Config::default();
        config.n_threads = Some(Crew::size());
        config.acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
        match self {
            Self::Block(connection, source) => {
                mount_block(&connection, &source, directory, options)?;
                Session::from_fd(filesystem, connection.into(), config.acl, config)
                    .inspect_err(|_| _ = rustix::mount::unmount(directory, UnmountFlags::DETACH))
                    .context("the FUSE handshake failed")
            }
            Self::Plain => {
                config.mount_options = plain_options(name, options.flags);
                Session::new(filesystem, directory, &config)
                    .map_err(|error| anyhow!("{}", error.to_string().trim_end()))
            }
        }
    }
}

fn mount_block(
    connection: &File,
    source: &LoopDevice,
    directory: &Path,
    options: &MountOptions,
) -> Result<()> {
    let data = CString::new(format!(
        "fd={},rootmode=40000,user_id={},group_id={},blksize=4096,default_permissions{}",
        connection.as_raw_fd(),
        geteuid().as_raw(),
        getegid().as_raw(),
        if options.allow_other { ",allow_other" } else { "" },
    ))?;
    let kind = format!("fuseblk.{SUBTYPE}");
    rustix::mount::mount(&source.path, directory, kind, options.flags, data.as_c_str())
        .context("the kernel refused the mount")
}

fn plain_options(name: &Path, flags: MountFlags) -> Vec<MountOption> {
    let is_root = geteuid().is_root();
    let chosen = [
        (true, MountOption::FSName(name.to_string_lossy().into_owned())),
        (true, MountOption::Subtype(SUBTYPE.into())),
        (true, MountOption::DefaultPermissions),
        (flags.contains(MountFlags::RDONLY), MountOption::RO),
        (flags.contains(MountFlags::NOEXEC), MountOption::NoExec),
        (flags.contains(MountFlags::NOATIME), MountOption::NoAtime),
        (flags.contains(MountFlags::SYNCHRONOUS), MountOption::Sync),
        (is_root && !flags.contains(MountFlags::NOSUID), MountOption::Suid),
        (is_root && !flags.contains(MountFlags::NODEV), MountOption::Dev),
    ];
    chosen.into_iter().filter_map(|(wanted, option)| wanted.then_some(option)).collect()
}
