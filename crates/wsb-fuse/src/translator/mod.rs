//! Translates FUSE operations into calls of wsb-core.
//!
//! `names`, `attributes` and `data` hold each operation once, as a function that returns a
//! result; `requests` only carries them over fuser. The kernel checks permissions and keeps
//! locks. Nothing is kept per looked-up inode: only open files and nameless inodes cost memory.

mod attributes;
mod caller;
mod convert;
mod data;
mod leasing;
mod nameless;
mod names;
mod open_files;
mod requests;
mod unseen_writes;

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fuser::{Errno, INodeNo, Notifier};
use wsb_core::{InodeId, Options, Space, Volume};

use self::nameless::Nameless;
use self::open_files::OpenFiles;
pub use self::requests::Requests;
use crate::control::{Listener, Notice, Status};
use crate::kernel::{Features, Release};
use crate::latency::{Latencies, Recorder};
use crate::leases::{Cause, Leases};
use crate::mounting::MountOptions;

/// The error number with which an operation fails.
#[derive(Clone, Copy, PartialEq)]
struct Refusal(i32);

type Result<T> = std::result::Result<T, Refusal>;

impl From<wsb_core::Error> for Refusal {
    fn from(error: wsb_core::Error) -> Self {
        Self(error.errno())
    }
}

impl From<Refusal> for Errno {
    fn from(refusal: Refusal) -> Self {
        Self::from_i32(refusal.0)
    }
}

/// What a request may make the kernel drop. A file's pages are not among these: they stay locked
/// while requests are served, so dropping them from within one could deadlock.
enum Cached {
    Attributes,
    Listing,
}

/// A mounted volume, and the little that FUSE makes a daemon remember.
pub struct Translator {
    open_files: OpenFiles,
    nameless: Nameless,
    leases: Leases,
    volume: Arc<Volume>,
    kernel: Release,
    keeps_access_times: bool,
    durable_within: Duration,
    control: Arc<Listener>,
    latencies: Latencies<Recorder>,
    features: OnceLock<Features>,
    notifier: OnceLock<Notifier>,
    closed: OnceLock<wsb_core::Result<()>>,
}

impl Translator {
    /// Prepares to serve `volume`, which was opened with the options `engine`.
    pub fn new(
        volume: Arc<Volume>,
        engine: &Options,
        options: &MountOptions,
        control: Arc<Listener>,
    ) -> Self {
        Self {
            open_files: OpenFiles::default(),
            nameless: Nameless::default(),
            leases: Leases::new(&volume, options.keeps_access_times()),
            volume,
            kernel: options.kernel,
            keeps_access_times: options.keeps_access_times(),
            durable_within: engine.durable_within,
            control,
            latencies: Latencies::default(),
            features: OnceLock::new(),
            notifier: OnceLock::new(),
            closed: OnceLock::new(),
        }
    }

    /// Gives the translator its way to tell the kernel of changes, before the first request.
    pub fn notify_through(&self, notifier: Notifier, connection: OwnedFd) {
        self.leases.notify_through(notifier.clone(), connection);
        self.notifier.get_or_init(|| notifier);
    }

    /// Makes everything durable and refuses later changes. Every call has the first's outcome.
    pub fn close(&self) -> wsb_core::Result<()> {
        let close = || {
            self.control.tell(&Notice::Closing);
            self.leases.close();
            // The kernel sends no last releases and forgets when it unmounts.
            self.open_files.clear();
            self.nameless.clear();
            self.volume.close().and(self.leases.check_nothing_lost())
        };
        self.closed.get_or_init(close).clone()
    }

    fn features(&self) -> Features {
        self.features.get().copied().unwrap_or_default()
    }

    /// Tells the kernel of a change that it does not expect.
    fn invalidate(&self, id: InodeId, what: Cached) {
        let first_offset = match what {
            Cached::Attributes => -1,
            Cached::Listing => 0,
        };
        if let Some(kernel) = self.notifier.get()
            && let Err(error) = kernel.inval_inode(INodeNo(id.0), first_offset, 0)
        {
            tracing::warn!("cannot refresh the kernel's copy of inode {}: {error}", id.0);
        }
    }

    fn status(&self) -> Status {
        Status {
            pid: std::process::id(),
            direct_handles: self.features().direct_handles,
            durable_within_ms: self.durable_within.as_millis() as u64,
            latencies: self.latencies.snapshot(),
            client: self.leases.stats(),
            stats: self.volume.stats(),
        }
    }

    fn space(&self) -> Space {
        self.nameless.wait_for_deletions();
        let set_aside_bytes = self.leases.settle_all();
        let space = self.volume.space();
        Space { available_bytes: space.available_bytes + set_aside_bytes, ..space }
    }

    fn sync_volume(&self) -> Result<()> {
        self.nameless.wait_for_deletions();
        self.leases.settle_all();
        Ok(self.volume.sync().and(self.leases.check_nothing_lost())?)
    }

    /// Runs an operation that needs space. `unlink` returns before its file is deleted, so a
    /// lack of space counts only once such deletions are done, and leases have given theirs back.
    fn with_space<T>(&self, operation: impl Fn() -> wsb_core::Result<T>) -> Result<T> {
        match operation() {
            Err(error) if error.errno() == libc::ENOSPC => {
                self.leases.revoke_all(Cause::Space);
                self.nameless.wait_for_deletions();
                Ok(operation()?)
            }
            outcome => Ok(outcome?),
        }
    }
}
