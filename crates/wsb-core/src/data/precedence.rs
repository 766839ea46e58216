//! Lets reads and fsyncs, which somebody waits for, go ahead of background flushing.
//!
//! A device serves its queue in about the order of arrival, so the only way ahead is a short queue.
//! While callers are waiting, the background keeps one job in flight for each device, and never none.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Engine;

/// After a caller has waited, another is likely within this time.
const AFTERGLOW: Duration = Duration::from_millis(100);

/// The count of waits that the background last saw, and when that changed.
#[derive(Default)]
pub(super) struct Precedence(Mutex<(u64, Option<Instant>)>);

impl Engine {
    pub(super) fn are_callers_waiting(&self) -> bool {
        let waits = self.counters.missed_bytes.get() + self.counters.syncs.get();
        let (seen, changed_at) = &mut *self.precedence.0.lock();
        if std::mem::replace(seen, waits) != waits {
            *changed_at = Some(Instant::now());
        }
        changed_at.is_some_and(|at| at.elapsed() < AFTERGLOW)
    }
}
