//! `wsb-fuse top`: shows what a mounted volume is doing, from the changes in its counters.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::HumanBytes as Bytes;
use serde::Serialize;
use wsb_core::{DeviceStats, Stats};

use crate::control::{self, STATUS_ATTRIBUTE, Status};
use crate::latency::{Latencies, Summary};
use crate::mounting::Mount;

const EXAMPLES: &str = "\
Examples:
  wsb-fuse top /data
  wsb-fuse top --interval 10 --count 6 --json /data";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Seconds between two screens
    #[arg(short = 'd', long, value_name = "SECONDS", default_value = "1")]
    #[arg(value_parser = parse_interval)]
    interval: Duration,
    /// Stop after this many screens [default: go on until Ctrl-C]
    #[arg(short = 'n', long)]
    count: Option<u64>,
    /// Print one line of JSON for each screen
    #[arg(long)]
    json: bool,
    /// The mount point, or any directory below it
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

fn parse_interval(text: &str) -> Result<Duration> {
    let seconds = text.trim_end_matches('s').parse().unwrap_or(0.0);
    ensure!((0.01..=86_400.0).contains(&seconds), "write seconds, from 0.01 to 86400");
    Ok(Duration::from_secs_f64(seconds))
}

/// One interval. A share is absent if there was nothing to share out.
#[derive(Serialize)]
struct Screen {
    seconds: f64,
    failure: Option<String>,
    written_bytes_per_second: u64,
    direct_share: Option<f64>,
    scrap_share: Option<f64>,
    read_bytes_per_second: u64,
    cache_hit_share: Option<f64>,
    dirty_bytes: u64,
    cached_bytes: u64,
    metadata_bytes: u64,
    memory_limit_bytes: u64,
    latencies: Latencies<Summary>,
    devices: Vec<DeviceLoad>,
}

#[derive(Serialize)]
struct DeviceLoad {
    name: String,
    reads_per_second: u64,
    read_bytes_per_second: u64,
    writes_per_second: u64,
    written_bytes_per_second: u64,
    flushes_per_second: u64,
    in_flight_bytes: u64,
    free_bytes: u64,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mut terminal = console::Term::stdout();
    let (mut before, mut start) = sample(&arguments.directory)?;
    for _ in 0..arguments.count.unwrap_or(u64::MAX) {
        std::thread::sleep(arguments.interval);
        let (after, end) = sample(&arguments.directory)?;
        let screen = Screen::between(&before, &after, (end - start).as_secs_f64());
        (before, start) = (after, end);
        if terminal.is_term() && !arguments.json {
            terminal.clear_screen()?;
        }
        let text = if arguments.json { serde_json::to_string(&screen)? } else { screen.text() };
        match writeln!(terminal, "{text}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            outcome => outcome?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Finds the mount anew each time, so that watching it does not keep it busy.
fn sample(directory: &Path) -> Result<(Status, Instant)> {
    Ok((control::ask(&Mount::require(directory)?, STATUS_ATTRIBUTE)?, Instant::now()))
}

impl Screen {
    fn between(before: &Status, after: &Status, seconds: f64) -> Self {
        let (old, new) = (&before.stats, &after.stats);
        let change = |counter: fn(&Stats) -> u64| counter(new).saturating_sub(counter(old));
        let rate = |count: u64| (count as f64 / seconds).round() as u64;
        let share = |part: u64, whole: u64| (whole > 0).then(|| part as f64 / whole as f64);
        let (direct, scrap) = (change(|it| it.direct_bytes), change(|it| it.scrap_bytes));
        let read = change(|it| it.read_bytes);
        let load = |(old, new): (&DeviceStats, &DeviceStats)| {
            let rate =
                |counter: fn(&DeviceStats) -> u64| rate(counter(new).saturating_sub(counter(old)));
            DeviceLoad {
                name: new.name.clone(),
                reads_per_second: rate(|it| it.reads),
                read_bytes_per_second: rate(|it| it.read_bytes),
                writes_per_second: rate(|it| it.writes),
                written_bytes_per_second: rate(|it| it.written_bytes),
                flushes_per_second: rate(|it| it.flushes),
                in_flight_bytes: new.in_flight_bytes,
                free_bytes: new.free_bytes,
            }
        };
        Self {
            seconds,
            failure: new.failure.clone(),
            written_bytes_per_second: rate(direct + scrap),
            direct_share: share(direct, direct + scrap),
            scrap_share: share(scrap, direct + scrap),
            read_bytes_per_second: rate(read),
            cache_hit_share: share(change(|it| it.cache_hit_bytes), read),
            dirty_bytes: new.dirty_bytes,
            cached_bytes: new.cached_bytes,
            metadata_bytes: new.metadata_bytes,
            memory_limit_bytes: new.memory_limit_bytes,
            latencies: after.latencies.since(&before.latencies),
            devices: old.devices.iter().zip(&new.devices).map(load).collect(),
        }
    }

    fn text(&self) -> String {
        let percent =
            |share: Option<f64>| share.map_or("-".into(), |it| format!("{:.0}%", it * 100.0));
        let mut lines = vec![
            format!(
                "write   {}/s, {} direct, {} through scraps",
                Bytes(self.written_bytes_per_second),
                percent(self.direct_share),
                percent(self.scrap_share)
            ),
            format!(
                "read    {}/s, {} from the cache",
                Bytes(self.read_bytes_per_second),
                percent(self.cache_hit_share)
            ),
            format!(
                "memory  {} dirty, {} cached, {} metadata, limit {}",
                Bytes(self.dirty_bytes),
                Bytes(self.cached_bytes),
                Bytes(self.metadata_bytes),
                Bytes(self.memory_limit_bytes)
            ),
        ];
        lines.extend(self.failure.iter().map(|cause| format!("FAILED and read-only: {cause}")));
        lines.push("\nREQUEST  PER SECOND      MEAN  HALF WITHIN   99% WITHIN".into());
        for (name, summary) in self.latencies.by_name() {
            let [mean, median, tail] = summary.durations();
            let rate = summary.count as f64 / self.seconds;
            lines.push(format!("{name:<7} {rate:>11.0} {mean:>9} {median:>12} {tail:>12}"));
        }
        lines.push(
            "\nREADS/s      READ/s WRITES/s   WRITTEN/s FLUSHES/s   IN FLIGHT        FREE  DEVICE"
                .into(),
        );
        lines.extend(self.devices.iter().map(DeviceLoad::text));
        lines.join("\n") + "\n"
    }
}

impl DeviceLoad {
    fn text(&self) -> String {
        let size = |bytes| Bytes(bytes).to_string();
        format!(
            "{:>7} {:>11} {:>8} {:>11} {:>9} {:>11} {:>11}  {}",
            self.reads_per_second,
            size(self.read_bytes_per_second),
            self.writes_per_second,
            size(self.written_bytes_per_second),
            self.flushes_per_second,
            size(self.in_flight_bytes),
            size(self.free_bytes),
            self.name
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_screen_shows_only_what_happened_in_its_interval() {
        let status = |direct_bytes, scrap_bytes, writes| Status {
            stats: Stats {
                direct_bytes,
                scrap_bytes,
                read_bytes: 77,
                devices: vec![DeviceStats { writes, ..DeviceStats::default() }],
                ..Stats::default()
            },
            ..Status::default()
        };
        let screen = Screen::between(&status(100, 9000, 10), &status(700, 9200, 50), 2.0);
        assert_eq!(screen.devices[0].writes_per_second, 20);
        assert!(screen.text().starts_with(
            "write   400 B/s, 75% direct, 25% through scraps\nread    0 B/s, - from the cache\n"
        ));
    }
}
