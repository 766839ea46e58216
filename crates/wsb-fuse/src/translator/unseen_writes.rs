//! Keeps the write-back of a mapped page from undoing a direct write.
//!
//! The kernel drops the cached pages under a direct write before it and again after it. In
//! between, a fault can read the old page and a store can dirty it. The second drop then writes
//! that whole page back, old bytes included. So each file remembers the ranges that were written
//! directly and that the page cache has not read since, and write-back leaves those bytes alone.
//! No store is lost by this: one made after the write returned needs a new read of its page.
//!
//! Lock order: `order`, then `ranges`. Reads take only `ranges`, and not across the read.

use std::collections::VecDeque;
use std::ops::Range;

use parking_lot::{Mutex, RwLock};

/// A range matters only until its system call returns, so the latest few are enough.
const RANGES_MAX: usize = 128;

#[derive(Default)]
pub struct UnseenWrites {
    /// Shared by direct writes and exclusive to write-back, so a write and its range are one step.
    order: RwLock<()>,
    /// Oldest first.
    ranges: Mutex<VecDeque<Range<u64>>>,
}

impl UnseenWrites {
    /// Runs `write`, a direct write at `offset` that returns how many bytes it wrote.
    pub fn write_direct<E>(
        &self,
        offset: u64,
        write: impl FnOnce() -> Result<usize, E>,
    ) -> Result<usize, E> {
        let _order = self.order.read();
        let written_bytes = write()?;
        let end = offset + written_bytes as u64;
        let mut ranges = self.ranges.lock();
        match ranges.back_mut() {
            Some(last) if last.end == offset => last.end = end,
            _ => ranges.push_back(offset..end),
        }
        while ranges.len() > RANGES_MAX {
            ranges.pop_front();
        }
        Ok(written_bytes)
    }

    /// Waits for the direct writes that are under way.
    pub fn wait_for_writes(&self) {
        drop(self.order.write());
    }

    /// Call this before reading `range` for the page cache.
    pub fn begin_fill(&self, range: Range<u64>) {
        let page_bytes = rustix::param::page_size() as u64;
        let pages = range.start - range.start % page_bytes..range.end.next_multiple_of(page_bytes);
        subtract(&mut self.ranges.lock(), &pages);
    }

    /// Calls `write` for each part of `range` that write-back may change.
    pub fn write_back<E>(
        &self,
        range: Range<u64>,
        write: impl FnMut(Range<u64>) -> Result<(), E>,
    ) -> Result<(), E> {
        let _order = self.order.write();
        let mut parts = VecDeque::from([range]);
        self.ranges.lock().iter().for_each(|unseen| subtract(&mut parts, unseen));
        parts.into_iter().try_for_each(write)
    }
}

fn subtract(ranges: &mut VecDeque<Range<u64>>, cut: &Range<u64>) {
    if ranges.iter().any(|range| range.start < cut.end && cut.start < range.end) {
        let sides = |range: &Range<u64>| {
            [range.start..range.end.min(cut.start), range.start.max(cut.end)..range.end]
        };
        *ranges = ranges.iter().flat_map(sides).filter(|side| !side.is_empty()).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::UnseenWrites;

    #[test]
    fn write_back_skips_direct_writes_until_their_page_is_read_again() {
        let page = rustix::param::page_size() as u64;
        let unseen = UnseenWrites::default();
        let written_back = || {
            let mut parts = Vec::new();
            let note = |part: std::ops::Range<u64>| {
                parts.push((part.start, part.end));
                Ok::<_, ()>(())
            };
            unseen.write_back(0..2 * page, note).unwrap();
            parts
        };
        unseen.write_direct(page - 10, || Ok::<_, ()>(30)).unwrap();
        unseen.write_direct(5, || Err(())).unwrap_err();
        assert_eq!(written_back(), [(0, page - 10), (page + 20, 2 * page)]);
        unseen.begin_fill(page..page + 1);
        assert_eq!(written_back(), [(0, page - 10), (page, 2 * page)]);
    }
}
