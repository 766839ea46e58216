//! `wsb-fuse add`: grows a mounted volume by a device.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use rustix::fs::{major, minor};

use crate::control::{Connection, Request, has_died};
use crate::mounting::Mount;

/// An image that has been mounted over can seem to be stored in itself.
const NESTING_MAX: usize = 16;

const EXAMPLES: &str = "\
Examples:
  wsb-fuse add /dev/nvme3n1 /data
  truncate -s 100G more.img && wsb-fuse add more.img mnt";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Overwrite an existing file system or volume (never one that is in use)
    #[arg(short, long)]
    force: bool,
    /// A block device or an image file, of at least 16 MiB
    #[arg(value_name = "DEVICE")]
    device: PathBuf,
    /// The mount point, or any directory below it
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(Arguments { force, device, directory }: &Arguments) -> anyhow::Result<ExitCode> {
    super::check_order(std::slice::from_ref(device), directory)?;
    let (mount, name) = (Mount::require(directory)?, device.display());
    let path = device.canonicalize().with_context(|| name.to_string())?;
    ensure!(!is_stored_in(&mount, &path), "{name} is stored in a file of the volume itself");
    let request = Request::Add { device: path.into_os_string(), force: *force };
    Connection::open(&mount, &request)?.ok_or_else(|| has_died(&mount))?;
    super::print(&[format!("added {name}; the volume needs it at every mount from now on")])?;
    Ok(ExitCode::SUCCESS)
}

/// Follows loop devices to their images.
fn is_stored_in(mount: &Mount, path: &Path) -> bool {
    let device_of = |path: &Path| {
        let metadata = path.metadata().ok()?;
        Some(if metadata.file_type().is_block_device() { metadata.rdev() } else { metadata.dev() })
    };
    let device_below = |&number: &u64| {
        let directory = format!("/sys/dev/block/{}:{}", major(number), minor(number));
        // A partition's directory is inside its disk's.
        let read = |place| fs::read(format!("{directory}/{place}/backing_file")).ok();
        let line = read("loop").or_else(|| read("../loop"))?;
        device_of(OsStr::from_bytes(line.strip_suffix(b"\n")?).as_ref())
    };
    let mut devices = std::iter::successors(device_of(path), device_below).take(NESTING_MAX);
    devices.any(|number| number == mount.device_number)
}
