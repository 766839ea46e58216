//! The `wsb-bench` command, as far as it runs without root.

use std::fs;
use std::process::{Command, Output};

fn wsb_bench(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_wsb-bench")).args(arguments).output().unwrap()
}

#[test]
fn a_run_on_a_directory_reports_in_every_form_and_leaves_nothing() {
    let [place, output] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let on = format!("--on=dir={}", place.path().display());
    let into = format!("--output={}", output.path().display());
    let run = wsb_bench(&["run", "append-aligned-16", "--rounds=1", &on, &into]);
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    assert!(String::from_utf8(run.stdout).unwrap().contains("p99.9"));

    let read = |name| fs::read_to_string(output.path().join(name)).unwrap();
    let results: serde_json::Value = serde_json::from_str(&read("results.json")).unwrap();
    let figures = &results["workloads"][0]["entries"][0]["rounds"][0];
    assert_eq!((&figures["calls"], &figures["bytes"]), (&131_072.into(), &(16 * 131_072).into()));
    assert!(read("append-aligned-16.svg").contains("calls/s"));
    assert_eq!(fs::read_dir(place.path()).unwrap().count(), 0);
}

#[test]
fn a_program_is_timed_step_by_step_and_leaves_nothing() {
    let [place, tree] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    fs::write(tree.path().join("main.c"), "int main;").unwrap();
    let on = format!("--on=dir={}", place.path().display());
    let from = format!("--tree={}", tree.path().display());
    let run = wsb_bench(&["programs", "tar", "--rounds=1", &on, &from]);
    assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
    let table = String::from_utf8(run.stdout).unwrap();
    assert_eq!(table.lines().filter(|row| row.starts_with("| tar")).count(), 2, "{table}");
    assert_eq!(fs::read_dir(place.path()).unwrap().count(), 0);
}

#[test]
fn bad_arguments_are_refused_with_their_cause() {
    for (arguments, cause) in [
        (&["run", "nonesuch"][..], "no such workload"),
        (&["run", "--on=zfs"], "no such contender"),
        (&["run", "--device=no-such-device"], "--destroy"),
        (&["run", "--size=big"], "not a size"),
        (&["programs", "--on=raw"], "has no directory"),
        (&["programs", "emacs"], "possible values"),
        (&["targets", "--only=shared-file"], "has no row"),
    ] {
        let run = wsb_bench(arguments);
        assert_eq!(run.status.code(), Some(2), "{arguments:?}");
        assert!(String::from_utf8(run.stderr).unwrap().contains(cause), "{arguments:?}");
    }
}
