//! Runs a plan's scripts on a target and times them.
//!
//! A call costs one read of the CPU's cycle counter and one store into memory that is already
//! faulted in, whatever the target.

use std::io;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use quanta::Clock;

use crate::plan::{Finish, Op, Payloads, Plan, Script, aligned_buffer};
use crate::target::{Buffer, Overlapped, Target, TargetFile};

/// A script with all the memory that running it takes.
pub struct Runner<'a> {
    plan: &'a Plan,
    script: &'a Script,
    payloads: Payloads,
    clock: Clock,
    read_buffer: &'static mut [u8],
    lap_ticks: Vec<u64>,
}

impl<'a> Runner<'a> {
    pub fn new(plan: &'a Plan, script: &'a Script, payloads: Payloads) -> Self {
        let laps = script.ops.iter().filter(|op| **op == Op::Lap).count();
        let read_bytes_max = script.reads().map(|(_, len)| len).max().unwrap_or(0);
        let read_buffer = aligned_buffer(read_bytes_max * script.reads_in_flight);
        let lap_ticks = vec![u64::MAX; laps];
        Self { plan, script, payloads, clock: Clock::new(), read_buffer, lap_ticks }
    }

    pub fn run(&mut self, target: &impl Target) -> Result<()> {
        match self.script.ops.first() {
            Some(&Op::Open(index, mode)) if self.script.reads_in_flight > 1 => {
                Ok(self.overlap_reads(target.open(&self.plan.paths[index as usize], mode)?)?)
            }
            _ => self.run_while(target, |_| true),
        }
    }

    fn overlap_reads(&mut self, mut file: impl TargetFile) -> io::Result<()> {
        let buffer_bytes = self.read_buffer.len() / self.script.reads_in_flight;
        let buffers =
            std::mem::take(&mut self.read_buffer).chunks_mut(buffer_bytes).map(Buffer).collect();
        let reads = &mut self.script.reads().zip(&mut self.lap_ticks);
        file.read_overlapped(Overlapped { buffers, clock: &self.clock, reads })?;
        file.close()
    }

    /// Runs the script once, asking `proceed` before each step.
    fn run_while<T: Target>(
        &mut self,
        target: &T,
        mut proceed: impl FnMut(&Op) -> bool,
    ) -> Result<()> {
        fn current<F>(file: &mut Option<F>) -> io::Result<&mut F> {
            file.as_mut().ok_or_else(|| io::Error::other("the script has no file open"))
        }
        let close = |file: &mut Option<T::File>| file.take().map_or(Ok(()), TargetFile::close);
        let path = |index: u32| &self.plan.paths[index as usize];
        let (mut file, mut laps, mut lap_start) = (None, 0, self.clock.raw());
        let mut step = |op: Op| match op {
            Op::Open(index, mode) => {
                close(&mut file)?;
                target.open(path(index), mode).map(|opened| file = Some(opened))
            }
            Op::Close => close(&mut file),
            Op::Write(write) => current(&mut file)?.write(self.payloads.of(&write), write.offset),
            Op::Read { offset, len } => {
                current(&mut file)?.read(&mut self.read_buffer[..len as usize], offset)
            }
            Op::Fsync => current(&mut file)?.fsync(),
            Op::Stat(index) => target.stat(path(index)).map(drop),
            Op::Remove(index) => target.remove(path(index)),
            Op::Restart => {
                lap_start = self.clock.raw();
                Ok(())
            }
            Op::Lap => {
                let now = self.clock.raw();
                self.lap_ticks[laps] = now.saturating_sub(lap_start);
                (laps, lap_start) = (laps + 1, now);
                Ok(())
            }
        };
        for op in self.script.ops.iter().take_while(|op| proceed(op)) {
            step(*op).with_context(|| format!("{op:?}"))?;
        }
        close(&mut file).context("Close")
    }

    /// Repeats the script until `stop`, and returns the bytes that it moved before then.
    fn repeat(&mut self, target: &impl Target, stop: &AtomicBool) -> Result<u64> {
        let (mut moved_bytes, mut first_pass) = (0, true);
        while first_pass || !stop.load(Ordering::Relaxed) {
            self.run_while(target, |op| {
                let stopped = stop.load(Ordering::Relaxed);
                moved_bytes += if stopped { 0 } else { op.moved_bytes() };
                first_pass || !stopped
            })?;
            first_pass = false;
        }
        Ok(moved_bytes)
    }
}

/// The timed part of a plan, ready to start.
pub struct Race<'a> {
    finish: Finish,
    threads: Vec<Runner<'a>>,
    background: Option<Runner<'a>>,
}

pub struct Timing {
    pub elapsed: Duration,
    pub background_bytes: u64,
}

impl<'a> Race<'a> {
    pub fn new(plan: &'a Plan, payloads: Payloads) -> Self {
        let runner = |script| Runner::new(plan, script, payloads);
        Self {
            finish: plan.finish,
            threads: plan.threads.iter().map(runner).collect(),
            background: plan.background.as_ref().map(runner),
        }
    }

    pub fn run(&mut self, target: &impl Target) -> Result<Timing> {
        let barrier = &Barrier::new(self.threads.len() + usize::from(self.background.is_some()));
        let stop = &AtomicBool::new(false);
        thread::scope(|scope| {
            let background = self.background.as_mut().map(|runner| {
                spawn(scope, "background", barrier, move || runner.repeat(target, stop))
            });
            let timed = |runner: &mut Runner| {
                let start = Instant::now();
                runner.run(target).map(|()| start)
            };
            let threads: Vec<_> = (self.threads.iter_mut())
                .map(|runner| spawn(scope, "timed", barrier, move || timed(runner)))
                .collect();
            let starts: Vec<Result<Instant>> = threads.into_iter().map(join).collect();
            let finished = match self.finish {
                Finish::Threads => Ok(()),
                Finish::Sync => target.sync(),
                Finish::Idle => target.wait_idle(),
            };
            let end = Instant::now();
            stop.store(true, Ordering::Relaxed);
            let background_bytes = background.map_or(Ok(0), join)?;
            let start =
                starts.into_iter().try_fold(end, |first, start| start.map(|at| at.min(first)))?;
            finished.context("the final sync")?;
            Ok(Timing { elapsed: end - start, background_bytes })
        })
    }

    /// How long each call took, shortest first.
    pub fn latencies_ns(&self) -> Vec<u64> {
        let mut latencies = Vec::new();
        for Runner { clock, lap_ticks, .. } in &self.threads {
            latencies.extend(lap_ticks.iter().map(|ticks| clock.delta_as_nanos(0, *ticks)));
        }
        latencies.sort_unstable();
        latencies
    }
}

/// Starts a thread that profilers show as `name`, and that waits for the others.
fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope thread::Scope<'scope, '_>,
    name: &str,
    barrier: &'scope Barrier,
    work: impl FnOnce() -> T + Send + 'scope,
) -> thread::ScopedJoinHandle<'scope, T> {
    let thread = thread::Builder::new().name(name.into()).spawn_scoped(scope, move || {
        barrier.wait();
        work()
    });
    thread.unwrap_or_else(|error| {
        // Returning would leave the threads already started at the barrier for ever.
        eprintln!("wsb-bench: cannot start a thread: {error}");
        std::process::exit(2)
    })
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, Result<T>>) -> Result<T> {
    thread.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked")))
}
