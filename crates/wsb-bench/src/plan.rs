//! A workload as data: every operation, offset and payload is fixed before the clock starts.

use std::path::PathBuf;

use fastrand::Rng;
use memmap2::{Advice, MmapMut};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
/// The alignment that direct I/O needs on any device.
pub const BLOCK_BYTES: u64 = 4 * KIB;
pub const CALL_BYTES_MAX: u64 = 16 * MIB;
/// Enough payloads to expose a lost or misplaced write; few enough to stay in the CPU's cache.
const PAYLOADS: u8 = 31;

/// An index into [`Plan::paths`].
pub type FileIndex = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Read,
    Write,
    ReadWrite,
    /// Writes a file that must not exist yet.
    Create,
}

/// One step of a thread, which has at most one file open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Open(FileIndex, Mode),
    Close,
    Write(Write),
    Read {
        offset: u64,
        len: u32,
    },
    Fsync,
    Stat(FileIndex),
    Remove(FileIndex),
    /// Leaves the steps since the last lap out of the latencies, though not out of the run's time.
    Restart,
    /// Counts the steps since the last lap as one call.
    Lap,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    pub offset: u64,
    pub len: u32,
    pub payload: u8,
}

impl Write {
    pub fn end(&self) -> u64 {
        self.offset + u64::from(self.len)
    }
}

/// The steps of one thread.
pub struct Script {
    pub ops: Vec<Op>,
    pub rng: Rng,
    /// With more than one, the script only reads one file, and each read is a call.
    pub reads_in_flight: usize,
}

impl Script {
    pub fn new(seed: u64) -> Self {
        Self { ops: Vec::new(), rng: Rng::with_seed(seed), reads_in_flight: 1 }
    }

    /// A script whose first call starts once `file` is open.
    pub fn on_file(seed: u64, file: FileIndex, mode: Mode) -> Self {
        let mut script = Self::new(seed);
        script.push(Op::Open(file, mode)).push(Op::Restart);
        script
    }

    pub fn push(&mut self, op: Op) -> &mut Self {
        self.ops.push(op);
        self
    }

    pub fn lap(&mut self) -> &mut Self {
        self.push(Op::Lap)
    }

    pub fn write(&mut self, offset: u64, len: u64) -> &mut Self {
        let payload = self.rng.u8(..PAYLOADS);
        self.push(Op::Write(Write { offset, len: len as u32, payload }))
    }

    pub fn read(&mut self, offset: u64, len: u64) -> &mut Self {
        self.push(Op::Read { offset, len: len as u32 })
    }

    /// Creates `file` with `len` bytes, written 1 MiB at a time, and leaves it open.
    pub fn create(&mut self, file: FileIndex, len: u64) -> &mut Self {
        self.push(Op::Open(file, Mode::Create));
        pieces(len, MIB).fold(self, |script, (offset, len)| script.write(offset, len))
    }

    /// Reads the first `len` bytes of the open file, `call_bytes` at a time.
    pub fn scan(&mut self, len: u64, call_bytes: u64) -> &mut Self {
        pieces(len, call_bytes).fold(self, |script, (offset, len)| script.read(offset, len))
    }

    /// The offset and length of each read.
    pub fn reads(&self) -> impl Iterator<Item = (u64, usize)> {
        self.ops.iter().filter_map(|op| match *op {
            Op::Read { offset, len } => Some((offset, len as usize)),
            _ => None,
        })
    }

    pub fn only_reads(&self) -> bool {
        !self
            .ops
            .iter()
            .any(|op| matches!(op, Op::Write(_) | Op::Remove(_) | Op::Open(_, Mode::Create)))
    }

    pub fn moved_bytes(&self) -> u64 {
        self.ops.iter().map(Op::moved_bytes).sum()
    }
}

impl Op {
    pub fn moved_bytes(&self) -> u64 {
        match *self {
            Op::Write(Write { len, .. }) | Op::Read { len, .. } => len.into(),
            _ => 0,
        }
    }
}

/// Cuts `len` bytes into (offset, length) pieces of `piece_bytes`.
pub fn pieces(len: u64, piece_bytes: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..len).step_by(piece_bytes as usize).map(move |at| (at, piece_bytes.min(len - at)))
}

/// What the clock still waits for once the threads are done.
#[derive(Clone, Copy)]
pub enum Finish {
    /// Nothing: the scripts hold their own fsyncs.
    Threads,
    /// The whole file system is durable.
    Sync,
    /// It is durable and has no background work left.
    Idle,
}

pub struct Plan {
    pub directories: Vec<PathBuf>,
    pub paths: Vec<PathBuf>,
    /// Runs untimed on the fresh file system, which is then remounted.
    pub setup: Script,
    /// Runs untimed just before the threads, to fill caches.
    pub warm_up: Script,
    pub threads: Vec<Script>,
    /// Repeats beside the threads until they finish, and at least once.
    pub background: Option<Script>,
    pub finish: Finish,
    /// How much of what the threads read should be in memory. The rest is cold, and read once.
    pub hot_read_bytes: Option<u64>,
}

impl Plan {
    /// A plan for `threads` on `files` files in the root directory.
    pub fn new(files: u32, threads: Vec<Script>) -> Self {
        Self {
            directories: Vec::new(),
            paths: (0..files).map(|file| format!("data.{file}").into()).collect(),
            setup: Script::new(u64::MAX),
            warm_up: Script::new(u64::MAX - 1),
            threads,
            background: None,
            finish: Finish::Threads,
            hot_read_bytes: None,
        }
    }

    /// A plan for `threads` on one file that already holds `len` bytes.
    pub fn on_existing_file(len: u64, threads: Vec<Script>) -> Self {
        let mut plan = Self::new(1, threads);
        plan.setup.create(0, len).push(Op::Fsync);
        plan
    }

    /// The scripts that run side by side.
    pub fn concurrent(&self) -> impl Iterator<Item = &Script> {
        self.threads.iter().chain(&self.background)
    }

    /// About the most file data that a contender can cache during the timed part.
    pub fn footprint_bytes(&self) -> u64 {
        let (mut ends, mut open, mut touched_bytes) = (vec![0; self.paths.len()], 0, 0);
        for op in self.concurrent().flat_map(|script| &script.ops) {
            match *op {
                Op::Open(file, _) => open = file as usize,
                Op::Write(Write { offset, len, .. }) | Op::Read { offset, len } => {
                    ends[open] = ends[open].max(offset + u64::from(len));
                    touched_bytes += u64::from(len) + 2 * BLOCK_BYTES;
                }
                _ => {}
            }
        }
        touched_bytes.min(ends.iter().sum())
    }

    /// Whether a bare device can stand in for the files: there is one, accessed in whole blocks.
    pub fn suits_raw_device(&self) -> bool {
        let aligned = |op: &Op| match *op {
            Op::Write(Write { offset, len, .. }) | Op::Read { offset, len } => {
                (offset | u64::from(len)).is_multiple_of(BLOCK_BYTES)
            }
            _ => true,
        };
        self.paths.len() == 1 && self.concurrent().flat_map(|script| &script.ops).all(aligned)
    }
}

/// The random bytes that writes take their data from, as overlapping block-aligned windows.
#[derive(Clone, Copy)]
pub struct Payloads(&'static [u8]);

impl Payloads {
    /// The bytes are never freed, so that writes can stay in flight without a copy.
    pub fn new(seed: u64) -> Self {
        let len = CALL_BYTES_MAX + u64::from(PAYLOADS) * BLOCK_BYTES;
        let bytes = aligned_buffer(len as usize);
        Rng::with_seed(seed).fill(bytes);
        Self(bytes)
    }

    pub fn of(&self, write: &Write) -> &'static [u8] {
        &self.0[usize::from(write.payload) * BLOCK_BYTES as usize..][..write.len as usize]
    }
}

/// A block-aligned buffer, already faulted in, that lasts as long as the process. On huge pages a
/// direct request needs few segments.
pub fn aligned_buffer(len: usize) -> &'static mut [u8] {
    let memory =
        MmapMut::map_anon(len.next_multiple_of(2 * MIB as usize)).expect("memory for a buffer");
    // Without huge pages it is only slower.
    memory.advise(Advice::HugePage).ok();
    let bytes = &mut Box::leak(Box::new(memory))[..len];
    bytes.fill(1);
    bytes
}
