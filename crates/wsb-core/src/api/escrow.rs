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

impl File {
    /// Writes all of `bytes` without `ENOSPC`, drawing on an [`Escrow`] of the caller's if nothing
    /// else is left. Returns false from then on: the caller may only finish the writes that its
    /// escrow covers, and must drop it.
    ///
    /// `time_ns` is `CLOCK_REALTIME_COARSE` when the write was acknowledged. It becomes the
    /// modification time, unless it is in the future or over a second old.
    pub fn write_escrowed(&self, bytes: &[u8], offset: u64, time_ns: i64) -> Result<bool> {
        let Timestamp(now_ns) = Timestamp::now();
        let time = Timestamp(time_ns.clamp(now_ns.saturating_sub(1_000_000_000), now_ns));
        Engine::as_acknowledged(time, || self.write_all_at(bytes, offset))?;
        Ok(self.pin.inodes.engine.store.available.has(0))
    }
}
