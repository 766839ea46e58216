//! Calls: the requests for which the client waits. There is one slot, so they pass the ring by.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{AtomicU32, AtomicU64, Queue, READ_BYTES_MAX};

/// A request. Its answer is a count, or a negated error number. `ESTALE` says that the queue has
/// no lease for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Call {
    /// Takes up the lease that was last offered.
    Begin,
    /// Makes the file durable, with all that any queue has published.
    Sync,
    /// Fills the read buffer.
    Read {
        /// Where in the file.
        offset: u64,
        /// At most [`READ_BYTES_MAX`].
        length: usize,
    },
}

const ANSWERED: u32 = 0;
const ASKED: u32 = 1;
const ASKED_BY_SLEEPER: u32 = 2;

#[derive(Default)]
#[repr(C)]
pub(super) struct CallSlot {
    state: AtomicU32,
    kind: AtomicU32,
    offset: AtomicU64,
    length: AtomicU64,
    answer: AtomicU64,
}

impl Queue {
    /// For the client: makes a call. It must then ring the doorbell.
    pub fn ask(&self, call: Call) {
        let (kind, offset, length) = match call {
            Call::Begin => (1, 0, 0),
            Call::Sync => (2, 0, 0),
            Call::Read { offset, length } => (3, offset, length as u64),
        };
        let slot = &self.header().call.0;
        slot.kind.store(kind, Relaxed);
        slot.offset.store(offset, Relaxed);
        slot.length.store(length, Relaxed);
        slot.state.store(ASKED, SeqCst);
    }

    /// For the client: the answer, once it is there.
    pub fn answer(&self) -> Option<i64> {
        let slot = &self.header().call.0;
        (slot.state.load(SeqCst) == ANSWERED).then(|| slot.answer.load(Relaxed) as i64)
    }

    /// For the client: asks to be woken. Returns the futex and the value to sleep on.
    pub fn await_answer(&self) -> (&AtomicU32, u32) {
        let state = &self.header().call.0.state;
        _ = state.compare_exchange(ASKED, ASKED_BY_SLEEPER, SeqCst, SeqCst);
        (state, ASKED_BY_SLEEPER)
    }

    /// For the daemon: the call that waits, if any, or `Some(None)` if it is malformed.
    pub fn question(&self) -> Option<Option<Call>> {
        let slot = &self.header().call.0;
        (slot.state.load(SeqCst) != ANSWERED).then(|| {
            let (offset, length) = (slot.offset.load(Relaxed), slot.length.load(Relaxed));
            match slot.kind.load(Relaxed) {
                1 => Some(Call::Begin),
                2 => Some(Call::Sync),
                3 if length <= READ_BYTES_MAX as u64 && offset <= i64::MAX as u64 => {
                    Some(Call::Read { offset, length: length as usize })
                }
                _ => None,
            }
        })
    }

    /// For the daemon: answers. Returns the futex to wake, if the client sleeps.
    pub fn reply(&self, answer: i64) -> Option<&AtomicU32> {
        let slot = &self.header().call.0;
        slot.answer.store(answer as u64, Relaxed);
        (slot.state.swap(ANSWERED, SeqCst) == ASKED_BY_SLEEPER).then_some(&slot.state)
    }
}
