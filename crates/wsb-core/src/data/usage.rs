//! How the memory limit is shared out, and how much of it pages and inodes use.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam::utils::CachePadded;

use super::page::{Footprint, Life, Page};
use crate::units::BLOCK_BYTES;

/// Three of these stay below the size from which glibc maps an allocation by itself.
const HEAP_STEP_BYTES: usize = 32 << 10;

/// Five eighths are frames, for scraps and cache alike. An eighth each goes to inodes and pages,
/// to changes that await a checkpoint, and to catalog nodes.
pub(super) struct Limits {
    pub total_bytes: usize,
    pub frames: usize,
    pub heap_bytes: usize,
}

impl Limits {
    pub fn new(total_bytes: usize) -> Self {
        Self { total_bytes, frames: total_bytes / 8 * 5 / BLOCK_BYTES, heap_bytes: total_bytes / 8 }
    }

    /// Scraps always leave some frames for reads.
    pub fn dirty_frames(&self) -> usize {
        self.frames * 3 / 4
    }
}

#[derive(Default)]
pub(super) struct Usage {
    heap_bytes: CachePadded<AtomicUsize>,
    cached_frames: CachePadded<AtomicUsize>,
}

impl Usage {
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes.load(Relaxed)
    }

    pub fn cached_frames(&self) -> usize {
        self.cached_frames.load(Relaxed)
    }

    pub fn replace(&self, old: Footprint, new: Footprint) {
        let change = |total: &AtomicUsize, old: usize, new: usize| {
            (old != new).then(|| total.fetch_add(new.wrapping_sub(old), Relaxed))
        };
        change(&self.cached_frames, old.cached_frames, new.cached_frames);
        if let Some(before) = change(&self.heap_bytes, old.heap_bytes, new.heap_bytes)
            && before % HEAP_STEP_BYTES + new.heap_bytes.saturating_sub(old.heap_bytes)
                >= HEAP_STEP_BYTES
        {
            // Otherwise glibc grows a thread's heap by one page, and one system call, at a time.
            drop(std::hint::black_box(Vec::<u8>::with_capacity(3 * HEAP_STEP_BYTES)));
        }
    }

    pub fn recount(&self, page: &mut Page) {
        let new = page.footprint();
        self.replace(std::mem::replace(&mut page.counted, new), new);
    }

    /// Empties a page now, since its shell is freed only when no thread can still be looking at it.
    pub fn retire(&self, page: &mut Page) {
        self.replace(page.counted, Footprint::default());
        *page = Page { life: Life::Retired, ..Page::default() };
    }
}
