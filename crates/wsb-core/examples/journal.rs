//! Keeps a durable journal in a volume: appends the arguments as a line, and prints all lines.
//!
//! `cargo run -p wsb-core --example journal -- journal.img first entry`

use std::error::Error;
use std::io::{Write, copy, stdout};
use std::path::PathBuf;

use wsb_core::{FormatOptions, OpenOptions, Options, Volume};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let image = PathBuf::from(arguments.next().ok_or("usage: journal IMAGE [WORD...]")?);
    if !image.exists() {
        Volume::format(
            &[&image],
            &FormatOptions { size_bytes: Some(256 << 20), ..Default::default() },
        )?;
    }
    let volume = Volume::open(&[&image], &Options::default())?;

    let mut journal = OpenOptions::new().append(true).create(true).open(&volume, "journal")?;
    writeln!(journal, "{}", arguments.collect::<Vec<_>>().join(" ".as_ref()).display())?;
    journal.sync_all()?;

    copy(&mut volume.open_file("journal")?, &mut stdout())?;
    Ok(volume.close()?)
}
