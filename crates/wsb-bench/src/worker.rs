//! One phase of a run, in a process of its own.
//!
//! So a contender inherits no heap or cache from an earlier run, its peak memory is its own, and
//! the parent can always kill it and clean up.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::contender::wsb_fuse;
use crate::execute::{Race, Runner};
use crate::figures::Figures;
use crate::plan::{MIB, Payloads, Plan};
use crate::process::{Talking, command};
use crate::target::{Ablation, Direct, Directory, Embedded, Raw, Target};
use crate::workload::Workload;
use crate::{machine, verify};

/// Warmed beyond the file data, for metadata, large folios and read-ahead.
const SPARE_MEMORY_BYTES: u64 = 512 * MIB;

/// How a worker reaches a contender.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Access {
    Embedded(Option<Ablation>),
    Buffered,
    Client,
    Direct { threshold_bytes: u64 },
    Raw,
}

impl Access {
    /// The command that starts `program` with this access.
    pub fn launch(self, program: impl AsRef<OsStr>) -> Result<Command> {
        let Self::Client = self else { return Ok(command(program)) };
        let mut launcher = command(wsb_fuse()?);
        launcher.args(["run", "--"]).arg(program);
        Ok(launcher)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Phase {
    Setup,
    Measure,
    Verify,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub workload: String,
    pub phase: Phase,
    pub access: Access,
    /// Differs between runs, so that what an earlier one left on the device never verifies.
    pub payload_seed: u64,
    pub root: PathBuf,
    /// The block device, or a path on it.
    pub device: PathBuf,
}

/// Only the measuring phase has figures.
type Answer = Result<Option<Figures>, String>;

impl Job {
    /// Has a worker do the job.
    pub fn delegate(&self) -> Result<Option<Figures>> {
        let mut worker = self.access.launch(std::env::current_exe()?)?;
        let mut worker = Talking::spawn(worker.arg("worker").arg(serde_json::to_string(self)?))?;
        let answer = worker.next_line()?.context("the worker gave no answer")?;
        while worker.next_line()?.is_some() {}
        serde_json::from_str::<Answer>(&answer)?.map_err(anyhow::Error::msg)
    }

    /// The worker's side of [`Job::delegate`].
    pub fn serve(job: &str) -> Result<()> {
        crate::process::die_with_parent()?;
        let answer: Answer =
            serde_json::from_str::<Self>(job)?.run().map_err(|error| format!("{error:#}"));
        crate::report::say(serde_json::to_string(&answer)?)
    }

    fn run(&self) -> Result<Option<Figures>> {
        let workload: Workload = self.workload.parse()?;
        let mut plan = workload.plan();
        if let Access::Raw = self.access {
            Raw::overlap_scans(&mut plan);
        }
        let (plan, root) = (&plan, self.root.as_path());
        match self.access {
            Access::Embedded(ablation) => {
                self.run_on(plan, || Embedded::open(root, workload.memory_bytes(), ablation))
            }
            Access::Buffered | Access::Client => self.run_on(plan, || Directory::new(root)),
            Access::Direct { threshold_bytes } => self
                .run_on(plan, || Ok(Direct { directory: Directory::new(root)?, threshold_bytes })),
            Access::Raw => self.run_on(plan, || Ok(Raw(root.into()))),
        }
    }

    fn run_on<T: Target>(
        &self,
        plan: &Plan,
        open: impl FnOnce() -> std::io::Result<T>,
    ) -> Result<Option<Figures>> {
        let payloads = Payloads::new(self.payload_seed);
        let mut race = matches!(self.phase, Phase::Measure).then(|| Race::new(plan, payloads));
        let before = Footprint::now()?;
        let target = open()?;
        let mut figures = None;
        if let Some(race) = &mut race {
            Runner::new(plan, &plan.warm_up, payloads).run(&target)?;
            figures = Some(self.measure(&target, plan, race, &before)?);
        } else if let Phase::Setup = self.phase {
            plan.directories.iter().try_for_each(|path| target.create_dir(path))?;
            Runner::new(plan, &plan.setup, payloads).run(&target)?;
        } else {
            verify::verify(&target, plan, payloads)?;
        }
        if !matches!(self.phase, Phase::Verify) {
            target.sync()?;
            plan.paths.iter().try_for_each(|path| target.evict(path))?;
        }
        target.close()?;
        Ok(figures)
    }

    fn measure(
        &self,
        target: &impl Target,
        plan: &Plan,
        race: &mut Race,
        before: &Footprint,
    ) -> Result<Figures> {
        let cache_bytes_max = match self.access {
            Access::Embedded(_) => self.workload.parse::<Workload>()?.memory_bytes(),
            Access::Raw => 0,
            _ => u64::MAX,
        };
        machine::warm_memory(plan.footprint_bytes().min(cache_bytes_max) + SPARE_MEMORY_BYTES)?;
        let counters =
            || anyhow::Ok((machine::cpu_seconds()?, machine::device_bytes(&self.device)));
        let (cpu_before, device_before) = counters()?;
        let timing = race.run(target)?;
        let (cpu_after, device_after) = counters()?;
        let moved = |way: usize| Some(device_after?[way] - device_before?[way]);
        let bytes: u64 = plan.threads.iter().map(|script| script.moved_bytes()).sum();
        // Whatever the device gave beyond the cold bytes counts as missed.
        let hit_share = |(hot_bytes, read_bytes): (u64, u64)| {
            bytes.saturating_sub(read_bytes).min(hot_bytes) as f64 / hot_bytes as f64
        };
        let peak_bytes = machine::peak_resident_bytes(std::process::id())?;
        let cached_bytes = match self.access {
            Access::Embedded(_) | Access::Raw => 0,
            _ => machine::page_cache_bytes()?.saturating_sub(before.page_cache_bytes),
        };
        Ok(Figures {
            seconds: timing.elapsed.as_secs_f64(),
            bytes,
            hit_share: plan.hot_read_bytes.zip(moved(0)).map(hit_share),
            background_bytes: timing.background_bytes,
            cpu_seconds: cpu_after - cpu_before,
            peak_memory_bytes: peak_bytes.saturating_sub(before.resident_bytes) + cached_bytes,
            device_written_bytes: moved(1),
            engine: target.stats().map(serde_json::to_value).transpose()?,
            ..Figures::from_latencies(&race.latencies_ns())
        })
    }
}

/// The memory in use before the contender has any.
struct Footprint {
    resident_bytes: u64,
    page_cache_bytes: u64,
}

impl Footprint {
    fn now() -> Result<Self> {
        let (resident_bytes, page_cache_bytes) =
            (machine::resident_bytes()?, machine::page_cache_bytes()?);
        Ok(Self { resident_bytes, page_cache_bytes })
    }
}
