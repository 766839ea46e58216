//! One file's leases: granting, settling and revoking them.
//!
//! The kernel trusts its own idea of a file's size in a few places where it asks the daemon
//! nothing: page faults, `O_APPEND`, `splice`. So queued writes may extend a file only under the
//! only lease on its only handle, and the kernel is told the size before anybody else gets one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use wsb_client::queue::{Reader, SPACE_BYTES_MAX, drain};
use wsb_core::{Escrow, File, InodeId};

use super::kernel::Kernel;
use super::memory::Memory;
use super::{Cause, Context, Handles, clock_ns};

/// No lease is granted unless the volume has this many times the space that it sets aside.
const SPACE_MARGIN: u64 = 4;

/// How long a request waits for another to tell the kernel a size. Without a limit they could take
/// up all threads, and leave none for the read that the first is waiting for.
const ANNOUNCEMENT_WAIT: Duration = Duration::from_secs(1);

pub struct LeasedFile {
    file: File,
    state: Mutex<State>,
    /// Queued writes have made the file longer than the kernel knows.
    has_grown: AtomicBool,
    announcing: Mutex<()>,
    context: Arc<Context>,
}

#[derive(Default)]
struct State {
    leases: Vec<Lease>,
    /// Counts the events that would have revoked a lease, so that they also void a ticket.
    epoch: u64,
    /// Why the file gets no lease until it is closed.
    bar: Option<Cause>,
    /// The offset that the kernel gives an append may be short of the end.
    may_have_hidden_size: bool,
}

struct Lease {
    reader: Reader,
    memory: Arc<Memory>,
    may_read: bool,
    may_extend: bool,
    _space: Escrow,
}

impl AsMut<Reader> for Lease {
    fn as_mut(&mut self) -> &mut Reader {
        &mut self.reader
    }
}

/// Proof that a writable handle asked for a lease, and that nothing stood in its way then.
pub struct Ticket {
    file: Weak<LeasedFile>,
    epoch: u64,
    may_read: bool,
    is_only_handle: bool,
}

impl Ticket {
    pub fn issue(
        file: &Arc<LeasedFile>,
        may_read: bool,
        handles: impl FnOnce() -> Handles,
    ) -> Result<Self, Cause> {
        // The epoch comes first: whatever changes the rest moves it afterwards.
        let (epoch, bar) = {
            let state = file.state.lock();
            (state.epoch, state.bar)
        };
        let handles = handles();
        if let Some(cause) = bar.or(handles.use_page_cache.then_some(Cause::PageCache)) {
            return Err(cause);
        }
        file.context.check_nothing_lost(file.file.id()).map_err(|_| Cause::Failure)?;
        // Only the kernel knows whether a writer may keep these bits.
        if u32::from(file.file.metadata().mode) & (libc::S_ISUID | libc::S_ISGID) != 0 {
            return Err(Cause::SetId);
        }
        let is_only_handle = handles.count == 1;
        Ok(Self { file: Arc::downgrade(file), epoch, may_read, is_only_handle })
    }

    /// Grants the lease. This waits for the kernel's page locks, and so for other requests: it must
    /// not run on a thread that serves them.
    pub fn redeem(self, memory: &Arc<Memory>) -> Result<Weak<LeasedFile>, Cause> {
        let file = self.file.upgrade().ok_or(Cause::Closed)?;
        let space = file.context.inodes.set_space_aside(SPACE_BYTES_MAX, SPACE_MARGIN);
        let space = space.ok_or(Cause::Space)?;
        if file.lease_count() == 0 {
            file.tell_kernel(Kernel::drop_pages)?;
        }
        let mut state = file.state.lock();
        if state.epoch != self.epoch {
            return Err(Cause::Overtaken);
        }
        let may_extend = self.is_only_handle && state.leases.is_empty();
        file.end(&mut state, Cause::SecondHandle, |lease| lease.may_extend);
        file.tell_kernel(Kernel::drop_attributes)?;
        state.may_have_hidden_size |= may_extend;
        let queue = memory.queue();
        queue.terms().may_extend.store(may_extend.into(), SeqCst);
        queue.terms().size.store(file.file.len(), SeqCst);
        let (reader, memory) = (Reader::begin(queue), Arc::clone(memory));
        let may_read = self.may_read;
        state.leases.push(Lease { reader, memory, may_read, may_extend, _space: space });
        drop(state);
        file.announce_size();
        Ok(self.file)
    }
}

/// A live lease, as its queue's thread sees it.
#[derive(Clone, Copy)]
pub struct Standing {
    pub position: u64,
    pub may_read: bool,
}

impl LeasedFile {
    pub(super) fn new(file: File, context: Arc<Context>) -> Self {
        let (state, has_grown, announcing) = Default::default();
        Self { file, state, has_grown, announcing, context }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn lease_count(&self) -> u64 {
        self.state.lock().leases.len() as u64
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.lease_count() * SPACE_BYTES_MAX
    }

    /// Applies the queues and tells the kernel the size. Returns whether a lease remains.
    pub fn settle(&self) -> bool {
        let mut state = self.state.lock();
        self.apply(&mut state, Cause::Space);
        let is_leased = !state.leases.is_empty();
        drop(state);
        self.announce_size();
        is_leased
    }

    /// Applies the queues, for the thread of the one in `memory`.
    pub fn apply_for(&self, memory: &Arc<Memory>) -> Option<Standing> {
        let mut state = self.state.lock();
        self.apply(&mut state, Cause::Space);
        let lease = state.leases.iter().find(|lease| Arc::ptr_eq(&lease.memory, memory))?;
        Some(Standing { position: lease.reader.position(), may_read: lease.may_read })
    }

    /// Runs a change that comes after the queued writes, and may make the file longer.
    pub fn change<T>(&self, change: impl FnOnce() -> T) -> T {
        self.apply(&mut self.state.lock(), Cause::Space);
        let outcome = change();
        self.publish_size_to(&self.state.lock());
        outcome
    }

    /// Runs an append from the kernel at the true end of the file. The lease ends, or its appends
    /// could land between the requests of one long write.
    pub fn append<T>(&self, offset: u64, write: impl FnOnce(u64) -> T) -> T {
        let mut state = self.state.lock();
        self.end(&mut state, Cause::KernelAppend, |lease| lease.may_extend);
        // The kernel makes one append at a time, so once an offset is right the later ones are too.
        state.may_have_hidden_size &= offset != self.file.len();
        let outcome = write(if state.may_have_hidden_size { self.file.len() } else { offset });
        self.has_grown.fetch_or(state.may_have_hidden_size, SeqCst);
        self.publish_size_to(&state);
        outcome
    }

    /// Revokes, and grants nothing more.
    pub fn bar(&self, cause: Cause) {
        self.state.lock().bar = Some(cause);
        self.revoke(cause);
        self.announce_size();
    }

    /// Stops moving appends, once the file is barred: a write with `RWF_NOAPPEND` looks like one.
    pub fn keep_offsets(&self) {
        let mut state = self.state.lock();
        state.may_have_hidden_size &= state.bar.is_none();
    }

    pub fn revoke(&self, cause: Cause) {
        let mut state = self.state.lock();
        state.epoch += 1;
        self.end(&mut state, cause, |lease| cause != Cause::SecondHandle || lease.may_extend);
    }

    pub fn revoke_one(&self, memory: &Arc<Memory>, cause: Cause) {
        self.end(&mut self.state.lock(), cause, |lease| Arc::ptr_eq(&lease.memory, memory));
        self.announce_size();
    }

    fn end(&self, state: &mut State, cause: Cause, ends: impl Fn(&Lease) -> bool) {
        state.leases.iter_mut().filter(|lease| ends(lease)).for_each(|lease| lease.reader.revoke());
        self.apply(state, cause);
    }

    /// Drains the queues, and drops the leases that have ended, which is put down to `cause`.
    fn apply(&self, state: &mut State, cause: Cause) {
        if state.leases.is_empty() {
            return;
        }
        let (size_before, mut writes, mut written_bytes) = (self.file.len(), 0, 0);
        let mut has_failed = false;
        let mut note_loss = |error| {
            has_failed = true;
            self.context.lost.entry(self.file.id()).or_insert_with(|| {
                tracing::error!("a queued write to inode {}: {error}", self.file.id().0);
                error
            });
            false
        };
        let submitted = self.file.write_escrowed(|write_at| {
            drain(&mut state.leases, clock_ns, |write, bytes| {
                (writes, written_bytes) = (writes + 1, written_bytes + bytes.len() as u64);
                // Nothing else appends while the state is locked.
                let offset = write.offset.unwrap_or_else(|| self.file.len());
                write_at(bytes, offset, write.time_ns).unwrap_or_else(&mut note_loss)
            });
        });
        _ = submitted.map_err(note_loss);
        let counts = &self.context.counts;
        if writes > 0 {
            counts.writes.fetch_add(writes, Relaxed);
            counts.written_bytes.fetch_add(written_bytes, Relaxed);
            if self.file.len() > size_before {
                self.has_grown.store(true, SeqCst);
                self.publish_size_to(state);
            }
        }
        let count_before = state.leases.len();
        for ended in state.leases.extract_if(.., |lease| lease.reader.is_revoked()) {
            let cause = if has_failed { Cause::Failure } else { cause };
            counts.note_end(if ended.reader.is_malformed() { Cause::Malformed } else { cause });
        }
        if state.leases.len() < count_before {
            // A lookup may have read the attributes before the drain, and find no lease after it.
            _ = self.tell_kernel(Kernel::drop_attributes);
        }
    }

    /// Returns once the kernel knows the size that the applied writes have made.
    pub fn announce_size(&self) {
        if let Some(_announcing) = self.announcing.try_lock_for(ANNOUNCEMENT_WAIT)
            && let Some(kernel) = self.context.kernel.get()
            && self.has_grown.swap(false, SeqCst)
        {
            kernel.raise_size(self.file.id(), self.file.len());
        }
    }

    fn publish_size_to(&self, state: &State) {
        for lease in &state.leases {
            lease.memory.queue().terms().size.store(self.file.len(), SeqCst);
        }
    }

    fn tell_kernel(
        &self,
        tell: impl FnOnce(&Kernel, InodeId) -> std::io::Result<()>,
    ) -> Result<(), Cause> {
        let kernel = self.context.kernel.get().ok_or(Cause::Closed)?;
        tell(kernel, self.file.id()).map_err(|_| Cause::Closed)
    }
}
