//! Back-pressure: keeping dirty data within its budget, in the background or by the writers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Engine;
use super::flush::{Flusher, JOB_BLOCKS};
use super::inode::Inode;
use super::plan::Policy;
use crate::error::Result;

const PAGES_PER_STEP: usize = 16;

/// A place among all the changed pages, which sort by inode and then by offset.
#[derive(Clone, Copy, Default)]
pub(super) struct DirtyCursor {
    inode: u64,
    page: u64,
}

impl Engine {
    /// Frames that are not in the read cache.
    pub(super) fn dirty_frames(&self) -> usize {
        self.pool.taken().saturating_sub(self.usage.cached_frames())
    }

    /// The background starts here, so that writers seldom reach the budget.
    pub(super) fn is_under_pressure(&self) -> bool {
        self.dirty_frames() > self.dirty_frames_max.load(Relaxed) / 2
    }

    pub(super) fn is_heap_short(&self) -> bool {
        self.usage.heap_bytes() > self.limits.heap_bytes / 8 * 7
    }

    /// Whether [`Engine::make_room`] would flush.
    pub(super) fn is_over_budget(&self) -> bool {
        self.dirty_frames() > self.dirty_frames_max.load(Relaxed)
            || self.usage.heap_bytes() > self.limits.heap_bytes
    }

    /// Brings memory within its limits before a change adds to it.
    pub fn make_room(&self) -> Result<()> {
        if self.is_under_pressure() || self.is_heap_short() {
            self.work.raise();
            self.relieve()?;
        }
        self.trim();
        Ok(())
    }

    /// ScaleCache's dflush: a writer that is over the budget flushes instead of sleeping.
    fn relieve(&self) -> Result<()> {
        while self.dirty_frames() > self.dirty_frames_max.load(Relaxed) {
            self.store.check_healthy()?;
            if self.tuning.writers_flush {
                self.counters.writer_flushes.add(1);
                if !self.flush_under_pressure(Policy::WRITER)? && !self.drain_lanes() {
                    break;
                }
            } else {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        self.shrink_heap_to(self.limits.heap_bytes)
    }

    /// Changed pages and inodes can be evicted only once they are committed.
    pub(super) fn shrink_heap_to(&self, heap_bytes: usize) -> Result<()> {
        if !self.trim_to(self.limits.frames, heap_bytes) {
            self.commit_all()?;
            self.trim_to(self.limits.frames, heap_bytes);
        }
        Ok(())
    }

    /// Flushes about one job's worth from the shared sweep. Returns whether it found anything.
    pub(super) fn flush_under_pressure(&self, policy: Policy) -> Result<bool> {
        let mut laps = 0;
        let moved_blocks = self.flush_job(policy, || {
            let mut cursor = self.pressure_cursor.lock();
            loop {
                match self.next_changed(&mut cursor) {
                    None if laps == 0 => (*cursor, laps) = (DirtyCursor::default(), 1),
                    found => return found,
                }
            }
        })?;
        Ok(moved_blocks > 0)
    }

    /// Flushes every dirty page once, a job at a time, for as long as `go_on` allows.
    pub(super) fn flush_lap(&self, policy: Policy, mut go_on: impl FnMut() -> bool) -> Result<()> {
        let mut cursor = DirtyCursor::default();
        while go_on() && self.flush_job(policy, || self.next_changed(&mut cursor))? > 0 {
            self.trim();
        }
        Ok(())
    }

    fn flush_job(
        &self,
        policy: Policy,
        mut next: impl FnMut() -> Option<(Arc<Inode>, Vec<u64>)>,
    ) -> Result<usize> {
        let mut flusher = Flusher::new(self, policy);
        while flusher.moved_blocks < JOB_BLOCKS
            && let Some((inode, pages)) = next()
        {
            for index in pages {
                if inode.pages.get(index).is_some_and(|page| page.lock().scrap.is_some()) {
                    flusher.add(&inode, index)?;
                }
            }
        }
        flusher.submit()?;
        Ok(flusher.moved_blocks)
    }

    /// The next few changed pages of one file.
    fn next_changed(&self, cursor: &mut DirtyCursor) -> Option<(Arc<Inode>, Vec<u64>)> {
        let inode = Arc::clone(self.dirty.lock().range(cursor.inode..).next()?.1);
        let from = if inode.id == cursor.inode { cursor.page } else { 0 };
        let pages: Vec<_> =
            inode.changed.lock().pages.range(from..).take(PAGES_PER_STEP).copied().collect();
        *cursor = match pages.get(PAGES_PER_STEP - 1) {
            Some(last) => DirtyCursor { inode: inode.id, page: last + 1 },
            None => DirtyCursor { inode: inode.id + 1, page: 0 },
        };
        Some((inode, pages))
    }
}
