//! The thread of one queue: it answers calls, applies writes, and ends when the queue is idle.
//!
//! A call waits only for its own file's writes, since other files have other threads. Nobody asks
//! whether the client lives: a dead or stopped one is idle.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, futex, sched_setaffinity};
use wsb_client::queue::{Call, Queue};

use super::file::{LeasedFile, Standing};
use super::queues::Entry;
use super::{Cause, Context};

/// After the doorbell the thread polls for this long, which saves a busy client the wake-ups.
const POLL_TIME: Duration = Duration::from_micros(60);
/// The longest that a write stays in a queue, and then that the kernel is not told of its size.
const TICK: Duration = Duration::from_millis(10);
/// A queue that is unused for this long is reclaimed.
const IDLE_TIME: Duration = Duration::from_secs(2);
const NO_LEASE: i64 = -(libc::ESTALE as i64);

static POLLERS: AtomicUsize = AtomicUsize::new(0);
/// Each poller is matched by a client that needs a core too.
static POLLERS_MAX: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(0, |cores| cores.get() / 2));

pub struct Server<'a> {
    entry: &'a Entry,
    queue: Queue,
    context: &'a Context,
    /// Weak, so that closing the file lets go of it at once.
    leased: Weak<LeasedFile>,
    announced_at: Instant,
}

impl<'a> Server<'a> {
    pub(super) fn new(entry: &'a Entry, context: &'a Context) -> Self {
        let queue = entry.memory.queue();
        Self { entry, queue, context, leased: Weak::new(), announced_at: Instant::now() }
    }

    pub fn serve_until_idle(mut self) {
        let (mut used_at, mut rings_seen, mut position) = (Instant::now(), 0, 0);
        loop {
            let rings = self.queue.doorbell().rings.load(SeqCst);
            let was_rung = std::mem::replace(&mut rings_seen, rings) != rings;
            let mut was_used = was_rung;
            if let Some(call) = self.queue.question() {
                let answer = self.answer(call);
                self.queue.reply(answer).into_iter().for_each(wake);
            } else if let Some((_, lease)) = self.apply() {
                was_used |= std::mem::replace(&mut position, lease.position) != lease.position;
            }
            if self.context.is_closed.load(SeqCst) {
                return self.give_up_lease(Cause::Closed);
            } else if was_used {
                used_at = Instant::now();
            } else if used_at.elapsed() > IDLE_TIME {
                return self.give_up_lease(Cause::Idle);
            }
            if !(was_rung && self.poll(rings, used_at)) {
                let doorbell = self.queue.doorbell();
                doorbell.has_sleeper.store(1, SeqCst);
                _ = futex::wait(
                    &doorbell.rings,
                    futex::Flags::empty(),
                    rings,
                    TICK.try_into().ok().as_ref(),
                );
                doorbell.has_sleeper.store(0, SeqCst);
            }
        }
    }

    /// Returns whether the doorbell rang again.
    fn poll(&self, rings: u32, since: Instant) -> bool {
        let has_rung = || self.queue.doorbell().rings.load(Relaxed) != rings;
        if POLLERS.fetch_add(1, Relaxed) < *POLLERS_MAX {
            self.step_aside();
            while !has_rung() && since.elapsed() < POLL_TIME {
                std::thread::yield_now();
            }
        }
        POLLERS.fetch_sub(1, Relaxed);
        has_rung()
    }

    /// The kernel likes to wake this thread on its client's core, where the two would take turns.
    fn step_aside(&self) {
        let core = rustix::thread::sched_getcpu();
        if core == self.queue.doorbell().core.load(Relaxed) as usize
            && let Some(cores) = self.context.cores.filter(|_| core < CpuSet::MAX_CPU)
        {
            let mut others = cores;
            others.unset(core);
            _ = sched_setaffinity(None, &others).and_then(|()| sched_setaffinity(None, &cores));
        }
    }

    /// Applies the file's queues, and returns the lease if it still stands.
    fn apply(&mut self) -> Option<(Arc<LeasedFile>, Standing)> {
        let file = std::mem::take(&mut self.leased).upgrade()?;
        let Some(lease) = file.apply_for(&self.entry.memory) else {
            // Whoever ended the lease may not have been free to.
            file.announce_size();
            return None;
        };
        if self.announced_at.elapsed() >= TICK {
            self.announced_at = Instant::now();
            file.announce_size();
        }
        self.leased = Arc::downgrade(&file);
        Some((file, lease))
    }

    fn give_up_lease(&mut self, cause: Cause) {
        if let Some(file) = std::mem::take(&mut self.leased).upgrade() {
            file.revoke_one(&self.entry.memory, cause);
        }
    }

    fn answer(&mut self, call: Option<Call>) -> i64 {
        let counts = &self.context.counts;
        let outcome = match call {
            None => {
                self.give_up_lease(Cause::Malformed);
                None
            }
            Some(Call::Begin) => self.begin().map(|()| Ok(0)),
            Some(Call::Sync) => self.apply().map(|(file, _)| {
                counts.syncs.fetch_add(1, Relaxed);
                self.context.check_nothing_lost(file.file().id())?;
                file.file().sync_all().map(|()| 0)
            }),
            Some(Call::Read { offset, length }) => {
                self.apply().filter(|(_, lease)| lease.may_read).map(|(file, _)| {
                    let read = |buffer: &mut [u8]| file.file().read_at(buffer, offset);
                    let read_bytes = self.entry.memory.with_read_buffer(length, read)?;
                    if self.context.keeps_access_times {
                        file.file().mark_accessed();
                    }
                    counts.reads.fetch_add(1, Relaxed);
                    counts.read_bytes.fetch_add(read_bytes as u64, Relaxed);
                    Ok(read_bytes as i64)
                })
            }
        };
        outcome.map_or(NO_LEASE, |outcome| outcome.unwrap_or_else(|error| (-error.errno()).into()))
    }

    fn begin(&mut self) -> Option<()> {
        // A ring has one reader, whatever its client asks for.
        self.give_up_lease(Cause::Malformed);
        let (ticket, counts) = (self.entry.ticket.lock().take()?, &self.context.counts);
        let leased = ticket.redeem(&self.entry.memory);
        self.leased = leased.inspect_err(|cause| counts.note_refusal(*cause)).ok()?;
        counts.granted.fetch_add(1, Relaxed);
        Some(())
    }
}

fn wake(sleeper: &AtomicU32) {
    _ = futex::wake(sleeper, futex::Flags::empty(), 1);
}
