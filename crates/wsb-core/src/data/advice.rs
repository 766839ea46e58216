//! Advice on how a file will be read, as with `posix_fadvise`. It changes only speed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use super::Engine;
use super::flush::Flusher;
use super::inode::Inode;
use super::page::Life;
use super::plan::Policy;
use super::read::Reader;
use super::stream::Pattern;
use crate::error::Result;
use crate::units::{
    BLOCK_BYTES, PAGE_BYTES, blocks_inside, page_start, pages_touched, range_in_page,
};

/// What [`File::advise`](crate::File::advise) can be told. The first four hold for every later read
/// through that `File`, whatever the range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Forget earlier advice, and read ahead once reads turn out to be sequential.
    Normal,
    /// Read ahead as far as is useful from the first read on.
    Sequential,
    /// Never read ahead.
    Random,
    /// Bytes are read once: do not keep what a stream has passed.
    NoReuse,
    /// Start bringing the range into memory, or as much of it as fills half the cache.
    WillNeed,
    /// Start writing the range's changes out, and drop it from the cache.
    DontNeed,
}

/// The advice that an open file remembers.
#[derive(Debug, Default)]
pub(crate) struct Habits {
    pattern: AtomicU8,
    is_passing: AtomicBool,
}

impl Habits {
    pub fn reader(&self) -> Reader {
        let patterns = [Pattern::Unknown, Pattern::Sequential, Pattern::Random];
        let pattern = patterns[usize::from(self.pattern.load(Relaxed))];
        Reader { pattern, is_passing: self.is_passing.load(Relaxed), has_missed: false }
    }
}

impl Engine {
    pub fn advise(
        &self,
        inode: &Arc<Inode>,
        habits: &Habits,
        bytes: Range<u64>,
        advice: Advice,
    ) -> Result<()> {
        let set_pattern = |pattern: Pattern| habits.pattern.store(pattern as u8, Relaxed);
        match advice {
            Advice::Normal => {
                set_pattern(Pattern::Unknown);
                habits.is_passing.store(false, Relaxed);
            }
            Advice::Sequential => set_pattern(Pattern::Sequential),
            Advice::Random => set_pattern(Pattern::Random),
            Advice::NoReuse => habits.is_passing.store(true, Relaxed),
            Advice::WillNeed => {
                let fitting_end =
                    bytes.start.saturating_add((self.limits.frames / 2 * BLOCK_BYTES) as u64);
                self.prefetch(inode, bytes.start..bytes.end.min(fitting_end).min(inode.size()));
            }
            Advice::DontNeed => return self.drop_from_memory(inode, bytes),
        }
        Ok(())
    }

    fn drop_from_memory(&self, inode: &Arc<Inode>, mut bytes: Range<u64>) -> Result<()> {
        let size = inode.size();
        if bytes.end >= size {
            bytes.end = page_start(size.div_ceil(PAGE_BYTES as u64));
        }
        let (pages, mut flusher) = (pages_touched(&bytes), Flusher::new(self, Policy::WRITER));
        let is_writable = self.store.check_writable().is_ok();
        let after = |(index, _): &(u64, _)| inode.pages.next(index + 1);
        let resident = std::iter::successors(inode.pages.next(pages.start), after);
        for (index, shared) in resident.take_while(|(index, _)| pages.contains(index)) {
            let mut page = shared.lock();
            if page.life != Life::Live {
                continue;
            }
            if let Some(cache) = &mut page.cache {
                cache.release(blocks_inside(&range_in_page(&bytes, index)));
                self.settle(inode, &mut page);
            }
            // Partial blocks would only move to the heap, as patches.
            let is_worth_flushing = page
                .scrap
                .as_ref()
                .is_some_and(|scrap| scrap.segments.whole_blocks() == scrap.frames.mask());
            drop(page);
            if is_writable && is_worth_flushing {
                flusher.add(inode, index)?;
            }
        }
        flusher.submit()
    }
}
