//! What the offline check and the scrub share: verifying data blocks, and reporting damage.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::data::{PageMap, StoredBlock};
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::namespace::Inodes;
use crate::store::Store;
use crate::units::BLOCK_BYTES;

/// Data blocks are read this many at a time.
const BATCH_BLOCKS: usize = 1024;
const PROBLEMS_MAX: usize = 1000;

/// What [`Volume::check`](crate::Volume::check) or [`Volume::scrub`](crate::Volume::scrub) found.
#[derive(Clone, Debug, Default)]
pub struct CheckReport {
    /// Inodes other than directories.
    pub files: u64,
    /// Directories, the root included.
    pub directories: u64,
    /// The space that files hold.
    pub data_bytes: u64,
    /// What is wrong, up to a thousand findings.
    pub problems: Vec<String>,
    /// The files and directories that the problems affect, where that is known.
    pub damaged_files: Vec<PathBuf>,
}

impl CheckReport {
    /// Whether nothing is wrong.
    pub fn is_clean(&self) -> bool {
        self.problems.is_empty()
    }
}

/// A block of a file, as the catalog had it.
#[derive(Clone, Copy)]
struct FileBlock {
    inode: u64,
    page: u64,
    block: usize,
    stored: StoredBlock,
}

pub(super) struct Verifier<'a> {
    store: &'a Store,
    /// The counts so far.
    pub report: CheckReport,
    /// The inodes that the findings affect.
    pub damaged: BTreeSet<u64>,
    findings: Vec<(Option<u64>, Error)>,
    unverified: Vec<FileBlock>,
    buffer: BlockBuffer,
}

impl<'a> Verifier<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self {
            store,
            report: CheckReport::default(),
            damaged: BTreeSet::new(),
            findings: Vec::new(),
            unverified: Vec::new(),
            buffer: BlockBuffer::default(),
        }
    }

    /// Keeps a failure as a finding, about an inode if one is given.
    pub fn note(&mut self, id: Option<u64>, outcome: Result<()>) {
        let Err(problem) = outcome else { return };
        self.damaged.extend(id);
        if self.findings.len() < PROBLEMS_MAX {
            self.findings.push((id, problem));
        }
    }

    pub fn count_inode(&mut self, is_directory: bool) {
        *(if is_directory { &mut self.report.directories } else { &mut self.report.files }) += 1;
    }

    /// Counts a page and queues its blocks. Returns the bytes read, if that completed a batch.
    pub fn add_page(&mut self, inode: u64, page: u64, map: &PageMap) -> Option<u64> {
        self.report.data_bytes += u64::from(map.held().count_ones()) * BLOCK_BYTES as u64;
        let blocks = map.blocks().map(|(block, stored)| FileBlock { inode, page, block, stored });
        self.unverified.extend(blocks);
        (self.unverified.len() >= BATCH_BLOCKS).then(|| self.verify_queued())
    }

    /// Reads the queued blocks, notes those that are damaged, and returns the bytes read.
    pub fn verify_queued(&mut self) -> u64 {
        let mut blocks = std::mem::take(&mut self.unverified);
        let bytes = (blocks.len() * BLOCK_BYTES) as u64;
        self.keep_suspects(&mut blocks);
        blocks.into_iter().for_each(|block| self.confirm_damage(block));
        bytes
    }

    /// On a volume in use, a block may have been superseded and reused since its map was read.
    /// Checkpoints wait for one block only, as a failing device can take seconds over each.
    fn confirm_damage(&mut self, FileBlock { inode, page, block, stored }: FileBlock) {
        let (store, bytes) = (self.store, &mut self.buffer[..BLOCK_BYTES]);
        let is_damaged = store.between_checkpoints(|| {
            let map = PageMap::load(&store.catalog, inode, page);
            if map.is_ok_and(|map| map.block(block) != Some(stored)) {
                return Ok(false);
            }
            store.devices.read([(stored.address, &mut *bytes)]).map(|()| !stored.matches(bytes))
        });
        if !matches!(is_damaged, Ok(false)) {
            self.note(Some(inode), Err(stored.damage(&store.devices, page, block)));
        }
        self.note(None, is_damaged.map(drop));
    }

    /// The bytes of file data that are done, and their total.
    pub fn progress(&self) -> (u64, u64) {
        let held_blocks = self.store.tally().held_blocks as u64;
        let total_bytes = held_blocks.saturating_mul(BLOCK_BYTES as u64);
        (self.report.data_bytes.min(total_bytes), total_bytes)
    }

    /// Completes the report, with a path for each inode.
    pub fn finish(self, inodes: &Inodes) -> CheckReport {
        let paths = inodes.describe_all(&self.damaged);
        let name = |(id, problem): (Option<u64>, Error)| match id {
            Some(id) => problem.about(paths[&id].display()).to_string(),
            None => problem.to_string(),
        };
        let problems = self.findings.into_iter().map(name).collect();
        CheckReport { problems, damaged_files: paths.into_values().collect(), ..self.report }
    }

    /// Reads the blocks, and removes from the list those that have their checksum.
    fn keep_suspects(&mut self, blocks: &mut Vec<FileBlock>) {
        self.buffer.set_len(blocks.len() * BLOCK_BYTES);
        let addresses = blocks.iter().map(|block| block.stored.address);
        // What a failed read left in the buffer proves nothing.
        if self.store.devices.read(addresses.zip(self.buffer.chunks_mut(BLOCK_BYTES))).is_ok() {
            let mut read = self.buffer.chunks(BLOCK_BYTES);
            blocks.retain(|block| !read.next().is_some_and(|bytes| block.stored.matches(bytes)));
        }
    }
}
