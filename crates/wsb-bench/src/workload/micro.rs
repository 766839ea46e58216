//! Microbenchmarks: one pattern of calls each.

use std::ops::RangeInclusive;

use crate::plan::{BLOCK_BYTES, Finish, GIB, KIB, MIB, Mode, Op, Plan, Script, pieces};

pub(super) const FILE_BYTES: u64 = 2 * GIB;

/// A point of the sweep: writes of one size and alignment, through a final fsync.
#[derive(Clone, Copy)]
pub struct Shape {
    /// Extends a new file, instead of overwriting a cold one at random.
    pub append: bool,
    /// Offsets are multiples of the size. Otherwise they are arbitrary and sizes vary by a tenth.
    pub aligned: bool,
    pub call_bytes: u64,
}

impl Shape {
    pub(super) fn families() -> impl Iterator<Item = Self> {
        [(false, true), (false, false), (true, true), (true, false)]
            .map(|(append, aligned)| Self { append, aligned, call_bytes: BLOCK_BYTES })
            .into_iter()
    }

    pub fn family(&self) -> String {
        let pattern = if self.append { "append" } else { "overwrite" };
        format!("{pattern}-{}", if self.aligned { "aligned" } else { "unaligned" })
    }

    pub(super) fn plan(&self) -> Plan {
        let Self { append, aligned, call_bytes } = *self;
        let spread = if aligned { 0 } else { call_bytes / 10 };
        let sizes = call_bytes - spread..=call_bytes + spread;
        // Peers read before a partial overwrite, so a few thousand calls already take seconds.
        let calls = (GIB / 2 / call_bytes).min(if append { 131_072 } else { 8_192 });
        if append {
            return Plan::new(1, vec![appends(calls, sizes)]);
        }
        let script = if aligned {
            scattered(0, GIB, call_bytes, 1, calls * call_bytes)
        } else {
            unaligned(GIB, calls, sizes)
        };
        Plan::on_existing_file(GIB, vec![script])
    }
}

fn appends(calls: u64, sizes: RangeInclusive<u64>) -> Script {
    let mut script = Script::on_file(0, 0, Mode::Create);
    let mut end = 0;
    for _ in 0..calls {
        let len = script.rng.u64(sizes.clone());
        script.write(end, len).lap();
        end += len;
    }
    script.push(Op::Fsync);
    script
}

fn unaligned(file_bytes: u64, calls: u64, sizes: RangeInclusive<u64>) -> Script {
    let mut script = Script::on_file(0, 0, Mode::Write);
    for _ in 0..calls {
        let len = script.rng.u64(sizes.clone());
        let offset = script.rng.u64(..=file_bytes - len);
        script.write(offset, len).lap();
    }
    script.push(Op::Fsync);
    script
}

/// Overwrites `total_bytes` in random pieces of up to `units_max` units, no byte twice.
fn scattered(
    seed: u64,
    file_bytes: u64,
    unit_bytes: u64,
    units_max: u64,
    total_bytes: u64,
) -> Script {
    let mut script = Script::on_file(seed, 0, Mode::Write);
    // Tiny units would make more pieces than fit in memory; these pieces start a block apart.
    let stride_bytes = unit_bytes * (BLOCK_BYTES / unit_bytes).max(1);
    let (mut cuts, mut offset) = (Vec::new(), 0);
    while offset + stride_bytes <= file_bytes {
        let units = script.rng.u64(1..=units_max).min((file_bytes - offset) / stride_bytes);
        cuts.push((offset, units * unit_bytes));
        offset += units * stride_bytes;
    }
    script.rng.shuffle(&mut cuts);
    let mut written_bytes = 0;
    for (offset, len) in cuts {
        if written_bytes >= total_bytes {
            break;
        }
        script.write(offset, len).lap();
        written_bytes += len;
    }
    script.push(Op::Fsync);
    script
}

pub fn until_idle(plan: Plan) -> Plan {
    Plan { finish: Finish::Idle, ..plan }
}

pub fn partial(calls: u64) -> Plan {
    Plan::on_existing_file(FILE_BYTES, vec![unaligned(FILE_BYTES, calls, 3700..=4500)])
}

pub fn random_4k() -> Plan {
    Plan::on_existing_file(FILE_BYTES, vec![scattered(0, FILE_BYTES, 4 * KIB, 1, 512 * MIB)])
}

pub fn stream(total_bytes: u64, call_bytes: u64) -> Plan {
    Plan::new(1, vec![appends(total_bytes / call_bytes, call_bytes..=call_bytes)])
}

pub fn mixed(threads: u64) -> Plan {
    let script = |seed| scattered(seed, FILE_BYTES, 4 * KIB, 1024, FILE_BYTES / threads);
    Plan::on_existing_file(FILE_BYTES, (0..threads).map(script).collect())
}

pub fn synced_appends() -> Plan {
    let mut script = Script::on_file(0, 0, Mode::Create);
    for (offset, len) in pieces(16 * MIB, 4 * KIB) {
        script.write(offset, len).push(Op::Fsync).lap();
    }
    Plan::new(1, vec![script])
}

pub fn synced_appends_beside_bulk() -> Plan {
    // Without its fsync a peer would only redirty its cache, and the device would stay idle.
    let mut bulk = Script::on_file(1, 1, Mode::Write);
    for (offset, len) in pieces(GIB, MIB) {
        bulk.write(offset, len);
    }
    bulk.push(Op::Fsync);
    let mut plan = Plan { background: Some(bulk), ..Plan::new(2, synced_appends().threads) };
    plan.setup.create(1, 0);
    plan
}

pub fn small_files() -> Plan {
    const FILES: u32 = 10_000;
    let mut script = Script::new(0);
    for file in 0..FILES {
        script.create(file, 4 * KIB).push(Op::Close).lap();
    }
    Plan { finish: Finish::Sync, ..Plan::new(FILES, vec![script]) }
}

/// A plan on one file that is read into the cache first.
pub(super) fn on_cached_file(file_bytes: u64, threads: Vec<Script>) -> Plan {
    let mut plan = Plan::on_existing_file(file_bytes, threads);
    plan.warm_up.push(Op::Open(0, Mode::Read)).scan(file_bytes, MIB);
    plan
}

pub fn in_memory(threads: u64) -> Plan {
    const RANGE_BYTES: u64 = 8 * MIB;
    const CALL_BYTES: u64 = 512;
    let script = |thread| {
        let mut script = Script::on_file(thread, 0, Mode::Write);
        for _ in 0..1_000_000 {
            let offset = script.rng.u64(..RANGE_BYTES / CALL_BYTES) * CALL_BYTES;
            script.write(thread * RANGE_BYTES + offset, CALL_BYTES).lap();
        }
        script
    };
    on_cached_file(threads * RANGE_BYTES, (0..threads).map(script).collect())
}

/// Each of eight threads has every eighth block to itself, and reads or writes them at random.
pub fn shared_file() -> Plan {
    const THREADS: u64 = 8;
    let script = |thread: u64| {
        let writer = thread.is_multiple_of(2);
        let mut script = Script::on_file(thread, 0, if writer { Mode::Write } else { Mode::Read });
        for _ in 0..50_000 {
            let block = script.rng.u64(..GIB / BLOCK_BYTES / THREADS) * THREADS + thread;
            let call = if writer { Script::write } else { Script::read };
            call(&mut script, block * BLOCK_BYTES, BLOCK_BYTES).lap();
        }
        if writer {
            script.push(Op::Fsync);
        }
        script
    };
    on_cached_file(GIB, (0..THREADS).map(script).collect())
}
