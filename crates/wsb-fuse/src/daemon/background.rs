//! Puts the daemon in the background once its mount works.
//!
//! The command starts itself again and waits for one byte on the child's standard output. Until
//! then the child shares the terminal, so it prints its own errors and hears Ctrl-C.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail};

/// Set in the environment of the child.
const IS_CHILD: &str = "WSB_FUSE_BACKGROUND_CHILD";

/// Whether this process was started by [`launch`].
pub fn is_child() -> bool {
    std::env::var_os(IS_CHILD).is_some()
}

/// Runs this command line again as a child, and returns when it has mounted or failed.
pub fn launch() -> Result<ExitCode> {
    let mut arguments = std::env::args_os();
    let (mut ready, announcer) = std::io::pipe()?;
    // The real name, unlike /proc/self/exe, lets ps and pgrep show the daemon as wsb-fuse.
    let mut child = Command::new(std::env::current_exe()?)
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .env(IS_CHILD, "1")
        .stdin(Stdio::null())
        .stdout(announcer)
        .spawn()
        .context("cannot start the daemon")?;
    if ready.read_exact(&mut [0]).is_ok() {
        return Ok(ExitCode::SUCCESS);
    }
    let status = child.wait()?;
    match status.code() {
        Some(1..) => Ok(ExitCode::FAILURE),
        _ => bail!("the daemon ended before it had mounted: {status}"),
    }
}

/// In the child: leaves the terminal and the working directory, and lets the parent return.
pub fn announce_ready() -> Result<()> {
    let parent = rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stdout(), 0)?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::process::setsid()?;
    std::env::set_current_dir("/")?;
    crate::log::use_system_log();
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    // The mount stands even if nobody waits for the news any longer.
    _ = rustix::io::write(parent, b"\n");
    Ok(())
}
