//! `wsb-bench`: times WSBuffer beside kernel file systems and the raw device.
//!
//! ```text
//! main, goals                the commands, and the targets that they judge
//! scale, programs            the commands for many files and for real programs
//! aging, devices             the engine against itself: on an aged volume, on simulated devices
//! report, chart              tables, JSON and SVG
//! session                    rounds of runs on a `scratch` device, for each `contender`
//! worker                     one phase of a run in its own process: `execute` or `verify`
//! workload, plan             what to do, as data
//! target                     what to do it on
//! ```

mod aging;
mod chart;
mod contender;
mod devices;
mod execute;
mod figures;
mod goals;
mod machine;
mod plan;
mod process;
mod programs;
mod report;
mod scale;
mod scratch;
mod session;
mod size;
mod target;
mod verify;
mod worker;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use aging::Row;
use contender::{Contender, EMBEDDED, PEERS, ablated};
use goals::Goal;
use session::Heat;
use target::Ablation;
use workload::Workload;

/// Times WSBuffer beside kernel file systems and the raw device.
///
/// Exits 1 if a target is missed and 2 on an error. Run it as root on an idle machine.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Name the workloads and the contenders
    List,
    /// Run workloads [default contenders: embedded and the kernel peers]
    Run {
        /// The workloads [default: all that have a name]
        #[arg(value_delimiter = ',')]
        workloads: Vec<Workload>,
        #[command(flatten)]
        options: session::Options,
    },
    /// Check the embedded engine against its performance targets
    Targets(Judged),
    /// Check that no size or alignment of write is slower than on the best kernel peer
    Sweep(Judged),
    /// Show what each of the engine's techniques buys
    Ablations(session::Options),
    /// Check creates, lookups, opening and recovery with millions of files
    Scale(scale::Options),
    /// Check how the engine shares work between devices, on simulated ones; needs no root
    Devices(devices::Options),
    /// Time mmap, tar, git, SQLite, PostgreSQL, RocksDB and Redis
    Programs(programs::Options),
    #[command(hide = true)]
    TouchMapped { file: PathBuf },
    #[command(hide = true)]
    Worker { job: String },
    #[command(hide = true)]
    ScaleWriter { device: PathBuf, memory_bytes: u64, first_file: u64 },
}

#[derive(clap::Args)]
struct Judged {
    /// Only the rows of these workloads, separated by commas
    #[arg(long, value_name = "WORKLOAD", value_delimiter = ',', num_args = 1..)]
    only: Vec<String>,
    #[command(flatten)]
    options: session::Options,
}

/// Each ablation runs on the workloads that its technique is meant for.
const ABLATIONS: &[(&str, &[Ablation])] = {
    use Ablation::{DirectThreshold, NoPacking, NoWriterFlush, WholePageFill};
    const THRESHOLDS: &[Ablation] =
        &[DirectThreshold(256 * plan::KIB), DirectThreshold(plan::MIB), DirectThreshold(u64::MAX)];
    &[
        ("stream-1m", THRESHOLDS),
        ("mixed-2-threads", THRESHOLDS),
        ("partial", &[WholePageFill, NoPacking]),
        ("partial-sustained", &[WholePageFill, NoPacking, NoWriterFlush]),
        ("random-4k-sustained", &[WholePageFill, NoPacking, NoWriterFlush]),
    ]
};

fn main() -> ExitCode {
    match dispatch(Command::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("wsb-bench: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// Returns whether every target that was judged is met.
fn dispatch(command: Command) -> Result<bool> {
    if !matches!(command, Command::Worker { .. } | Command::ScaleWriter { .. }) {
        process::catch_signals()?;
    }
    match command {
        Command::List => list().map(|()| true),
        Command::Run { mut workloads, options } => {
            if workloads.is_empty() {
                workloads.extend(workload::NAMED.iter().map(Workload::Named));
            }
            let contenders = chosen_or(&options, PEERS);
            let heat = |workload| Heat { workload, contenders: contenders.clone() };
            compete(workloads.into_iter().map(heat).collect(), &[], &[], &options)
        }
        Command::Targets(judged) => judge(goals::targets(), &aging::ROWS, &judged),
        Command::Sweep(judged) => judge(goals::sweep(), &[], &judged),
        Command::Ablations(options) => {
            let heats = ABLATIONS.iter().map(|(workload, ablations)| {
                let contenders = chosen_or(&options, ablations.iter().copied().map(ablated));
                Ok(Heat { workload: workload.parse()?, contenders })
            });
            compete(heats.collect::<Result<_>>()?, &[], &[], &options)
        }
        Command::Scale(options) => scale::run(options),
        Command::Devices(options) => devices::run(&options),
        Command::Programs(options) => programs::compare(&options).map(|()| true),
        Command::TouchMapped { file } => programs::touch_mapped(&file).map(|()| true),
        Command::Worker { job } => worker::Job::serve(&job).map(|()| true),
        Command::ScaleWriter { device, memory_bytes, first_file } => {
            scale::write_until_killed(&device, memory_bytes, first_file).map(|()| true)
        }
    }
}

/// The contenders on the command line, or else the embedded engine and `rivals`.
fn chosen_or(
    options: &session::Options,
    rivals: impl IntoIterator<Item = Contender>,
) -> Vec<Contender> {
    if options.on.is_empty() {
        [EMBEDDED].into_iter().chain(rivals).collect()
    } else {
        options.on.clone()
    }
}

fn list() -> Result<()> {
    let workloads = workload::NAMED.iter().map(|named| [named.name, named.summary]).chain([
        ["overwrite-aligned-SIZE", "Cold random overwrites at multiples of SIZE"],
        ["overwrite-unaligned-SIZE", "Cold random overwrites of SIZE ± 10% at any offset"],
        ["append-aligned-SIZE", "Appends of SIZE"],
        ["append-unaligned-SIZE", "Appends of SIZE ± 10%"],
    ]);
    let workloads = workloads.chain(aging::ROWS.iter().map(|row| [row.name, row.summary]));
    let contenders =
        contender::NAMED.map(|(name, _, summary)| [name, summary]).into_iter().chain([
            ["threshold=SIZE", "Ablation: another direct threshold"],
            ["dir=PATH", "Any directory; needs neither root nor a device"],
        ]);
    report::say(format!("{}\n", report::table(&["workload", ""], 2, workloads)))?;
    report::say(report::table(&["contender", ""], 2, contenders))
}

fn judge(mut goals: Vec<Goal>, rows: &[Row], Judged { only, options }: &Judged) -> Result<bool> {
    let mut chosen = Vec::new();
    for name in only {
        if rows.iter().any(|row| row.name == name) {
            chosen.push(name.clone());
            continue;
        }
        let name = name.parse::<Workload>().with_context(|| name.clone())?.to_string();
        let has_row = goals.iter().any(|goal| goal.workload == name);
        ensure!(has_row, "{name} has no row here; try `wsb-bench run {name}`");
        chosen.push(name);
    }
    let is_chosen = |name: &str| only.is_empty() || chosen.iter().any(|it| it == name);
    goals.retain(|goal| is_chosen(&goal.workload));
    let has_engine = chosen_or(options, []).contains(&EMBEDDED);
    let rows: Vec<_> = rows.iter().filter(|row| has_engine && is_chosen(row.name)).collect();
    ensure!(goals.len() + rows.len() > 0, "these rows run only on `embedded`");
    compete(goals::heats(&goals, &options.on)?, &goals, &rows, options)
}

/// Runs the heats, judges the goals and writes the reports.
fn compete(
    heats: Vec<Heat>,
    goals: &[Goal],
    rows: &[&Row],
    options: &session::Options,
) -> Result<bool> {
    let (results, of_rows) = session::run(heats, rows, options)?;
    let verdicts: Vec<_> = goals.iter().map(|goal| goal.judge(&results)).chain(of_rows).collect();
    if !verdicts.is_empty() {
        report::say(report::verdicts(&verdicts))?;
    }
    let (failed, finished): (Vec<_>, Vec<_>) =
        results.workloads.iter().partition(|outcome| outcome.failure.is_some());
    if let Some(directory) = &options.output {
        report::save(&directory.join("results.json"), &results)?;
        for outcome in finished {
            chart::outcome(&directory.join(format!("{}.svg", outcome.workload)), outcome)?;
        }
        if !verdicts.is_empty() {
            report::save(&directory.join("verdicts.json"), &verdicts)?;
            chart::verdicts(&directory.join("verdicts.svg"), &verdicts)?;
        }
    }
    let failed: Vec<&str> = failed.iter().map(|outcome| outcome.workload.as_str()).collect();
    ensure!(failed.is_empty(), "failed: {}", failed.join(", "));
    Ok(verdicts.iter().all(|verdict| verdict.met != Some(false)))
}
