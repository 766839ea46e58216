//! Microbenchmarks of reading.

use super::micro::{FILE_BYTES, on_cached_file};
use crate::plan::{BLOCK_BYTES, MIB, Mode, Plan, Script, pieces};

/// The memory that the hot set is measured in.
pub const HOT_SET_MEMORY_BYTES: u64 = 256 * MIB;

pub fn scan(call_bytes: u64) -> Plan {
    let mut script = Script::on_file(0, 0, Mode::Read);
    for (offset, len) in pieces(FILE_BYTES, call_bytes) {
        script.read(offset, len).lap();
    }
    Plan::on_existing_file(FILE_BYTES, vec![script])
}

/// The offsets of a file's first blocks, in random order.
fn shuffled(script: &mut Script, bytes: u64) -> Vec<u64> {
    let mut offsets: Vec<u64> = pieces(bytes, BLOCK_BYTES).map(|(offset, _)| offset).collect();
    script.rng.shuffle(&mut offsets);
    offsets
}

/// No block is read twice until all have been.
fn random(file_bytes: u64, calls: usize) -> Script {
    let mut script = Script::on_file(0, 0, Mode::Read);
    for offset in shuffled(&mut script, file_bytes).into_iter().cycle().take(calls) {
        script.read(offset, BLOCK_BYTES).lap();
    }
    script
}

pub fn cached() -> Plan {
    on_cached_file(512 * MIB, vec![random(512 * MIB, 524_288)])
}

pub fn cold(calls: usize, reads_in_flight: usize) -> Plan {
    let script = Script { reads_in_flight, ..random(FILE_BYTES, calls) };
    Plan::on_existing_file(FILE_BYTES, vec![script])
}

/// The start of a file is hot, and about every block of it is read once while the rest is scanned.
pub fn hot_set() -> Plan {
    const HOT_BYTES: u64 = HOT_SET_MEMORY_BYTES / 2;
    const SCAN_BYTES: u64 = HOT_SET_MEMORY_BYTES * 10;
    let mut script = Script::on_file(1, 0, Mode::Read);
    let (hot, mut hot_read_bytes) = (shuffled(&mut script, HOT_BYTES), 0);
    let turns = hot.chunks(hot.len() / (SCAN_BYTES / MIB) as usize);
    for ((offset, len), hot) in pieces(SCAN_BYTES, MIB).zip(turns) {
        script.read(HOT_BYTES + offset, len).lap();
        for offset in hot {
            script.read(*offset, BLOCK_BYTES).lap();
            hot_read_bytes += BLOCK_BYTES;
        }
    }
    let mut plan = Plan::on_existing_file(HOT_BYTES + SCAN_BYTES, vec![script]);
    plan.warm_up =
        Script { reads_in_flight: 64, ..random(HOT_BYTES, (HOT_BYTES / BLOCK_BYTES) as usize) };
    Plan { hot_read_bytes: Some(hot_read_bytes), ..plan }
}
