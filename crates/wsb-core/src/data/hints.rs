//! Hints: catalog keys that tell migration where to look, in this mount or a later one.
//!
//! A hint names a region of pages and a reason. Commits add hints, and migration removes one once
//! it has swept the region. A hint that is lost or needless costs only speed.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use foldhash::HashSet;

use super::Engine;
use super::page_map::{PAGES_MAX, PageMap, page_keys};
use super::plan::is_worth_merging;
use crate::error::Result;
use crate::store::{Key, Kind, Transaction};
use crate::sync::Mutex;

/// A region has the same 256 MiB of this many files, so small files share a hint.
const REGION_INODES: u64 = 64;
const REGION_PAGES: u64 = 1024;
/// A key's index is the reason, and below it the first inode over [`REGION_INODES`].
const REASON_SHIFT: u32 = 52;
/// A page with this many breaks between its runs is worth writing again.
const SCATTERED_BREAKS: usize = 8;
/// Beyond this, hints are forgotten and logged again, which does no harm.
const REMEMBERED_MAX: usize = 4096;
/// Each new hint for the fast device pays for checking this many, so that dead ones stay a minority.
const CHECKS_PER_HINT: usize = 4;
const CHECKS_PER_STEP: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Reason {
    Patched,
    Scattered,
    OnFastDevice,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Hint {
    reason: Reason,
    inode_group: u64,
    page_group: u64,
}

impl Hint {
    pub fn new(reason: Reason, inode: u64, page: u64) -> Self {
        Self { reason, inode_group: inode / REGION_INODES, page_group: page / REGION_PAGES }
    }

    pub fn inodes(self) -> Range<u64> {
        self.inode_group * REGION_INODES..(self.inode_group + 1) * REGION_INODES
    }

    pub fn pages(self) -> Range<u64> {
        self.page_group * REGION_PAGES..(self.page_group + 1) * REGION_PAGES
    }

    fn key(self) -> Key {
        let index = (self.reason as u64) << REASON_SHIFT | self.inode_group;
        Key::named(0, Kind::Hint, index, &self.page_group.to_be_bytes())
    }

    fn decode(reason: Reason, key: &Key) -> Option<Self> {
        let page_group = u64::from_be_bytes((*key.name).try_into().ok()?);
        let inode_group = key.index() % (1 << REASON_SHIFT);
        (page_group < PAGES_MAX / REGION_PAGES).then_some(Self { reason, inode_group, page_group })
    }
}

#[derive(Default)]
pub(super) struct Hints {
    /// Hints that are in the catalog, and whose sweep has not begun.
    logged: Mutex<HashSet<Hint>>,
    /// The hint whose region is being swept, until a commit adds it again.
    swept: Mutex<Option<Hint>>,
    /// For each reason: the catalog is known to have no such hint.
    is_exhausted: [AtomicBool; 3],
    checks_due: AtomicUsize,
}

/// Whether a page is in many runs, or will be once its patches are merged.
pub(super) fn is_scattered(map: &PageMap) -> bool {
    let mut expected = None;
    let breaks = map.blocks().filter(|(_, stored)| {
        expected.replace(stored.address.plus(1)).is_some_and(|next| next != stored.address)
    });
    breaks.count() + 2 * (map.patched() & map.mapped()).count_ones() as usize >= SCATTERED_BREAKS
}

impl Engine {
    /// The reasons that a map gives. Only a write makes a page untidy, so migration cannot keep
    /// itself busy.
    pub(super) fn reasons(&self, map: &PageMap, was_written: bool) -> impl Iterator<Item = Reason> {
        let is_on = |device| map.blocks().any(|(_, stored)| stored.address.device() == device);
        [
            (was_written && is_worth_merging(map)).then_some(Reason::Patched),
            (was_written && is_scattered(map)).then_some(Reason::Scattered),
            self.store.fast_device.is_some_and(is_on).then_some(Reason::OnFastDevice),
        ]
        .into_iter()
        .flatten()
    }

    /// Call it once the catalog has the pages, so that a sweep either sees them or is repeated.
    pub(super) fn add_hints(&self, hints: impl IntoIterator<Item = Hint>) -> Result<()> {
        for hint in hints {
            let mut logged = self.hints.logged.lock();
            if logged.len() >= REMEMBERED_MAX {
                logged.clear();
            }
            if logged.insert(hint) {
                self.hints.swept.lock().take_if(|swept| *swept == hint);
                let mut transaction = Transaction::default();
                transaction.put(hint.key(), []);
                self.store.append(transaction)?;
                self.hints.is_exhausted[hint.reason as usize].store(false, SeqCst);
                if hint.reason == Reason::OnFastDevice {
                    self.hints.checks_due.fetch_add(CHECKS_PER_HINT, SeqCst);
                }
            }
        }
        Ok(())
    }

    pub(super) fn may_have_hints(&self, reason: Reason) -> bool {
        !self.hints.is_exhausted[reason as usize].load(SeqCst)
    }

    /// The hint that follows `previous`, or else the first. Its region is about to be swept.
    pub(super) fn begin_hint(&self, reason: Reason, previous: Option<Hint>) -> Option<Hint> {
        let is_exhausted = &self.hints.is_exhausted[reason as usize];
        if is_exhausted.swap(true, SeqCst) {
            return None;
        }
        let first_index = |reason: u64| reason << REASON_SHIFT;
        let all =
            Key::range(0, Kind::Hint, first_index(reason as u64)..first_index(reason as u64 + 1));
        let find = |start: Key| {
            let mut entries = self.store.catalog.scan(start..all.end.clone()).flatten();
            entries.find_map(|(key, _)| Hint::decode(reason, &key))
        };
        // Going round keeps a region that is hinted again and again from starving the others.
        let after = previous.map(|hint| Hint { page_group: hint.page_group + 1, ..hint }.key());
        let hint = after.and_then(find).or_else(|| find(all.start.clone()))?;
        is_exhausted.store(false, SeqCst);
        let mut logged = self.hints.logged.lock();
        logged.remove(&hint);
        *self.hints.swept.lock() = Some(hint);
        Some(hint)
    }

    /// Removes hints for the fast device whose pages are gone, since that device may never fill
    /// and be swept. It goes on after `previous`, and returns whether it checked any.
    pub(super) fn prune_hints(&self, previous: &mut Option<Hint>) -> Result<bool> {
        let due = &self.hints.checks_due;
        let count = due.load(SeqCst).min(CHECKS_PER_STEP);
        due.fetch_sub(count, SeqCst);
        for _ in 0..count {
            let Some(hint) = self.begin_hint(Reason::OnFastDevice, *previous) else { break };
            let has_pages =
                |inode| self.store.catalog.scan(page_keys(inode, hint.pages())).next().is_some();
            if !hint.inodes().any(has_pages) {
                self.end_hint(hint)?;
            }
            *previous = Some(hint);
        }
        Ok(count > 0)
    }

    /// Removes a hint whose region has been swept, unless it was added again meanwhile.
    pub(super) fn end_hint(&self, hint: Hint) -> Result<()> {
        let _logged = self.hints.logged.lock();
        let mut transaction = Transaction::default();
        if self.hints.swept.lock().take() == Some(hint) {
            transaction.delete(hint.key());
        }
        self.store.append(transaction)
    }
}
