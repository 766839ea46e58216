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
    total_ns: u64,
}

impl Histogram {
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.total_ns)
    }

    /// Each bucket's upper bound, which the last lacks, and the requests that were within it.
    pub fn cumulative(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        self.counts.iter().enumerate().scan(0, |sum, (bucket, count)| {
            *sum += count;
            Some(((bucket + 1 < BUCKETS).then(|| Duration::from_micros(1 << bucket)), *sum))
        })
    }

    fn since(&self, earlier: &Self) -> Summary {
        let counts = std::array::from_fn(|at| self.counts[at].saturating_sub(earlier.counts[at]));
        let change = Self { counts, total_ns: self.total_ns.saturating_sub(earlier.total_ns) };
        let count = change.count();
        let within = |percent: u64| {
            let reached = change.cumulative().find(|(_, sum)| sum * 100 >= count * percent);
            Some(reached.filter(|_| count > 0)?.0?.as_nanos() as u64)
        };
        let mean_ns = change.total_ns.checked_div(count);
        Summary { count, mean_ns, median_ns: within(50), p99_ns: within(99) }
    }
}

impl Latencies<Histogram> {
    /// Sums up the requests that came after an `earlier` snapshot.
    pub fn since(&self, earlier: &Self) -> Latencies<Summary> {
        Latencies {
            read: self.read.since(&earlier.read),
            write: self.write.since(&earlier.write),
            fsync: self.fsync.since(&earlier.fsync),
        }
    }
}

/// The requests of some period. A quantile is the bound of its bucket, if that has one.
#[derive(Serialize)]
pub struct Summary {
    pub count: u64,
    mean_ns: Option<u64>,
    median_ns: Option<u64>,
    p99_ns: Option<u64>,
}

impl Summary {
    /// The mean, the median and the 99th percentile, for people.
    pub fn durations(&self) -> [String; 3] {
        [self.mean_ns, self.median_ns, self.p99_ns].map(|nanoseconds| match nanoseconds {
            Some(nanoseconds) => format!("{:.1?}", Duration::from_nanos(nanoseconds)),
            None if self.count > 0 => "over 8s".into(),
            None => "-".into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_bucket_bounds_and_cover_only_their_period() {
        let latencies = Latencies::<Recorder>::default();
        latencies.write.record(Duration::from_secs(1));
        let earlier = latencies.snapshot();
        (0..98).for_each(|_| latencies.write.record(Duration::from_micros(4)));
        (0..2).for_each(|_| latencies.write.record(Duration::from_micros(104)));
        latencies.fsync.record(Duration::from_secs(60));
        let Latencies { read, write, fsync } = latencies.snapshot().since(&earlier);
        assert_eq!(
            (write.count, write.durations()),
            (100, ["6.0µs", "4.0µs", "128.0µs"].map(String::from))
        );
        assert_eq!(read.durations(), ["-"; 3]);
        assert_eq!(fsync.durations(), ["60.0s", "over 8s", "over 8s"]);
    }
}
