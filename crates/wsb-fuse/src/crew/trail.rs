//! Keeps an escort on its caller's core.
//!
//! A request does not say where it came from. /proc does, for the price of half a request.
//! That read can wait for other requests of the caller's, so no lock is held across it.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use super::scheduler::{Thread, Whereabouts};

/// A caller that takes longer to ask again may have woken on another core.
const SAME_CORE_PAUSE_MAX: Duration = Duration::from_micros(25);
/// The time between two looks for the caller, after such a pause and otherwise.
const SEARCH_INTERVAL_MIN: Duration = Duration::from_micros(200);
const SEARCH_INTERVAL_MAX: Duration = Duration::from_millis(2);

struct Trail {
    caller: Whereabouts,
    searched: Instant,
    /// Where this thread has pinned itself.
    core: Option<usize>,
}

thread_local!(static TRAIL: RefCell<Option<Trail>> = const { RefCell::new(None) });

/// Returns whether this thread is on the core of `caller`, as far as it knows. `pause` is the time
/// that the caller took between the last reply and its next request.
pub fn follow(caller: u32, pause: Duration, now: Instant) -> bool {
    let interval =
        if pause > SAME_CORE_PAUSE_MAX { SEARCH_INTERVAL_MIN } else { SEARCH_INTERVAL_MAX };
    TRAIL.with_borrow_mut(|trail| {
        trail.take_if(|trail| trail.caller.thread != caller);
        if let Some(trail) = trail.as_ref().filter(|trail| now - trail.searched < interval) {
            return trail.core.is_some();
        }
        let new = || Trail { caller: Whereabouts::of(caller), searched: now, core: None };
        let trail = trail.get_or_insert_with(new);
        let found = trail.caller.core();
        if found != trail.core {
            trail.core = found.filter(|core| Thread::current().pin(*core));
            if trail.core.is_none() {
                Thread::current().unpin();
            }
        }
        trail.searched = now;
        trail.core.is_some()
    })
}

/// Forgets the caller, and lets this thread run anywhere.
pub fn leave() {
    if TRAIL.take().is_some() {
        Thread::current().unpin();
    }
}
