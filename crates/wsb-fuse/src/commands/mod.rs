//! The command line: its verbs, and what they share.

mod add;
mod check;
mod detach;
mod format;
mod mount;
mod run;
mod salvage;
mod stats;
mod umount;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::Parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The exit status for a damaged volume, as in fsck(8).
const DAMAGE_FOUND: u8 = 4;

const EXAMPLES: &str = "\
Examples:
  wsb-fuse mount --create 4G demo.img mnt
  wsb-fuse format /dev/nvme1n1 /dev/nvme2n1
  wsb-fuse mount --memory 8G -o allow_other /dev/nvme1n1 /dev/nvme2n1 /data
  wsb-fuse run redis-server --dir /data
  wsb-fuse stats /data
  wsb-fuse umount /data

Sizes are binary: 4G, 4g, 4GB and 4GiB are the same, and 1.5T works.";

/// WSBuffer: a crash-safe file system on raw devices or image files
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
enum Verb {
    /// Make an empty volume on one or more devices or image files
    Format(format::Arguments),
    /// Mount a volume on a directory
    Mount(mount::Arguments),
    /// Unmount, and return when everything is durable and the devices are free
    #[command(alias = "unmount")]
    Umount(umount::Arguments),
    /// Run a program with the client library, which takes its writes and syncs off FUSE
    Run(run::Arguments),
    /// Grow a mounted volume by a device or an image file
    Add(add::Arguments),
    /// Verify the structure, the free space and every checksum of an unmounted volume
    Check(check::Arguments),
    /// Copy all that is readable out of a damaged volume, and list what is not
    Salvage(salvage::Arguments),
    /// Show the counters of a mounted volume
    Stats(stats::Arguments),
    #[command(hide = true)]
    Detach(detach::Arguments),
}

/// Runs the verb on the command line.
pub fn run() -> ExitCode {
    let verb = match Verb::try_parse() {
        Ok(verb) => verb,
        Err(error) if error.use_stderr() && std::env::args_os().nth(1) == Some("check".into()) => {
            _ = error.print();
            return check::USAGE_ERROR.into();
        }
        Err(error) => error.exit(),
    };
    let failure = if matches!(verb, Verb::Check(_)) { check::OPERATIONAL_ERROR } else { 1 };
    let outcome = match verb {
        Verb::Format(arguments) => format::run(arguments),
        Verb::Mount(arguments) => mount::run(&arguments),
        Verb::Umount(arguments) => umount::run(&arguments),
        Verb::Run(arguments) => run::run(&arguments),
        Verb::Add(arguments) => add::run(&arguments),
        Verb::Check(arguments) => check::run(&arguments),
        Verb::Salvage(arguments) => salvage::run(&arguments),
        Verb::Stats(arguments) => stats::run(&arguments),
        Verb::Detach(arguments) => detach::run(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        complain(&format!("{error:#}"));
        failure.into()
    })
}

fn parse_size(text: &str) -> Result<u64, String> {
    let size = parse_size::Config::new().with_binary().parse_size(text);
    size.map_err(|error| format!("{error}; write a size such as 512M, 4G or 1.5T"))
}

/// Prints a report. A reader that has seen enough, such as `head`, is no error.
fn print(lines: &[String]) -> std::io::Result<()> {
    match writeln!(std::io::stdout(), "{}", lines.join("\n")) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}

fn complain(message: &str) {
    _ = writeln!(std::io::stderr(), "wsb-fuse: {message}");
}

/// Returns a callback for bytes done and bytes in all, which draws a bar if on a terminal.
fn progress_bar() -> impl FnMut(u64, u64) {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")
        .expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    move |done_bytes, total_bytes| {
        bar.set_length(total_bytes);
        bar.set_position(done_bytes);
    }
}
