//! Tells migration whether callers need the volume.
//!
//! A server is never quite idle, so a trickle of calls counts as calm. Their load fills a bucket
//! that leaks, and the volume is in use when it overflows.

use std::time::{Duration, Instant};

use super::Engine;
use crate::units::{BLOCK_BYTES, MIB};

const LEAK_BYTES_PER_SECOND: u64 = MIB;
const BUCKET_BYTES: u64 = MIB / 4;
/// Migration delays a call that waits for a device far more than one that is served from memory.
const WAIT_WEIGHT: u64 = 8;

pub(super) struct Calm {
    load: u64,
    level_bytes: u64,
    seen_at: Instant,
    since: Instant,
}

impl Calm {
    pub fn new(load: u64, now: Instant) -> Self {
        Self { load, level_bytes: 0, seen_at: now, since: now }
    }

    /// Takes in the callers' [`Engine::load`], and returns how long the calm has lasted.
    pub fn observe(&mut self, load: u64, now: Instant) -> Duration {
        let seconds = (now - std::mem::replace(&mut self.seen_at, now)).as_secs_f64();
        let added = load.wrapping_sub(std::mem::replace(&mut self.load, load));
        let leaked = (seconds * LEAK_BYTES_PER_SECOND as f64) as u64;
        self.level_bytes = self.level_bytes.saturating_add(added).saturating_sub(leaked);
        if self.level_bytes > BUCKET_BYTES {
            (self.level_bytes, self.since) = (BUCKET_BYTES, now);
        }
        now - self.since
    }
}

impl Engine {
    /// What callers have asked of the volume so far, in weighted bytes. Only its changes mean
    /// anything, since inode numbers can be large enough to wrap it.
    pub(super) fn load(&self) -> u64 {
        let counters = &self.counters;
        let calls = counters.syncs.get() + self.store.issued_inodes();
        let waits =
            counters.missed_bytes.get().wrapping_add(calls.wrapping_mul(BLOCK_BYTES as u64));
        let copies = [&counters.direct_bytes, &counters.scrap_bytes, &counters.hit_bytes];
        copies.iter().fold(waits.wrapping_mul(WAIT_WEIGHT), |sum, it| sum.wrapping_add(it.get()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The calm after ten seconds of this load a millisecond.
    fn calm_after(load: impl Fn(u64) -> u64) -> Duration {
        let (start, mut total) = (Instant::now(), 0);
        let mut calm = Calm::new(0, start);
        let times = (1..=10_000).map(|tick| {
            total += load(tick);
            calm.observe(total, start + Duration::from_millis(tick))
        });
        times.fold(Duration::MAX, |_, latest| latest)
    }

    #[test]
    fn a_trickle_is_calm_and_a_burst_or_a_steady_load_is_not() {
        let every =
            |period: u64, bytes: u64| move |tick: u64| bytes * u64::from(tick % period == 1);
        assert_eq!(calm_after(every(100, 32 << 10)), Duration::from_secs(10));
        assert_eq!(calm_after(every(6000, 1 << 30)), Duration::from_millis(3999));
        assert_eq!(calm_after(|_| 4096), Duration::ZERO);
    }
}
