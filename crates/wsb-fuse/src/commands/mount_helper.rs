//! `mount.wsb`: what mount(8) runs for `-t wsb` and for lines of fstab.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use wsb_core::{Info, State, Volume};

use super::mount;
use crate::control::{self, INFO_ATTRIBUTE};
use crate::daemon::background;
use crate::mounting::{Mount, MountOptions, awaits_devices, find_devices};

/// As in mount(8).
pub const USAGE_ERROR: u8 = 1;
pub const MOUNT_FAILURE: u8 = 32;
/// At boot the mount starts when its first device appears, and the others may be a moment behind.
const DEVICE_WAIT: Duration = Duration::from_secs(10);

const EXAMPLES: &str = "\
Examples:
  mount -t wsb /dev/nvme1n1 /data
  mount -t wsb -o noatime,memory=8G LABEL=data /data
  mount -t wsb -o device=/srv/b.img /srv/a.img /data

In /etc/fstab:
  LABEL=data  /data  wsb  noatime,nofail,memory=8G  0  0

The options are those of `wsb-fuse mount`, and remount. For root, allow_other is always on.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Mount options
    #[arg(short, value_name = "OPT,...", value_delimiter = ',')]
    options: Vec<String>,
    /// Skip unknown options
    #[arg(short)]
    sloppy: bool,
    /// Check the options and find the devices, but do not mount
    #[arg(short)]
    fake: bool,
    /// Name the devices that were found
    #[arg(short)]
    verbose: bool,
    #[arg(short = 'n', hide = true)]
    _no_mtab: bool,
    /// One of the volume's devices, UUID=... or LABEL=...
    source: PathBuf,
    /// The mount point
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { mut options, sloppy, fake, verbose, source, directory, .. } = arguments;
    let is_remount = options.extract_if(.., |word| word == "remount").count() > 0;
    // Whoever mounts through the system expects modes to decide who may enter.
    options.extend(rustix::process::geteuid().is_root().then(|| "allow_other".into()));
    let mut mount = mount::Arguments::new(source, directory, options)?;
    if sloppy {
        mount.options.retain(|word| MountOptions::parse(std::slice::from_ref(word)).is_ok());
    }
    let options = MountOptions::parse(&mount.options)?;
    if is_remount {
        return if fake { Ok(ExitCode::SUCCESS) } else { remount(&mount, &options) };
    }
    if !background::is_child() {
        let devices = wait_for_devices(&mount.devices)?;
        if verbose {
            let names = devices.iter().map(|device| format!("found {}", device.display()));
            super::print(&names.collect::<Vec<_>>())?;
        }
        if fake || is_mounted(&mount, &devices) {
            return Ok(ExitCode::SUCCESS);
        }
    }
    let status = mount::run(mount)?;
    Ok(if status == ExitCode::SUCCESS { status } else { MOUNT_FAILURE.into() })
}

fn wait_for_devices(named: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let deadline = Instant::now() + DEVICE_WAIT;
    loop {
        let found = find_devices(named)?;
        if !awaits_devices(&found) || Instant::now() >= deadline {
            return Ok(found);
        }
        std::thread::sleep(DEVICE_WAIT / 50);
    }
}

/// `mount -a` cannot tell by itself, since the mount table shows another source than fstab.
fn is_mounted(mount: &mount::Arguments, devices: &[PathBuf]) -> bool {
    let Ok(Some(found)) = Mount::find(&mount.directory) else { return false };
    let is_same = |there: Info| Volume::inspect(devices).is_ok_and(|it| it.uuid == there.uuid);
    found.is_mount_point && control::ask(&found, INFO_ATTRIBUTE).is_ok_and(is_same)
}

fn remount(mount: &mount::Arguments, options: &MountOptions) -> Result<ExitCode> {
    let found = Mount::require(&mount.directory)?;
    let info: Info = control::ask(&found, INFO_ATTRIBUTE)?;
    ensure!(
        options.is_read_only() || info.state == State::ReadWrite,
        "the volume was opened read-only or has failed; unmount it and mount it again"
    );
    found.remount(options.flags)?;
    Ok(ExitCode::SUCCESS)
}
