//! What a check or a scrub found, as text that JSON can carry.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use wsb_core::CheckReport;

/// A [`CheckReport`] whose paths are text.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub clean: bool,
    pub files: u64,
    pub directories: u64,
    pub data_bytes: u64,
    pub problems: Vec<String>,
    pub damaged_files: Vec<String>,
}

impl From<CheckReport> for Findings {
    fn from(report: CheckReport) -> Self {
        Self {
            clean: report.is_clean(),
            files: report.files,
            directories: report.directories,
            data_bytes: report.data_bytes,
            problems: report.problems,
            damaged_files: report.damaged_files.iter().map(|path| escaped(path)).collect(),
        }
    }
}

/// Writes backslashes, control characters and bytes that are not UTF-8 as `\xNN`, which
/// `printf %b` undoes.
fn escaped(path: &Path) -> String {
    let mut text = String::new();
    for chunk in path.as_os_str().as_bytes().utf8_chunks() {
        for letter in chunk.valid().chars() {
            if letter.is_ascii_control() || letter == '\\' {
                _ = write!(text, "\\x{:02x}", letter as u8);
            } else {
                text.push(letter);
            }
        }
        chunk.invalid().iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    }
    text
}
