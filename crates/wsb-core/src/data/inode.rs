//! An inode in memory: its attributes, its pages, and the locks that order work on it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use zerocopy::IntoBytes;

use super::page::{Footprint, Page, SharedPage};
use super::record::{FileType, InodeRecord, SET_GID, SET_UID, Timestamp};
use super::usage::Usage;
use crate::store::{Key, Kind, Transaction};
use crate::sxarray::SxArray;
use crate::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard, RwLock};
use crate::units::{PAGE_BYTES, page_start};

/// The inode, its `Arc` and allocator headers, its place in the table, and a list of changed pages.
const FOOTPRINT: Footprint = Footprint { heap_bytes: size_of::<Inode>() + 192, cached_frames: 0 };

thread_local! {
    /// Set while this thread makes a write that a server has already acknowledged.
    pub(super) static ACKNOWLEDGED_AT: Cell<Option<Timestamp>> = const { Cell::new(None) };
}

pub(crate) struct Inode {
    pub id: u64,
    pub file_type: FileType,
    attributes: Mutex<Attributes>,
    /// A regular file's size now. The record has the size whose data is in the log.
    pub(super) size: AtomicU64,
    /// The blocks that the file is paying for now.
    pub(super) held_blocks: AtomicI64,
    /// The time of a write that the attributes do not show yet, or 0. Writers take no lock for it.
    written_at: AtomicI64,
    /// The catalog has no page of the file from this block on.
    pub(super) stored_end: AtomicU64,
    /// The catalog holds every block before this one, so writing there needs no new space.
    pub(super) dense_end: AtomicU64,
    has_set_id: AtomicBool,
    has_capability: AtomicBool,
    pub(super) referenced: AtomicBool,
    pub(super) pages: SxArray<Mutex<Page>>,
    pub(super) changed: Mutex<Changed>,
    /// Held for a whole append or truncate, which makes the append atomic.
    pub(super) appending: Mutex<()>,
    /// Held by a commit or a truncate from start to end.
    pub(super) committing: Mutex<()>,
    /// Shared by those who extend the file, and exclusive for a truncate. Overwrites ignore it.
    pub(super) resizing: RwLock<()>,
    /// Held from taking snapshots of maps until they are in the log, which keeps them in order.
    pub(super) recording: Mutex<()>,
    usage: Arc<Usage>,
}

pub(crate) struct Attributes {
    pub record: InodeRecord,
    /// The record has times that the log lacks.
    pub unlogged: bool,
    /// The catalog may still have bytes past the size, which recovery would have to remove.
    pub(super) truncating: bool,
    /// The catalog has a cleanup mark for the inode.
    pub(super) marked: bool,
    /// Open files and pins.
    pub users: u32,
    pub deleted: bool,
}

/// What awaits the file's next commit.
#[derive(Default)]
pub(super) struct Changed {
    pub pages: BTreeSet<u64>,
    /// The inode is among the volume's dirty ones.
    pub listed: bool,
}

impl Inode {
    pub(super) fn new(
        id: u64,
        record: InodeRecord,
        file_type: FileType,
        usage: &Arc<Usage>,
    ) -> Self {
        usage.replace(Footprint::default(), FOOTPRINT);
        // An inode without links is marked from the moment that the catalog has it.
        let marked = record.links == 0;
        let inode = Self {
            id,
            file_type,
            attributes: Mutex::new(Attributes {
                record,
                unlogged: false,
                truncating: false,
                marked,
                users: 0,
                deleted: false,
            }),
            size: (if file_type == FileType::File { record.size } else { 0 }).into(),
            held_blocks: (record.held_blocks as i64).into(),
            written_at: 0.into(),
            stored_end: 0.into(),
            dense_end: 0.into(),
            has_set_id: false.into(),
            has_capability: false.into(),
            referenced: false.into(),
            pages: SxArray::new(),
            changed: Mutex::default(),
            appending: Mutex::new(()),
            committing: Mutex::new(()),
            resizing: RwLock::new(()),
            recording: Mutex::new(()),
            usage: Arc::clone(usage),
        };
        inode.note_privileges(&record);
        inode.note_extent(&record);
        inode
    }

    /// Locks the attributes and brings their times up to date.
    pub fn attributes(&self) -> MutexGuard<'_, Attributes> {
        let mut attributes = self.attributes.lock();
        if self.has_unnoted_write() {
            let time = Timestamp(self.written_at.swap(0, Relaxed));
            let record = &mut attributes.record;
            (record.modified, record.changed) = (time, time.max(record.changed));
            attributes.unlogged = true;
        }
        attributes
    }

    /// Adds the inode's record, and the cleanup mark that goes with it, to a transaction.
    pub fn put(&self, attributes: &mut Attributes, transaction: &mut Transaction) {
        transaction.put(Key::new(self.id, Kind::Inode, 0), attributes.record.as_bytes());
        attributes.unlogged = false;
        self.note_privileges(&attributes.record);
        let needs_mark = attributes.record.links == 0 || attributes.truncating;
        if std::mem::replace(&mut attributes.marked, needs_mark) != needs_mark {
            transaction.set(Key::new(0, Kind::Cleanup, self.id), needs_mark.then(Default::default));
        }
    }

    pub fn size(&self) -> u64 {
        self.size.load(SeqCst)
    }

    pub fn held_blocks(&self) -> u64 {
        self.held_blocks.load(Relaxed).max(0) as u64
    }

    pub fn has_set_id(&self) -> bool {
        self.has_set_id.load(Relaxed)
    }

    pub fn has_capability(&self) -> bool {
        self.has_capability.load(Relaxed)
    }

    /// How many of `len` bytes from `offset` on lie inside the file.
    pub(super) fn bytes_from(&self, offset: u64, len: usize) -> usize {
        self.size().saturating_sub(offset).min(len as u64) as usize
    }

    /// How much of a page lies inside the file.
    pub(super) fn bytes_in_page(&self, page: u64) -> usize {
        self.bytes_from(page_start(page), PAGE_BYTES)
    }

    /// Notes a change of content, touching the shared cache line once a clock tick.
    pub(super) fn note_write(&self) {
        let Timestamp(now) = ACKNOWLEDGED_AT.get().unwrap_or_else(Timestamp::now);
        if self.written_at.load(Relaxed) != now {
            self.written_at.store(now, Relaxed);
        }
    }

    pub(super) fn has_unnoted_write(&self) -> bool {
        self.written_at.load(Relaxed) != 0
    }

    /// Tells new pages what the catalog now has of the file.
    pub(super) fn note_extent(&self, record: &InodeRecord) {
        if self.file_type == FileType::File {
            self.stored_end.store(record.end, SeqCst);
            self.dense_end
                .store(if record.held_blocks == record.end { record.end } else { 0 }, SeqCst);
        }
    }

    pub(super) fn changed_pages(&self) -> Vec<u64> {
        self.changed.lock().pages.iter().copied().collect()
    }

    /// The pages in memory from an index on.
    pub(super) fn pages_from(&self, first: u64) -> impl Iterator<Item = SharedPage> {
        let after = |(index, _): &(u64, SharedPage)| self.pages.next(index + 1);
        std::iter::successors(self.pages.next(first), after).map(|(_, page)| page)
    }

    fn note_privileges(&self, record: &InodeRecord) {
        self.has_set_id.store(record.mode & (SET_UID | SET_GID) != 0, Relaxed);
        self.has_capability.store(record.flags & InodeRecord::HAS_CAPABILITY != 0, Relaxed);
    }
}

impl Drop for Inode {
    fn drop(&mut self) {
        self.pages_from(0).for_each(|page| self.usage.retire(&mut page.lock()));
        self.usage.replace(FOOTPRINT, Footprint::default());
    }
}
