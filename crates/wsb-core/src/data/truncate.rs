//! Changing a file's size, and deleting inodes.
//!
//! A shrink is logged at once, with a cleanup mark that makes recovery repeat it. The mark stays
//! until the next commit has logged the zeroed end of the last page.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::Engine;
use super::inode::Inode;
use super::page::Life;
use super::page_map::{PAGES_MAX, StoredPages};
use super::record::{FileType, InodeRecord};
use super::write::checked_end;
use crate::error::{Error, Result};
use crate::store::{Key, Kind, Tally, Transaction};
use crate::sync::MutexGuard;
use crate::units::{PAGE_BLOCKS, PAGE_BYTES};

impl Engine {
    pub fn set_len(&self, inode: &Arc<Inode>, size: u64) -> Result<()> {
        self.store.check_writable()?;
        checked_end(size, 0)?;
        self.make_room()?;
        // Or an append that had read the old size would leave a gap.
        let _appending = inode.appending.lock();
        let (_committing, _resizing) = (inode.committing.lock(), inode.resizing.write());
        inode.note_write();
        if size > inode.size() {
            inode.size.store(size, SeqCst);
        } else {
            self.shrink(inode, size)?;
        }
        self.mark_dirty(inode);
        Ok(())
    }

    /// Removes an inode that has no name and no user, and that the caller has marked as deleted.
    pub fn delete(&self, inode: &Arc<Inode>) -> Result<()> {
        let _committing = inode.committing.lock();
        if inode.attributes().record.flags & InodeRecord::HAS_XATTRS != 0 {
            let mut transaction = Transaction::default();
            for entry in self.store.catalog.scan(Key::all_of(inode.id, Kind::Xattr)) {
                transaction.delete(entry?.0);
                if transaction.bytes() >= self.store.transaction_bytes_max() {
                    self.store.append(std::mem::take(&mut transaction))?;
                }
            }
            self.store.append(transaction)?;
        }
        // If the file's maps are damaged it stays an orphan, and the volume stays usable.
        let recording = inode.recording.lock();
        let outcome = self.drop_pages(inode, 0);
        drop(recording);
        self.unlist_if_clean(inode, &inode.attributes());
        self.inodes.remove(&inode.id);
        outcome
    }

    /// Finishes the deletes and truncates that a crash interrupted.
    pub(super) fn clean_up(&self) -> Result<()> {
        for mark in self.store.catalog.scan(Key::all_of(0, Kind::Cleanup)) {
            let id = mark?.0.index();
            let inode = self.inode(id).map_err(|error| match error.errno() {
                libc::ESTALE => {
                    Error::damage(format!("inode {id} is marked for cleanup but does not exist"))
                }
                _ => error,
            })?;
            let mut attributes = inode.attributes();
            let is_orphan = attributes.record.links == 0;
            (attributes.marked, attributes.truncating, attributes.deleted) =
                (true, true, is_orphan);
            drop(attributes);
            if is_orphan {
                if let Err(error) = self.delete(&inode) {
                    self.store.check_healthy()?;
                    tracing::error!("cannot delete inode {}: {error}", inode.id);
                }
            } else {
                self.shrink(&inode, inode.size())?;
                self.mark_dirty(&inode);
                self.commit(&inode)?;
            }
            self.trim();
        }
        Ok(())
    }

    fn shrink(&self, inode: &Arc<Inode>, size: u64) -> Result<()> {
        let _recording = inode.recording.lock();
        // Memory and the catalog disagree until the end, so there is no way back from an error.
        self.store.vital(self.drop_pages(inode, size))
    }

    /// Drops all that the file has from `size` on, and then the inode too if it is deleted.
    fn drop_pages(&self, inode: &Arc<Inode>, size: u64) -> Result<()> {
        let (first_dropped, kept_bytes) =
            (size.div_ceil(PAGE_BYTES as u64), size as usize % PAGE_BYTES);
        let end_block = first_dropped * PAGE_BLOCKS as u64;
        inode.size.store(size, SeqCst);
        inode.dense_end.store(0, SeqCst);
        let has_stored_pages = inode.stored_end.fetch_min(end_block, SeqCst) > end_block;
        self.drop_resident_pages(inode, first_dropped)?;
        if kept_bytes > 0 {
            self.cut_page(inode, first_dropped - 1, kept_bytes..PAGE_BYTES, false)?;
        }
        let (mut transaction, mut blocks) = (Transaction::default(), 0);
        let stored = has_stored_pages
            .then(|| StoredPages::new(&self.store.catalog, inode.id, first_dropped..PAGES_MAX));
        for page in stored.into_iter().flatten() {
            let (index, map) = page?;
            map.erase(inode.id, index, &mut transaction);
            blocks += u64::from(map.held().count_ones());
            if transaction.bytes() >= self.store.transaction_bytes_max() {
                self.log_shrink(
                    inode,
                    std::mem::take(&mut transaction),
                    std::mem::take(&mut blocks),
                    None,
                )?;
            }
        }
        self.log_shrink(inode, transaction, blocks, Some(end_block))
    }

    /// Logs the removal of pages that held `blocks`. The last step has the file's new `end_block`.
    fn log_shrink(
        &self,
        inode: &Inode,
        mut transaction: Transaction,
        blocks: u64,
        end_block: Option<u64>,
    ) -> Result<()> {
        let mut attributes = inode.attributes();
        if inode.file_type == FileType::File {
            // The zeros at the end of a cut page are only a scrap so far.
            let cuts_page = !inode.size().is_multiple_of(PAGE_BYTES as u64);
            attributes.truncating |= cuts_page || inode.size() < attributes.record.size;
            let record = &mut attributes.record;
            record.size = record.size.min(inode.size());
            record.held_blocks = record.held_blocks.saturating_sub(blocks);
            record.end = record.end.min(end_block.unwrap_or(u64::MAX));
        }
        let is_gone = attributes.deleted && end_block.is_some();
        transaction.tally(Tally { held_blocks: -(blocks as i64), inodes: -i64::from(is_gone) });
        if is_gone {
            if inode.file_type == FileType::Symlink {
                transaction.delete(Key::new(inode.id, Kind::Target, 0));
            }
            transaction.delete(Key::new(inode.id, Kind::Inode, 0));
            transaction.delete(Key::new(0, Kind::Cleanup, inode.id));
        } else {
            inode.put(&mut attributes, &mut transaction);
        }
        self.store.append(transaction)?;
        self.refund(inode, blocks as i64);
        if end_block.is_some() {
            inode.note_extent(&attributes.record);
        }
        Ok(())
    }

    fn drop_resident_pages(&self, inode: &Inode, first: u64) -> Result<()> {
        for shared in inode.pages_from(first) {
            let mut page = shared.lock();
            while page.flushing.is_some() {
                let index = page.index;
                MutexGuard::unlocked(&mut page, || self.wait_for_flush(inode, index))?;
            }
            if page.life != Life::Live {
                continue;
            }
            // What the catalog has of the page is released from there.
            let stored_held = page.stored_held;
            self.correct_held(inode, &mut page, stored_held, stored_held);
            let map = page.map.take();
            self.retire(inode, &mut page);
            drop(page);
            if let Some(map) = map {
                self.store.available.adjust(map.unrecorded.charged_blocks as i64);
                self.store.free_blocks(map.fresh_blocks())?;
            }
        }
        inode.pages.prune();
        Ok(())
    }
}
