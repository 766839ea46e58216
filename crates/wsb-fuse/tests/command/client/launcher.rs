//! `wsb-fuse run` itself.

use crate::harness::Scratch;

#[test]
fn run_becomes_the_program_and_keeps_other_preloads() {
    let scratch = Scratch::new();
    scratch.exits("run false", 1);
    assert_eq!(scratch.succeeds("run -- echo --help me"), "--help me\n");
    assert_eq!(scratch.succeeds("run echo -n --write-library"), "--write-library");
    scratch.refuses("run no-such-program", 127, "cannot run no-such-program");
    scratch.refuses("run ./mnt", 126, "Permission denied");
    scratch.refuses("run", 2, "PROGRAM");
    scratch.refuses("run --write-library absent/client.so", 1, "absent/client.so");

    let preloads = scratch.shell("LD_PRELOAD=libm.so.6 \"$WSB\" run printenv LD_PRELOAD");
    let ours = preloads.trim().strip_prefix("libm.so.6:").unwrap();
    assert!(std::fs::read(ours).unwrap() == wsb_client::LIBRARY);
}

#[test]
fn the_library_can_be_preloaded_by_hand() {
    need!(Fuse);
    let scratch = Scratch::mounted("defaults");
    scratch.shell(
        "\"$WSB\" run --write-library client.so
        seq 100000 > numbers
        LD_PRELOAD=$PWD/client.so dd if=numbers of=mnt/copy bs=100
        cmp numbers mnt/copy",
    );
    let stats = scratch.stats();
    let is_queued = stats["client"]["writes"].as_u64().unwrap() > 1000;
    assert_eq!(stats["direct_handles"], is_queued);
    assert_eq!(scratch.succeeds("stats mnt").contains("revoked: 1 "), is_queued);
}
