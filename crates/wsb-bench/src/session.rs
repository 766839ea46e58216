//! Runs workloads on contenders, in alternating rounds, and collects the results.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::aging::Row;
use crate::contender::{Contender, EMBEDDED, PEERS};
use crate::figures::{Figures, Metric};
use crate::goals::Verdict;
use crate::process::check_interrupt;
use crate::scratch::{self, Scratch};
use crate::worker::{Job, Phase};
use crate::workload::Workload;
use crate::{machine, report};

const ROUNDS: u32 = 3;
/// Repeats guard against a stall in a short run. A long one has averaged its noise out.
const ENOUGH_SECONDS: f64 = 3.0;
/// A peer that is this far behind another after two rounds will not set the mark in a third.
const BEATEN_RATIO: f64 = 1.2;

#[derive(clap::Args)]
pub struct Options {
    /// The contenders, separated by commas; `wsb-bench list` names them
    #[arg(long, visible_alias = "contenders", value_name = "CONTENDER", value_delimiter = ',')]
    pub on: Vec<Contender>,
    /// How many times each contender runs; the best counts [default: 3; fewer for one that has
    /// been timed for 3 s, and 2 for a peer that is well behind another]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// Write results.json and SVG charts into this directory
    #[arg(long, value_name = "DIR")]
    pub output: Option<PathBuf>,
    /// Take the contenders that are not run now from an earlier results.json
    #[arg(long, value_name = "FILE")]
    earlier: Option<PathBuf>,
    /// Also print the engine's counters
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    scratch: scratch::Options,
}

/// A workload and those who run it.
pub struct Heat {
    pub workload: Workload,
    pub contenders: Vec<Contender>,
}

#[derive(Serialize, Deserialize)]
pub struct Results {
    pub machine: machine::Description,
    pub device: Option<String>,
    pub workloads: Vec<Outcome>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub workload: String,
    /// Why the workload has no entries.
    pub failure: Option<String>,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub contender: String,
    /// Whether the figures come from `--earlier`.
    pub earlier: bool,
    pub rounds: Vec<Figures>,
}

impl Results {
    pub fn outcome(&self, workload: &str) -> Option<&Outcome> {
        self.workloads.iter().find(|outcome| outcome.workload == workload)
    }
}

impl Outcome {
    pub fn value(&self, contender: &Contender, metric: Metric) -> Option<f64> {
        let name = contender.to_string();
        metric.over(&self.entries.iter().find(|entry| entry.contender == name)?.rounds)
    }

    pub fn best_peer(&self, metric: Metric) -> Option<(Contender, f64)> {
        let peers =
            PEERS.into_iter().filter_map(|peer| self.value(&peer, metric).map(|v| (peer, v)));
        peers.reduce(|best, next| if metric.advantage(next.1, best.1) > 1.0 { next } else { best })
    }

    /// Whether another round of the contender at `place` could change a ratio.
    fn is_open(&self, place: usize, contender: &Contender) -> bool {
        let rounds = &self.entries[place].rounds;
        let rates = self.best_peer(Metric::Calls).zip(Metric::Calls.over(rounds));
        let is_behind = rates.is_some_and(|((_, best), own)| best > own * BEATEN_RATIO);
        let is_beaten = PEERS.contains(contender) && rounds.len() >= 2 && is_behind;
        !is_beaten && rounds.iter().map(|run| run.seconds).sum::<f64>() < ENOUGH_SECONDS
    }
}

/// Runs the heats and prints each one's table, and then the `rows`, which judge themselves. One
/// that fails does not stop the others.
pub fn run(
    mut heats: Vec<Heat>,
    rows: &[&Row],
    options: &Options,
) -> Result<(Results, Vec<Verdict>)> {
    for heat in &mut heats {
        if heat.contenders.contains(&Contender::Raw) && !heat.workload.plan().suits_raw_device() {
            eprintln!("{}: left out raw, which needs aligned calls on one file", heat.workload);
            heat.contenders.retain(|contender| *contender != Contender::Raw);
        }
    }
    let mut contenders: Vec<&Contender> = Vec::new();
    for contender in heats.iter().flat_map(|heat| &heat.contenders) {
        if !contenders.contains(&contender) {
            contender.check_installed()?;
            contenders.push(contender);
        }
    }
    let earlier = options.earlier.as_deref().map(report::load).transpose()?;
    options.output.as_deref().map(report::make_directory).transpose()?;
    contenders.extend(rows.first().map(|_| &EMBEDDED));
    let scratch = Contender::scratch_for(contenders, &options.scratch)?;

    let runs: usize = heats.iter().map(|heat| heat.contenders.len()).sum();
    let progress = report::progress(runs as u64 * u64::from(options.rounds.unwrap_or(ROUNDS)));
    let mut workloads = Vec::new();
    for heat in &heats {
        let mut outcome = Outcome { workload: heat.workload.to_string(), ..Outcome::default() };
        match run_heat(heat, options.rounds, scratch.as_ref(), &progress) {
            Ok(entries) => outcome.entries = entries,
            Err(error) => outcome.failure = Some(format!("{error:#}")),
        }
        check_interrupt()?;
        if let Some(earlier) = earlier.as_ref().and_then(|all| all.outcome(&outcome.workload)) {
            let ran =
                |entry: &Entry| heat.contenders.iter().any(|c| c.to_string() == entry.contender);
            let others = earlier.entries.iter().filter(|entry| !ran(entry));
            outcome.entries.extend(others.map(|entry| Entry { earlier: true, ..entry.clone() }));
        }
        progress.suspend(|| report::say(report::outcome(&outcome, options.stats)))?;
        workloads.push(outcome);
    }
    drop(progress);
    let mut verdicts = Vec::new();
    for row in rows {
        match (row.run)(scratch.as_ref().context("there is no device")?) {
            Ok(found) => verdicts.extend(found),
            Err(error) => {
                check_interrupt()?;
                let (workload, failure) = (row.name.into(), Some(format!("{error:#}")));
                let outcome = Outcome { workload, failure, entries: Vec::new() };
                report::say(report::outcome(&outcome, false))?;
                workloads.push(outcome);
            }
        }
    }
    let device = scratch.map(|scratch| scratch.description);
    Ok((Results { machine: machine::describe()?, device, workloads }, verdicts))
}

fn run_heat(
    heat: &Heat,
    rounds: Option<u32>,
    scratch: Option<&Scratch>,
    progress: &indicatif::ProgressBar,
) -> Result<Vec<Entry>> {
    let entry = |contender: &Contender| Entry {
        contender: contender.to_string(),
        earlier: false,
        rounds: Vec::new(),
    };
    let mut outcome =
        Outcome { entries: heat.contenders.iter().map(entry).collect(), ..Outcome::default() };
    for round in 1..=rounds.unwrap_or(ROUNDS) {
        for (place, contender) in heat.contenders.iter().enumerate() {
            progress.set_message(format!("{} on {contender}, round {round}", heat.workload));
            if rounds.is_some() || outcome.is_open(place, contender) {
                // Reading a peer's data back only checks the harness, so once is enough.
                let verifies = round == 1 || !PEERS.contains(contender);
                let figures = run_once(heat.workload, contender, scratch, verifies);
                outcome.entries[place].rounds.push(figures.with_context(|| contender.to_string())?);
            }
            progress.inc(1);
        }
    }
    Ok(outcome.entries)
}

/// Formats, sets up, measures and verifies, with a remount between one phase and the next.
fn run_once(
    workload: Workload,
    contender: &Contender,
    scratch: Option<&Scratch>,
    verifies: bool,
) -> Result<Figures> {
    let prepared = contender.prepare(scratch)?;
    let place = prepared.path();
    let payload_seed = fastrand::u64(..);
    let run_phase = |phase: Phase| -> Result<Option<Figures>> {
        let mounted = contender.mount(place, workload.memory_bytes())?;
        let job = Job {
            workload: workload.to_string(),
            phase,
            access: mounted.access,
            payload_seed,
            root: mounted.root.clone(),
            device: place.into(),
        };
        let mut figures = job.delegate().with_context(|| format!("{phase:?} phase"))?;
        if let Some(figures) = &mut figures
            && let Some((peak_bytes, stats)) = mounted.daemon_figures()?
        {
            figures.peak_memory_bytes += peak_bytes;
            figures.engine = Some(stats);
        }
        mounted.unmount()?;
        Ok(figures)
    };
    run_phase(Phase::Setup)?;
    let figures = run_phase(Phase::Measure)?.context("the worker measured nothing")?;
    if verifies {
        run_phase(Phase::Verify)?;
    }
    Ok(figures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peer_that_lost_twice_or_a_long_run_sits_out() {
        let open = |seconds: [&[f64]; 4]| {
            let contenders = ["embedded", "xfs", "ext4", "btrfs"];
            let figures = |&seconds| Figures { calls: 1, seconds, ..Figures::default() };
            let entries = contenders.iter().zip(seconds).map(|(name, seconds)| Entry {
                contender: name.to_string(),
                earlier: false,
                rounds: seconds.iter().map(figures).collect(),
            });
            let outcome = Outcome { entries: entries.collect(), ..Outcome::default() };
            std::array::from_fn(|place| outcome.is_open(place, &contenders[place].parse().unwrap()))
        };
        assert_eq!(open([&[1.0], &[0.1], &[1.0], &[3.0]]), [true, true, true, false]);
        let two_rounds: [&[f64]; 4] = [&[1.0, 1.0], &[0.5, 0.5], &[1.0, 0.55], &[0.7, 0.7]];
        assert_eq!(open(two_rounds), [true, true, true, false]);
    }
}
