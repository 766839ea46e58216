//! Locks the inodes of one operation, and logs their changes as one transaction.

use smallvec::SmallVec;

use crate::data::{Attributes, Engine, Inode, InodeRecord, Timestamp};
use crate::error::{Error, Result};
use crate::store::Transaction;
use crate::sync::MutexGuard;

pub(super) struct Change<'a> {
    locked: SmallVec<(&'a Inode, MutexGuard<'a, Attributes>), 4>,
    pub transaction: Transaction,
    pub now: Timestamp,
}

impl<'a> Change<'a> {
    /// Locks the inodes, each once. One that has been deleted gives `ESTALE`.
    pub fn lock(inodes: impl IntoIterator<Item = &'a Inode>) -> Result<Self> {
        let mut inodes: SmallVec<&Inode, 4> = inodes.into_iter().collect();
        inodes.sort_unstable_by_key(|inode| inode.id);
        inodes.dedup_by_key(|inode| inode.id);
        let locked: SmallVec<_, _> =
            inodes.into_iter().map(|inode| (inode, inode.attributes())).collect();
        if locked.iter().any(|(_, attributes): &(_, MutexGuard<'_, Attributes>)| attributes.deleted)
        {
            return Err(Error::code(libc::ESTALE));
        }
        Ok(Self { locked, transaction: Transaction::default(), now: Timestamp::now() })
    }

    pub fn attributes(&mut self, inode: &Inode) -> &mut Attributes {
        let found = self.locked.iter_mut().find(|(locked, _)| locked.id == inode.id);
        &mut found.expect("the operation locked this inode").1
    }

    pub fn record(&mut self, inode: &Inode) -> &mut InodeRecord {
        &mut self.attributes(inode).record
    }

    /// Logs the transaction with the record of every locked inode, each with a new change time.
    pub fn log(&mut self, engine: &Engine) -> Result<()> {
        for (inode, attributes) in &mut self.locked {
            attributes.record.changed = self.now;
            inode.put(attributes, &mut self.transaction);
        }
        engine.store.append(std::mem::take(&mut self.transaction))
    }
}
