//! Transactions: changes that enter the log, and so survive a crash, together or not at all.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::codec::Reader;
use super::key::{Key, KeyRef, Kind, VALUE_BYTES_MAX, Value};
use crate::memory::BlockBuffer;
use crate::units::{BlockAddress, Extent};

/// Totals that the superblock keeps, or a change to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Tally {
    /// File blocks that are mapped, patched or reserved.
    pub held_blocks: i64,
    pub inodes: i64,
}

impl Tally {
    pub fn add(&mut self, change: Self) {
        self.held_blocks = self.held_blocks.wrapping_add(change.held_blocks);
        self.inodes = self.inodes.wrapping_add(change.inodes);
    }
}

/// A change to the free maps.
#[derive(Clone, Copy)]
pub(super) enum SpaceChange {
    Claim(Extent),
    Release(Extent),
}

pub(super) enum Record {
    /// Stores a value, or deletes the key.
    Set(Key, Option<Value>),
    Space(SpaceChange),
    Tally(Tally),
}

const PUT: u8 = 1;
const DELETE: u8 = 2;
const CLAIM: u8 = 3;
const RELEASE: u8 = 4;
const TALLY: u8 = 5;

#[derive(Default)]
pub(crate) struct Transaction {
    pub(super) records: Vec<Record>,
    bytes: usize,
}

impl Transaction {
    pub fn put(&mut self, key: Key, value: impl Into<Value>) {
        self.set(key, Some(value.into()));
    }

    pub fn delete(&mut self, key: Key) {
        self.set(key, None);
    }

    pub fn set(&mut self, key: Key, value: Option<Value>) {
        assert!(value.as_ref().is_none_or(|value| value.len() <= VALUE_BYTES_MAX));
        self.push(Record::Set(key, value));
    }

    /// Records that blocks from the allocator are now in use.
    pub fn claim(&mut self, blocks: impl IntoIterator<Item = BlockAddress>) {
        Extent::gather(blocks)
            .for_each(|extent| self.push(Record::Space(SpaceChange::Claim(extent))));
    }

    /// Gives claimed blocks up. They are reused only after the next checkpoint.
    pub fn release(&mut self, blocks: impl IntoIterator<Item = BlockAddress>) {
        Extent::gather(blocks)
            .for_each(|extent| self.push(Record::Space(SpaceChange::Release(extent))));
    }

    pub fn tally(&mut self, change: Tally) {
        if change != Tally::default() {
            self.push(Record::Tally(change));
        }
    }

    /// Its size in the log.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn space_changes(&self) -> impl Iterator<Item = SpaceChange> {
        self.records.iter().filter_map(|record| match record {
            Record::Space(change) => Some(*change),
            _ => None,
        })
    }

    pub(super) fn push(&mut self, record: Record) {
        record.encode(|bytes| self.bytes += bytes.len());
        self.records.push(record);
    }

    pub(super) fn encode(&self, output: &mut BlockBuffer) {
        self.records.iter().for_each(|record| record.encode(|bytes| output.extend(bytes)));
    }

    /// Decodes a commit's body, which replay treats as one transaction.
    pub(super) fn decode(body: &[u8]) -> Option<Self> {
        let (mut reader, mut transaction) = (Reader(body), Self::default());
        while !reader.is_empty() {
            transaction.push(Record::decode(&mut reader)?);
        }
        Some(transaction)
    }
}

impl Record {
    pub fn encode(&self, mut output: impl FnMut(&[u8])) {
        let (tag, fixed) = match self {
            Self::Set(_, Some(_)) => (PUT, &[][..]),
            Self::Set(_, None) => (DELETE, &[][..]),
            Self::Space(SpaceChange::Claim(extent)) => (CLAIM, extent.as_bytes()),
            Self::Space(SpaceChange::Release(extent)) => (RELEASE, extent.as_bytes()),
            Self::Tally(tally) => (TALLY, tally.as_bytes()),
        };
        output(&[tag]);
        let Self::Set(key, value) = self else { return output(fixed) };
        key.borrowed().encode(&mut output);
        if let Some(value) = value {
            output(&(value.len() as u16).to_le_bytes());
            output(value);
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        // Only checkpoints write free maps.
        let key = |reader: &mut Reader<'_>| {
            Some(KeyRef::decode(reader)?.to_key()).filter(|key| key.kind() != Some(Kind::FreeMap))
        };
        Some(match reader.take()? {
            PUT => {
                let key = key(reader)?;
                let len =
                    Some(reader.take::<u16>()?.into()).filter(|len| *len <= VALUE_BYTES_MAX)?;
                Self::Set(key, Some(reader.bytes(len)?.into()))
            }
            DELETE => Self::Set(key(reader)?, None),
            CLAIM => Self::Space(SpaceChange::Claim(reader.take()?)),
            RELEASE => Self::Space(SpaceChange::Release(reader.take()?)),
            TALLY => Self::Tally(reader.take()?),
            _ => return None,
        })
    }
}
