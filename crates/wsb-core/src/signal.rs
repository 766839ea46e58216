//! Wakes a background thread.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A flag that one thread sleeps on. Raising it again costs one load.
#[derive(Default)]
pub(crate) struct Signal {
    raised: AtomicBool,
    lock: Mutex<()>,
    sleeper: Condvar,
}

impl Signal {
    pub fn raise(&self) {
        if !self.raised.load(Relaxed) && !self.raised.swap(true, AcqRel) {
            let _lock = self.lock.lock();
            self.sleeper.notify_one();
        }
    }

    /// Returns when the flag is raised or the time is up, and lowers the flag.
    pub fn wait(&self, timeout: Duration) {
        let mut lock = self.lock.lock();
        self.sleeper.wait_while_for(&mut lock, |_| !self.raised.swap(false, AcqRel), timeout);
    }
}
