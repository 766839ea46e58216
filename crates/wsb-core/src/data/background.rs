//! The background threads: one flushes, commits and merges; one keeps the store; one migrates.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Engine;
use super::calm::Calm;
use super::plan::Policy;
use crate::error::{Error, Result};
use crate::units::BLOCK_BYTES;

const TICK: Duration = Duration::from_millis(100);
/// Changes do not wait longer than this for a checkpoint, which keeps recovery short.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(30);
/// Patches wait this long for more of their page when the volume is idle, and when it is not.
const MERGE_AGE_IDLE: Duration = Duration::from_millis(500);
const MERGE_AGE_BUSY: Duration = Duration::from_secs(3);
/// The dirty budget never shrinks below this, however slow the devices are.
const DIRTY_FRAMES_MIN: usize = (8 << 20) / BLOCK_BYTES;

/// One piece of background work, for running by hand.
#[cfg(feature = "simulator")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Starts writing the dirty pages, without stage 1, and does not wait.
    Submit,
    /// The same, with stage 1.
    Fill,
    /// Finishes the writes in flight.
    Reap,
    /// Starts merging patches.
    Merge,
    /// Makes everything durable, as the timer does.
    Commit,
    /// Checkpoints the catalog.
    Checkpoint,
    /// Evicts all that is clean.
    Evict,
    /// Does one step of migration, if any is worth doing.
    Migrate,
    /// Has migration empty slots and drain the fast device, however much room there is.
    Urge,
    /// Discards a batch of freed slots.
    Discard,
}

/// What the flusher thread remembers between ticks.
struct Schedule {
    /// Everything before this moment is durable.
    durable_at: Instant,
    written_bytes: u64,
}

impl Engine {
    pub fn start(self: &Arc<Self>) -> Result<Vec<JoinHandle<()>>> {
        let mut schedule = Schedule { durable_at: Instant::now(), written_bytes: 0 };
        let flusher = self.spawn("wsb-flush", move |engine| {
            engine.work.wait(TICK.min(engine.durable_within / 10).max(Duration::from_millis(1)));
            engine.tick(&mut schedule)
        })?;
        let mut checkpointed_at = Instant::now();
        let keeper = self.spawn("wsb-checkpoint", move |engine| {
            engine.store.work.wait(CHECKPOINT_INTERVAL);
            if checkpointed_at.elapsed() < CHECKPOINT_INTERVAL {
                return engine.store.maintain();
            }
            checkpointed_at = Instant::now();
            engine.store.checkpoint()
        });
        let mut calm = Calm::new(self.load(), Instant::now());
        let migrator = self.spawn("wsb-migrate", move |engine| engine.tend(&mut calm));
        [Ok(flusher), keeper, migrator]
            .into_iter()
            .collect::<Result<_>>()
            .inspect_err(|_| self.stop())
    }

    /// Asks the threads to end.
    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.work.raise();
        self.store.work.raise();
        self.store.fast_device_fills.raise();
    }

    /// Finishes all pending work, so that everything is durable and the accounts of space are exact.
    pub fn quiesce(&self) -> Result<()> {
        self.commit_all()?;
        let mut left = self.pending_merges();
        while left > 0 {
            left = match self.merge_patches(Duration::ZERO)? {
                0 => 0,
                taken => left.saturating_sub(taken),
            };
            self.shrink_heap_to(self.limits.heap_bytes)?;
        }
        self.commit_all()?;
        self.store.checkpoint()
    }

    #[cfg(feature = "simulator")]
    pub fn step(&self, step: Step) -> Result<()> {
        match step {
            Step::Submit => self.flush_lap(Policy::WRITER, || true)?,
            Step::Fill => self.flush_lap(Policy::TIDY, || true)?,
            Step::Reap => {
                self.drain_lanes();
                self.reap_idle_read_lanes();
            }
            Step::Merge => drop(self.merge_patches(Duration::ZERO)?),
            Step::Commit => self.sync_all()?,
            Step::Checkpoint => self.store.checkpoint()?,
            Step::Migrate => drop(self.migrate()?),
            Step::Urge => self.urge_migration(),
            Step::Discard => drop(self.store.discard_batch()?),
            Step::Evict => {
                self.trim_to(0, 0);
                self.tidy_indexes();
            }
        }
        self.store.check_healthy()
    }

    fn spawn(
        self: &Arc<Self>,
        name: &str,
        mut work: impl FnMut(&Self) -> Result<()> + Send + 'static,
    ) -> Result<JoinHandle<()>> {
        let engine = Arc::clone(self);
        let run = move || {
            while !engine.stopping.load(Relaxed) {
                let outcome =
                    std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&engine)));
                let outcome = outcome
                    .unwrap_or_else(|_| Err(Error::new(libc::EIO, "a background thread panicked")));
                let _ = engine.store.vital(outcome);
            }
        };
        Ok(thread::Builder::new().name(name.to_owned()).spawn(run)?)
    }

    fn tick(&self, schedule: &mut Schedule) -> Result<()> {
        self.pool.warm();
        self.reap_idle_read_lanes();
        self.tidy_indexes();
        if self.store.check_writable().is_err() {
            return Ok(());
        }
        let started = Instant::now();
        if self.dirty.lock().is_empty() && self.store.is_synced() {
            schedule.durable_at = started;
        }
        let has_time = || started.elapsed() < TICK && !self.stopping.load(Relaxed);
        self.help_commit()?;
        self.reap_idle_lanes();
        while self.is_under_pressure() && !self.is_heap_short() && has_time() {
            if !self.flush_under_pressure(Policy::PRESSURE)? && !self.drain_lanes() {
                break;
            }
        }
        if self.is_heap_short() {
            self.shrink_heap_to(self.limits.heap_bytes / 4 * 3)?;
        }
        if schedule.durable_at.elapsed() >= self.durable_within * 3 / 10 {
            schedule.durable_at = self.commit_on_time()?;
        }

        let written_bytes = self.counters.direct_bytes.get() + self.counters.scrap_bytes.get();
        let is_idle =
            std::mem::replace(&mut schedule.written_bytes, written_bytes) == written_bytes;
        let age = if is_idle && !self.store.devices.are_all_busy() {
            MERGE_AGE_IDLE
        } else {
            MERGE_AGE_BUSY
        };
        // One job at least, so that merging cannot starve.
        while self.merge_patches(age)? > 0 && has_time() && !self.is_heap_short() {
            self.work.raise();
        }
        Ok(())
    }

    /// Makes everything durable, and fits the dirty budget to the time that this took. Returns the
    /// moment before which all is durable.
    fn commit_on_time(&self) -> Result<Instant> {
        let fill_until = Instant::now() + self.durable_within / 10;
        self.flush_lap(Policy::TIDY, || {
            Instant::now() < fill_until && !self.stopping.load(Relaxed)
        })?;
        let (started, dirty_frames) = (Instant::now(), self.dirty_frames());
        self.sync_all()?;
        let (allowed, taken) = (self.durable_within * 3 / 10, started.elapsed());
        let budget = self.dirty_frames_max.load(Relaxed);
        let fitting = (dirty_frames as f64 * allowed.div_duration_f64(taken)) as usize;
        let budget = if taken > allowed {
            fitting.max(DIRTY_FRAMES_MIN).min(budget)
        } else {
            fitting.clamp(budget, 2 * budget)
        };
        self.dirty_frames_max.store(budget.min(self.limits.dirty_frames()), Relaxed);
        Ok(started)
    }
}
