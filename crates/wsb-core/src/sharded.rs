//! Counters that busy threads update without sharing a cache line.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize};

use crossbeam::utils::CachePadded;

const SHARDS: usize = 16;

/// Counts up from 0, in the order in which threads first ask.
pub(crate) fn thread_number() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = THREADS.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}

/// One `T` for each of several groups of threads.
#[derive(Default)]
pub(crate) struct Sharded<T>([CachePadded<T>; SHARDS]);

impl<T> Sharded<T> {
    /// The calling thread's shard.
    pub fn local(&self) -> &T {
        &self.0[thread_number() % SHARDS]
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|shard| &**shard)
    }
}

/// A sum that only grows.
#[derive(Default)]
pub(crate) struct Counter(Sharded<AtomicU64>);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.local().fetch_add(amount as u64, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.all().map(|shard| shard.load(Relaxed)).sum()
    }
}

/// A balance that threads draw from in batches while it is ample, and exactly when it is short.
#[derive(Default)]
pub(crate) struct Budget {
    shared: CachePadded<AtomicI64>,
    drawn: Sharded<AtomicI64>,
}

impl Budget {
    const BATCH: i64 = 32;
    const AMPLE: i64 = Self::BATCH * SHARDS as i64 * 4;

    /// Takes `amount` unless that would leave less than nothing.
    pub fn try_take(&self, amount: u64) -> bool {
        let amount = amount as i64;
        let take = |from: &AtomicI64, amount: i64, floor: i64| {
            let less = |balance: i64| Some(balance - amount).filter(|left| *left >= floor);
            from.try_update(Relaxed, Relaxed, less).is_ok()
        };
        let local = self.drawn.local();
        if take(local, amount, 0) {
            return true;
        }
        if take(&self.shared, amount + Self::BATCH, Self::AMPLE) {
            local.fetch_add(Self::BATCH, Relaxed);
            return true;
        }
        self.adjust(self.drawn.all().map(|shard| shard.swap(0, Relaxed)).sum());
        take(&self.shared, amount, 0)
    }

    /// Adds to the balance, or takes from it even if it goes below zero.
    pub fn adjust(&self, change: i64) {
        if change != 0 {
            self.shared.fetch_add(change, Relaxed);
        }
    }

    pub fn has(&self, amount: u64) -> bool {
        self.shared.load(Relaxed) >= amount as i64 || self.balance() >= amount as i64
    }

    pub fn balance(&self) -> i64 {
        self.shared.load(Relaxed) + self.drawn.all().map(|shard| shard.load(Relaxed)).sum::<i64>()
    }
}
