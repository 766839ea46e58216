//! Tables, progress and JSON.

use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::figures::{Metric, number};
use crate::goals::Verdict;
use crate::session::{Outcome, Results};

/// Prints a line; unlike `println!`, a closed pipe is an ordinary error.
pub fn say(text: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

/// A bar on standard error. It has no thread, so it never wakes during a timed run.
pub fn progress(steps: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{elapsed_precise} {bar:30} {pos}/{len} {msg}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A Markdown table whose first `text_columns` are flush left and the rest flush right.
pub fn table<Cell: Display>(
    header: &[&str],
    text_columns: usize,
    rows: impl IntoIterator<Item = impl IntoIterator<Item = Cell>>,
) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header);
    for row in rows {
        table.add_row(row.into_iter().map(|cell| cell.to_string()));
    }
    for column in table.column_iter_mut().skip(text_columns) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

fn cell(value: Option<f64>) -> String {
    value.map_or("-".into(), number)
}

fn times(ratio: Option<f64>) -> String {
    ratio.map_or("-".into(), |ratio| number(ratio) + "x")
}

pub fn outcome(outcome: &Outcome, with_stats: bool) -> String {
    if let Some(failure) = &outcome.failure {
        return format!("{} FAILED: {failure}\n", outcome.workload);
    }
    let all_rounds = || outcome.entries.iter().flat_map(|entry| &entry.rounds);
    let metrics = Metric::ALL.into_iter().filter(|metric| metric.over(all_rounds()).is_some());
    let metrics: Vec<Metric> = metrics.collect();
    let best_peer = outcome.best_peer(Metric::Calls).map(|(_, rate)| rate);
    let mut header = vec![outcome.workload.as_str()];
    header.extend(metrics.iter().map(|metric| metric.heading()));
    header.extend(best_peer.map(|_| "of best peer"));
    let rows = outcome.entries.iter().map(|entry| {
        let mut row = vec![entry.contender.clone() + if entry.earlier { " (earlier)" } else { "" }];
        row.extend(metrics.iter().map(|metric| cell(metric.over(&entry.rounds))));
        let rate = Metric::Calls.over(&entry.rounds);
        row.extend(best_peer.map(|peer| times(rate.map(|rate| rate / peer))));
        row
    });
    let mut text = format!("{}\n", table(&header, 1, rows));
    for entry in outcome.entries.iter().filter(|entry| with_stats && !entry.earlier) {
        let fastest = entry.rounds.iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds));
        if let Some(stats) = fastest.and_then(|run| run.engine.as_ref()) {
            text += &format!("{}: {stats}\n", entry.contender);
        }
    }
    text
}

pub fn met_or_missed(met: Option<bool>) -> &'static str {
    match met {
        Some(true) => "met",
        Some(false) => "MISSED",
        None => "not judged",
    }
}

pub fn verdicts(verdicts: &[Verdict]) -> String {
    let header = ["workload", "metric", "against", "theirs", "ours", "ratio", "target", ""];
    let rows = verdicts.iter().map(|verdict| {
        [
            verdict.workload.clone(),
            verdict.metric.into(),
            verdict.against.clone(),
            cell(verdict.theirs),
            cell(verdict.ours),
            times(verdict.ratio),
            format!("{}x", verdict.target),
            met_or_missed(verdict.met).into(),
        ]
    });
    let count = |met| verdicts.iter().filter(|verdict| verdict.met == met).count();
    let (met, missed, unjudged) = (count(Some(true)), count(Some(false)), count(None));
    format!("{}\n\n{met} met, {missed} missed, {unjudged} not judged", table(&header, 3, rows))
}

pub fn make_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))
}

pub fn save(path: &Path, value: &impl Serialize) -> Result<()> {
    fs::write(path, serde_json::to_string_pretty(value)? + "\n")
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn load(path: &Path) -> Result<Results> {
    let context = || format!("cannot load results from {}", path.display());
    serde_json::from_slice(&fs::read(path).with_context(context)?).with_context(context)
}
