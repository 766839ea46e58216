//! `wsb-fuse detach`: the hidden helper by which a signalled daemon removes its own mount.

use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::mounting::Mount;

#[derive(clap::Args)]
pub struct Arguments {
    device_number: u64,
    directory: PathBuf,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    // The mount may be gone already, and another may have taken its place.
    if let Ok(Some(mount)) = Mount::find(&arguments.directory)
        && mount.device_number == arguments.device_number
    {
        // Collects stores to mappings that stay open. The daemon itself reports a failed flush.
        _ = File::open(&mount.path).map(rustix::fs::syncfs);
        mount.detach()?;
    }
    Ok(ExitCode::SUCCESS)
}
