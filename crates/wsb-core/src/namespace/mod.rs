//! The namespace: directories, links and attributes, by inode number.
//!
//! An operation locks the attributes of every inode that it changes, in the order of their numbers,
//! and appends one transaction before it unlocks them. So the log has the operations in an order in
//! which they could have happened, and a crash leaves a prefix of it.

mod acl;
mod attributes;
mod create;
mod directory;
mod locks;
mod pin;
mod remove;
mod xattr;

use std::sync::Arc;

pub(crate) use self::attributes::check_regular;
pub use self::attributes::{Metadata, SetAttributes, SetTime};
pub use self::create::NewNode;
pub(crate) use self::create::root_directory;
pub use self::directory::{DirEntry, ReadDir};
pub(crate) use self::directory::{Entry, FIRST_COOKIE, check_name, decode_listing};
pub use self::pin::Pin;
pub use self::remove::RenameMode;
pub use self::xattr::XattrMode;
use crate::data::{Engine, Inode};
use crate::error::Result;
use crate::sync::Mutex;

/// The number of an inode. Numbers are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct InodeId(pub u64);

impl InodeId {
    /// The root directory.
    pub const ROOT: Self = Self(1);
}

/// A volume's operations by inode number, as a FUSE or NFS server needs them.
///
/// Nothing here checks permissions. A number whose inode is gone gives `ESTALE`.
#[derive(Clone)]
pub struct Inodes {
    pub(crate) engine: Arc<Engine>,
    /// Held by renames between directories, so that no two of them can make a cycle.
    moving: Arc<Mutex<()>>,
}

impl Inodes {
    pub(crate) fn new(engine: Arc<Engine>) -> Self {
        Self { engine, moving: Arc::default() }
    }

    /// Makes an inode of any type durable, with its name.
    pub fn sync(&self, id: InodeId) -> Result<()> {
        self.engine.sync_file(&self.inode(id)?)
    }

    pub(crate) fn inode(&self, InodeId(id): InodeId) -> Result<Arc<Inode>> {
        self.engine.trim();
        self.engine.inode(id)
    }

    /// Checks that a change may be made, and that there is room for it if it `adds` anything.
    fn begin_change(&self, adds: bool) -> Result<()> {
        self.engine.store.check_writable()?;
        self.engine.make_room()?;
        if adds { self.engine.require_space(1) } else { Ok(()) }
    }
}
