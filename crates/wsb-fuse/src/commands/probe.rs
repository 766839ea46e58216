//! `wsb-fuse probe`: the hidden helper that tells udev what a device holds, as blkid would.

use std::path::PathBuf;
use std::process::ExitCode;

use wsb_core::Volume;

#[derive(clap::Args)]
pub struct Arguments {
    device: PathBuf,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    // udev asks about every device that blkid does not know, and logs all that is said.
    let Ok(info) = Volume::inspect(&[&arguments.device]) else { return Ok(ExitCode::FAILURE) };
    let encode = |letter: char| {
        if letter.is_ascii_alphanumeric() || !letter.is_ascii() || "#+-.:=@_".contains(letter) {
            letter.to_string()
        } else {
            format!("\\x{:02x}", letter as u8)
        }
    };
    super::print(&[
        "ID_FS_TYPE=wsb".into(),
        "ID_FS_USAGE=filesystem".into(),
        format!("ID_FS_UUID={}", info.uuid),
        format!("ID_FS_UUID_ENC={}", info.uuid),
        format!("ID_FS_LABEL_ENC={}", info.label.chars().map(encode).collect::<String>()),
    ])?;
    Ok(ExitCode::SUCCESS)
}
