//! The table of inodes in memory, and the list of those that are dirty.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::inode::{Attributes, Changed, Inode};
use super::record::{FileType, InodeRecord};
use crate::error::{Error, Result};
use crate::store::{Key, Kind};
use crate::sync::Entry;

impl Engine {
    /// The inode with this number, or `ESTALE`.
    pub fn inode(&self, id: u64) -> Result<Arc<Inode>> {
        if let Some(inode) = self.resident_inode(id) {
            inode.referenced.store(true, Relaxed);
            return Ok(inode);
        }
        // The shard stays locked, or the inode could be loaded, changed and evicted during the read.
        let inode = match self.inodes.entry(id) {
            Entry::Occupied(entry) => return Ok(Arc::clone(entry.get())),
            Entry::Vacant(entry) => {
                let stored = self.store.catalog.get(&Key::new(id, Kind::Inode, 0))?;
                let (record, file_type) =
                    InodeRecord::decode(id, &stored.ok_or(Error::code(libc::ESTALE))?)?;
                Arc::clone(&entry.insert(Arc::new(Inode::new(id, record, file_type, &self.usage))))
            }
        };
        self.admit_inode(id);
        Ok(inode)
    }

    /// An inode that the caller is about to put in the catalog.
    pub fn new_inode(&self, record: InodeRecord, file_type: FileType) -> Arc<Inode> {
        let inode =
            Arc::new(Inode::new(self.store.new_inode_number(), record, file_type, &self.usage));
        inode.attributes().marked = false;
        self.inodes.insert(inode.id, Arc::clone(&inode));
        self.admit_inode(inode.id);
        inode
    }

    pub(super) fn resident_inode(&self, id: u64) -> Option<Arc<Inode>> {
        self.inodes.get(&id).map(|inode| Arc::clone(&inode))
    }

    /// Ensures that the inode will be committed. Call it after making the change.
    pub fn mark_dirty(&self, inode: &Arc<Inode>) {
        self.list_inode(inode, &mut inode.changed.lock());
    }

    pub(super) fn list_inode(&self, inode: &Arc<Inode>, changed: &mut Changed) {
        if !std::mem::replace(&mut changed.listed, true) {
            self.dirty.lock().insert(inode.id, Arc::clone(inode));
        }
    }

    /// Takes the inode off the dirty list if the log has everything of it.
    pub(super) fn unlist_if_clean(&self, inode: &Inode, attributes: &Attributes) {
        let mut changed = inode.changed.lock();
        let is_clean = changed.pages.is_empty()
            && !(attributes.unlogged || attributes.truncating || inode.has_unnoted_write())
            && (inode.file_type != FileType::File || inode.size() == attributes.record.size);
        if (is_clean || attributes.deleted) && std::mem::take(&mut *changed).listed {
            self.dirty.lock().remove(&inode.id);
        }
    }

    pub(super) fn dirty_inodes(&self) -> Vec<Arc<Inode>> {
        self.dirty.lock().values().cloned().collect()
    }
}
