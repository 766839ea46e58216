//! `wsb-fuse format`: makes an empty volume.

use std::path::PathBuf;
use std::process::ExitCode;

use wsb_core::{FormatOptions, Volume};

const EXAMPLES: &str = "\
Examples:
  wsb-fuse format --label data /dev/nvme1n1 /dev/nvme2n1
  wsb-fuse format --size 100G data.img";
pub const HELPER_EXAMPLES: &str = "\
Examples:
  mkfs.wsb -L data /dev/nvme1n1 /dev/nvme2n1
  mkfs -t wsb /dev/nvme1n1";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Overwrite an existing file system or volume (never one that is in use)
    #[arg(short, long)]
    force: bool,
    /// Create missing image files with this size
    #[arg(long, value_parser = super::parse_size)]
    size: Option<u64>,
    /// A name for the volume
    #[arg(short = 'L', long)]
    label: Option<String>,
    /// A small device of low latency, for the log, patches and small blocks
    #[arg(long, value_name = "FAST_DEVICE")]
    fast: Option<PathBuf>,
    /// Block devices or image files
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<PathBuf>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { force, size, label, fast, devices } = arguments;
    let (label, first_is_fast) = (label.unwrap_or_default(), fast.is_some());
    let options = FormatOptions { force, size_bytes: size, label, first_is_fast };
    let devices: Vec<_> = fast.into_iter().chain(devices).collect();
    Volume::format(&devices, &options)?;
    super::print(&super::info::describe(&Volume::inspect(&devices)?))?;
    Ok(ExitCode::SUCCESS)
}
