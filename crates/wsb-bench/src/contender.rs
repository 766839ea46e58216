//! The contenders: their names, and how each is formatted, mounted and unmounted.

use std::fmt;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use tempfile::TempDir;
use wsb_core::{FormatOptions, Volume};

use crate::plan::MIB;
use crate::process::{Running, check_interrupt, command, run};
use crate::scratch::{self, Scratch};
use crate::size;
use crate::target::Ablation;
use crate::worker::Access;

/// The request size from which the hybrid bypasses the page cache, as in the WSBuffer paper.
const HYBRID_THRESHOLD_BYTES: u64 = MIB;

/// Without the page cache mergerfs writes fastest. By default it keeps 4 GiB of a device free.
const MERGERFS_OPTIONS: &str = "allow_other,cache.files=off,minfreespace=0";

#[derive(Clone, Debug, PartialEq)]
pub enum Contender {
    Embedded(Option<Ablation>),
    Mount,
    Client,
    Xfs,
    Ext4,
    Btrfs,
    Mergerfs,
    Fuse2fs,
    Raw,
    Direct,
    Hybrid,
    Directory(PathBuf),
}

pub const EMBEDDED: Contender = Contender::Embedded(None);
pub const PEERS: [Contender; 3] = [Contender::Xfs, Contender::Ext4, Contender::Btrfs];

pub const NAMED: [(&str, Contender, &str); 15] = [
    ("embedded", EMBEDDED, "The engine, called in-process"),
    ("mount", Contender::Mount, "The engine through wsb-fuse"),
    ("client", Contender::Client, "The mount, with the workload under `wsb-fuse run`"),
    ("xfs", Contender::Xfs, "Kernel peer"),
    ("ext4", Contender::Ext4, "Kernel peer"),
    ("btrfs", Contender::Btrfs, "Kernel peer"),
    ("mergerfs", Contender::Mergerfs, "FUSE peer: mergerfs over XFS"),
    ("fuse2fs", Contender::Fuse2fs, "FUSE peer: ext4 in user space"),
    ("raw", Contender::Raw, "The bare device with a deep queue; aligned one-file workloads only"),
    ("direct", Contender::Direct, "XFS with O_DIRECT and read-modify-write"),
    ("hybrid", Contender::Hybrid, "XFS, buffered below 1 MiB and direct from there"),
    ("no-direct-path", ablated(Ablation::DirectThreshold(u64::MAX)), "Ablation: no threshold"),
    ("whole-page-fill", ablated(Ablation::WholePageFill), "Ablation: stage 1 reads whole pages"),
    ("no-packing", ablated(Ablation::NoPacking), "Ablation: sparse blocks are not packed"),
    ("no-writer-flush", ablated(Ablation::NoWriterFlush), "Ablation: writers wait for flushers"),
];

pub const fn ablated(ablation: Ablation) -> Contender {
    Contender::Embedded(Some(ablation))
}

impl FromStr for Contender {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('=') {
            Some(("threshold", size)) => Ok(ablated(Ablation::DirectThreshold(size::parse(size)?))),
            Some(("dir", path)) => {
                ensure!(Path::new(path).is_dir(), "{path} is not a directory");
                Ok(Self::Directory(path.into()))
            }
            _ => (NAMED.into_iter().find(|(name, ..)| name.eq_ignore_ascii_case(text)))
                .map(|(_, contender, _)| contender)
                .context("no such contender; `wsb-bench list` names them"),
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (NAMED.iter().find(|(_, contender, _)| contender == self), self) {
            (Some((name, ..)), _) => formatter.write_str(name),
            (_, Self::Directory(path)) => write!(formatter, "dir={}", path.display()),
            (_, Self::Embedded(Some(Ablation::DirectThreshold(bytes)))) => {
                write!(formatter, "threshold={}", size::short(*bytes))
            }
            (None, other) => write!(formatter, "{other:?}"),
        }
    }
}

/// The `wsb-fuse` that was built with this program.
pub fn wsb_fuse() -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name("wsb-fuse");
    ensure!(path.exists(), "{} is missing; build the whole workspace", path.display());
    Ok(path)
}

impl Contender {
    /// The kernel's format underneath, with its mkfs options and mount options.
    ///
    /// Nothing may discard, which would punch holes in the scratch image, or initialise lazily,
    /// which would run beside the workload.
    fn kernel(&self) -> Option<(&'static str, &'static [&'static str], &'static str)> {
        const EXT4: &str = "nodiscard,lazy_itable_init=0,lazy_journal_init=0";
        match self {
            Self::Xfs | Self::Direct | Self::Hybrid | Self::Mergerfs => {
                Some(("xfs", &["-qfK"], "defaults"))
            }
            Self::Ext4 | Self::Fuse2fs => Some(("ext4", &["-qF", "-E", EXT4], "defaults")),
            Self::Btrfs => Some(("btrfs", &["-qfK"], "nodiscard")),
            _ => None,
        }
    }

    /// Fails if a program that the contender needs is missing.
    pub fn check_installed(&self) -> Result<()> {
        if let Some((name, ..)) = self.kernel() {
            run(command(format!("mkfs.{name}")).arg("-V")).with_context(|| {
                format!("install {name}'s tools, or leave {self} out with --on")
            })?;
        } else if matches!(self, Self::Mount | Self::Client) {
            wsb_fuse()?;
        }
        if matches!(self, Self::Mergerfs | Self::Fuse2fs) {
            let found = command(self.to_string()).arg("-V").output();
            found.with_context(|| format!("install {self}, or leave it out with --on"))?;
        }
        Ok(())
    }

    /// Whether an unchanged program can use the contender.
    pub fn suits_programs(&self) -> bool {
        !matches!(self, Self::Embedded(_) | Self::Raw | Self::Direct | Self::Hybrid)
    }

    /// The device for `contenders`, if any of them needs one.
    pub fn scratch_for<'a>(
        contenders: impl IntoIterator<Item = &'a Self>,
        options: &scratch::Options,
    ) -> Result<Option<Scratch>> {
        let needs_device = contenders.into_iter().any(|each| !matches!(each, Self::Directory(_)));
        needs_device.then(|| Scratch::new(options)).transpose()
    }

    /// Makes an empty place for one run.
    pub fn prepare(&self, scratch: Option<&Scratch>) -> Result<Place> {
        if let Self::Directory(parent) = self {
            return Ok(Place::Directory(TempDir::with_prefix_in("wsb-bench-", parent)?));
        }
        let scratch = scratch.context("there is no device")?;
        self.format(scratch)?;
        Ok(Place::Device(scratch.path.clone()))
    }

    pub fn format(&self, scratch: &Scratch) -> Result<()> {
        scratch.wipe()?;
        if let Some((name, options, _)) = self.kernel() {
            run(command(format!("mkfs.{name}")).args(options).arg(&scratch.path))?;
            scratch.fill_holes()?;
        } else if matches!(self, Self::Embedded(_) | Self::Mount | Self::Client) {
            let options = FormatOptions { force: true, ..FormatOptions::default() };
            Volume::format(&[&scratch.path], &options)?;
        }
        Ok(())
    }

    /// Makes the contender reachable, with cold caches. `place` is its device or its directory.
    pub fn mount(&self, place: &Path, memory_bytes: u64) -> Result<Mounted> {
        let unmounted = |access| Ok(Mounted { access, root: place.into(), mount: None });
        match *self {
            Self::Embedded(ablation) => return unmounted(Access::Embedded(ablation)),
            Self::Raw => return unmounted(Access::Raw),
            Self::Directory(_) => return unmounted(Access::Buffered),
            _ => {}
        }
        let mut mount = Mount::new()?;
        if *self == Self::Fuse2fs {
            let mut daemon = command("fuse2fs");
            daemon.arg(place).arg(&mount.point).args(["-f", "-o", "big_writes"]);
            mount.start_daemon(&mut daemon)?;
        } else if let Some((name, _, options)) = self.kernel() {
            run(command("mount").args(["-t", name, "-o", options]).arg(place).arg(&mount.point))?;
        } else {
            let mut daemon = command(wsb_fuse()?);
            daemon.args(["mount", "--foreground", "-o", "allow_other", "--memory"]);
            daemon.arg(memory_bytes.to_string()).arg(place).arg(&mount.point);
            mount.start_daemon(&mut daemon)?;
            mount.is_ours = true;
        }
        if *self == Self::Mergerfs {
            let lower = std::mem::replace(&mut mount, Mount::new()?);
            let mut daemon = command("mergerfs");
            daemon.args(["-f", "-o", MERGERFS_OPTIONS]).arg(&lower.point).arg(&mount.point);
            mount.lower = Some(Box::new(lower));
            mount.start_daemon(&mut daemon)?;
        }
        let access = match self {
            Self::Client => Access::Client,
            Self::Direct => Access::Direct { threshold_bytes: 0 },
            Self::Hybrid => Access::Direct { threshold_bytes: HYBRID_THRESHOLD_BYTES },
            _ => Access::Buffered,
        };
        Ok(Mounted { access, root: mount.point.clone(), mount: Some(mount) })
    }
}

/// What a contender is given for one run.
pub enum Place {
    Device(PathBuf),
    Directory(TempDir),
}

impl Place {
    pub fn path(&self) -> &Path {
        match self {
            Self::Device(path) => path,
            Self::Directory(directory) => directory.path(),
        }
    }
}

/// A contender that a worker can reach at `root`.
pub struct Mounted {
    pub access: Access,
    pub root: PathBuf,
    mount: Option<Mount>,
}

impl Mounted {
    /// The peak memory and the counters of our daemon, if there is one.
    pub fn daemon_figures(&self) -> Result<Option<(u64, serde_json::Value)>> {
        let Some(Mount { daemon: Some(daemon), point, is_ours: true, .. }) = &self.mount else {
            return Ok(None);
        };
        let stats = run(command(wsb_fuse()?).args(["stats", "--json"]).arg(point))?;
        let peak_bytes = crate::machine::peak_resident_bytes(daemon.0.id())?;
        Ok(Some((peak_bytes, serde_json::from_str(&stats)?)))
    }

    pub fn unmount(self) -> Result<()> {
        self.mount.map_or(Ok(()), |mut mount| mount.unmount())
    }
}

struct Mount {
    point: PathBuf,
    daemon: Option<Running>,
    /// Whether the daemon is `wsb-fuse`.
    is_ours: bool,
    /// The mount that this one is stacked on, which is dropped after it.
    lower: Option<Box<Mount>>,
}

impl Mount {
    fn new() -> Result<Self> {
        // Not a `TempDir`, which would empty a file system that failed to unmount.
        let point = TempDir::with_prefix("wsb-bench-")?.keep();
        Ok(Self { point, daemon: None, is_ours: false, lower: None })
    }

    fn start_daemon(&mut self, mount: &mut Command) -> Result<()> {
        let (log, log_end) = std::io::pipe()?;
        let mut daemon = Running(mount.stdout(Stdio::null()).stderr(log_end).spawn()?);
        // A notice of each mount would bury the report.
        let lines = BufReader::new(log).split(b'\n').map_while(Result::ok);
        let faults = lines.filter(|line| !line.starts_with(b" INFO"));
        std::thread::spawn(|| {
            faults.for_each(|line| eprintln!("{}", String::from_utf8_lossy(&line)))
        });
        while !self.is_mounted() {
            if let Some(status) = daemon.0.try_wait()? {
                bail!("{} ended with {status}", mount.get_program().display());
            }
            check_interrupt()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        self.daemon = Some(daemon);
        Ok(())
    }

    /// A mount whose daemon died cannot be examined, and counts as mounted.
    fn is_mounted(&self) -> bool {
        let device = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).ok();
        device(&self.point) != self.point.parent().and_then(device)
    }

    fn unmount(&mut self) -> Result<()> {
        let daemon = self.daemon.take();
        if self.is_ours && daemon.is_some() {
            run(command(wsb_fuse()?).arg("umount").arg(&self.point))?;
        } else if self.is_mounted() {
            run(command("umount").arg(&self.point))?;
        }
        if let Some(mut daemon) = daemon {
            let status = daemon.0.wait()?;
            ensure!(status.success(), "the daemon ended with {status}");
        }
        Ok(())
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // If the daemon fails to unmount, it is killed, and the second try clears its dead mount.
        let unmounted = self.unmount().or_else(|_| self.unmount());
        if let Err(error) = unmounted.and_then(|()| Ok(fs::remove_dir(&self.point)?)) {
            eprintln!("wsb-bench: {} is left behind: {error:#}", self.point.display());
        }
    }
}
