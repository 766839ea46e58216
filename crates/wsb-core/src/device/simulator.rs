//! Simulated devices with volatile write caches, for running the real engine through power cuts
//! and hardware faults. Every choice comes from a seed, so a seed replays a failure.
//!
//! A device promises only this: a 512-byte sector is written whole or not at all, a flush makes
//! durable the writes that ended before it began, and a durable write makes itself durable. A
//! discard is a write of zeros.
//!
//! ```
//! use wsb_core::simulator::Simulator;
//! use wsb_core::{FormatOptions, Options, Volume};
//!
//! let simulator = Simulator::new(&[16 << 20], 1);
//! Volume::format_on(simulator.devices(), &FormatOptions::default())?;
//! let volume = Volume::open_stepped(simulator.devices(), &Options::default())?;
//! simulator.record(1);
//! volume.write("greeting", b"hello")?;
//! volume.sync()?;
//! for snapshot in simulator.take_recorded() {
//!     let rebooted = snapshot.cut_power(2).start(3);
//!     assert!(Volume::check_on(rebooted.devices())?.is_clean());
//! }
//! # Ok::<(), wsb_core::Error>(())
//! ```

mod sparse;

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use super::Device;
pub use sparse::SparseBytes;
use sparse::{BLOCK_BYTES, SharedBlock, ZEROS, share};

const SECTOR_BYTES: usize = 512;

/// Something that goes wrong with one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A read fails.
    ReadError,
    /// A read succeeds with one bit wrong. What is stored stays right.
    FlippedRead,
    /// A write fails, though some of it may still reach the medium.
    WriteError,
    /// A write succeeds, but stores one bit wrong.
    FlippedWrite,
    /// A write succeeds, but lands on other blocks that were written earlier.
    MisdirectedWrite,
    /// A flush fails. What it did not save, no later flush will.
    FlushError,
}

/// The devices of one machine. Clones share them.
#[derive(Clone)]
pub struct Simulator(Arc<Mutex<Machine>>);

/// All the devices at one instant, with the writes that were still in their caches.
#[derive(Clone)]
pub struct Snapshot {
    disks: Vec<Disk>,
    clock: u64,
}

struct Machine {
    now: Snapshot,
    random: Rng,
    latency_max: Vec<Duration>,
    /// A fault, and how many requests of its kind to let pass first.
    armed: Option<(Fault, u64)>,
    struck: Option<usize>,
    record_one_in: Option<u64>,
    recorded: Vec<Snapshot>,
}

#[derive(Clone, Default)]
struct Disk {
    size_bytes: u64,
    /// What reads see.
    visible: SparseBytes,
    /// What survives any power cut.
    durable: SparseBytes,
    /// The volatile cache, oldest first.
    cached: Vec<Arc<CachedWrite>>,
}

#[derive(Clone)]
struct CachedWrite {
    clock: u64,
    blocks: Vec<(u64, SharedBlock)>,
}

struct SimulatedDevice {
    simulator: Simulator,
    index: usize,
    name: String,
    size_bytes: u64,
}

impl Simulator {
    /// Blank devices of these sizes, named `simulated-0`, `simulated-1` and so on.
    pub fn new(sizes_bytes: &[u64], seed: u64) -> Self {
        let disks = sizes_bytes.iter().map(|&size_bytes| Disk { size_bytes, ..Disk::default() });
        Snapshot { disks: disks.collect(), clock: 0 }.start(seed)
    }

    /// Plugs in one more blank device, which is the last of [`Simulator::devices`] from now on.
    pub fn plug_in(&self, size_bytes: u64) {
        let mut machine = self.0.lock();
        machine.now.disks.push(Disk { size_bytes, ..Disk::default() });
        machine.latency_max.push(Duration::ZERO);
    }

    /// The devices, to format, open or check a volume on.
    pub fn devices(&self) -> Vec<Arc<dyn Device>> {
        let device = |(index, disk): (usize, &Disk)| -> Arc<dyn Device> {
            let (simulator, name) = (self.clone(), device_name(index));
            Arc::new(SimulatedDevice { simulator, index, name, size_bytes: disk.size_bytes })
        };
        self.0.lock().now.disks.iter().enumerate().map(device).collect()
    }

    /// A count that every write, flush and snapshot advances. A call happened wholly before a
    /// snapshot if this clock, read after the call, is less than the snapshot's.
    pub fn clock(&self) -> u64 {
        self.0.lock().now.clock
    }

    /// The present state. Its cost does not depend on how much the devices hold.
    pub fn snapshot(&self) -> Snapshot {
        let mut machine = self.0.lock();
        machine.now.clock += 1;
        machine.now.clone()
    }

    /// From now on, keeps a snapshot from the middle of one in `one_in` writes and flushes.
    pub fn record(&self, one_in: u64) {
        self.0.lock().record_one_in = Some(one_in.max(1));
    }

    /// Stops recording and returns the snapshots, oldest first.
    pub fn take_recorded(&self) -> Vec<Snapshot> {
        let mut machine = self.0.lock();
        machine.record_one_in = None;
        std::mem::take(&mut machine.recorded)
    }

    /// Arms `fault` to strike once, after `spared` more requests of its kind on any device.
    pub fn inject(&self, fault: Fault, spared: u64) {
        let mut machine = self.0.lock();
        (machine.armed, machine.struck) = (Some((fault, spared)), None);
    }

    /// The name of the device that the injected fault struck, once it has.
    pub fn struck(&self) -> Option<String> {
        self.0.lock().struck.map(device_name)
    }

    /// Makes each request to `device` take a random time, up to `latency_max`.
    pub fn slow_down(&self, device: usize, latency_max: Duration) {
        self.0.lock().latency_max[device] = latency_max;
    }
}

impl Snapshot {
    /// See [`Simulator::clock`].
    pub fn clock(&self) -> u64 {
        self.clock
    }

    /// What reads of `device` would see.
    pub fn contents(&self, device: usize) -> &SparseBytes {
        &self.disks[device].visible
    }

    /// Whether any write is still in a cache, so that power cuts can differ.
    pub fn has_cached_writes(&self) -> bool {
        self.disks.iter().any(|disk| !disk.cached.is_empty())
    }

    /// One of the states that a power cut at this instant can leave.
    pub fn cut_power(&self, seed: u64) -> Snapshot {
        let mut random = Rng::with_seed(seed);
        let mut after = self.clone();
        for disk in &mut after.disks {
            disk.lose_cache(&mut random);
            disk.visible = disk.durable.clone();
        }
        after
    }

    /// This state with the given bit of `device` inverted, as by decay of the medium.
    pub fn flip_bit(&self, device: usize, bit: u64) -> Snapshot {
        let mut after = self.clone();
        let disk = &mut after.disks[device];
        for bytes in [&mut disk.visible, &mut disk.durable] {
            let mut byte = [0];
            bytes.read(bit / 8, &mut byte);
            bytes.write(bit / 8, &[byte[0] ^ (1 << (bit % 8))]);
        }
        after
    }

    /// An independent machine in this state. Without [`cut_power`](Self::cut_power) first, this
    /// is what a killed process leaves: its writes are visible, and still not durable.
    pub fn start(&self, seed: u64) -> Simulator {
        Simulator(Arc::new(Mutex::new(Machine {
            now: self.clone(),
            random: Rng::with_seed(seed),
            latency_max: vec![Duration::ZERO; self.disks.len()],
            armed: None,
            struck: None,
            record_one_in: None,
            recorded: Vec::new(),
        })))
    }
}

impl Machine {
    /// The armed fault, if it is one of `kinds` and its turn has come.
    fn strike(&mut self, device: usize, kinds: &[Fault]) -> Option<Fault> {
        let (fault, spared) = self.armed.take_if(|(fault, _)| kinds.contains(fault))?;
        if spared > 0 {
            self.armed = Some((fault, spared - 1));
            return None;
        }
        self.struck = Some(device);
        Some(fault)
    }

    fn offer_snapshot(&mut self) {
        if self.record_one_in.is_some_and(|one_in| self.random.u64(..one_in) == 0) {
            self.recorded.push(self.now.clone());
        }
    }

    /// Where a write of `blocks` blocks goes astray to.
    fn wrong_block(&mut self, device: usize, blocks: u64) -> u64 {
        let disk = &self.now.disks[device];
        let written: Vec<u64> = disk.visible.blocks().map(|(number, _)| number).collect();
        let last = disk.size_bytes / BLOCK_BYTES as u64 - blocks;
        self.random.choice(written).unwrap_or(0).min(last)
    }
}

impl Disk {
    /// Makes `write` durable. Older cached writes can no longer land on its blocks.
    fn persist(&mut self, write: &CachedWrite) {
        let (Some((first, _)), Some((last, _))) = (write.blocks.first(), write.blocks.last())
        else {
            return;
        };
        let covered = |(number, _): &(u64, SharedBlock)| (first..=last).contains(&number);
        for older in &mut self.cached {
            if older.blocks.iter().any(covered) {
                Arc::make_mut(older).blocks.retain(|block| !covered(block));
            }
        }
        self.cached.retain(|older| !older.blocks.is_empty());
        write.save_to(&mut self.durable);
    }

    /// Empties the cache, saving an arbitrary part. Each sector ends with any one of the values
    /// written to it, which covers every reordering.
    fn lose_cache(&mut self, random: &mut Rng) {
        let cached = std::mem::take(&mut self.cached);
        // Independent coin tosses would almost never give the extremes, where most bugs are.
        let style = random.u8(..8);
        let chosen = random.usize(..cached.len().max(1));
        for (index, write) in cached.iter().enumerate() {
            let (whole, torn) = match style {
                0 => (false, false),
                1 => (true, false),
                2 => (index < chosen, index == chosen),
                3 => (index != chosen, false),
                4 => (index != chosen, true),
                5 => (index + 1 == cached.len(), false),
                _ => (random.bool(), random.bool()),
            };
            if whole {
                write.save_to(&mut self.durable);
            } else if torn {
                write.tear_onto(&mut self.durable, random);
            }
        }
    }
}

impl CachedWrite {
    fn save_to(&self, medium: &mut SparseBytes) {
        for (number, block) in &self.blocks {
            medium.set(*number, block.clone());
        }
    }

    /// Saves the sectors before some point, those after it, all but one, or a random half.
    fn tear_onto(&self, medium: &mut SparseBytes, random: &mut Rng) {
        let sectors = BLOCK_BYTES / SECTOR_BYTES;
        let (style, point) = (random.u8(..4), random.usize(..=self.blocks.len() * sectors));
        for (index, (number, new)) in self.blocks.iter().enumerate() {
            let mut block = *medium.block(*number);
            let new = new.as_deref().unwrap_or(&ZEROS).chunks(SECTOR_BYTES);
            for (sector, (old, new)) in
                (index * sectors..).zip(block.chunks_mut(SECTOR_BYTES).zip(new))
            {
                let saved = match style {
                    0 => sector < point,
                    1 => sector >= point,
                    2 => sector != point,
                    _ => random.bool(),
                };
                if saved {
                    old.copy_from_slice(new);
                }
            }
            medium.set(*number, share(&block));
        }
    }
}

impl SimulatedDevice {
    /// Refuses what a device opened with `O_DIRECT` would refuse.
    fn validate(&self, offset: u64, mut lengths: impl Iterator<Item = usize>) -> io::Result<()> {
        let aligned = |bytes: u64| bytes.is_multiple_of(BLOCK_BYTES as u64);
        let end = lengths
            .try_fold(offset, |end, len| end.checked_add(len as u64).filter(|&end| aligned(end)));
        match end {
            Some(end) if aligned(offset) && end <= self.size_bytes => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
        }
    }

    /// A request takes effect at the end of its latency, so that others can overtake it.
    fn wait(&self) {
        let latency = {
            let mut machine = self.simulator.0.lock();
            let latency_max = machine.latency_max[self.index];
            if latency_max.is_zero() {
                return;
            }
            latency_max.mul_f32(machine.random.f32())
        };
        std::thread::sleep(latency);
    }
}

impl Device for SimulatedDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn read(&self, mut offset: u64, buffers: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        self.validate(offset, buffers.iter().map(|buffer| buffer.len()))?;
        self.wait();
        let mut machine = self.simulator.0.lock();
        let fault = machine.strike(self.index, &[Fault::ReadError, Fault::FlippedRead]);
        if fault == Some(Fault::ReadError) {
            return Err(device_error());
        }
        for buffer in buffers.iter_mut() {
            machine.now.disks[self.index].visible.read(offset, buffer);
            offset += buffer.len() as u64;
        }
        if fault.is_some()
            && let Some(buffer) = machine.random.choice(buffers)
        {
            flip_any_bit(buffer, &mut machine.random);
        }
        Ok(())
    }

    fn write(&self, offset: u64, buffers: &[IoSlice<'_>], durable: bool) -> io::Result<()> {
        self.validate(offset, buffers.iter().map(|buffer| buffer.len()))?;
        self.wait();
        let mut blocks: Vec<_> =
            buffers.iter().flat_map(|buffer| buffer.chunks(BLOCK_BYTES)).map(share).collect();
        let mut first = offset / BLOCK_BYTES as u64;

        let machine = &mut *self.simulator.0.lock();
        let kinds = [Fault::WriteError, Fault::FlippedWrite, Fault::MisdirectedWrite];
        let fault = machine.strike(self.index, &kinds);
        if fault == Some(Fault::MisdirectedWrite) {
            first = machine.wrong_block(self.index, blocks.len() as u64);
        } else if fault == Some(Fault::FlippedWrite)
            && let Some(block) = machine.random.choice(&mut blocks)
        {
            let mut bytes = *block.as_deref().unwrap_or(&ZEROS);
            flip_any_bit(&mut bytes, &mut machine.random);
            *block = share(&bytes);
        }

        machine.now.clock += 1;
        let write =
            CachedWrite { clock: machine.now.clock, blocks: (first..).zip(blocks).collect() };
        let disk = &mut machine.now.disks[self.index];
        if fault == Some(Fault::WriteError) {
            write.tear_onto(&mut disk.visible, &mut machine.random.clone());
            write.tear_onto(&mut disk.durable, &mut machine.random);
            return Err(device_error());
        }
        let write = Arc::new(write);
        write.save_to(&mut disk.visible);
        disk.cached.push(Arc::clone(&write));
        // Until it returns, a durable write can be lost or torn like any other.
        machine.offer_snapshot();
        if durable {
            let disk = &mut machine.now.disks[self.index];
            disk.cached.pop();
            disk.persist(&write);
        }
        Ok(())
    }

    fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        let zeros = vec![IoSlice::new(&ZEROS); (bytes.end - bytes.start) as usize / BLOCK_BYTES];
        self.write(bytes.start, &zeros, false)
    }

    fn flush(&self) -> io::Result<()> {
        let began = self.simulator.clock();
        self.wait();
        let machine = &mut *self.simulator.0.lock();
        machine.now.clock += 1;
        machine.offer_snapshot();
        let fault = machine.strike(self.index, &[Fault::FlushError]);
        let disk = &mut machine.now.disks[self.index];
        if fault.is_some() {
            disk.lose_cache(&mut machine.random);
            return Err(device_error());
        }
        let covered = disk.cached.partition_point(|write| write.clock <= began);
        for write in disk.cached.drain(..covered) {
            write.save_to(&mut disk.durable);
        }
        Ok(())
    }
}

fn device_name(index: usize) -> String {
    format!("simulated-{index}")
}

fn device_error() -> io::Error {
    io::Error::from_raw_os_error(libc::EIO)
}

fn flip_any_bit(bytes: &mut [u8], random: &mut Rng) {
    if let Some(byte) = random.choice(bytes) {
        *byte ^= 1 << random.u8(..8);
    }
}
