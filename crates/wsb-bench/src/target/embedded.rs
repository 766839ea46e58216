//! The engine, called in this process, whole or with one technique changed.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use wsb_core::{File, OpenOptions, Options, Stats, Volume};

use super::{Overlapped, Target, TargetFile};
use crate::plan::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ablation {
    /// Another direct threshold; `u64::MAX` turns the direct path off.
    DirectThreshold(u64),
    WholePageFill,
    NoPacking,
    NoWriterFlush,
}

pub struct Embedded(pub Volume);

impl Embedded {
    pub fn open(device: &Path, memory_bytes: u64, ablation: Option<Ablation>) -> io::Result<Self> {
        let mut options = Options { memory_bytes: Some(memory_bytes), ..Options::default() };
        match ablation {
            Some(Ablation::DirectThreshold(bytes)) => options.tuning.direct_threshold_bytes = bytes,
            Some(Ablation::WholePageFill) => options.tuning.fill_whole_pages = true,
            Some(Ablation::NoPacking) => options.tuning.pack_blocks = false,
            Some(Ablation::NoWriterFlush) => options.tuning.writers_flush = false,
            None => {}
        }
        Ok(Self(Volume::open(&[device], &options)?))
    }
}

impl Target for Embedded {
    type File = File;

    fn open(&self, path: &Path, mode: Mode) -> io::Result<File> {
        Ok(OpenOptions::new()
            .read(matches!(mode, Mode::Read | Mode::ReadWrite))
            .write(mode != Mode::Read)
            .create_new(mode == Mode::Create)
            .open(&self.0, path)?)
    }

    fn stat(&self, path: &Path) -> io::Result<Option<u64>> {
        Ok(Some(self.0.metadata(path)?.len))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        Ok(self.0.remove_file(path)?)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        Ok(self.0.create_dir(path)?)
    }

    fn sync(&self) -> io::Result<()> {
        Ok(self.0.sync()?)
    }

    fn wait_idle(&self) -> io::Result<()> {
        Ok(self.0.wait_idle()?)
    }

    fn stats(&self) -> Option<Stats> {
        Some(self.0.stats())
    }

    fn close(&self) -> io::Result<()> {
        Ok(self.0.close()?)
    }
}

impl TargetFile for File {
    fn write(&mut self, bytes: &'static [u8], offset: u64) -> io::Result<()> {
        Ok(self.write_all_at(bytes, offset)?)
    }

    fn read(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        Ok(self.read_exact_at(bytes, offset)?)
    }

    fn read_overlapped(&mut self, reads: Overlapped<'_>) -> io::Result<()> {
        super::direct::block_on(reads.run(async |buffer, offset, len| {
            (self.read_at_async(&mut buffer.0[..len], offset).await.map_err(Into::into), buffer)
        }))
    }

    fn fsync(&mut self) -> io::Result<()> {
        Ok(self.sync_all()?)
    }
}
