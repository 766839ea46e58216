//! The catalogue of workloads, by name. A new workload is one more entry in [`NAMED`].

mod applications;
mod micro;
mod reads;

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use crate::plan::{CALL_BYTES_MAX, GIB, KIB, MIB, Plan};
use crate::size;
use applications::Personality::{Fileserver, Varmail, Webproxy};
use applications::filebench;
pub use micro::Shape;

/// What the engine may use unless a workload says less. Peers are never limited.
const AMPLE_MEMORY_BYTES: u64 = 4 * GIB;
const SWEEP_SIZES: [u64; 7] = [KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB];

pub struct Named {
    pub name: &'static str,
    pub summary: &'static str,
    memory_bytes: u64,
    plan: fn() -> Plan,
}

const fn named(name: &'static str, summary: &'static str, plan: fn() -> Plan) -> Named {
    Named { name, summary, memory_bytes: AMPLE_MEMORY_BYTES, plan }
}

impl Named {
    const fn within(self, memory_bytes: u64) -> Self {
        Self { memory_bytes, ..self }
    }
}

pub static NAMED: &[Named] = &[
    named("partial", "30,000 cold unaligned ~4 KiB overwrites", || micro::partial(30_000)),
    named("partial-sustained", "256 MiB of them in 64 MiB of memory, until idle", || {
        micro::until_idle(micro::partial(256 * MIB / (4 * KIB)))
    })
    .within(64 * MIB),
    named("random-4k", "512 MiB of aligned random 4 KiB overwrites", micro::random_4k),
    named("random-4k-sustained", "The same in 128 MiB of memory, until idle", || {
        micro::until_idle(micro::random_4k())
    })
    .within(128 * MIB),
    named("append-4k", "512 MiB in sequential 4 KiB writes", || micro::stream(512 * MIB, 4 * KIB)),
    named("stream-1m", "3 GiB in sequential 1 MiB writes", || micro::stream(3 * GIB, MIB)),
    named("stream-6g", "6 GiB in sequential 1 MiB writes", || micro::stream(6 * GIB, MIB)),
    named("mixed-2-threads", "2 GiB of 4 KiB to 4 MiB overwrites", || micro::mixed(2)),
    named("mixed-8-threads", "The same on eight threads", || micro::mixed(8)),
    named("fsync-4k", "4,096 appends of 4 KiB, each with fsync", micro::synced_appends),
    named("fsync-beside-bulk", "The same beside a bulk writer", micro::synced_appends_beside_bulk),
    named("small-files", "Create 10,000 files of 4 KiB", micro::small_files),
    named("in-memory-1-thread", "512-byte writes to 8 MiB, no fsync", || micro::in_memory(1)),
    named("in-memory-2-threads", "The same on disjoint ranges of a file", || micro::in_memory(2)),
    named("shared-file", "Four readers beside four writers on one file", micro::shared_file),
    named("scan-64k", "2 GiB in cold sequential 64 KiB reads", || reads::scan(64 * KIB)),
    named("scan-1m", "The same in 1 MiB reads", || reads::scan(MIB)),
    named("cached-read", "Random 4 KiB reads of 512 MiB in memory", reads::cached),
    named("cold-read", "10,000 cold random 4 KiB reads", || reads::cold(10_000, 1)),
    named("cold-read-64", "100,000 of them, 64 in flight", || reads::cold(100_000, 64)),
    named("hot-set", "Reads of half the memory, during a scan of ten times it", reads::hot_set)
        .within(reads::HOT_SET_MEMORY_BYTES),
    named("fileserver", "Filebench's Fileserver mix", || filebench(Fileserver, 1)),
    named("fileserver-16", "The same on 16 threads", || filebench(Fileserver, 16)),
    named("fileserver-limited", "16 threads in 256 MiB of memory", || filebench(Fileserver, 16))
        .within(256 * MIB),
    named("webproxy", "Filebench's Webproxy mix", || filebench(Webproxy, 1)),
    named("webproxy-16", "The same on 16 threads", || filebench(Webproxy, 16)),
    named("webproxy-limited", "16 threads in 256 MiB of memory", || filebench(Webproxy, 16))
        .within(256 * MIB),
    named("varmail", "Filebench's Varmail mix", || filebench(Varmail, 1)),
    named("varmail-16", "The same on 16 threads", || filebench(Varmail, 16)),
    named("checkpoint", "Two threads save 3 GiB of arrays", applications::checkpoint),
    named("restart", "Two threads load them, cold", applications::restart),
];

#[derive(Clone, Copy)]
pub enum Workload {
    Named(&'static Named),
    Shape(Shape),
}

impl Workload {
    /// Every write shape of the sweep, sizes varying fastest.
    pub fn sweep() -> impl Iterator<Item = Self> {
        Shape::families().flat_map(|family| {
            SWEEP_SIZES.map(|call_bytes| Self::Shape(Shape { call_bytes, ..family }))
        })
    }

    /// The same plan every time, so that all contenders and all phases of a run agree on it.
    pub fn plan(&self) -> Plan {
        match self {
            Self::Named(named) => (named.plan)(),
            Self::Shape(shape) => shape.plan(),
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        match self {
            Self::Named(named) => named.memory_bytes,
            Self::Shape(_) => AMPLE_MEMORY_BYTES,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(named) => formatter.write_str(named.name),
            Self::Shape(shape) => {
                write!(formatter, "{}-{}", shape.family(), size::short(shape.call_bytes))
            }
        }
    }
}

impl FromStr for Workload {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if let Some(named) = NAMED.iter().find(|named| named.name == name) {
            return Ok(Self::Named(named));
        }
        let (family, size) = Shape::families()
            .find_map(|shape| Some((shape, name.strip_prefix(&(shape.family() + "-"))?)))
            .context("no such workload; `wsb-bench list` names them")?;
        let call_bytes = size::parse(size)?;
        let bytes_max = CALL_BYTES_MAX / 2;
        ensure!(
            (1..=bytes_max).contains(&call_bytes),
            "a write takes from 1 byte to {}",
            size::short(bytes_max)
        );
        Ok(Self::Shape(Shape { call_bytes, ..family }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Op;

    fn writes(name: &str) -> Vec<crate::plan::Write> {
        let plan = name.parse::<Workload>().unwrap().plan();
        let write = |op: &Op| if let Op::Write(write) = op { Some(*write) } else { None };
        plan.threads[0].ops.iter().filter_map(write).collect()
    }

    #[test]
    fn names_parse_back_and_bad_ones_are_refused() {
        for workload in Workload::sweep().chain(NAMED.iter().map(Workload::Named)) {
            let name = workload.to_string();
            assert_eq!(name.parse::<Workload>().unwrap().to_string(), name);
        }
        for name in ["", "nonesuch", "append-aligned-0", "append-aligned-1g", "append-aligned-x"] {
            assert!(name.parse::<Workload>().is_err(), "{name}");
        }
    }

    #[test]
    fn sustained_workloads_write_four_times_their_memory() {
        for name in ["partial-sustained", "random-4k-sustained"] {
            let written: u64 = writes(name).iter().map(|write| u64::from(write.len)).sum();
            assert!(written >= 4 * name.parse::<Workload>().unwrap().memory_bytes(), "{name}");
        }
    }

    #[test]
    fn random_4k_never_repeats_a_block() {
        let mut offsets: Vec<u64> = writes("random-4k").iter().map(|write| write.offset).collect();
        assert!(!offsets.is_sorted());
        offsets.sort_unstable();
        offsets.dedup();
        assert_eq!(offsets.len(), 131_072);
    }
}
