//! Runs a workload once, then cuts the power at the points recorded and judges every recovery.

use std::sync::Arc;

use fastrand::Rng;
use wsb_core::simulator::{Simulator, Snapshot};
use wsb_core::{FileType, InodeId, Options, Stats, Volume};

use super::driver::{Driver, check_read};
use super::model::{Model, Node};
use super::observe::observe;
use super::oracle::History;
use super::workload::Operation;
use super::{BLOCK, Context, KIB, MIB, assert_clean, formatted, open_stepped, with_memory};

/// A volume between two crashes, with one directory for each driver.
pub struct Explorer {
    pub simulator: Simulator,
    /// For the volume that runs the workload.
    pub options: Options,
    pub recovery_memory_bytes: u64,
    /// One in this many device operations is a crash point.
    pub one_in: u64,
    /// How many different power cuts to try at each point.
    pub cuts: u64,
    /// Crash states judged so far.
    pub states: u64,
    pub refused_for_space: u64,
    may_run_out: bool,
    roots: Vec<InodeId>,
    /// What the first directory holds on `simulator`.
    durable: Model,
    random: Rng,
}

impl Explorer {
    pub fn new(sizes_bytes: &[u64], seed: u64) -> Self {
        Self::on(formatted(sizes_bytes, seed), 1, seed)
    }

    /// Makes `directories` working directories on a formatted volume.
    pub fn on(simulator: Simulator, directories: usize, seed: u64) -> Self {
        keep_freed_memory();
        let volume = open_stepped(&simulator, 8 * MIB);
        let make = |index| {
            let path = format!("work-{index}");
            volume.create_dir(&path).and_then(|()| volume.metadata(&path)).expect("mkdir").id
        };
        let roots = (0..directories).map(make).collect();
        volume.close().expect("close");
        Self {
            simulator,
            options: with_memory(8 * MIB),
            recovery_memory_bytes: 8 * MIB,
            one_in: 1,
            cuts: 4,
            may_run_out: false,
            states: 0,
            refused_for_space: 0,
            roots,
            durable: Model::default(),
            random: Rng::with_seed(seed),
        }
    }

    /// Fills the volume with a file outside the working directories.
    pub fn fill_all_but(&mut self, left_bytes: u64) {
        let volume = open_stepped(&self.simulator, 8 * MIB);
        let len = volume.space().available_bytes - left_bytes - 64 * KIB;
        // Zeros take blocks like any data, and no memory in the simulator.
        volume.write("ballast", vec![0; len as usize]).expect("it fits");
        volume.close().expect("close");
        self.may_run_out = true;
    }

    /// A driver for each directory.
    pub fn drivers(&mut self, volume: &Arc<Volume>) -> Vec<Driver> {
        let driver = |&root| {
            let mut driver = Driver::new(
                &self.simulator,
                volume,
                root,
                self.durable.clone(),
                self.random.u64(..),
            );
            driver.may_run_out = self.may_run_out;
            driver
        };
        self.roots.iter().map(driver).collect()
    }

    /// Mounts without threads, for the first directory's driver.
    pub fn mount(&mut self) -> (Arc<Volume>, Driver) {
        let volume =
            Arc::new(Volume::open_stepped(self.simulator.devices(), &self.options).expect("open"));
        let driver = self.drivers(&volume).remove(0);
        (volume, driver)
    }

    /// Runs `workload` and unmounts, with no crashes.
    pub fn prepare(&mut self, workload: &[Operation]) {
        let (volume, mut driver) = self.mount();
        driver.run(workload).expect("no faults");
        self.durable = driver.history.latest().clone();
        self.durable.close_all();
        drop(driver);
        volume.close().expect("close");
    }

    /// Judges crashes throughout `workload`, and returns the statistics of its run. The volume is
    /// left as recovered from one of the crashes, or from a kill, ready for another workload.
    pub fn explore(&mut self, workload: &[Operation]) -> Stats {
        let (volume, mut driver) = self.mount();
        self.simulator.record(self.one_in);
        driver.run(workload).expect("no faults");
        let mut points = self.simulator.take_recorded();
        points.push(self.simulator.snapshot());
        self.refused_for_space += driver.refused_for_space;
        let histories = [&driver.history];
        self.judge_points(&points, &histories);

        let mut point = points.swap_remove(self.random.usize(points.len() / 2..points.len()));
        if self.random.bool() {
            point = point.cut_power(self.random.u64(..));
        }
        self.simulator = point.start(self.random.u64(..));
        self.durable = self.recover(&self.simulator.clone(), point.clock(), &histories).1.remove(0);
        volume.stats()
    }

    /// `histories` has one entry for each directory.
    pub fn judge_points(&mut self, points: &[Snapshot], histories: &[&History]) {
        for point in points {
            let _context = Context(|| format!("the crash at clock {}", point.clock()));
            for _ in 0..if point.has_cached_writes() { self.cuts } else { 1 } {
                let state = point.cut_power(self.random.u64(..));
                let interrupt = self.random.u8(..16) == 0;
                self.judge_state(&state, point.clock(), histories, interrupt);
            }
            if point.has_cached_writes() && self.random.u64(..8) < self.cuts {
                let _context = Context(|| "a kill, which keeps the devices' caches".into());
                self.judge_state(point, point.clock(), histories, true);
            }
        }
    }

    /// With `interrupt`, also cuts the power at each device operation of the recovery, and after it.
    fn judge_state(
        &mut self,
        state: &Snapshot,
        clock: u64,
        histories: &[&History],
        interrupt: bool,
    ) {
        // On a copy, since even a check flushes the caches that a kill leaves.
        assert_clean(&state.start(0));
        let simulator = state.start(self.random.u64(..));
        if interrupt {
            simulator.record(1);
        }
        let (volume, found) = self.recover(&simulator, clock, histories);
        if interrupt {
            for point in simulator.take_recorded().into_iter().chain([simulator.snapshot()]) {
                let _context =
                    Context(|| format!("a second crash, in recovery at clock {}", point.clock()));
                let state = point.cut_power(self.random.u64(..));
                self.judge_state(&state, clock, histories, false);
            }
        }
        found
            .iter()
            .enumerate()
            .for_each(|(index, tree)| assert_tails_are_zeros(&volume, index, tree));
    }

    fn recover(
        &mut self,
        simulator: &Simulator,
        clock: u64,
        histories: &[&History],
    ) -> (Arc<Volume>, Vec<Model>) {
        self.states += 1;
        let volume = open_stepped(simulator, self.recovery_memory_bytes);
        let judge = |(&root, history): (&InodeId, &&History)| {
            let found = observe(&volume, root).expect("everything is readable after a crash");
            history.judge(&found, clock).unwrap_or_else(|complaint| panic!("{complaint}"));
            found
        };
        let found = self.roots.iter().zip(histories).map(judge).collect();
        (volume, found)
    }
}

/// Extends each file of a working directory, which would show any bytes left past its end.
fn assert_tails_are_zeros(volume: &Volume, index: usize, tree: &Model) {
    for (path, serial) in tree.paths.iter() {
        let Node { attributes, content } = &tree.nodes[serial];
        if attributes.file_type == FileType::File {
            let id = volume.metadata(format!("work-{index}/{path}")).expect("stat").id;
            let file = volume.inodes().open(id).expect("open");
            let mut extended = content.clone();
            extended.set_len(content.len + 4 * BLOCK);
            file.set_len(extended.len).expect("extend");
            let _context = Context(|| format!("{path}, extended from {content:?}"));
            check_read(&file, &extended, content.len, 4 * BLOCK).expect("read");
        }
    }
}

/// Otherwise glibc hands each mount's buffers back to the kernel, and the page faults of the next
/// mount take most of the time.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (parameter, bytes) in
        [(libc::M_TRIM_THRESHOLD, 512 * MIB), (libc::M_MMAP_THRESHOLD, 16 * MIB)]
    {
        // SAFETY: these two parameters only steer when the allocator makes system calls.
        unsafe { libc::mallopt(parameter, bytes as i32) };
    }
}
