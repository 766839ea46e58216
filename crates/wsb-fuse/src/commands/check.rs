//! `wsb-fuse check`: verifies an unmounted volume, and exits as fsck(8) does.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use indicatif::HumanBytes;
use wsb_core::Volume;

use super::DAMAGE_FOUND;
use crate::findings::Findings;
use crate::mounting::find_devices;

pub const OPERATIONAL_ERROR: u8 = 8;
pub const USAGE_ERROR: u8 = 16;
const IF_MOUNTED: &str = "`wsb-fuse scrub DIR` verifies a mounted volume";

const EXAMPLES: &str = "\
Examples:
  wsb-fuse check demo.img
  wsb-fuse check --json LABEL=data

Exit status: 0 clean, 4 damaged, 8 could not check, 16 bad usage.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// All the volume's image files, any of its block devices, UUID=... or LABEL=...
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if let Some(directory) = arguments.devices.iter().find(|path| super::is_directory(path)) {
        bail!("{} is a directory, not a device; {IF_MOUNTED}", directory.display());
    }
    let checked = Volume::check(&find_devices(&arguments.devices)?, &mut super::progress_bar());
    let findings = match checked {
        Err(error) if error.errno() == libc::EBUSY => bail!("{error}; {IF_MOUNTED}"),
        Err(error) if error.errno() == libc::EUCLEAN => {
            let advice = "the volume cannot be opened; `wsb-fuse salvage` copies out what is left";
            Findings { problems: vec![error.to_string(), advice.into()], ..Findings::default() }
        }
        checked => checked?.into(),
    };
    report(arguments.json, &findings)
}

/// Prints what a check or a scrub found, and returns the exit status for it.
pub fn report(json: bool, findings: &Findings) -> Result<ExitCode> {
    super::report(json, findings, || {
        let mut lines = findings.problems.clone();
        lines.extend(findings.damaged_files.iter().map(|path| format!("damaged file: {path}")));
        lines.push(format!(
            "{}: {} files, {} directories, {} of data",
            if findings.clean { "clean" } else { "damaged" },
            findings.files,
            findings.directories,
            HumanBytes(findings.data_bytes)
        ));
        lines
    })?;
    Ok(if findings.clean { ExitCode::SUCCESS } else { DAMAGE_FOUND.into() })
}
