//! `wsb-fuse scrub`: has the daemon verify a mounted volume, and shows how that goes.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use crate::control::{Connection, Notice, Request, has_died};
use crate::findings::Findings;
use crate::mounting::Mount;

/// Below this, a rate is more likely a forgotten unit than a wish.
const BYTES_PER_SECOND_MIN: u64 = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  wsb-fuse scrub /data
  wsb-fuse scrub --rate 1G --json /data

Exit status: 0 clean, 4 damaged, 8 could not finish, 16 bad usage.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Read at most this much a second; 0 for no limit
    #[arg(long, value_name = "SIZE", default_value = "200M", value_parser = parse_rate)]
    rate: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// The mount point, or any directory below it; the whole volume is read
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

fn parse_rate(text: &str) -> Result<u64> {
    let rate = super::parse_size(text.trim_end_matches("/s")).map_err(anyhow::Error::msg)?;
    ensure!(rate == 0 || rate >= BYTES_PER_SECOND_MIN, "the least rate is 1M; give a unit");
    Ok(rate)
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let findings = scrub(&Mount::require(&arguments.directory)?, arguments.rate)?;
    super::check::report(arguments.json, &findings)
}

fn scrub(mount: &Mount, rate: u64) -> Result<Findings> {
    let request = Request::Scrub(NonZeroU64::new(rate));
    let mut daemon = Connection::open(mount, &request)?.ok_or_else(|| has_died(mount))?;
    let mut progress = super::progress_bar();
    loop {
        match daemon.next_notice()? {
            Some(Notice::Progress(done_bytes, total_bytes)) => progress(done_bytes, total_bytes),
            Some(Notice::Scrubbed(findings)) => return Ok(findings),
            _ => bail!("the scrub was stopped before its end, because the daemon ended"),
        }
    }
}
