//! `wsb-fuse salvage`: copies what is readable out of a volume that may not mount.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::HumanBytes;
use wsb_core::Volume;

const EXAMPLES: &str = "\
Examples:
  wsb-fuse salvage /dev/nvme1n1 /dev/nvme2n1 /backup/rescued

Exit status: 0 nothing was lost, 4 something was, 1 could not copy.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The block devices or image files that are left of the volume; they are only read
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<PathBuf>,
    /// Where to copy to; it must be empty or new
    #[arg(value_name = "OUT_DIR")]
    out_directory: PathBuf,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { json, devices, out_directory } = arguments;
    super::check_order(devices, out_directory)?;
    let report = Volume::salvage(devices, out_directory, &mut super::progress_bar())?;
    let mut lines: Vec<_> = report.lost.iter().map(|loss| format!("lost: {loss}")).collect();
    lines.push(format!(
        "copied {} files, {} of data, to {}",
        report.files,
        HumanBytes(report.bytes),
        out_directory.display()
    ));
    let object =
        serde_json::json!({"files": report.files, "bytes": report.bytes, "lost": report.lost});
    super::report(*json, &object, || lines)?;
    Ok(if report.lost.is_empty() { ExitCode::SUCCESS } else { super::DAMAGE_FOUND.into() })
}
