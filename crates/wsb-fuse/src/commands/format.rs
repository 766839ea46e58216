//! `wsb-fuse format`: makes an empty volume.

use std::path::PathBuf;
use std::process::ExitCode;

use wsb_core::{FormatOptions, Volume};

#[derive(clap::Args)]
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
    /// Block devices or image files
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<PathBuf>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { force, size, label, devices } = arguments;
    let options = FormatOptions { force, size_bytes: size, label: label.unwrap_or_default() };
    Volume::format(&devices, &options)?;
    Ok(ExitCode::SUCCESS)
}
