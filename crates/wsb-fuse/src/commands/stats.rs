//! `wsb-fuse stats`: shows the counters of a mounted volume.

use std::path::PathBuf;
use std::process::ExitCode;

use indicatif::HumanBytes as Bytes;
use wsb_core::DeviceStats;

use crate::control::{self, INFO_ATTRIBUTE, STATUS_ATTRIBUTE, Status};
use crate::mounting::Mount;

const EXAMPLES: &str = "\
Examples:
  wsb-fuse stats /data
  wsb-fuse stats --prometheus /data >wsb.tmp && mv wsb.tmp wsb.prom";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
    /// Print metrics in the text format of Prometheus
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// The mount point, or any path below it
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let mount = Mount::require(&arguments.directory)?;
    let status: Status = control::ask(&mount, STATUS_ATTRIBUTE)?;
    if arguments.prometheus {
        super::print(&super::prometheus::render(&control::ask(&mount, INFO_ATTRIBUTE)?, &status)?)?;
    } else {
        let mut object = serde_json::to_value(&status)?;
        object["write_amplification"] = status.stats.write_amplification().into();
        super::report(arguments.json, &object, || describe(&status))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(status: &Status) -> Vec<String> {
    let stats = &status.stats;
    let handles = if status.direct_handles { "direct" } else { "write-through" };
    let mut lines = vec![
        format!("daemon       pid {}, {}, {handles} handles", status.pid, stats.backend),
        match &stats.failure {
            Some(cause) => format!("state        FAILED and read-only: {cause}"),
            None => format!("state        healthy, durable within {} ms", status.durable_within_ms),
        },
        format!(
            "written      {} direct, {} through scraps, write amplification {:.2}",
            Bytes(stats.direct_bytes),
            Bytes(stats.scrap_bytes),
            stats.write_amplification()
        ),
        format!(
            "read         {}, {} from the cache",
            Bytes(stats.read_bytes),
            Bytes(stats.cache_hit_bytes)
        ),
        format!("fills        {} ({})", stats.fills, Bytes(stats.fill_bytes)),
        format!(
            "flushes      {} ({}), {} by writers, {} patches",
            stats.flushes,
            Bytes(stats.flush_bytes),
            stats.writer_flushes,
            stats.patches
        ),
        format!("migrated     {}", Bytes(stats.migrated_bytes)),
        format!(
            "log          {} commits ({}), {} checkpoints",
            stats.log_commits,
            Bytes(stats.log_bytes),
            stats.checkpoints
        ),
        format!(
            "memory       {} dirty, {} cached, {} metadata; buffer peak {}, limit {}",
            Bytes(stats.dirty_bytes),
            Bytes(stats.cached_bytes),
            Bytes(stats.metadata_bytes),
            Bytes(stats.peak_buffer_bytes),
            Bytes(stats.memory_limit_bytes)
        ),
    ];
    lines.extend(status.client.describe());
    lines.extend(stats.devices.iter().map(describe_device));
    lines
}

fn describe_device(device: &DeviceStats) -> String {
    format!(
        "device       {}: {} free of {}\n             \
         {} reads ({}), {} writes ({}), {} flushes, {} discarded, {} in flight",
        device.name,
        Bytes(device.free_bytes),
        Bytes(device.size_bytes),
        device.reads,
        Bytes(device.read_bytes),
        device.writes,
        Bytes(device.written_bytes),
        device.flushes,
        Bytes(device.discarded_bytes),
        Bytes(device.in_flight_bytes)
    )
}
