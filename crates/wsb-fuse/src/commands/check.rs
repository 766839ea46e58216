//! `wsb-fuse check`: verifies an unmounted volume, and exits as fsck(8) does.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::HumanBytes;
use wsb_core::Volume;

use super::DAMAGE_FOUND;

pub const OPERATIONAL_ERROR: u8 = 8;
pub const USAGE_ERROR: u8 = 16;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 clean, 4 damaged, 8 could not check, 16 bad usage.")]
pub struct Arguments {
    /// All block devices or image files of the volume, in any order
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let checked = Volume::check(&arguments.devices, &mut super::progress_bar());
    let report = match checked {
        Err(error) if error.errno() == libc::EUCLEAN => {
            super::print(&[error.to_string(), "damaged: the volume cannot be opened".into()])?;
            return Ok(DAMAGE_FOUND.into());
        }
        checked => checked?,
    };
    let mut lines = report.problems.clone();
    // The debug form escapes bytes that are not text, and line breaks.
    lines.extend(report.damaged_files.iter().map(|path| format!("damaged file: {path:?}")));
    lines.push(format!(
        "{}: {} files, {} directories, {} of data",
        if report.is_clean() { "clean" } else { "damaged" },
        report.files,
        report.directories,
        HumanBytes(report.data_bytes)
    ));
    super::print(&lines)?;
    Ok(if report.is_clean() { ExitCode::SUCCESS } else { DAMAGE_FOUND.into() })
}
