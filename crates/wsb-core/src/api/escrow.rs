//! Space and memory set aside for writes that a server has acknowledged but not yet made.

use std::sync::Arc;

use super::File;
use crate::data::{Engine, Timestamp};
use crate::error::Result;
use crate::namespace::Inodes;
use crate::units::BLOCK_BYTES;

/// A part of the volume's space or of its memory limit, which comes back when this is dropped.
pub struct Escrow {
    engine: Arc<Engine>,
    blocks: u64,
    memory_bytes: usize,
}

impl Inodes {
    /// Keeps space from all writes but [`File::write_escrowed`], if the volume has `margin` times
    /// as much.
    pub fn set_space_aside(&self, bytes: u64, margin: u64) -> Option<Escrow> {
        let (store, blocks) = (&self.engine.store, bytes.div_ceil(BLOCK_BYTES as u64));
        store.check_writable().ok()?;
        let is_taken =
            store.available.has(blocks.saturating_mul(margin)) && store.available.try_take(blocks);
        is_taken.then(|| Escrow { engine: Arc::clone(&self.engine), blocks, memory_bytes: 0 })
    }

    /// Counts a buffer of the caller's against the memory limit, in the eighth that inodes and
    /// page headers have. All such buffers together should stay under a sixteenth.
    pub fn set_memory_aside(&self, memory_bytes: usize) -> Escrow {
        self.engine.count_foreign_memory(0, memory_bytes);
        Escrow { engine: Arc::clone(&self.engine), blocks: 0, memory_bytes }
    }
}

impl Drop for Escrow {
    fn drop(&mut self) {
        self.engine.store.available.adjust(self.blocks as i64);
        self.engine.count_foreign_memory(self.memory_bytes, 0);
    }
}

/// A full page waits for this many, so that they share a request.
const PAGES_PER_REQUEST: usize = 4;

impl File {
    /// Lets `work` make writes that a server has already acknowledged.
    ///
    /// Its argument takes bytes, an offset, and `CLOCK_REALTIME_COARSE` in nanoseconds at the
    /// acknowledgement, which becomes the modification time but is held within the last second.
    /// It writes all without `ENOSPC`, drawing on an [`Escrow`] of the caller's if nothing else is
    /// left. From then on it returns false: the caller may only finish the writes that its escrow
    /// covers, and must drop it.
    pub fn write_escrowed(
        &self,
        work: impl FnOnce(&mut dyn FnMut(&[u8], u64, i64) -> Result<bool>),
    ) -> Result<()> {
        let (engine, inode) = (&self.pin.inodes.engine, &self.pin.inode);
        let mut full_pages = Vec::new();
        let mut collect = |pages: &[u64]| {
            full_pages.retain(|page| !pages.contains(page));
            full_pages.extend(pages);
            if full_pages.len() < PAGES_PER_REQUEST {
                return Ok(());
            }
            engine.submit_full(inode, &std::mem::take(&mut full_pages))
        };
        work(&mut |mut bytes, mut offset, time_ns| {
            let Timestamp(now_ns) = Timestamp::now();
            let time = Timestamp(time_ns.clamp(now_ns.saturating_sub(1_000_000_000), now_ns));
            while !bytes.is_empty() {
                let written = self.change(|engine, inode| {
                    let write = || engine.write_handing_over(inode, bytes, offset, &mut collect);
                    Engine::as_acknowledged(time, write)
                })?;
                (bytes, offset) = (&bytes[written..], offset + written as u64);
            }
            Ok(engine.store.available.has(0))
        });
        if full_pages.is_empty() { Ok(()) } else { engine.submit_full(inode, &full_pages) }
    }
}
