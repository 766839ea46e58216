//! `fsck.wsb`: the check as fsck(8) calls it.

use std::process::ExitCode;

use super::check;

pub const EXAMPLES: &str = "\
Examples:
  fsck.wsb /dev/nvme1n1
  fsck -t wsb -f -a /dev/nvme1n1

It never repairs. Exit status: 0 clean, 4 damaged, 8 could not check, 16 bad usage.";

#[derive(clap::Args)]
#[group(skip)]
#[command(args_override_self = true)]
pub struct Arguments {
    /// As at boot: do nothing unless -f is given, since mounting recovers a volume
    #[arg(short = 'a', short_alias = 'p')]
    automatic: bool,
    /// Check even with -a
    #[arg(short)]
    force: bool,
    /// Accepted, as is -y: there are no questions to answer
    #[arg(short = 'n', short_alias = 'y')]
    _answer: bool,
    #[command(flatten)]
    check: check::Arguments,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    if arguments.automatic && !arguments.force {
        return Ok(ExitCode::SUCCESS);
    }
    check::run(&arguments.check)
}
