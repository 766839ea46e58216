//! `wsb-fuse add`: grows a mounted volume by a device.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::control::{Connection, Request, has_died};
use crate::mounting::Mount;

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
    let is_inside = Mount::find(&path)?.is_some_and(|it| it.device_number == mount.device_number);
    ensure!(!is_inside, "{name} is a file of the volume itself");
    let request = Request::Add { device: path.into_os_string(), force: *force };
    Connection::open(&mount, &request)?.ok_or_else(|| has_died(&mount))?;
    super::print(&[format!("added {name}; the volume needs it at every mount from now on")])?;
    Ok(ExitCode::SUCCESS)
}
