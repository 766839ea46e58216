//! Bounds what an escort can cost: rescues it when it is held up, and ends a solo in a lull.
//!
//! A lowered escort can lose its core while it holds any lock, the allocator's included. So the
//! warden allocates nothing and waits for no lock while there may be one. Nor does it read a
//! caller's files in /proc, which during an `exec` or an exit can wait for a request.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::scheduler::{Thread, Whereabouts};
use super::{Crew, Means, State};

/// How often the warden looks, while there is anything to look at.
const TICK: Duration = Duration::from_micros(500);
const LOCK_RETRY_TIME: Duration = Duration::from_micros(20);
/// So many ticks without a request are a lull, in which the crew returns to blocking reads.
const LULL_TICKS: u32 = 6;
const TICKS_PER_SWEEP: u32 = 32;

impl Crew {
    /// The warden's life.
    pub(super) fn watch(&self) {
        let means = self.means.wait();
        loop {
            std::thread::park();
            self.watch_until_lull(means);
            self.sweep(means);
        }
    }

    /// fuser lets the kernel unmount only once every handler has returned, so a lull ends all rest.
    fn watch_until_lull(&self, means: &Means) {
        let (mut state, mut quiet_ticks) = (self.rescuing_lock(means), 0);
        for tick in (1..=TICKS_PER_SWEEP).cycle() {
            if !state.is_solo && state.resting == 0 {
                return;
            }
            let (requests, lowered) = (state.requests, state.lowered());
            drop(state);
            if tick == TICKS_PER_SWEEP {
                self.sweep(means);
            }
            let time_before = lowered.and_then(Thread::running_time);
            std::thread::sleep(TICK);
            state = self.rescuing_lock(means);
            quiet_ticks = if state.requests == requests { quiet_ticks + 1 } else { 0 };
            if quiet_ticks == 0 {
                continue;
            }
            let has_request = means.has_request();
            let is_starved = lowered.is_some_and(|escort| {
                (has_request || state.awaited > 0)
                    && escort.running_time() < time_before.map(|time| time + TICK / 2)
                    && Whereabouts::of(escort.id()).is_runnable()
            });
            state.raise();
            if is_starved && state.awaited > 0 {
                state.room.ban(Instant::now());
            } else if is_starved {
                state.is_next_late = true;
            }
            if is_starved || has_request || quiet_ticks >= LULL_TICKS {
                self.call_resting_thread(&mut state);
                self.end_solo(&mut state);
            }
        }
    }

    fn rescuing_lock(&self, means: &Means) -> MutexGuard<'_, State> {
        let mut attempts = 0;
        loop {
            if let Ok(mut state) = self.state.try_lock() {
                if attempts > 1 {
                    state.raise();
                }
                return state;
            }
            attempts += 1;
            if attempts > 1 {
                Thread::with_id(means.last_lowered.load(Relaxed)).map(Thread::raise);
            }
            std::thread::sleep(LOCK_RETRY_TIME);
        }
    }

    /// Frees the threads that have inherited an escort's policy or core. io_uring clones its
    /// workers from the thread that submits, at any time.
    fn sweep(&self, means: &Means) {
        Thread::for_each_confined(|thread| {
            let state = self.rescuing_lock(means);
            if state.escort != Some(thread) && state.can_lower {
                thread.raise();
                thread.unpin();
            }
        });
    }
}
