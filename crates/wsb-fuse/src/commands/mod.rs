//! The command line: its verbs, and what they share.

mod add;
mod check;
mod detach;
mod format;
mod fsck_helper;
mod info;
mod manuals;
mod mount;
mod mount_helper;
mod probe;
mod prometheus;
mod run;
mod salvage;
mod scrub;
mod stats;
mod top;
mod umount;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, FromArgMatches, Parser};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::fs::{Mode, OFlags};

const PROGRAM: &str = "wsb-fuse";
/// The exit status for a damaged volume, as in fsck(8).
const DAMAGE_FOUND: u8 = 4;

const EXAMPLES: &str = "\
Examples:
  wsb-fuse mount --create 4G demo.img mnt
  wsb-fuse format /dev/nvme1n1 /dev/nvme2n1
  wsb-fuse mount --memory 8G -o allow_other /dev/nvme1n1 /dev/nvme2n1 /data
  wsb-fuse run redis-server --dir /data
  wsb-fuse top /data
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
    /// Describe a volume, mounted or not
    Info(info::Arguments),
    /// Show live what a mounted volume is doing
    Top(top::Arguments),
    /// Show the counters of a mounted volume
    Stats(stats::Arguments),
    /// Verify every checksum of a mounted volume, at a limited rate
    Scrub(scrub::Arguments),
    /// Verify the structure, the free space and every checksum of an unmounted volume
    Check(check::Arguments),
    /// Copy all that is readable out of a damaged volume, and list what is not
    Salvage(salvage::Arguments),
    /// Print a script that completes this command in a shell
    Completions(manuals::CompletionArguments),
    /// Make an empty WSBuffer volume
    #[command(name = "mkfs.wsb", hide = true, after_help = format::HELPER_EXAMPLES)]
    FormatHelper(format::Arguments),
    /// Mount a WSBuffer volume, for mount(8) and fstab
    #[command(name = "mount.wsb", hide = true)]
    MountHelper(mount_helper::Arguments),
    /// Verify an unmounted WSBuffer volume, for fsck(8)
    #[command(name = "fsck.wsb", hide = true, after_help = fsck_helper::EXAMPLES)]
    CheckHelper(fsck_helper::Arguments),
    #[command(hide = true)]
    Manuals(manuals::ManualArguments),
    #[command(hide = true)]
    Probe(probe::Arguments),
    #[command(hide = true)]
    Detach(detach::Arguments),
}

/// Runs the verb on the command line.
pub fn run() -> ExitCode {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let called_as = words.first().and_then(|path| Path::new(path).file_name()?.to_str());
    let helper = called_as.filter(|name| is_helper(name)).map(OsString::from);
    // A helper's name is its verb.
    let (command, verb_name) = match helper {
        Some(name) => {
            words[0].clone_from(&name);
            (Verb::command().no_binary_name(true), Some(name))
        }
        None => (Verb::command(), words.get(1).cloned()),
    };
    let (usage_error, failure) = match verb_name.unwrap_or_default().to_str() {
        Some("check" | "scrub" | "fsck.wsb") => (check::USAGE_ERROR, check::OPERATIONAL_ERROR),
        Some("mount.wsb") => (mount_helper::USAGE_ERROR, mount_helper::MOUNT_FAILURE),
        _ => (2, 1),
    };
    let verb = match command.try_get_matches_from(words).and_then(|it| Verb::from_arg_matches(&it))
    {
        Ok(verb) => verb,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { usage_error.into() } else { ExitCode::SUCCESS };
        }
    };
    let outcome = match verb {
        Verb::Format(arguments) | Verb::FormatHelper(arguments) => format::run(arguments),
        Verb::Mount(arguments) => mount::run(arguments),
        Verb::Umount(arguments) => umount::run(&arguments),
        Verb::Run(arguments) => run::run(&arguments),
        Verb::Add(arguments) => add::run(&arguments),
        Verb::Check(arguments) => check::run(&arguments),
        Verb::Salvage(arguments) => salvage::run(&arguments),
        Verb::Stats(arguments) => stats::run(&arguments),
        Verb::Info(arguments) => info::run(&arguments),
        Verb::Top(arguments) => top::run(&arguments),
        Verb::Scrub(arguments) => scrub::run(&arguments),
        Verb::Completions(arguments) => manuals::print_completions(&arguments),
        Verb::MountHelper(arguments) => mount_helper::run(arguments),
        Verb::CheckHelper(arguments) => fsck_helper::run(&arguments),
        Verb::Manuals(arguments) => manuals::write_manuals(&arguments),
        Verb::Probe(arguments) => probe::run(&arguments),
        Verb::Detach(arguments) => detach::run(&arguments),
    };
    outcome.unwrap_or_else(|error| {
        complain(&format!("{error:#}"));
        failure.into()
    })
}

/// Whether this is one of the names by which mkfs(8), mount(8) and fsck(8) run the program.
fn is_helper(name: &str) -> bool {
    matches!(name, "mkfs.wsb" | "mount.wsb" | "fsck.wsb")
}

/// Unlike [`Path::is_dir`], this holds for a dead mount, and for one that admits only its owner.
fn is_directory(path: &Path) -> bool {
    rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty()).is_ok()
}

/// Refuses devices and a directory that look swapped, before anything is made of either.
fn check_order(devices: &[PathBuf], directory: &Path) -> Result<()> {
    const ADVICE: &str = "name the devices first, then the directory";
    if let Some(device) = devices.iter().find(|device| is_directory(device)) {
        bail!("{} is a directory; {ADVICE}", device.display());
    }
    let is_image = |path: &Path| path.extension().is_some_and(|extension| extension == "img");
    let is_lone_image =
        is_image(directory) && !devices.iter().any(|it| it.exists() || is_image(it));
    if !is_directory(directory) && (directory.exists() || is_lone_image) {
        bail!("{} is not a directory; {ADVICE}", directory.display());
    }
    Ok(())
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

/// Prints `object` as JSON, or else the lines that describe it to people.
fn report(
    json: bool,
    object: &impl serde::Serialize,
    describe: impl FnOnce() -> Vec<String>,
) -> Result<()> {
    Ok(print(&if json { vec![serde_json::to_string_pretty(object)?] } else { describe() })?)
}

fn complain(message: &str) {
    _ = writeln!(std::io::stderr(), "{PROGRAM}: {message}");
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
