//! The files that the kernel has open. All handles of an inode share one entry.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use dashmap::DashMap;
use fuser::{OpenAccMode, OpenFlags};
use wsb_core::{File, InodeId};

use super::unseen_writes::UnseenWrites;
use super::{Refusal, Result};
use crate::leases::Handles;

pub struct OpenFile {
    pub file: File,
    pub unseen_writes: UnseenWrites,
    /// Set while the kernel may hold stores to a mapping that the engine has not seen.
    pub may_be_mapped: AtomicBool,
    /// These three change only under the table's lock.
    handles: AtomicU32,
    cached_handles: AtomicU32,
    read_write_handles: AtomicU32,
}

#[derive(Default)]
pub struct OpenFiles(DashMap<InodeId, Arc<OpenFile>>);

/// Whether a handle allows a shared, writable mapping.
pub fn is_read_write(flags: OpenFlags) -> bool {
    flags.acc_mode() == OpenAccMode::O_RDWR
}

impl OpenFiles {
    /// Counts one more handle of `file`.
    pub fn add(&self, file: File, flags: OpenFlags, is_direct: bool) {
        let open = self.0.entry(file.id()).or_insert_with(|| {
            Arc::new(OpenFile {
                file,
                unseen_writes: UnseenWrites::default(),
                may_be_mapped: AtomicBool::new(false),
                handles: AtomicU32::new(0),
                cached_handles: AtomicU32::new(0),
                read_write_handles: AtomicU32::new(0),
            })
        });
        open.handles.fetch_add(1, Relaxed);
        open.cached_handles.fetch_add((!is_direct).into(), Relaxed);
        open.read_write_handles.fetch_add(is_read_write(flags).into(), Relaxed);
    }

    pub fn get(&self, id: InodeId) -> Result<Arc<OpenFile>> {
        self.0.get(&id).map(|open| Arc::clone(&open)).ok_or(Refusal(libc::EBADF))
    }

    pub fn handles(&self, id: InodeId) -> Handles {
        self.0.get(&id).map_or_else(Handles::default, |open| Handles {
            count: open.handles.load(Relaxed),
            use_page_cache: open.cached_handles.load(Relaxed) > 0
                || open.may_be_mapped.load(Relaxed),
        })
    }

    /// Counts one handle less, and closes the file with the last.
    pub fn remove(&self, id: InodeId, flags: OpenFlags, is_direct: bool) {
        self.0.remove_if(&id, |_, open| {
            if is_read_write(flags) && open.read_write_handles.fetch_sub(1, Relaxed) == 1 {
                open.may_be_mapped.store(false, Relaxed);
            }
            open.cached_handles.fetch_sub((!is_direct).into(), Relaxed);
            open.handles.fetch_sub(1, Relaxed) == 1
        });
    }

    pub fn clear(&self) {
        self.0.clear();
    }
}
