//! `wsb-fuse mount`: checks the arguments, creates what `--create` asks for and starts a daemon.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use wsb_core::{FormatOptions, Volume};

use crate::control::SOCKET_ATTRIBUTE;
use crate::daemon::{Daemon, background};
use crate::mounting::{Mount, MountOptions, Route};

#[derive(clap::Args)]
pub struct Arguments {
    /// Make and format images of this size, and make the directory, if they do not exist
    #[arg(long, value_name = "SIZE", value_parser = super::parse_size)]
    create: Option<u64>,
    /// The limit for buffers and caches [default: a quarter of the machine or container]
    #[arg(long, value_name = "SIZE", value_parser = super::parse_size)]
    memory: Option<u64>,
    /// Stay in the foreground and log to standard error
    #[arg(short, long)]
    foreground: bool,
    /// allow_other, ro, nosuid, nodev, noexec, noatime, sync, no_io_uring, kernel=RELEASE
    #[arg(short, value_name = "OPT,...", value_delimiter = ',')]
    options: Vec<String>,
    /// All block devices or image files of the volume, in any order
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<PathBuf>,
    /// The mount point
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { create, memory, foreground, options, devices, directory } = arguments;
    let options = MountOptions::parse(options)?;
    if !foreground && !background::is_child() {
        return background::launch();
    }
    if let Some(device) = devices.iter().find(|device| device.is_dir()) {
        bail!("{} is a directory; name the devices first, then the mount point", device.display());
    }
    let route = Route::choose()?;
    let mut created = Created::default();
    if create.is_some() {
        created.directory(directory)?;
    }
    prepare_mount_point(directory)?;
    if let Some(size_bytes) = *create {
        created.images(devices, size_bytes)?;
    }
    let daemon = Daemon::start(route, devices, directory, *memory, &options)?;
    created.keep();

    if *foreground {
        tracing::info!("mounted on {}", directory.display());
        daemon.run()?;
    } else {
        background::announce_ready()?;
        daemon.run().inspect_err(|error| tracing::error!("{error:#}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Refuses what cannot be a mount point, and clears a mount that a killed daemon left there.
fn prepare_mount_point(directory: &Path) -> Result<()> {
    let name = directory.display();
    let found = Mount::find(directory).context("cannot use the mount point")?;
    if let Some(mount) = found.filter(|mount| mount.is_mount_point) {
        ensure!(mount.ask(SOCKET_ATTRIBUTE)?.is_none(), "a volume is already mounted on {name}");
        mount.detach()?;
    }
    ensure!(directory.is_dir(), "the mount point {name} is not a directory");
    Ok(())
}

/// What `--create` made. Dropping it removes all that, so a failed mount changes nothing.
#[derive(Default)]
struct Created {
    /// Outermost first.
    directories: Vec<PathBuf>,
    images: Vec<PathBuf>,
}

impl Created {
    fn directory(&mut self, directory: &Path) -> Result<()> {
        let missing: Vec<_> = directory.ancestors().take_while(|path| is_missing(path)).collect();
        for path in missing.into_iter().rev().filter(|path| path.file_name().is_some()) {
            std::fs::create_dir(path).with_context(|| format!("cannot make {}", path.display()))?;
            self.directories.push(path.into());
        }
        Ok(())
    }

    fn images(&mut self, devices: &[PathBuf], size_bytes: u64) -> Result<()> {
        let Some(missing) = devices.iter().find(|device| is_missing(device)) else { return Ok(()) };
        if let Some(existing) = devices.iter().find(|device| !is_missing(device)) {
            bail!(
                "{} exists but {} does not, and --create never formats an existing device",
                existing.display(),
                missing.display()
            );
        }
        let options = FormatOptions { size_bytes: Some(size_bytes), ..FormatOptions::default() };
        Volume::format(devices, &options)?;
        self.images = devices.to_vec();
        Ok(())
    }

    fn keep(mut self) {
        self.directories.clear();
        self.images.clear();
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        self.images.iter().for_each(|image| _ = std::fs::remove_file(image));
        self.directories.iter().rev().for_each(|directory| _ = std::fs::remove_dir(directory));
    }
}

fn is_missing(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}
