//! `wsb-fuse info`: describes a volume, mounted or not.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::HumanBytes as Bytes;
use wsb_core::{DeviceInfo, Info, State, Volume};

use crate::control::{self, INFO_ATTRIBUTE};
use crate::mounting::{Mount, find_devices};

const EXAMPLES: &str = "\
Examples:
  wsb-fuse info /data
  wsb-fuse info /dev/nvme1n1
  wsb-fuse info --json LABEL=data";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
    /// A directory of a mounted volume; or some or all of its devices, UUID=... or LABEL=...
    #[arg(value_name = "DIR|DEVICE", required = true)]
    names: Vec<PathBuf>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let info: Info = match &arguments.names[..] {
        [directory] if super::is_directory(directory) => {
            control::ask(&Mount::require(directory)?, INFO_ATTRIBUTE)?
        }
        devices => Volume::inspect(&find_devices(devices)?)?,
    };
    super::report(arguments.json, &info, || describe(&info))?;
    Ok(ExitCode::SUCCESS)
}

pub fn describe(info: &Info) -> Vec<String> {
    let state = match info.state {
        State::Closed => "unmounted",
        State::NotClosed => "in use, or left by a crash; the figures are from the last checkpoint",
        State::ReadWrite => "mounted",
        State::ReadOnly => "mounted, read-only",
    };
    let label = if info.label.is_empty() { "(none)" } else { &info.label };
    let used_bytes = info.total_bytes.saturating_sub(info.available_bytes);
    let mut lines = vec![
        format!("uuid      {}", info.uuid),
        format!("label     {label}"),
        format!("format    version {}", info.format_version),
        format!("state     {state}"),
        format!(
            "space     {} used, {} available, {} in all",
            Bytes(used_bytes),
            Bytes(info.available_bytes),
            Bytes(info.total_bytes)
        ),
        format!("inodes    {}", info.files),
    ];
    lines.extend(info.devices.iter().map(describe_device));
    lines
}

fn describe_device(device: &DeviceInfo) -> String {
    let name = device.name.as_deref().unwrap_or("(not found)");
    let mut line = format!("device    {name}: {}", Bytes(device.size_bytes));
    if device.fast {
        line += ", fast";
    }
    if device.log_bytes > 0 {
        line += &format!(", with the log of {}", Bytes(device.log_bytes));
    }
    line
}
