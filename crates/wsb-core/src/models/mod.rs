//! Models: a few threads run the real engine while shuttle chooses where they switch.
//!
//! The schedules are sampled from a fixed seed, or from `SHUTTLE_RANDOM_SEED`. Shuttle treats every
//! atomic as sequentially consistent and has one thread of the system, so it cannot judge weaker
//! orderings or when an epoch frees memory.

mod history;
mod pages;
mod scene;
mod sxarray;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, Runner};

const SEED: u64 = 1;
/// PCT aims at faults that need up to this many events in a certain order.
const PCT_DEPTH: usize = 3;

/// Runs a model under this many schedules. Half switch threads all the time; the other half stall
/// one for long. A panic or a deadlock fails the test.
fn explore(schedules: usize, model: impl Fn() + Clone + Send + Sync + 'static) {
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    config.silence_warnings = true;
    config.failure_persistence = FailurePersistence::None;
    let stalling = PctScheduler::new_from_seed(SEED, PCT_DEPTH, schedules / 2);
    Runner::new(stalling, config.clone()).run(model.clone());
    Runner::new(RandomScheduler::new_from_seed(SEED, schedules / 2), config).run(model);
}
