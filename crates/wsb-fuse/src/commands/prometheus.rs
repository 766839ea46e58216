//! The counters of a mounted volume in Prometheus's text format.

use serde_json::Value;
use wsb_core::Info;

use crate::control::Status;

/// A field of `stats --json`, which also names the metric, and its help text.
type Field = (&'static str, &'static str);

const COUNTERS: &[Field] = &[
    ("direct_bytes", "Bytes written as whole pages, straight to the devices"),
    ("scrap_bytes", "Bytes written through the scrap buffer"),
    ("read_bytes", "Bytes read from the daemon"),
    ("cache_hit_bytes", "Bytes read that needed no device"),
    ("fills", "Pages that stage 1 filled from a device"),
    ("fill_bytes", "Bytes that stage 1 read"),
    ("flushes", "Pages that stage 2 wrote"),
    ("flush_bytes", "Bytes that stage 2 wrote"),
    ("writer_flushes", "Times that a writer found the dirty budget spent"),
    ("patches", "Blocks stored as patches"),
    ("migrated_bytes", "Bytes that migration wrote again in a better place"),
    ("log_commits", "Commits written to the log"),
    ("log_bytes", "Bytes written to the log"),
    ("checkpoints", "Checkpoints of the catalog"),
];
const GAUGES: &[Field] = &[
    ("dirty_bytes", "Memory in scrap pages"),
    ("cached_bytes", "Memory in the read cache"),
    ("metadata_bytes", "Memory in metadata"),
    ("peak_buffer_bytes", "The most that scrap pages and the read cache have occupied"),
    ("memory_limit_bytes", "The limit on buffers and caches"),
];
const DEVICE_COUNTERS: &[Field] = &[
    ("reads", "Read requests"),
    ("read_bytes", "Bytes read"),
    ("writes", "Write requests"),
    ("written_bytes", "Bytes written"),
    ("flushes", "Flushes of the device's cache"),
    ("discarded_bytes", "Bytes discarded"),
];
const DEVICE_GAUGES: &[Field] = &[
    ("size_bytes", "Capacity"),
    ("free_bytes", "Space in free blocks"),
    ("in_flight_bytes", "Bytes being read or written"),
];
const CLIENT_COUNTERS: &[Field] = &[
    ("granted", "Leases granted to programs with the client library"),
    ("writes", "Writes taken from clients' queues"),
    ("written_bytes", "Bytes in those writes"),
    ("reads", "Reads answered through clients' queues"),
    ("read_bytes", "Bytes in those reads"),
    ("syncs", "Syncs answered through clients' queues"),
];
const CLIENT_GAUGES: &[Field] = &[
    ("leases", "Leases held"),
    ("queues", "Queues in use"),
    ("queues_max", "The limit on queues"),
];
/// These count by cause.
const CLIENT_LOSSES: &[Field] = &[("refused", "Leases refused"), ("revoked", "Leases ended")];

/// One line for each sample. Every sample is labelled with the volume's `uuid` and `label`.
pub fn render(info: &Info, status: &Status) -> serde_json::Result<Vec<String>> {
    let (object, mut page) = (serde_json::to_value(status)?, Page::default());
    let volume = format!("{},{}", label("uuid", &info.uuid), label("label", &info.label));
    for (name, help, value) in [
        (
            "failed",
            "1 after a fault has made the volume read-only",
            status.stats.failure.is_some().into(),
        ),
        ("size_bytes", "What data and metadata may occupy", info.total_bytes),
        ("available_bytes", "What is left of that", info.available_bytes),
        ("inodes", "Files, directories and other inodes", info.files),
    ] {
        page.family(name, "gauge", help);
        page.sample(name, &volume, value);
    }
    page.fields("", COUNTERS, GAUGES, &[(volume.clone(), &object)]);
    let devices = status.stats.devices.iter().enumerate().map(|(number, device)| {
        (format!("{volume},{}", label("device", &device.name)), &object["devices"][number])
    });
    page.fields("device_", DEVICE_COUNTERS, DEVICE_GAUGES, &devices.collect::<Vec<_>>());
    let client = &object["client"];
    page.fields("client_", CLIENT_COUNTERS, CLIENT_GAUGES, &[(volume.clone(), client)]);
    for (field, help) in CLIENT_LOSSES {
        let name = format!("client_{field}_total");
        page.family(&name, "counter", help);
        for (cause, count) in client[field].as_object().into_iter().flatten() {
            page.sample(&name, &format!("{volume},{}", label("cause", cause)), count);
        }
    }

    page.family("request_seconds", "histogram", "Time that the daemon took to serve requests");
    for (request, histogram) in status.latencies.by_name() {
        let labels = format!("{volume},{}", label("request", request));
        for (bound, count) in histogram.cumulative() {
            let bound = bound.map_or("+Inf".into(), |bound| bound.as_secs_f64().to_string());
            page.sample("request_seconds_bucket", &format!("{labels},le=\"{bound}\""), count);
        }
        page.sample("request_seconds_sum", &labels, histogram.total().as_secs_f64());
        page.sample("request_seconds_count", &labels, histogram.count());
    }
    Ok(page.0)
}

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!("{name}=\"{value}\"")
}

#[derive(Default)]
struct Page(Vec<String>);

impl Page {
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.0.extend([format!("# HELP wsb_{name} {help}."), format!("# TYPE wsb_{name} {kind}")]);
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl std::fmt::Display) {
        self.0.push(format!("wsb_{name}{{{labels}}} {value}"));
    }

    /// Adds a family for each field, with a sample from each labelled object.
    fn fields(
        &mut self,
        prefix: &str,
        counters: &[Field],
        gauges: &[Field],
        objects: &[(String, &Value)],
    ) {
        for (fields, kind, suffix) in [(counters, "counter", "_total"), (gauges, "gauge", "")] {
            for (field, help) in fields {
                let name = format!("{prefix}{field}{suffix}");
                self.family(&name, kind, help);
                objects.iter().for_each(|(labels, it)| self.sample(&name, labels, &it[field]));
            }
        }
    }
}
