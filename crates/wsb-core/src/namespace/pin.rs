//! Keeps an inode alive after its last name is gone.

use std::fmt;
use std::sync::Arc;

use super::{InodeId, Inodes};
use crate::data::{Attributes, Inode};
use crate::error::{Error, Result};

/// A claim on an inode. Dropping the last one deletes the inode if it has no name.
pub struct Pin {
    pub(crate) inodes: Inodes,
    pub(crate) inode: Arc<Inode>,
}

impl Pin {
    /// The pinned inode.
    pub fn id(&self) -> InodeId {
        InodeId(self.inode.id)
    }
}

impl Inodes {
    /// Keeps an inode alive even if it loses its names.
    pub fn pin(&self, id: InodeId) -> Result<Pin> {
        let inode = self.inode(id)?;
        let mut attributes = inode.attributes();
        if attributes.deleted {
            Err(Error::code(libc::ESTALE))
        } else {
            Ok(self.pin_locked(&inode, &mut attributes))
        }
    }

    /// The pin must outlive the lock, since dropping it takes that lock.
    pub(super) fn pin_locked(&self, inode: &Arc<Inode>, attributes: &mut Attributes) -> Pin {
        attributes.users += 1;
        Pin { inodes: self.clone(), inode: Arc::clone(inode) }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let engine = &self.inodes.engine;
        let mut attributes = self.inode.attributes();
        attributes.users -= 1;
        // Otherwise the inode stays an orphan, and the next mount deletes it.
        if attributes.users == 0
            && attributes.record.links == 0
            && engine.store.check_writable().is_ok()
        {
            attributes.deleted = true;
            drop(attributes);
            if let Err(error) = engine.delete(&self.inode) {
                tracing::error!("cannot delete inode {}: {error}", self.inode.id);
            }
        }
    }
}

impl fmt::Debug for Pin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Pin").field(&self.inode.id).finish()
    }
}
