//! Writes whose checksums and submission another thread may take over.

use std::sync::Arc;

use super::File;
use crate::data::{Engine, Inode};
use crate::error::Result;

/// Pages that a write has filled. They are readable and `fsync` covers them, whatever becomes of
/// this. If it is dropped, they wait for the background like any other scrap page.
pub struct FullPages {
    engine: Arc<Engine>,
    inode: Arc<Inode>,
    pages: Vec<u64>,
}

impl FullPages {
    /// Checksums the pages and starts writing them. Waits only if the devices are behind.
    pub fn submit(self) -> Result<()> {
        self.engine.store.check_writable()?;
        self.engine.submit_full(&self.inode, &self.pages)
    }
}

impl File {
    /// Like [`File::write_at`], but gives the pages that it fills to `hand_over`.
    pub fn write_handing_over(
        &self,
        bytes: &[u8],
        offset: u64,
        mut hand_over: impl FnMut(FullPages) -> Result<()>,
    ) -> Result<usize> {
        self.change(|engine, inode| {
            engine.write_handing_over(inode, bytes, offset, |pages| {
                let (engine, inode) = (Arc::clone(&self.pin.inodes.engine), Arc::clone(inode));
                hand_over(FullPages { engine, inode, pages: pages.into() })
            })
        })
    }
}
