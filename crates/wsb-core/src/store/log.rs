//! The log: a ring of commits, each a checksummed run of whole blocks.
//!
//! A commit is written only after the one before it is durable. So any later commit proves that an
//! unreadable one was damaged, and without one it is a torn tail.

use std::collections::VecDeque;
use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::superblock::Superblock;
use super::transaction::Transaction;
use crate::device::Devices;
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::units::{BLOCK_BYTES, BlockAddress, PAGE_BLOCKS, checksum};

const MAGIC: [u8; 4] = *b"WSBL";
const HEADER_BYTES: usize = size_of::<Header>();
const BODY_BYTES_MAX: u32 = 4 << 20;
const READ_WINDOW_BLOCKS: u64 = 256;

const _: () = assert!(HEADER_BYTES == 32);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    body_bytes: u32,
    nonce: u64,
    sequence: u64,
    body_checksum: u32,
    /// Of the fields above.
    checksum: u32,
}

impl Header {
    fn expected_checksum(&self) -> u32 {
        checksum(&self.as_bytes()[..HEADER_BYTES - 4])
    }
}

/// Where a commit starts. Neither number ever wraps.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct LogPosition {
    pub block: u64,
    pub sequence: u64,
}

impl LogPosition {
    fn after(self, commit_bytes: usize) -> Self {
        let blocks = commit_bytes.div_ceil(BLOCK_BYTES) as u64;
        Self { block: self.block + blocks, sequence: self.sequence + 1 }
    }
}

/// The ring's place on its device.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    first: BlockAddress,
    pub blocks: u64,
}

impl Ring {
    pub fn of(superblock: &Superblock) -> Self {
        let first = BlockAddress::new(superblock.log_device as usize, PAGE_BLOCKS as u64);
        Self { first, blocks: superblock.log_slots * PAGE_BLOCKS as u64 }
    }

    pub fn address(self, block: u64) -> BlockAddress {
        self.first.plus((block % self.blocks) as usize)
    }
}

/// A commit that has its place in the ring and takes no more transactions.
pub(super) struct Commit {
    pub position: LogPosition,
    pub buffer: BlockBuffer,
}

impl Commit {
    pub fn write(&mut self, devices: &Devices, ring: Ring, nonce: u64) -> Result<()> {
        let body = &self.buffer[HEADER_BYTES..];
        let mut header = Header {
            magic: MAGIC,
            body_bytes: body.len() as u32,
            nonce,
            sequence: self.position.sequence,
            body_checksum: checksum(body),
            checksum: 0,
        };
        header.checksum = header.expected_checksum();
        self.buffer[..HEADER_BYTES].copy_from_slice(header.as_bytes());
        self.buffer.pad();
        let addresses = (self.position.block..).map(|block| ring.address(block));
        devices.write_durably(addresses.zip(self.buffer.chunks(BLOCK_BYTES)))
    }
}

/// The end of the log that is still in memory.
#[derive(Default)]
pub(super) struct Tail {
    /// The first block that the last checkpoint does not cover.
    pub start_block: u64,
    /// The place of the open commit.
    pub head: LogPosition,
    open: BlockBuffer,
    pub sealed: VecDeque<Commit>,
    /// The buffer of a commit that has been written, for reuse.
    pub spare: Vec<BlockBuffer>,
}

impl Tail {
    pub fn at(head: LogPosition) -> Self {
        Self { start_block: head.block, head, ..Self::default() }
    }

    /// The blocks of the ring that would be in use after adding `bytes`.
    pub fn used_blocks_with(&self, bytes: usize) -> u64 {
        self.head.after(self.open.len().max(HEADER_BYTES) + bytes).block - self.start_block
    }

    /// The first sequence number that no transaction so far has.
    pub fn end_sequence(&self) -> u64 {
        self.head.sequence + u64::from(!self.open.is_empty())
    }

    pub fn add(&mut self, transaction: &Transaction, commit_bytes_max: usize) {
        self.open.set_len(self.open.len().max(HEADER_BYTES));
        transaction.encode(&mut self.open);
        if self.open.len() >= commit_bytes_max {
            self.seal();
        }
    }

    pub fn seal(&mut self) {
        if !self.open.is_empty() {
            let mut next = self.spare.pop().unwrap_or_default();
            next.set_len(0);
            let (position, buffer) = (self.head, std::mem::replace(&mut self.open, next));
            self.head = position.after(buffer.len());
            self.sealed.push_back(Commit { position, buffer });
        }
    }
}

/// Reads the commits that follow a checkpoint.
pub(super) struct LogReader<'a> {
    devices: &'a Devices,
    ring: Ring,
    nonce: u64,
    /// The place of the next commit.
    pub position: LogPosition,
    /// One lap after the checkpoint.
    end_block: u64,
    window: BlockBuffer,
    window_blocks: Range<u64>,
}

impl<'a> LogReader<'a> {
    pub fn new(devices: &'a Devices, superblock: &Superblock) -> Self {
        let (ring, position) = (Ring::of(superblock), superblock.log_start);
        let end_block = position.block + ring.blocks;
        let window = BlockBuffer::default();
        Self {
            devices,
            ring,
            nonce: superblock.log_nonce,
            position,
            end_block,
            window,
            window_blocks: 0..0,
        }
    }

    /// The next commit, or `None` if it is not intact.
    pub fn next_commit(&mut self) -> Result<Option<Transaction>> {
        let header = self.header_at(self.position.block)?;
        let Some(header) = header.filter(|header| header.sequence == self.position.sequence) else {
            return Ok(None);
        };
        let commit_bytes = HEADER_BYTES + header.body_bytes as usize;
        let next = self.position.after(commit_bytes);
        if header.body_bytes > BODY_BYTES_MAX || next.block > self.end_block {
            return Err(self.damage("is too long"));
        }
        let body = &self.read(self.position.block..next.block)?[HEADER_BYTES..commit_bytes];
        if checksum(body) != header.body_checksum {
            return Ok(None);
        }
        let transaction = Transaction::decode(body).ok_or_else(|| self.damage("is malformed"))?;
        self.position = next;
        Ok(Some(transaction))
    }

    /// Fails if the rest of the ring holds a commit later than the one that could not be read.
    pub fn confirm_end(&mut self) -> Result<()> {
        for block in self.position.block..self.end_block {
            if self.header_at(block)?.is_some_and(|header| header.sequence > self.position.sequence)
            {
                return Err(self.damage("is damaged, and later commits depend on it"));
            }
        }
        Ok(())
    }

    pub fn damage(&self, fault: &str) -> Error {
        let place = self.devices.describe(self.ring.address(self.position.block));
        Error::damage(format!("{place}: log commit {} {fault}", self.position.sequence))
    }

    fn header_at(&mut self, block: u64) -> Result<Option<Header>> {
        if block >= self.end_block {
            return Ok(None);
        }
        let (header, _) =
            Header::read_from_prefix(self.read(block..block + 1)?).expect("a block holds a header");
        let is_ours = header.magic == MAGIC && header.nonce == self.nonce;
        Ok((is_ours && header.checksum == header.expected_checksum()).then_some(header))
    }

    fn read(&mut self, blocks: Range<u64>) -> Result<&[u8]> {
        if blocks.start < self.window_blocks.start || blocks.end > self.window_blocks.end {
            let end = blocks.end.max(self.end_block.min(blocks.start + READ_WINDOW_BLOCKS));
            self.window_blocks = 0..0;
            self.window.set_len((end - blocks.start) as usize * BLOCK_BYTES);
            let addresses = (blocks.start..end).map(|block| self.ring.address(block));
            self.devices.read(addresses.zip(self.window.chunks_mut(BLOCK_BYTES)))?;
            self.window_blocks = blocks.start..end;
        }
        Ok(&self.window[(blocks.start - self.window_blocks.start) as usize * BLOCK_BYTES..])
    }
}
