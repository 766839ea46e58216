//! How long the daemon takes to serve requests.
//!
//! It is timed here and not in the engine, where reading the clock would cost as much as a write.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// Bucket `n` holds durations of up to 2^n µs. The last holds all over 8.4 s.
const BUCKETS: usize = 25;

/// A histogram for each kind of request that is timed.
#[derive(Default, Serialize, Deserialize)]
pub struct Latencies<T> {
    pub read: T,
    pub write: T,
    pub fsync: T,
}

impl<T> Latencies<T> {
    pub fn by_name(&self) -> [(&'static str, &T); 3] {
        [("read", &self.read), ("write", &self.write), ("fsync", &self.fsync)]
    }
}

impl Latencies<Recorder> {
    pub fn snapshot(&self) -> Latencies<Histogram> {
        let [read, write, fsync] = self.by_name().map(|(_, recorder)| Histogram {
            counts: recorder.counts.each_ref().map(|count| count.load(Relaxed)),
            total_ns: recorder.total_ns.load(Relaxed),
        });
        Latencies { read, write, fsync }
    }
}

/// A histogram that threads add to.
#[derive(Default)]
pub struct Recorder {
    counts: [AtomicU64; BUCKETS],
    total_ns: AtomicU64,
}

impl Recorder {
    /// Runs `work` and records how long it took.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = work();
        self.record(start.elapsed());
        outcome
    }

    fn record(&self, duration: Duration) {
        let nanoseconds = duration.as_nanos() as u64;
        let bucket = nanoseconds.div_ceil(1000).next_power_of_two().ilog2() as usize;
        self.counts[bucket.min(BUCKETS - 1)].fetch_add(1, Relaxed);
        self.total_ns.fetch_add(nanoseconds, Relaxed);
    }
}

/// Counts of requests by their duration.
#[derive(Default, Serialize, Deserialize)]
pub struct Histogram {
    counts: [u64; BUCKETS],
    pub total_ns: u64,
}
