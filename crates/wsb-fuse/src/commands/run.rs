//! `wsb-fuse run`: becomes a program that has the client library preloaded.

use std::ffi::OsString;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use wsb_client::LIBRARY;

/// Where a package puts the library, from the directory of this program.
const PACKAGED: &str = "../lib/wsbuffer/libwsb_client.so";
/// Root's copy must be readable after a program has changed its user.
const SYSTEM_CACHE: &str = "/var/cache";

const EXAMPLES: &str = "\
Examples:
  wsb-fuse run redis-server --dir /data
  wsb-fuse run --write-library /usr/local/lib/libwsb_client.so";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Write the library to PATH, for use in LD_PRELOAD, and run nothing
    #[arg(long, value_name = "PATH", conflicts_with = "command")]
    write_library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(
        value_name = "PROGRAM",
        required_unless_present = "write_library",
        trailing_var_arg = true
    )]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if let Some(path) = &arguments.write_library {
        return write_library(path).map(|()| ExitCode::SUCCESS);
    }
    let mut preload = find_library()?.into_os_string();
    ensure!(
        !preload.as_bytes().iter().any(|byte| b" :".contains(byte)),
        "LD_PRELOAD cannot name {}, which has a space or a colon; set XDG_CACHE_HOME",
        preload.display()
    );
    // Ours goes last, since a call that it serves reaches no later library.
    if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        preload = [others, preload].join(":".as_ref());
    }
    let (program, rest) = arguments.command.split_first().context("no program is named")?;
    let error = Command::new(program).args(rest).env("LD_PRELOAD", preload).exec();
    super::complain(&format!("cannot run {}: {error}", program.display()));
    // The statuses of a shell.
    Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into())
}

fn find_library() -> Result<PathBuf> {
    let is_ours = |path: &PathBuf| fs::read(path).is_ok_and(|bytes| bytes == LIBRARY);
    let packaged = std::env::current_exe()?.with_file_name(PACKAGED).canonicalize();
    if let Some(packaged) = packaged.ok().filter(is_ours) {
        return Ok(packaged);
    }
    let directory = cache_directory()?.join("wsbuffer");
    let mut version = DefaultHasher::new();
    version.write(LIBRARY);
    let path = directory.join(format!("libwsb_client-{:016x}.so", version.finish()));
    if !is_ours(&path) {
        fs::create_dir_all(&directory)
            .and_then(|()| fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)))
            .with_context(|| format!("cannot make {} for the library", directory.display()))?;
        write_library(&path)?;
    }
    Ok(path)
}

/// Root ignores the environment, which `sudo` may have kept from a user who can write there.
fn cache_directory() -> Result<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Ok(SYSTEM_CACHE.into());
    }
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let usual = std::env::home_dir().map(|home| home.join(".cache"));
    let found = chosen.into_iter().chain(usual).find(|path| path.is_absolute());
    found.context("there is no home directory to keep the library in; set XDG_CACHE_HOME")
}

/// Replaces the file in one step, since running programs may have the old one mapped.
fn write_library(path: &Path) -> Result<()> {
    let write = || -> std::io::Result<()> {
        let absolute = std::path::absolute(path)?;
        let mut draft = tempfile::NamedTempFile::new_in(absolute.parent().unwrap_or(&absolute))?;
        draft.write_all(LIBRARY)?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
        Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write the library to {}", path.display()))
}
