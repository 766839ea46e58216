//! The scrub: reading everything that a volume in use has stored, at a limited rate.

use std::num::NonZeroU64;
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use super::Volume;
use super::verifier::{CheckReport, Verifier};
use crate::data::{Engine, FileType, InodeRecord, PAGES_MAX, StoredPages};
use crate::error::{Error, Result};
use crate::namespace::{InodeId, decode_listing};
use crate::store::{Key, Kind};

/// The longest sleep between two calls of the progress callback.
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// How far a scrub that has fallen behind its rate may catch up.
const LAG_MAX: Duration = Duration::from_millis(50);

impl Volume {
    /// Syncs, then reads every data block and catalog node from the devices, past all caches, and
    /// verifies its checksum. Other threads may go on using the volume; what they write meanwhile
    /// may be left out. Unlike [`Volume::check`], it does not compare counts, links or free space.
    ///
    /// `progress` is told the bytes of file data that have been verified, and their total. If it
    /// breaks, or the volume is closed, the scrub fails with `ECANCELED`.
    pub fn scrub(
        &self,
        bytes_per_second: Option<NonZeroU64>,
        progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<CheckReport> {
        let engine = self.engine();
        let verifier = Verifier::new(&engine.store);
        let mut scrub = Scrub { engine, verifier, bytes_per_second, due: Instant::now(), progress };
        // A volume that has failed is still worth reading.
        scrub.verifier.note(None, self.sync());
        let lost_keys = scrub.verify_nodes()?;
        scrub.verify_files(&lost_keys)?;
        Ok(scrub.verifier.finish(&self.inodes))
    }
}

struct Scrub<'a> {
    engine: &'a Engine,
    verifier: Verifier<'a>,
    bytes_per_second: Option<NonZeroU64>,
    /// When the rate allows the next read.
    due: Instant,
    progress: &'a mut dyn FnMut(u64, u64) -> ControlFlow<()>,
}

impl Scrub<'_> {
    /// Returns the keys under damaged nodes, in order.
    fn verify_nodes(&mut self) -> Result<Vec<Range<Key>>> {
        let mut lost_keys = Vec::new();
        for (keys, bytes, outcome) in self.engine.store.audit_nodes() {
            lost_keys.extend(outcome.is_err().then_some(keys));
            self.verifier.note(None, outcome);
            self.pace(bytes)?;
        }
        Ok(lost_keys)
    }

    fn verify_files(&mut self, lost_keys: &[Range<Key>]) -> Result<()> {
        let lost = |id: u64| {
            let first = lost_keys.partition_point(|keys| keys.end <= Key::new(id, Kind::Inode, 0));
            lost_keys.get(first).is_some_and(|keys| keys.start.inode <= id).then_some(id)
        };
        self.verifier.damaged.extend(lost(InodeId::ROOT.0));
        for stored in self.engine.store.catalog.scan(Key::everything()) {
            let (key, value) = match stored {
                Ok(stored) => stored,
                // The nodes have been reported.
                Err(_) if !lost_keys.is_empty() => continue,
                Err(error) => {
                    self.verifier.note(None, Err(error));
                    continue;
                }
            };
            match key.kind() {
                Some(Kind::Listing) if !lost_keys.is_empty() => {
                    let listed = decode_listing(&key, &value).ok();
                    self.verifier.damaged.extend(listed.and_then(|entry| lost(entry.id.0)));
                }
                Some(Kind::Inode) => match InodeRecord::decode(key.inode, &value) {
                    Ok((_, file_type)) => self.verify_inode(key.inode, file_type)?,
                    Err(error) => self.verifier.note(Some(key.inode), Err(error)),
                },
                _ => {}
            }
        }
        let bytes = self.verifier.verify_queued();
        self.pace(bytes)
    }

    fn verify_inode(&mut self, id: u64, file_type: FileType) -> Result<()> {
        self.verifier.count_inode(file_type == FileType::Directory);
        if file_type != FileType::File {
            return Ok(());
        }
        for page in StoredPages::new(&self.engine.store.catalog, id, 0..PAGES_MAX) {
            match page.map(|(index, map)| self.verifier.add_page(id, index, &map)) {
                Ok(Some(bytes)) => self.pace(bytes)?,
                outcome => self.verifier.note(Some(id), outcome.map(drop)),
            }
        }
        self.pace(0)
    }

    /// Reports progress until the rate has paid for `read_bytes`.
    fn pace(&mut self, read_bytes: u64) -> Result<()> {
        if let Some(rate) = self.bytes_per_second {
            self.due += Duration::from_secs_f64(read_bytes as f64 / rate.get() as f64);
            self.due += self.due.elapsed().saturating_sub(LAG_MAX);
        }
        loop {
            let (done_bytes, total_bytes) = self.verifier.progress();
            if (self.progress)(done_bytes, total_bytes).is_break() || self.engine.is_stopping() {
                return Err(Error::new(libc::ECANCELED, "the scrub was stopped before its end"));
            }
            match self.due.checked_duration_since(Instant::now()) {
                Some(left) => std::thread::sleep(left.min(PAUSE_MAX)),
                None => return Ok(()),
            }
        }
    }
}
