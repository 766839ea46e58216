//! SXArray, the radix tree that indexes a file's pages.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use criterion::{BatchSize, Criterion, Throughput};
use wsb_core::SxArray;

/// The pages of a 4 GiB file.
const PAGES: u64 = 16_384;

fn insert(array: &SxArray<u64>, keys: &[u64]) {
    for &key in keys {
        array.get_or_insert_with(key, || Arc::new(key));
    }
}

fn look_up(array: &SxArray<u64>, keys: &[u64]) {
    for &key in keys {
        black_box(array.get(key));
    }
}

fn remove(array: &SxArray<u64>, keys: &[u64]) {
    for &key in keys {
        array.remove(key);
    }
}

/// Every operation, on the pages `stride` apart in random order.
fn operations(criterion: &mut Criterion, name: &str, stride: u64) {
    let mut keys: Vec<u64> = (0..PAGES).map(|page| page * stride).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut keys);
    let filled = || {
        let array = SxArray::new();
        insert(&array, &keys);
        array
    };
    let array = filled();
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Elements(PAGES));
    group.bench_function("get", |bencher| bencher.iter(|| look_up(&array, &keys)));
    group.bench_function("get on each of two threads", |bencher| {
        bencher.iter_custom(|passes| {
            let start = Instant::now();
            std::thread::scope(|scope| {
                for _ in 0..2 {
                    scope.spawn(|| (0..passes).for_each(|_| look_up(&array, &keys)));
                }
            });
            start.elapsed()
        });
    });
    group.bench_function("insert", |bencher| bencher.iter_with_large_drop(filled));
    // Delayed deletion leaves the nodes in place for the inserts.
    group.bench_function("remove and insert again", |bencher| {
        bencher.iter(|| {
            remove(&array, &keys);
            insert(&array, &keys);
        });
    });
    group.bench_function("remove and prune", |bencher| {
        let empty = |array: &mut SxArray<u64>| {
            remove(array, &keys);
            array.prune();
        };
        bencher.iter_batched_ref(filled, empty, BatchSize::PerIteration);
    });
}

fn main() {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    operations(&mut criterion, "sxarray/dense", 1);
    operations(&mut criterion, "sxarray/sparse", 61);
    criterion.final_summary();
}
