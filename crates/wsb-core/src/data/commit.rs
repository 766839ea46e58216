//! Commits: putting a file's maps and size in the log.
//!
//! A commit reads the size, flushes the changed pages, and records them in ascending order. Each
//! transaction follows a flush of the devices that covers its blocks, and raises the size only over
//! pages that are recorded. So a crash leaves a prefix of what was appended, and never a gap.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::flush::Flusher;
use super::hints::Hint;
use super::inode::Inode;
use super::page::Page;
use super::page_map::PageMap;
use super::plan::Policy;
use super::record::FileType;
use crate::device::FlushTicket;
use crate::error::{Error, Result};
use crate::store::{Tally, Transaction};
use crate::sync::MutexGuard;
use crate::units::{BLOCK_BYTES, PAGE_BLOCKS, page_start};

/// With no more dirty blocks than this, the log is a faster way to durability than blocks and maps.
const SMALL_COMMIT_BLOCKS: usize = 32;
/// The files whose pages are packed together and share one flush of the devices.
const FILES_PER_BATCH: usize = 1024;
const SMALL_FILE_PAGES: usize = 4;
/// From this many pages on, checksums and patches keep one core busy, so the background takes half.
const SHARED_COMMIT_PAGES: usize = 256;
/// A full volume frees blocks with every round, so this many in vain mean that it never will.
const RECLAIM_ROUNDS_MAX: usize = 60_000;
const RECLAIM_PAUSE: Duration = Duration::from_millis(1);

/// Snapshots of pages that will be one transaction.
#[derive(Default)]
struct Batch {
    transaction: Transaction,
    pages: Vec<u64>,
    ticket: FlushTicket,
    size: u64,
    held_change: i64,
    charged_blocks: u64,
    /// Each changed page, and the blocks that it holds.
    held: Vec<(u64, u64)>,
    hints: Vec<Hint>,
}

impl Engine {
    /// Makes a file durable, with every change to the namespace so far.
    pub fn sync_file(&self, inode: &Arc<Inode>) -> Result<()> {
        self.counters.syncs.add(1);
        self.commit(inode)?;
        self.store.sync()
    }

    pub fn sync_all(&self) -> Result<()> {
        self.commit_all()?;
        self.store.sync()
    }

    /// Puts all that was written to the file in the log, ahead of any later transaction.
    pub fn commit(&self, inode: &Arc<Inode>) -> Result<()> {
        self.commit_with(inode, true)
    }

    pub(super) fn commit_all(&self) -> Result<()> {
        self.store.check_healthy()?;
        for inodes in self.dirty_inodes().chunks(FILES_PER_BATCH) {
            let mut flusher = Flusher::new(self, Policy::COMMIT);
            for inode in inodes {
                let pages = inode.changed_pages();
                // The batch's maps stay in memory until it is recorded.
                let pages_max =
                    if self.is_heap_short() { SMALL_FILE_PAGES } else { SHARED_COMMIT_PAGES };
                if pages.len() > pages_max {
                    continue;
                }
                for index in pages {
                    if flusher.patches < self.unrecorded_patches_max() {
                        flusher.add(inode, index)?;
                    }
                }
            }
            flusher.submit()?;
            self.drain_lanes();
            inodes.iter().try_for_each(|inode| self.commit_with(inode, false))?;
        }
        Ok(())
    }

    /// Flushes ahead of a large commit. That commit does not rely on it, and skips what is done.
    pub(super) fn help_commit(&self) -> Result<()> {
        let Some(shared) = std::mem::take(&mut *self.shared_commit.lock()).upgrade() else {
            return Ok(());
        };
        let ((inode, pages), mut flusher) = (&*shared, Flusher::new(self, Policy::COMMIT));
        let mut pages = pages.iter().take_while(|_| !self.is_heap_short());
        pages.try_for_each(|index| flusher.add(inode, *index))?;
        flusher.submit()
    }

    /// Gets a promise of free blocks, freeing superseded ones if it must. The caller holds no lane.
    pub(super) fn promise_blocks(&self, wanted: usize) -> Result<usize> {
        for round in 0..RECLAIM_ROUNDS_MAX {
            let promised = self.store.promise_blocks(wanted);
            if promised > 0 {
                return Ok(promised);
            }
            if round > 0 {
                // Other flushers hold the promises, and need time to use them.
                std::thread::sleep(RECLAIM_PAUSE);
            }
            // Maps within the logged size can be recorded as they are, which releases old blocks.
            self.drain_lanes();
            self.dirty_inodes()
                .iter()
                .try_for_each(|inode| self.record(inode, &inode.changed_pages(), 0, false))?;
            self.store.checkpoint()?;
        }
        Err(self
            .store
            .fail(Error::new(libc::ENOSPC, "the hidden reserve of free space is used up")))
    }

    /// Patches take heap memory until they are recorded, so a commit makes only so many at a time.
    fn unrecorded_patches_max(&self) -> usize {
        (self.limits.heap_bytes / 4).min(8 << 20) / BLOCK_BYTES
    }

    fn commit_with(&self, inode: &Arc<Inode>, may_use_log: bool) -> Result<()> {
        self.store.check_healthy()?;
        let _committing = inode.committing.lock();
        if !inode.changed.lock().listed {
            return Ok(());
        }
        let size = inode.size();
        let pages = inode.changed_pages();
        let dirty_blocks = |index: &u64| {
            inode.pages.get(*index).map_or(0, |page| page.lock().dirty().count_ones() as usize)
        };
        let is_small = may_use_log
            && pages.len() <= SMALL_COMMIT_BLOCKS
            && pages.iter().map(dirty_blocks).sum::<usize>() <= SMALL_COMMIT_BLOCKS;
        let _shared = (pages.len() >= SHARED_COMMIT_PAGES).then(|| {
            let shared = Arc::new((Arc::clone(inode), pages[pages.len() / 2..].to_vec()));
            *self.shared_commit.lock() = Arc::downgrade(&shared);
            self.work.raise();
            shared
        });
        let mut left = &pages[..];
        loop {
            let mut flusher =
                Flusher::new(self, if is_small { Policy::SMALL_COMMIT } else { Policy::COMMIT });
            let mut count = 0;
            while count < left.len() && flusher.patches < self.unrecorded_patches_max() {
                if page_start(left[count]) < size {
                    flusher.add_all_of(inode, left[count])?;
                }
                count += 1;
            }
            flusher.submit()?;
            let flushed;
            (flushed, left) = left.split_at(count);
            flushed.iter().try_for_each(|index| self.wait_for_flush(inode, *index))?;
            let reached = left.first().map_or(size, |next| size.min(page_start(*next)));
            self.record(inode, flushed, reached, left.is_empty())?;
            self.trim();
            if left.is_empty() {
                return Ok(());
            }
        }
    }

    /// Logs the maps of `pages`, and raises the logged size to `size`: everything that was written
    /// below it is in these maps or in the log. `ends_commit` says that this is the whole file.
    pub(super) fn record(
        &self,
        inode: &Inode,
        pages: &[u64],
        size: u64,
        ends_commit: bool,
    ) -> Result<()> {
        let _recording = inode.recording.lock();
        let limit = size.max(inode.attributes().record.size);
        let mut batch = Batch::default();
        for &index in pages {
            if batch.transaction.bytes() >= self.store.transaction_bytes_max() {
                batch.size = batch.size.max(size.min(page_start(index)));
                self.append_batch(inode, std::mem::take(&mut batch), false)?;
            }
            let Some(shared) = inode.pages.get(index) else { continue };
            let mut page = shared.lock();
            if page.map.as_ref().is_some_and(|map| map.unrecorded.replaces_unread) {
                let load = || self.store.vital(PageMap::load(&self.store.catalog, inode.id, index));
                let stored = MutexGuard::unlocked(&mut page, load)?;
                page.loaded_map().supersede(&stored);
                let held = page.held;
                self.correct_held(inode, &mut page, held, stored.held());
            }
            // Data past the size waits for a later commit; space that is only reserved need not.
            if page
                .map
                .as_ref()
                .is_some_and(|map| page_start(index) < limit || map.with_data() == 0)
            {
                batch.add(self, inode, &mut page);
            }
        }
        batch.size = batch.size.max(size);
        self.append_batch(inode, batch, ends_commit)
    }

    fn append_batch(&self, inode: &Inode, mut batch: Batch, ends_commit: bool) -> Result<()> {
        self.store.vital(self.store.devices.flush(batch.ticket))?;
        let mut attributes = inode.attributes();
        let ends_truncate = ends_commit && std::mem::take(&mut attributes.truncating);
        let grows = inode.file_type == FileType::File && batch.size > attributes.record.size;
        // A deleted inode must not come back. But while it has pages its removal is still to come,
        // and will release only what the catalog has of them.
        let has_news = grows || ends_truncate || attributes.unlogged;
        if !batch.transaction.is_empty() || has_news && !attributes.deleted {
            let record = &mut attributes.record;
            if grows {
                record.size = batch.size;
            }
            record.held_blocks = record.held_blocks.saturating_add_signed(batch.held_change);
            for (index, held) in batch.held {
                let first = index * PAGE_BLOCKS as u64;
                if first + PAGE_BLOCKS as u64 >= record.end {
                    let end = first + u64::from(u64::BITS - held.leading_zeros());
                    record.end = if held == 0 { record.end.min(first) } else { end };
                }
            }
            batch.transaction.tally(Tally { held_blocks: batch.held_change, inodes: 0 });
            inode.put(&mut attributes, &mut batch.transaction);
            self.store.append(batch.transaction)?;
            inode.note_extent(&attributes.record);
        }
        drop(attributes);
        self.store.available.adjust(batch.charged_blocks as i64);
        self.add_hints(batch.hints)?;

        // Only now may the pages be evicted, since the catalog has them.
        let mut has_retired = false;
        for shared in batch.pages.iter().filter_map(|index| inode.pages.get(*index)) {
            let mut page = shared.lock();
            if !page.listed || !page.is_clean() {
                continue;
            }
            if page.cache.is_none() && page.loaded_map().patched() == 0 {
                self.retire(inode, &mut page);
                has_retired = true;
            } else {
                self.unlist_page(inode, &mut page);
                self.settle(inode, &mut page);
            }
        }
        if has_retired {
            self.clocks.note_sparse_index(inode.id);
        }
        self.unlist_if_clean(inode, &inode.attributes());
        Ok(())
    }
}

impl Batch {
    fn add(&mut self, engine: &Engine, inode: &Inode, page: &mut Page) {
        let (index, stored_held) = (page.index, page.stored_held);
        let map = page.loaded_map();
        self.pages.push(index);
        self.charged_blocks += std::mem::take(&mut map.unrecorded.charged_blocks);
        if map.is_recorded() {
            return;
        }
        let (changes, held) = (map.record(inode.id, index, &mut self.transaction), map.held());
        self.ticket = self.ticket.max(changes.ticket);
        for reason in engine.reasons(map, changes.written_end > 0) {
            let hint = Hint::new(reason, inode.id, index);
            if !self.hints.contains(&hint) {
                self.hints.push(hint);
            }
        }
        if changes.written_end > 0 {
            self.size = self.size.max(page_start(index) + changes.written_end as u64);
        }
        self.held_change += i64::from(held.count_ones()) - i64::from(stored_held.count_ones());
        self.held.push((index, held));
        page.stored_held = held;
    }
}
