//! How the engine copes with many files: creates, lookups, a clean open and a recovery.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;
use wsb_core::Volume;

use crate::contender::EMBEDDED;
use crate::figures::number;
use crate::process::{Talking, check_interrupt, command, die_with_parent};
use crate::scratch::{self, Scratch};
use crate::target::Embedded;
use crate::{machine, report, size};

/// Files in each of the small directories; also how many the killed writer makes between syncs.
const BATCH_FILES: u64 = 1_000;
/// The lookups after a cold open that are also timed by themselves.
const FIRST_LOOKUPS: usize = 200_000;
const FILES_BEFORE_KILL: u64 = 100_000;
const OPEN_SECONDS_MAX: f64 = 0.5;
const RECOVERY_SECONDS_MAX: f64 = 5.0;
/// The share of the smallest volume's rates that the largest must exceed.
const RATE_SHARE_MIN: f64 = 0.5;

#[derive(clap::Args)]
pub struct Options {
    /// The numbers of files to try, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "200000,2000000",
          value_parser = clap::value_parser!(u64).range(1..))]
    files: Vec<u64>,
    /// The engine's memory
    #[arg(long, default_value = "4G", value_parser = size::parse)]
    memory: u64,
    /// Write scale.json into this directory
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    scratch: scratch::Options,
}

#[derive(Serialize)]
struct Row {
    files: u64,
    creates_per_second: f64,
    first_lookups_per_second: f64,
    /// Over as many random lookups as there are files, so that each size starts equally cold.
    lookups_per_second: f64,
    open_seconds: f64,
    recovery_seconds: f64,
}

/// Even files share one directory. Names are scrambled, so that they do not arrive in order.
fn path(file: u64) -> String {
    let name = file.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    match file % 2 {
        0 => format!("large/{name:016x}"),
        _ => format!("small.{}/{name:016x}", file / 2 / BATCH_FILES),
    }
}

fn create(volume: &Volume, file: u64, path: &str, content: &[u8]) -> Result<()> {
    if file == 0 || file % (2 * BATCH_FILES) == 1 {
        check_interrupt()?;
        volume.create_dir(Path::new(path).parent().context("a file has no directory")?)?;
    }
    Ok(volume.write(path, content)?)
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

/// The process that is killed: it adds files, each holding its number, and reports every sync.
pub fn write_until_killed(device: &Path, memory_bytes: u64, first_file: u64) -> Result<()> {
    die_with_parent()?;
    let Embedded(volume) = Embedded::open(device, memory_bytes, None)?;
    for file in first_file..u64::MAX {
        create(&volume, file, &path(file), &file.to_le_bytes())?;
        if (file + 1).is_multiple_of(BATCH_FILES) {
            volume.sync()?;
            report::say(file + 1)?;
        }
    }
    Ok(())
}

fn measure(scratch: &Scratch, files: u64, memory_bytes: u64) -> Result<Row> {
    let open = || timed(|| Ok(Embedded::open(&scratch.path, memory_bytes, None)?.0));
    let warm_memory = || machine::warm_memory(memory_bytes.min(files.saturating_mul(1024)));
    let progress = report::progress(3);
    EMBEDDED.format(scratch)?;

    progress.set_message(format!("creating {files} files"));
    let (volume, _) = open()?;
    warm_memory()?;
    let ((), create_seconds) = timed(|| {
        (0..files).try_for_each(|file| create(&volume, file, &path(file), &[]))?;
        Ok(volume.sync()?)
    })?;
    volume.close()?;
    drop(volume);

    progress.inc(1);
    progress.set_message("looking files up");
    let mut rng = fastrand::Rng::with_seed(files);
    let paths: Vec<String> = (0..files).map(|_| path(rng.u64(..files))).collect();
    warm_memory()?;
    let (volume, open_seconds) = open()?;
    let look_up = |paths: &[String]| {
        timed(|| Ok(paths.iter().try_for_each(|path| volume.metadata(path).map(drop))?))
    };
    let (first, rest) = paths.split_at(FIRST_LOOKUPS.min(paths.len()));
    let (((), first_seconds), ((), rest_seconds)) = (look_up(first)?, look_up(rest)?);
    volume.close()?;
    drop(volume);

    progress.inc(1);
    progress.set_message("killing a writer and recovering");
    let mut writer = command(std::env::current_exe()?);
    writer
        .arg("scale-writer")
        .arg(&scratch.path)
        .args([memory_bytes, files].map(|n| n.to_string()));
    let mut writer = Talking::spawn(&mut writer)?;
    let mut synced_files = files;
    while synced_files < files + FILES_BEFORE_KILL {
        synced_files = writer.next_line()?.context("the writer stopped by itself")?.parse()?;
    }
    drop(writer);
    let (volume, recovery_seconds) = open()?;
    for file in files..synced_files {
        let content = volume.read(path(file)).with_context(|| format!("{} is lost", path(file)))?;
        anyhow::ensure!(content == file.to_le_bytes(), "{} has the wrong content", path(file));
    }
    volume.close()?;
    Ok(Row {
        files,
        creates_per_second: files as f64 / create_seconds,
        first_lookups_per_second: first.len() as f64 / first_seconds,
        lookups_per_second: files as f64 / (first_seconds + rest_seconds),
        open_seconds,
        recovery_seconds,
    })
}

/// Prints the figures and returns whether the largest volume is within the limits.
pub fn run(mut options: Options) -> Result<bool> {
    options.output.as_deref().map(report::make_directory).transpose()?;
    let scratch = Scratch::new(&options.scratch)?;
    options.files.sort_unstable();
    let rows = options.files.iter().map(|files| measure(&scratch, *files, options.memory));
    let rows = rows.collect::<Result<Vec<Row>>>()?;
    let cells = rows.iter().map(|row| {
        let rates = [
            row.files as f64,
            row.creates_per_second,
            row.first_lookups_per_second,
            row.lookups_per_second,
        ];
        rates.into_iter().chain([row.open_seconds, row.recovery_seconds]).map(number)
    });
    let header =
        ["files", "creates/s", "first lookups/s", "lookups/s", "clean open s", "recovery s"];
    report::say(format!("{}\n", report::table(&header, 0, cells)))?;
    if let Some(directory) = &options.output {
        report::save(&directory.join("scale.json"), &rows)?;
    }

    let (smallest, largest) = rows.first().zip(rows.last()).context("--files is empty")?;
    let under = |name, seconds: f64, limit| (format!("{name} under {limit} s"), seconds < limit);
    let keeps = |name, rate: fn(&Row) -> f64| {
        let share = rate(largest) / rate(smallest);
        (
            format!("{name} keep {share:.2} of their rate, over {RATE_SHARE_MIN}"),
            share > RATE_SHARE_MIN,
        )
    };
    let mut checks = vec![
        under("clean open", largest.open_seconds, OPEN_SECONDS_MAX),
        under("recovery", largest.recovery_seconds, RECOVERY_SECONDS_MAX),
    ];
    if smallest.files < largest.files {
        checks.push(keeps("creates", |row| row.creates_per_second));
        checks.push(keeps("lookups", |row| row.lookups_per_second));
    }
    for (check, met) in &checks {
        report::say(format!("{}: {check}", report::met_or_missed(Some(*met))))?;
    }
    Ok(checks.iter().all(|(_, met)| *met))
}
