//! The judges can fail: the simulator loses what it may and nothing else, and the oracle rejects
//! each kind of broken promise.

use std::collections::BTreeSet;
use std::io::IoSlice;

use wsb_core::RenameMode::Replace;
use wsb_core::simulator::{Fault, Simulator};

use crate::harness::model::{Inputs, Model};
use crate::harness::oracle::History;
use crate::harness::workload::Operation::{self, *};
use crate::harness::*;

fn write_block(
    simulator: &Simulator,
    device: usize,
    block: u64,
    value: u8,
    durable: bool,
) -> std::io::Result<()> {
    simulator.devices()[device].write(
        block * BLOCK,
        &[IoSlice::new(&[value; BLOCK as usize])],
        durable,
    )
}

/// For many power cuts, the values in the sectors of one block.
fn outcomes(simulator: &Simulator, device: usize, block: u64) -> BTreeSet<Vec<u8>> {
    let snapshot = simulator.snapshot();
    let values = |seed| {
        let after = snapshot.cut_power(seed);
        let sectors = after.contents(device).block(block).chunks(512);
        let whole = sectors.inspect(|sector| assert_eq!(**sector, [sector[0]; 512]));
        Vec::from_iter(whole.map(|sector| sector[0]).collect::<BTreeSet<_>>())
    };
    (0..500).map(values).collect()
}

#[test]
fn unflushed_writes_are_dropped_reordered_and_torn() {
    let simulator = Simulator::new(&[MIB], 0);
    write_block(&simulator, 0, 0, 1, false).unwrap();
    write_block(&simulator, 0, 0, 2, false).unwrap();
    assert_eq!(outcomes(&simulator, 0, 0).len(), 7, "every mix of 0, 1 and 2");
    let killed = simulator.snapshot().start(0);
    assert_eq!(killed.snapshot().contents(0).block(0)[0], 2);
    assert_eq!(outcomes(&killed, 0, 0), outcomes(&simulator, 0, 0));
}

#[test]
fn a_flush_covers_one_device_and_a_durable_write_only_itself() {
    let simulator = Simulator::new(&[MIB; 2], 0);
    for (device, block) in [(0, 0), (1, 0), (1, 1)] {
        write_block(&simulator, device, block, 1, false).unwrap();
    }
    simulator.devices()[0].flush().unwrap();
    simulator.record(1);
    write_block(&simulator, 1, 1, 2, true).unwrap();
    assert_eq!(outcomes(&simulator, 0, 0), [vec![1]].into());
    assert_eq!(outcomes(&simulator, 1, 1), [vec![2]].into());
    assert!(outcomes(&simulator, 1, 0).contains(&vec![0]));
    assert!(outcomes(&simulator.take_recorded()[0].start(0), 1, 1).contains(&vec![1, 2]));
}

#[test]
fn a_later_flush_does_not_make_up_for_a_failed_one() {
    let lost = (0..20).filter(|&seed| {
        let simulator = Simulator::new(&[MIB], seed);
        simulator.inject(Fault::FlushError, 0);
        write_block(&simulator, 0, 0, 1, false).unwrap();
        simulator.devices()[0].flush().unwrap_err();
        simulator.devices()[0].flush().unwrap();
        outcomes(&simulator, 0, 0) == [vec![0]].into()
    });
    assert!(lost.count() > 0);
}

/// Each operation writes its own index, and makes the node with that number.
fn history_of(workload: &[(u8, Operation)]) -> History {
    let mut history = History::new(Model::default());
    for &(index, operation) in workload {
        let len = if let Write(.., len) | Append(_, len) = operation { len } else { 0 };
        let mut model = history.latest().clone();
        model
            .apply(operation, &Inputs { serial: index.into(), bytes: &vec![index; len as usize] })
            .unwrap();
        history.push(operation, 0, Some(0), model);
    }
    history
}

/// Whether a crash after `workload` may leave the operations `kept` (counted from 1), followed by
/// `tampering`.
fn allowed(workload: &[Operation], kept: &[u8], tampering: &[Operation]) -> bool {
    let numbered: Vec<_> = (1..).zip(workload.iter().copied()).collect();
    let survivors = numbered.iter().copied().filter(|(index, _)| kept.contains(index));
    let found =
        history_of(&survivors.chain((100..).zip(tampering.iter().copied())).collect::<Vec<_>>());
    history_of(&numbered).judge(found.latest(), 1).is_ok()
}

#[test]
fn the_oracle_wants_what_was_synced() {
    let workload = [Open(0, "a"), Append(0, 10), Fsync(0), Append(0, 10)];
    assert!(allowed(&workload, &[1, 2], &[]) && allowed(&workload, &[1, 2, 4], &[]));
    assert!(!allowed(&workload, &[1], &[]) && !allowed(&workload, &[], &[]));
    assert!(allowed(&workload[..2], &[], &[]));
}

#[test]
fn the_oracle_wants_a_prefix_of_the_namespace() {
    let workload = [Open(0, "a"), Open(1, "b"), Unlink("a")];
    assert!(allowed(&workload, &[1, 2], &[]));
    assert!(!allowed(&workload, &[1, 3], &[Open(0, "c")]));
    assert!(!allowed(&workload[..2], &[2], &[]));
}

#[test]
fn the_oracle_wants_whole_content_after_a_replacing_rename() {
    let workload = [Open(0, "a"), Open(1, "b"), Append(1, 10), Rename("b", "a", Replace)];
    assert!(allowed(&workload, &[1, 2], &[]) && allowed(&workload, &[1, 2, 3, 4], &[]));
    assert!(!allowed(&workload, &[1, 2, 4], &[]));
}

#[test]
fn the_oracle_rejects_torn_foreign_and_missing_bytes() {
    let workload = [Open(0, "a"), Append(0, PAGE), Append(0, 100), Write(0, 0, 10)];
    assert!(allowed(&workload, &[1, 2, 4], &[]) && allowed(&workload, &[1, 2, 3], &[]));
    assert!(!allowed(&workload, &[1, 2, 3], &[SetLen(0, PAGE + 50)]), "torn");
    assert!(!allowed(&workload, &[1, 2, 3], &[Write(0, 7, 1)]), "foreign");
    assert!(!allowed(&workload, &[1, 2], &[SetLen(0, PAGE + 100)]), "zeros for an append");
}

#[test]
fn the_oracle_rejects_bytes_that_return_after_a_truncate() {
    let workload = [Open(0, "a"), Append(0, 100), Fsync(0), SetLen(0, 50), Write(0, PAGE, 10)];
    assert!(allowed(&workload, &[1, 2], &[]) && allowed(&workload, &[1, 2, 4], &[]));
    assert!(!allowed(&workload, &[1, 2, 5], &[]));
}

#[test]
fn the_oracle_allows_half_a_punch_only_until_it_is_synced() {
    let punch = |offset, len| Fallocate(0, offset, len, wsb_core::Allocate::Punch);
    let workload = [Open(0, "a"), Append(0, 4 * BLOCK), Fsync(0), punch(100, 2 * BLOCK), Fsync(0)];
    assert!(allowed(&workload[..4], &[1, 2], &[punch(BLOCK, BLOCK)]));
    assert!(!allowed(&workload[..4], &[1, 2], &[punch(BLOCK, 2 * BLOCK)]));
    assert!(!allowed(&workload, &[1, 2], &[punch(BLOCK, BLOCK)]));
}
