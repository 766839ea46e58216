//! What one run measured, and how runs are compared.

use serde::{Deserialize, Serialize};

use crate::plan::MIB;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Figures {
    /// From the first call to the end of the final sync.
    pub seconds: f64,
    pub calls: u64,
    /// Read and written by the timed threads.
    pub bytes: u64,
    /// Written meanwhile by the workload's bulk writer, if it has one.
    pub background_bytes: u64,
    pub mean_ns: f64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub cpu_seconds: f64,
    pub peak_memory_bytes: u64,
    pub device_written_bytes: Option<u64>,
    /// Of the reads that should have found their bytes in memory.
    pub hit_share: Option<f64>,
    /// The engine's own counters.
    pub engine: Option<serde_json::Value>,
}

impl Figures {
    pub fn from_latencies(sorted_ns: &[u64]) -> Self {
        let rank = |per_mille: usize| (sorted_ns.len() * per_mille).div_ceil(1000);
        let quantile = |per_mille| sorted_ns[..rank(per_mille)].last().copied().unwrap_or(0);
        Self {
            calls: sorted_ns.len() as u64,
            mean_ns: sorted_ns.iter().sum::<u64>() as f64 / sorted_ns.len().max(1) as f64,
            p99_ns: quantile(990),
            p999_ns: quantile(999),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Calls,
    Bandwidth,
    Mean,
    P99,
    P999,
    Cpu,
    Memory,
    DeviceWrites,
    Background,
    Hits,
}

impl Metric {
    pub const ALL: [Self; 10] = [
        Self::Calls,
        Self::Bandwidth,
        Self::Mean,
        Self::P99,
        Self::P999,
        Self::Cpu,
        Self::Memory,
        Self::DeviceWrites,
        Self::Background,
        Self::Hits,
    ];

    pub fn heading(self) -> &'static str {
        match self {
            Self::Calls => "calls/s",
            Self::Bandwidth => "MiB/s",
            Self::Mean => "mean µs",
            Self::P99 => "p99 µs",
            Self::P999 => "p99.9 µs",
            Self::Cpu => "CPU s",
            Self::Memory => "memory MiB",
            Self::DeviceWrites => "to device MiB",
            Self::Background => "bulk MiB/s",
            Self::Hits => "hits %",
        }
    }

    /// The value, in the unit of the heading.
    fn of(self, run: &Figures) -> Option<f64> {
        let mebibytes = |bytes: u64| bytes as f64 / MIB as f64;
        Some(match self {
            Self::Calls => run.calls as f64 / run.seconds,
            Self::Bandwidth => mebibytes(run.bytes) / run.seconds,
            Self::Mean => run.mean_ns / 1e3,
            Self::P99 => run.p99_ns as f64 / 1e3,
            Self::P999 => run.p999_ns as f64 / 1e3,
            Self::Cpu => run.cpu_seconds,
            Self::Hits => run.hit_share? * 100.0,
            Self::Memory => mebibytes(run.peak_memory_bytes),
            Self::DeviceWrites => mebibytes(run.device_written_bytes?),
            Self::Background if run.background_bytes == 0 => return None,
            Self::Background => mebibytes(run.background_bytes) / run.seconds,
        })
    }

    fn is_rate(self) -> bool {
        matches!(self, Self::Calls | Self::Bandwidth | Self::Background | Self::Hits)
    }

    /// The best speed of the rounds, since noise only slows a run, and the largest amount used.
    pub fn over<'a>(self, rounds: impl IntoIterator<Item = &'a Figures>) -> Option<f64> {
        let largest = self.is_rate() || matches!(self, Self::Memory | Self::DeviceWrites);
        let values = rounds.into_iter().filter_map(|run| self.of(run));
        values.reduce(if largest { f64::max } else { f64::min })
    }

    /// How many times better `ours` is than `theirs`.
    pub fn advantage(self, ours: f64, theirs: f64) -> f64 {
        if self.is_rate() { ours / theirs } else { theirs / ours }
    }
}

/// Three significant digits at least, and thousands separated.
pub fn number(value: f64) -> String {
    match value {
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => indicatif::HumanCount(value.round() as u64).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_by_nearest_rank() {
        let figures = Figures::from_latencies(&(1..=2000).collect::<Vec<u64>>());
        assert_eq!((figures.mean_ns, figures.p99_ns, figures.p999_ns), (1000.5, 1980, 1998));
        assert_eq!(Figures::from_latencies(&[7]).p999_ns, 7);
    }
}
