//! Which descriptors are worth a lease.
//!
//! All of this is hints. A descriptor can be closed, replaced or changed without the library's
//! knowledge, so before each use of a lease the kernel is asked what the descriptor is now.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::lease::{self, Held, Lease, Refusal, Unusable};
use super::system::{self, Identity};

/// Higher descriptors are left to the kernel.
const DESCRIPTORS_MAX: usize = 1 << 16;
/// A descriptor gets a lease once FUSE has cost it about as much as a lease does.
const CALLS_FOR_LEASE: u32 = 16;
/// A lease that served fewer calls than this was not worth its cost.
const USES_MIN: u32 = 32;
/// Each refusal, wasted lease or seek from the end doubles the calls before the next attempt,
/// this many times at most.
const SETBACKS_MAX: u32 = 8;

/// A hint is one of these two, or else setbacks above either a count of calls or `LEASED` and an index.
const LEFT_TO_KERNEL: u32 = u32::MAX - 1;
const OVERRIDES_APPEND: u32 = u32::MAX;
const LEASED: u32 = 1 << 15;
const SETBACK: u32 = 1 << 16;

static HINTS: [AtomicU32; DESCRIPTORS_MAX] = [const { AtomicU32::new(0) }; DESCRIPTORS_MAX];
static MAY_HAVE_SIZE_LIMIT: AtomicBool = AtomicBool::new(false);
/// The calls that have replaced a descriptor, in units of `REPLACED`, above those that are doing so.
static REPLACEMENTS: AtomicU64 = AtomicU64::new(0);
const REPLACED: u64 = 1 << 32;

/// A writable descriptor that probably has a lease.
pub struct Descriptor {
    pub number: c_int,
    pub flags: c_int,
    file: Identity,
    lease: &'static Lease,
    hint: &'static AtomicU32,
    replacements: u64,
}

/// The test that is all that other files pay.
#[inline(always)]
pub fn may_be_leased(number: c_int) -> bool {
    HINTS.get(number as usize).is_some_and(|hint| hint.load(Relaxed) < LEFT_TO_KERNEL)
}

/// Leaves the descriptor to the kernel until it has made twice as many calls as last time.
pub fn put_off_lease(number: c_int) {
    let put_off = |state| (state < LEFT_TO_KERNEL).then(|| after_setback(state));
    HINTS.get(number as usize).inspect(|hint| _ = hint.try_update(Relaxed, Relaxed, put_off));
}

/// Notes that the number will stand for another file.
pub fn forget(number: c_int) {
    let hint = HINTS.get(number as usize).filter(|hint| hint.load(Relaxed) != 0);
    if hint.is_some_and(|hint| hint.swap(0, Relaxed) < LEFT_TO_KERNEL) {
        REPLACEMENTS.fetch_add(REPLACED, SeqCst);
    }
}

/// Runs a call that gives a descriptor another file, while other threads may be using it.
pub fn replace<T>(number: c_int, call: impl FnOnce() -> T) -> T {
    REPLACEMENTS.fetch_add(1, SeqCst);
    let outcome = call();
    forget(number);
    REPLACEMENTS.fetch_add(REPLACED - 1, SeqCst);
    outcome
}

/// Leaves the descriptor to the kernel, after `warn` has run unless it already has. No other thread
/// skips `warn` before it has returned.
pub fn override_append(number: c_int, warn: impl FnOnce()) {
    let hint = HINTS.get(number as usize);
    if hint.is_none_or(|hint| hint.load(SeqCst) != OVERRIDES_APPEND) {
        warn();
        hint.inspect(|hint| hint.store(OVERRIDES_APPEND, SeqCst));
    }
}

/// Only the kernel enforces `RLIMIT_FSIZE`, so from now on each call looks at it.
pub fn note_size_limit() {
    MAY_HAVE_SIZE_LIMIT.store(true, Relaxed);
}

impl Descriptor {
    /// Counts a call, and gets a lease if it is time for one.
    pub fn find(number: c_int) -> Option<Self> {
        let hint = HINTS.get(number as usize)?;
        let state = Some(hint.load(Relaxed)).filter(|state| *state < LEFT_TO_KERNEL)?;
        let (setbacks, calls) = (state / SETBACK, state % LEASED + 1);
        let is_leased = state & LEASED != 0;
        if !is_leased && calls < CALLS_FOR_LEASE << setbacks {
            hint.store(state + 1, Relaxed);
            return None;
        }
        let replacements = REPLACEMENTS.load(SeqCst);
        let described = system::writable_flags(number)
            .and_then(|flags| Some((flags, system::identity(number)?)));
        let is_limited =
            (!is_leased || MAY_HAVE_SIZE_LIMIT.load(Relaxed)) && system::has_file_size_limit();
        let Some((flags, file)) = described.filter(|_| !is_limited) else {
            hint.store(if is_leased { 0 } else { LEFT_TO_KERNEL }, Relaxed);
            return None;
        };
        let mut index = (state % LEASED) as usize;
        if !is_leased {
            let acquired = lease::acquire(number, file);
            let state = match acquired {
                Ok(index) => (setbacks * SETBACK) | LEASED | index as u32,
                Err(Refusal::ForGood) => LEFT_TO_KERNEL,
                Err(Refusal::ForNow) => after_setback(state),
            };
            hint.store(state, Relaxed);
            index = acquired.ok()?;
        }
        Some(Self { number, flags, file, lease: Lease::at(index)?, hint, replacements })
    }

    /// Whether a signal handler or another thread has put another file in its place since `find`.
    pub fn is_replaced(&self) -> bool {
        let now = REPLACEMENTS.load(SeqCst);
        (now != self.replacements || !now.is_multiple_of(REPLACED))
            && system::identity(self.number) != Some(self.file)
    }

    /// Locks the lease in one of its two ways, if it is still this file's.
    pub fn hold<T>(
        &self,
        lock: impl FnOnce(&'static Lease, Identity) -> Result<Held<T>, Unusable>,
    ) -> Option<Held<T>> {
        let held = lock(self.lease, self.file);
        let state = self.hint.load(Relaxed);
        if matches!(held, Err(Unusable::Over)) && state & LEASED != 0 {
            let was_wasted = self.lease.uses.load(Relaxed) < USES_MIN;
            self.hint.store(if was_wasted { after_setback(state) } else { 0 }, Relaxed);
        }
        held.ok()
    }
}

fn after_setback(state: u32) -> u32 {
    (state / SETBACK + 1).min(SETBACKS_MAX) * SETBACK
}
