//! One run of a model: a volume on a simulated device, its one file, and the calls made on it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::history::{CELL_BYTES, Call, Event};
use crate::simulator::Simulator;
use crate::units::MIB;
use crate::{Allocate, FormatOptions, InodeId, Options, Result, Step, Volume};

const PATH: &str = "file";

pub struct Scene {
    machine: Simulator,
    volume: Volume,
    file: InodeId,
    /// Not shuttle's, so reading it is no point to switch at.
    clock: AtomicU64,
    empty_accounts: Accounts,
}

#[derive(Debug, PartialEq)]
struct Accounts {
    available_bytes: u64,
    free_bytes: u64,
    dirty_bytes: u64,
    cached_bytes: u64,
}

impl Accounts {
    fn of(volume: &Volume) -> Self {
        let stats = volume.stats();
        Self {
            available_bytes: volume.space().available_bytes,
            free_bytes: stats.devices[0].free_bytes,
            dirty_bytes: stats.dirty_bytes,
            cached_bytes: stats.cached_bytes,
        }
    }
}

impl Scene {
    /// A new volume with an empty file.
    pub fn new() -> Self {
        let machine = Simulator::new(&[16 * MIB], 0);
        Volume::format_on(machine.devices(), &FormatOptions::default()).unwrap();
        let volume = open(&machine, false);
        let empty_accounts = Accounts::of(&volume);
        let file = volume.create_file(PATH).unwrap().id();
        Self { machine, volume, file, clock: 0.into(), empty_accounts }
    }

    /// Makes the calls one after another.
    pub fn play(&self, calls: &[Call]) -> Vec<Event> {
        calls.iter().map(|call| self.call(call).unwrap()).collect()
    }

    pub fn delete_file(&self) {
        self.volume.remove_file(PATH).unwrap();
    }

    /// Panics unless all space and buffers are back, now that the file is deleted.
    pub fn assert_nothing_leaked(&self) {
        self.volume.wait_idle().unwrap();
        // Reads ahead that nobody came for keep their buffers until a tick reaps them.
        self.volume.step(Step::Reap).unwrap();
        self.volume.step(Step::Evict).unwrap();
        assert_eq!(Accounts::of(&self.volume), self.empty_accounts);
    }

    /// The file is open only for the call, so its inode can be evicted in between.
    fn call(&self, call: &Call) -> Result<Event> {
        let file = || self.volume.inodes().open(self.file);
        let bytes = |cells: usize| (cells * CELL_BYTES) as u64;
        let filled = |cells: usize, byte: u8| vec![byte; cells * CELL_BYTES];
        let (mut seen, mut crash) = (Vec::new(), None);
        let start = self.clock.fetch_add(1, Relaxed);
        match call {
            Call::Write(cells, byte) => {
                file()?.write_all_at(&filled(cells.len(), *byte), bytes(cells.start))?;
            }
            Call::Append(cells, byte) => drop(file()?.append(&filled(*cells, *byte))?),
            Call::Truncate(cells) => file()?.set_len(bytes(*cells))?,
            Call::Punch(cells) => {
                file()?.allocate(bytes(cells.start), bytes(cells.len()), Allocate::Punch)?;
            }
            Call::Read(cells) => {
                seen = filled(cells.len(), u8::MAX);
                let count = file()?.read_at(&mut seen, bytes(cells.start))?;
                seen.truncate(count);
            }
            Call::Fsync => {
                file()?.sync_all()?;
                crash = Some(self.machine.snapshot());
            }
            Call::Background(step) => self.volume.step(*step)?,
        }
        let span = start..self.clock.fetch_add(1, Relaxed);
        if let Some(crash) = crash {
            seen = open(&crash.cut_power(crash.clock()).start(0), true).read(PATH)?;
        }
        Ok(Event { call: call.clone(), span, seen: seen.chunks(CELL_BYTES).map(cell).collect() })
    }
}

fn open(machine: &Simulator, read_only: bool) -> Volume {
    let options = Options { memory_bytes: Some(16 * MIB), read_only, ..Options::default() };
    Volume::open_stepped(machine.devices(), &options).unwrap()
}

fn cell(bytes: &[u8]) -> u8 {
    assert!(bytes == [bytes[0]; CELL_BYTES], "a cell is torn");
    bytes[0]
}
