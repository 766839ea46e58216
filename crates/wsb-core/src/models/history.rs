//! Calls on one file, and the judge of what they saw: some serial order must explain it.
//!
//! Offsets and lengths count cells. All bytes of a cell are equal, so a file is a byte per cell.

use std::fmt;
use std::ops::Range;

use crate::Step;

pub const CELL_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub enum Call {
    Write(Range<usize>, u8),
    Append(usize, u8),
    Truncate(usize),
    Punch(Range<usize>),
    Read(Range<usize>),
    /// An `fsync`. It sees the file that a power cut would leave right afterwards.
    Fsync,
    Background(Step),
}

/// A call that has returned.
pub struct Event {
    pub call: Call,
    /// When it began and when it returned, on a clock that all threads share.
    pub span: Range<u64>,
    pub seen: Vec<u8>,
}

impl Call {
    /// Does the call to a plain vector, and returns what it sees.
    fn apply(&self, file: &mut Vec<u8>) -> Vec<u8> {
        let size = file.len();
        let inside = |cells: &Range<usize>| cells.start.min(size)..cells.end.min(size);
        match self {
            Self::Write(cells, byte) => {
                file.resize(size.max(cells.end), 0);
                file[cells.clone()].fill(*byte);
            }
            Self::Append(cells, byte) => file.resize(size + cells, *byte),
            Self::Truncate(cells) => file.resize(*cells, 0),
            Self::Punch(cells) => file[inside(cells)].fill(0),
            Self::Read(cells) => return file[inside(cells)].to_vec(),
            Self::Fsync => return file.clone(),
            Self::Background(_) => {}
        }
        Vec::new()
    }
}

/// Panics unless the events are linearizable, starting from an empty file.
pub fn judge(events: &[Event]) {
    let visible = events.iter().filter(|event| !matches!(event.call, Call::Background(_)));
    assert!(
        has_serial_order(&[], &visible.collect::<Vec<_>>()),
        "no serial order explains these calls: {events:#?}"
    );
}

fn has_serial_order(file: &[u8], events: &[&Event]) -> bool {
    let Some(first_return) = events.iter().map(|event| event.span.end).min() else { return true };
    (0..events.len()).filter(|next| events[*next].span.start < first_return).any(|next| {
        let (mut file, mut others) = (file.to_vec(), events.to_vec());
        let event = others.remove(next);
        event.call.apply(&mut file) == event.seen && has_serial_order(&file, &others)
    })
}

impl fmt::Debug for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} {:?}", self.span, self.call)?;
        let mut runs = self.seen.chunk_by(u8::eq);
        runs.try_for_each(|run| write!(formatter, ", saw {} of {}", run.len(), run[0]))
    }
}
