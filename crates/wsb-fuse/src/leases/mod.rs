//! The daemon's side of the preload client: queues in shared memory, and the leases that let them
//! stand in for FUSE requests.
//!
//! Two rules keep a queued write as visible as any other. A file is *settled*, which applies its
//! queues, before any request looks at it. And a file is leased only while the kernel has nothing
//! of it to answer from: no cached handle, no page, and attributes that expire at once.
//!
//! ```text
//! queues    making, handing out and finding queues
//! server    the thread of one queue
//! file      one file's leases: granting, settling, revoking
//! kernel    what the kernel is told
//! memory    the shared memory
//! stats     what is counted
//! ```
//!
//! Lock order: a file's state, then the engine or the counts. The two tables are leaves. Telling the
//! kernel a size waits for a page lock, which a request may hold while it waits for the state. So
//! that is done with the state unlocked, and never for a request that moves a cached page.

mod file;
mod kernel;
mod memory;
mod queues;
mod server;
mod stats;

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use dashmap::DashMap;
use fuser::Notifier;
use rustix::thread::CpuSet;
use wsb_client::handshake::{Offer, Token};
use wsb_core::{Error, InodeId, Inodes, Result, Volume};

use self::file::{LeasedFile, Ticket};
use self::kernel::Kernel;
use self::queues::Queues;
use self::stats::Counts;
pub use self::stats::{Cause, ClientStats};

/// What the kernel has open of a file.
#[derive(Clone, Copy, Default)]
pub struct Handles {
    /// All of them.
    pub count: u32,
    /// Whether one of them uses the page cache, or has been mapped.
    pub use_page_cache: bool,
}

/// What every part of this module needs.
struct Context {
    inodes: Inodes,
    kernel: OnceLock<Kernel>,
    keeps_access_times: bool,
    /// Those that the daemon may use.
    cores: Option<CpuSet>,
    counts: Counts,
    is_closed: AtomicBool,
    /// Each file's first failure of a write that had already returned.
    lost: DashMap<InodeId, Error>,
}

impl Context {
    fn check_nothing_lost(&self, id: InodeId) -> Result<()> {
        self.lost.get(&id).map_or(Ok(()), |error| Err(error.clone()))
    }
}

/// All queues and leases of a mount.
pub struct Leases {
    /// The open files that a client has asked about.
    files: DashMap<InodeId, Arc<LeasedFile>>,
    queues: Queues,
    context: Arc<Context>,
}

impl Leases {
    /// Starts no thread and takes no memory until a client asks.
    pub fn new(volume: &Volume, keeps_access_times: bool) -> Self {
        let context = Arc::new(Context {
            inodes: volume.inodes().clone(),
            kernel: OnceLock::new(),
            keeps_access_times,
            cores: rustix::thread::sched_getaffinity(None).ok(),
            counts: Counts::default(),
            is_closed: false.into(),
            lost: DashMap::new(),
        });
        let queues = Queues::new(Arc::clone(&context), volume.stats().memory_limit_bytes);
        Self { files: DashMap::new(), queues, context }
    }

    /// Must be called before the first request.
    pub fn notify_through(&self, notifier: Notifier, connection: OwnedFd) {
        self.context.kernel.get_or_init(|| Kernel { notifier, connection });
    }

    /// Offers a lease through a writable, direct handle, on the queue `spare` if that exists.
    pub fn offer(
        &self,
        id: InodeId,
        may_read: bool,
        spare: Token,
        handles: impl FnOnce() -> Handles,
    ) -> Option<Offer> {
        let offer = || {
            let file = self.find_or_add(id).map_err(|_| Cause::Failure)?;
            let offer = self.queues.offer(spare, Ticket::issue(&file, may_read, handles)?)?;
            Ok(Offer { inode: id.0, ..offer })
        };
        offer().inspect_err(|cause| self.context.counts.note_refusal(*cause)).ok()
    }

    /// Ends the file's leases, and grants none until it is closed.
    pub fn bar(&self, id: InodeId, cause: Cause) -> Result<()> {
        self.find_or_add(id).map(|file| file.bar(cause))
    }

    pub fn keep_offsets(&self, id: InodeId) {
        self.find(id).inspect(|file| file.keep_offsets());
    }

    /// Applies the file's queued writes. Returns whether more may follow, in which case the kernel
    /// must not keep its attributes.
    pub fn settle(&self, id: InodeId) -> bool {
        self.find(id).is_some_and(|file| file.settle())
    }

    /// Settles, and fails if a queued write of the file ever has.
    pub fn settle_for_sync(&self, id: InodeId) -> Result<()> {
        self.settle(id);
        self.context.check_nothing_lost(id)
    }

    /// Fails if any queued write has.
    pub fn check_nothing_lost(&self) -> Result<()> {
        self.context.lost.iter().next().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Settles every file. Returns the space that is set aside for later writes.
    pub fn settle_all(&self) -> u64 {
        self.all().iter().filter(|file| file.settle()).map(|file| file.reserved_bytes()).sum()
    }

    /// Whether a client has asked about any open file.
    pub fn is_in_use(&self) -> bool {
        !self.files.is_empty()
    }

    /// Whether a client has asked about this one.
    pub fn knows(&self, id: InodeId) -> bool {
        self.files.contains_key(&id)
    }

    /// Runs a change that may make the file longer. It tells the kernel nothing.
    pub fn change<T>(&self, id: InodeId, change: impl FnOnce() -> T) -> T {
        if let Some(file) = self.find(id) {
            return file.change(change);
        }
        let outcome = change();
        // A lease that was granted meanwhile has been told the old size.
        self.find(id).inspect(|file| file.change(|| ()));
        outcome
    }

    /// The same for a write from the kernel, which is given the offset that it should have.
    pub fn write<T>(
        &self,
        id: InodeId,
        offset: u64,
        appends: bool,
        write: impl FnOnce(u64) -> T,
    ) -> T {
        match appends.then(|| self.find(id)).flatten() {
            Some(file) => file.append(offset, write),
            None => self.change(id, || write(offset)),
        }
    }

    /// Call this with no lock held that write-back needs.
    pub fn announce_size(&self, id: InodeId) {
        self.find(id).inspect(|file| file.announce_size());
    }

    /// Runs a change that no lease may outlast, not even one that was granted meanwhile.
    pub fn change_attributes<T>(&self, id: InodeId, change: impl FnOnce() -> T) -> T {
        self.revoke(id, Cause::Attributes);
        let outcome = change();
        self.revoke(id, Cause::Attributes);
        outcome
    }

    /// Call this before reading the file for the kernel's page cache.
    pub fn will_fill_cache(&self, id: InodeId) {
        if let Some(file) = self.find(id) {
            file.revoke(Cause::PageCache);
        }
    }

    /// Ends every lease, without waiting for the clients, and applies what they published.
    pub fn revoke_all(&self, cause: Cause) {
        self.all().iter().for_each(|file| file.revoke(cause));
    }

    /// Call this once a new handle is counted, and before it is answered.
    pub fn opened(&self, id: InodeId, is_direct: bool) {
        self.revoke(id, if is_direct { Cause::SecondHandle } else { Cause::PageCache });
    }

    /// Runs `uncount`, which takes away a handle. Handles cannot be told apart, so all leases end.
    pub fn release(&self, id: InodeId, uncount: impl FnOnce(), handles: impl FnOnce() -> Handles) {
        // First, since whoever finds no handle left forgets the file.
        self.revoke(id, Cause::Closed);
        uncount();
        self.files.remove_if(&id, |_, _| handles().count == 0);
    }

    /// Applies what is queued and lets go of the files, before the volume closes.
    pub fn close(&self) {
        self.context.is_closed.store(true, SeqCst);
        self.revoke_all(Cause::Closed);
        self.files.clear();
    }

    /// The counters.
    pub fn stats(&self) -> ClientStats {
        let leases = self.all().iter().map(|file| file.lease_count()).sum();
        let (queues, queues_max) = self.queues.count_and_limit();
        ClientStats { queues, queues_max, leases, ..self.context.counts.snapshot() }
    }

    fn revoke(&self, id: InodeId, cause: Cause) {
        if let Some(file) = self.find(id) {
            file.revoke(cause);
            file.announce_size();
        }
    }

    fn find(&self, id: InodeId) -> Option<Arc<LeasedFile>> {
        self.files.get(&id).map(|file| Arc::clone(&file))
    }

    fn find_or_add(&self, id: InodeId) -> Result<Arc<LeasedFile>> {
        let new = LeasedFile::new(self.context.inodes.open(id)?, Arc::clone(&self.context));
        Ok(Arc::clone(&self.files.entry(id).or_insert_with(|| Arc::new(new))))
    }

    fn all(&self) -> Vec<Arc<LeasedFile>> {
        self.files.iter().map(|file| Arc::clone(&file)).collect()
    }
}

/// The clock of the clients' stamps.
fn clock_ns() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
