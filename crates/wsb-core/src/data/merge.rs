//! Migration of patches: pages that have some wait in a queue until stage 1 has time for them.
//!
//! Nothing depends on it. It frees catalog space and makes later reads cheaper.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::Engine;
use super::flush::{Flusher, JOB_BLOCKS};
use super::inode::Inode;
use super::page::Page;
use super::plan::{Policy, is_worth_merging};
use crate::error::Result;
use crate::sync::Mutex;
use crate::units::BLOCK_BYTES;

/// The queue may take this fraction of the heap's limit. A page that finds it full is queued when
/// it is next read.
const QUEUE_SHARE: usize = 8;

struct Waiting {
    inode: u64,
    index: u64,
    since: Instant,
}

#[derive(Default)]
pub(super) struct MergeQueue {
    pages: Mutex<VecDeque<Waiting>>,
    /// About how many patches stand in for reads that are still to be done.
    deferred_reads: AtomicUsize,
}

impl Engine {
    /// Queues a page whose map has patches that should become blocks.
    pub(super) fn note_patches(&self, inode: &Inode, page: &mut Page) {
        if page.awaits_merge
            || !is_worth_merging(page.loaded_map())
            || self.store.check_writable().is_err()
        {
            return;
        }
        let mut queue = self.merges.pages.lock();
        if queue.len() * size_of::<Waiting>() < self.limits.heap_bytes / QUEUE_SHARE {
            queue.push_back(Waiting { inode: inode.id, index: page.index, since: Instant::now() });
            page.awaits_merge = true;
        }
    }

    pub(super) fn note_deferred_reads(&self, blocks: u32) {
        if blocks > 0 {
            self.merges.deferred_reads.fetch_add(blocks as usize, Relaxed);
        }
    }

    /// Beyond what one checkpoint holds, each patch is written and read several times, which costs
    /// more than the read that it puts off.
    pub(super) fn has_too_many_patches(&self) -> bool {
        self.merges.deferred_reads.load(Relaxed) > self.limits.heap_bytes / BLOCK_BYTES
    }

    pub(super) fn pending_merges(&self) -> usize {
        self.merges.pages.lock().len()
    }

    /// Merges about one job's worth of pages that have waited `age`. Returns how many it took.
    pub(super) fn merge_patches(&self, age: Duration) -> Result<usize> {
        let (mut flusher, mut taken) = (Flusher::new(self, Policy::TIDY), 0);
        while flusher.moved_blocks < JOB_BLOCKS && taken < JOB_BLOCKS {
            let Some(Waiting { inode, index, .. }) =
                self.merges.pages.lock().pop_front_if(|next| next.since.elapsed() >= age)
            else {
                break;
            };
            taken += 1;
            // The file may be gone or damaged by now, and then its patches can stay.
            let Ok(inode) = self.inode(inode) else { continue };
            let has_patches = self.with_page(
                &inode,
                index,
                |_| true,
                |_, page| {
                    page.awaits_merge = false;
                    page.loaded_map().patched() != 0
                },
            );
            if has_patches.unwrap_or(false) {
                flusher.add(&inode, index)?;
            }
        }
        flusher.submit()?;
        let merged = if self.pending_merges() == 0 { usize::MAX } else { flusher.moved_blocks };
        self.merges.deferred_reads.update(Relaxed, Relaxed, |reads| reads.saturating_sub(merged));
        self.trim();
        Ok(taken)
    }
}
