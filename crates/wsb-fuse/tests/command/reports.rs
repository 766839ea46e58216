//! What `info`, `top`, `stats`, `scrub` and `--json` report.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::harness::{KIB, MIB, Scratch, noise, open, wait_until};

#[track_caller]
fn json(scratch: &Scratch, line: &str, code: i32) -> Value {
    serde_json::from_str(&scratch.exits(line, code)).unwrap()
}

#[test]
fn info_describes_a_volume_mounted_or_not() {
    need!(Fuse);
    let scratch = Scratch::new();
    let formatted = scratch.succeeds("format --size 32M --label données a.img b.img");
    let empty = json(&scratch, "info --json b.img", 0);
    assert!(formatted.contains(empty["uuid"].as_str().unwrap()), "{formatted}");
    assert_eq!((&empty["label"], &empty["state"]), (&json!("données"), &json!("closed")));
    assert!(scratch.succeeds("info b.img").contains("(not found): 32.00 MiB"));

    scratch.succeeds("mount a.img b.img mnt");
    fs::write(scratch.file("file"), noise(1, MIB)).unwrap();
    let mounted = json(&scratch, "info --json mnt", 0);
    assert_eq!((&mounted["uuid"], &mounted["files"]), (&empty["uuid"], &json!(2)));
    assert_eq!(mounted["state"], "read_write");
    assert_eq!(mounted["devices"][1]["name"], scratch.path("b.img").to_str().unwrap());
    assert_eq!(json(&scratch, "info --json a.img", 0)["state"], "not_closed");
    scratch.succeeds("umount mnt");

    let available = |info: &Value| info["available_bytes"].as_u64().unwrap();
    let used_bytes = available(&empty) - available(&json(&scratch, "info --json a.img b.img", 0));
    assert_eq!(used_bytes, MIB as u64);
    fs::write(scratch.path("text"), "text").unwrap();
    scratch.refuses("info text", 1, "not a WSBuffer volume");
}

#[test]
fn prometheus_text_has_every_counter_and_the_latencies() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds(r#"format --size 32M --label a"b a.img"#);
    scratch.succeeds("mount a.img mnt");
    let file = open(&scratch.file("file"));
    (0..3).for_each(|turn| file.write_all_at(b"12345", turn * 5).unwrap());
    file.sync_all().unwrap();

    let text = scratch.succeeds("stats --prometheus mnt");
    let value = |name: &str, label: &str| {
        let is_wanted =
            |line: &&str| line.starts_with(&format!("{name}{{")) && line.contains(label);
        text.lines().find(is_wanted).unwrap().rsplit(' ').next().unwrap()
    };
    assert_eq!(value("wsb_scrap_bytes_total", r#"label="a\"b""#), "15");
    assert_eq!(value("wsb_request_seconds_count", "write"), "3");
    assert_eq!(value("wsb_request_seconds_bucket", r#""fsync",le="+Inf""#), "1");
    assert_eq!(value("wsb_device_size_bytes", "a.img"), "33554432");
    assert!(!text.contains("null"), "{text}");
    let (stats, settings) = (scratch.stats(), ["pid", "durable_within_ms", "write_amplification"]);
    for (prefix, object) in
        [("wsb_", &stats), ("wsb_client_", &stats["client"]), ("wsb_device_", &stats["devices"][0])]
    {
        for (field, _) in object.as_object().unwrap().iter().filter(|(_, it)| it.is_number()) {
            let is_shown = text.contains(&format!("# TYPE {prefix}{field}"));
            assert!(is_shown || settings.contains(&&**field), "{field} has no metric");
        }
    }
}

#[test]
fn top_shows_the_load_and_ends_with_the_mount() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    let (file, mut command) =
        (open(&scratch.file("file")), scratch.command("top --json -d 0.05 mnt"));
    let mut top = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let screens = serde_json::Deserializer::from_reader(top.stdout.take().unwrap());
    let mut screens = screens.into_iter::<Value>().map(Result::unwrap);
    assert_eq!(screens.next().unwrap()["scrap_share"], Value::Null);
    file.write_all_at(b"small", 1).unwrap();
    let busy = screens.find(|screen| screen["written_bytes_per_second"] != 0).unwrap();
    assert_eq!((&busy["scrap_share"], &busy["direct_share"]), (&json!(1.0), &json!(0.0)));
    drop(file);

    let text = scratch.succeeds("top -n 2 --interval 0.01s mnt");
    assert_eq!(text.matches("a.img").count(), 2, "{text}");
    scratch.refuses("top -d soon mnt", 2, "write seconds");
    scratch.succeeds("umount mnt");
    screens.for_each(drop);
    assert_eq!(top.wait().unwrap().code(), Some(1));
}

#[test]
fn scrub_names_a_damaged_file_as_check_does() {
    need!(Fuse);
    let scratch = Scratch::new();
    scratch.succeeds("mount --create 64M a.img mnt");
    let hurt = noise(1, MIB);
    fs::write(scratch.path("mnt").join(OsStr::from_bytes(b"caf\xe9\n")), &hurt).unwrap();
    fs::write(scratch.file("spared"), noise(2, MIB)).unwrap();
    for rate in ["0", "1g", "500MB/s", "1.5GiB"] {
        assert!(scratch.succeeds(&format!("scrub --rate {rate} mnt")).contains("clean: 2 files"));
    }
    scratch.refuses("scrub --rate 100 mnt", 16, "give a unit");

    let image = fs::read(scratch.path("a.img")).unwrap();
    let block = image.chunks(4 * KIB).position(|block| block == &hurt[..4 * KIB]).unwrap();
    open(&scratch.path("a.img")).write_all_at(&[0], (block * 4 * KIB) as u64).unwrap();
    let scrubbed = json(&scratch, "scrub --json mnt", 4);
    assert_eq!(scrubbed["damaged_files"], json!([r"/caf\xe9\x0a"]));
    scratch.succeeds("umount mnt");
    let whole_path = format!("check --json {}", scratch.path("a.img").display());
    assert_eq!(json(&scratch, &whole_path, 4), scrubbed);
    let salvaged = json(&scratch, "salvage --json a.img out", 4);
    assert_eq!((&salvaged["files"], salvaged["lost"].as_array().unwrap().len()), (&json!(2), 1));
}

#[test]
fn one_scrub_runs_at_a_time_and_ends_with_its_command_or_the_mount() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    fs::write(scratch.file("file"), noise(1, 128 * MIB)).unwrap();
    let start_slow_scrub = || -> Child {
        let read_bytes = || scratch.stats()["devices"][0]["read_bytes"].as_u64().unwrap();
        let (before, mut command) = (read_bytes(), scratch.command("scrub --rate 1M mnt"));
        let scrub = command.stderr(Stdio::piped()).spawn().unwrap();
        wait_until("the first read", || read_bytes() > before);
        scrub
    };
    let mut first = start_slow_scrub();
    scratch.refuses("scrub mnt", 8, "another scrub");
    first.kill().unwrap();
    first.wait().unwrap();
    wait_until("its end", || {
        scratch.command("scrub --rate 0 mnt").output().unwrap().status.success()
    });

    let second = start_slow_scrub();
    scratch.succeeds("umount mnt");
    let output = second.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(8));
    assert!(String::from_utf8_lossy(&output.stderr).contains("stopped before its end"));
}

#[test]
fn swapped_arguments_and_mistaken_verbs_say_what_to_do() {
    need!(Fuse);
    let scratch = Scratch::formatted();
    scratch.refuses("mount --create 64M new new.img", 1, "devices first");
    scratch.refuses("mount absent a.img", 1, "devices first");
    scratch.refuses("salvage out a.img", 1, "devices first");
    assert!(!scratch.path("new").exists() && !scratch.path("new.img").exists());
    scratch.succeeds("mount a.img mnt");
    scratch.refuses("check mnt", 8, "wsb-fuse scrub");
    scratch.refuses("check a.img", 8, "wsb-fuse scrub");
    for (verb, code) in [("umount", 1), ("stats", 1), ("top", 1), ("scrub", 8)] {
        scratch.refuses(&format!("{verb} a.img"), code, "not a device");
    }
}
