//! `wsb-fuse mount`: checks the arguments, creates what `--create` asks for and starts a daemon.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use wsb_core::{FormatOptions, Volume};

use crate::control::SOCKET_ATTRIBUTE;
use crate::daemon::{Daemon, background};
use crate::mounting::{Mount, MountOptions, Route, find_devices};

const EXAMPLES: &str = "\
Examples:
  wsb-fuse mount --create 4G demo.img mnt
  wsb-fuse mount --memory 8G -o allow_other,noatime /dev/nvme1n1 /data
  wsb-fuse mount --foreground LABEL=data /data

Mount options:
  allow_other     admit other users, subject to modes and ACLs
  ro, nosuid, nodev, noexec, noatime, sync
                  as in mount(8), with their opposites
  memory=SIZE     the same as --memory
  device=PATH     one more DEVICE
  nodiscard       do not tell the devices of freed space
  no_escort       wait for requests with plain blocking reads
  no_io_uring     drive the devices with pread and pwrite
  kernel=RELEASE  use nothing newer than this Linux release";

#[derive(clap::Args, Default)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Make and format images of this size, and make the directory, if they do not exist
    #[arg(long, value_name = "SIZE", value_parser = super::parse_size)]
    create: Option<u64>,
    /// The limit for buffers and caches; by default a quarter of the machine or container
    #[arg(long, value_name = "SIZE", value_parser = super::parse_size)]
    memory: Option<u64>,
    /// Stay in the foreground, log to standard error, and tell systemd when the mount works
    #[arg(short, long)]
    foreground: bool,
    /// Mount options, listed below
    #[arg(short, value_name = "OPT,...", value_delimiter = ',')]
    pub options: Vec<String>,
    /// All the volume's image files, any of its block devices, UUID=... or LABEL=...
    #[arg(value_name = "DEVICE", required = true)]
    pub devices: Vec<PathBuf>,
    /// The mount point
    #[arg(value_name = "DIR")]
    pub directory: PathBuf,
}

impl Arguments {
    /// What a line of fstab asks for.
    pub fn new(source: PathBuf, directory: PathBuf, options: Vec<String>) -> Result<Self> {
        Self { devices: vec![source], directory, options, ..Self::default() }.absorb_options()
    }

    /// Turns the options that stand for arguments into those arguments.
    fn absorb_options(mut self) -> Result<Self> {
        for word in std::mem::take(&mut self.options) {
            match word.split_once('=') {
                Some(("device", path)) => self.devices.push(path.into()),
                Some(("memory", size)) => {
                    let bytes = super::parse_size(size).map_err(|why| anyhow!("{word}: {why}"))?;
                    self.memory = Some(bytes);
                }
                _ => self.options.push(word),
            }
        }
        Ok(self)
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { create, memory, foreground, options, devices, directory } =
        arguments.absorb_options()?;
    let options = MountOptions::parse(&options)?;
    if !foreground && !background::is_child() {
        return background::launch();
    }
    super::check_order(&devices, &directory)?;
    let route = Route::choose()?;
    // The daemon leaves this directory, and its reports should still name the devices usefully.
    let devices = find_devices(&devices)?.into_iter().map(std::path::absolute);
    let devices = devices.collect::<std::io::Result<Vec<_>>>()?;
    let mut created = Created::default();
    if create.is_some() {
        created.directory(&directory)?;
    }
    prepare_mount_point(&directory)?;
    if let Some(size_bytes) = create {
        created.images(&devices, size_bytes)?;
    }
    let what = format!("{} on {}", devices[0].display(), directory.canonicalize()?.display());
    let daemon = Daemon::start(route, &devices, &directory, memory, &options).map_err(advise)?;
    created.keep();

    if foreground {
        if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
            tracing::warn!("cannot tell the service manager that the mount works: {error}");
        }
    } else {
        background::announce_ready()?;
    }
    tracing::info!("mounted {what}");
    let outcome = daemon.run();
    match &outcome {
        Ok(()) => tracing::info!("unmounted {what}"),
        Err(error) if !foreground => tracing::error!("{what}: {error:#}"),
        Err(_) => {}
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Adds the next step to the failures that have one.
fn advise(error: anyhow::Error) -> anyhow::Error {
    let advice = match error.downcast_ref().map(wsb_core::Error::errno) {
        Some(libc::ENODEV) => "`wsb-fuse info DEVICE` shows which",
        Some(libc::EUCLEAN) => "try `-o ro`, or copy out what is left with `wsb-fuse salvage`",
        // Only fusermount3 knows where its configuration is, and it tells only in words.
        _ if format!("{error:#}").contains("user_allow_other") => {
            "have root add the line user_allow_other there, or leave out allow_other"
        }
        _ => return error,
    };
    anyhow!("{error:#}; {advice}")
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
