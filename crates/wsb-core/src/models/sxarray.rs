//! Models of SXArray: inserts, removals, scans and pruning against each other.

use std::sync::Arc;

use shuttle::thread::scope;

use super::explore;
use crate::sxarray::SxArray;

const SCHEDULES: usize = 2000;
/// Two levels of nodes lie above this index, and it is the last that a pruner seals in its leaf.
const DEEP: u64 = 127;

fn insert(array: &SxArray<u64>, index: u64) -> Arc<u64> {
    array.get_or_insert_with(index, || Arc::new(index))
}

fn indexes(array: &SxArray<u64>) -> Vec<u64> {
    let entries = std::iter::successors(array.next(0), |(index, _)| array.next(index + 1));
    entries.inspect(|(index, value)| assert_eq!(*index, **value)).map(|(index, _)| index).collect()
}

#[test]
fn racing_inserts_agree_on_one_value() {
    explore(SCHEDULES, || {
        let array = SxArray::new();
        let (one, other) = scope(|threads| {
            let rival = threads.spawn(|| insert(&array, DEEP));
            threads.spawn(|| insert(&array, DEEP - 1));
            (insert(&array, DEEP), rival.join().unwrap())
        });
        assert!(Arc::ptr_eq(&one, &other), "two values were stored for one index");
        assert_eq!(indexes(&array), [DEEP - 1, DEEP]);
        drop((array, other));
        assert_eq!(Arc::strong_count(&one), 1, "a reference leaked");
    });
}

#[test]
fn pruning_loses_no_insert() {
    explore(SCHEDULES, || {
        let array = SxArray::new();
        insert(&array, DEEP);
        array.remove(DEEP);
        scope(|threads| {
            threads.spawn(|| array.prune());
            threads.spawn(|| array.prune());
            insert(&array, DEEP);
        });
        // This would never return if a pruner had left its marks behind.
        insert(&array, DEEP - 1);
        assert_eq!(indexes(&array), [DEEP - 1, DEEP]);
    });
}

#[test]
fn a_scan_finds_the_entries_that_stay() {
    explore(SCHEDULES, || {
        let (array, staying) = (SxArray::new(), [0, DEEP + 1, 5000]);
        staying.into_iter().chain([DEEP]).for_each(|index| drop(insert(&array, index)));
        scope(|threads| {
            threads.spawn(|| {
                array.remove(DEEP);
                array.prune();
            });
            threads.spawn(|| insert(&array, DEEP - 1));
            let mut found = indexes(&array);
            found.retain(|index| ![DEEP - 1, DEEP].contains(index));
            assert_eq!(found, staying);
        });
        assert_eq!(indexes(&array), [0, DEEP - 1, DEEP + 1, 5000]);
    });
}
