//! An inode as the catalog stores it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, Result};

pub(crate) const FILE_BYTES_MAX: u64 = i64::MAX as u64;
pub(crate) const SET_UID: u16 = 0o4000;
pub(crate) const SET_GID: u16 = 0o2000;

/// What kind of thing an inode is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FileType {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A named pipe.
    Fifo,
    /// A Unix socket.
    Socket,
    /// A character device node.
    CharDevice,
    /// A block device node.
    BlockDevice,
}

impl FileType {
    pub(crate) fn decode(code: u8) -> Option<Self> {
        use FileType::*;
        [File, Directory, Symlink, Fifo, Socket, CharDevice, BlockDevice]
            .get(usize::from(code))
            .copied()
    }
}

/// Nanoseconds since 1970, which reach from 1677 to 2262.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable,
)]
#[repr(transparent)]
pub(crate) struct Timestamp(pub i64);

impl Timestamp {
    /// The time of the last clock tick, as kernel file systems use: it is far cheaper to read.
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self(now.tv_sec.saturating_mul(1_000_000_000).saturating_add(now.tv_nsec))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let nanoseconds = |span: Duration| i64::try_from(span.as_nanos()).unwrap_or(i64::MAX);
        Self(
            time.duration_since(UNIX_EPOCH)
                .map_or_else(|before| -nanoseconds(before.duration()), nanoseconds),
        )
    }
}

impl From<Timestamp> for SystemTime {
    fn from(Timestamp(nanoseconds): Timestamp) -> Self {
        let span = Duration::from_nanos(nanoseconds.unsigned_abs());
        if nanoseconds < 0 { UNIX_EPOCH - span } else { UNIX_EPOCH + span }
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct InodeRecord {
    pub type_code: u8,
    pub flags: u8,
    pub mode: u16,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u32,
    pub unused: u32,
    /// Bytes of a file or of a link's target, or entries of a directory.
    pub size: u64,
    /// The blocks that the file's maps hold.
    pub held_blocks: u64,
    /// A file holds no block from this one on. A directory has used no cookie from this one on.
    pub end: u64,
    /// The directory in which the inode last got a name.
    pub parent: u64,
    pub accessed: Timestamp,
    pub modified: Timestamp,
    pub changed: Timestamp,
    pub created: Timestamp,
}

const _: () = assert!(size_of::<InodeRecord>() == 88);

impl InodeRecord {
    /// The inode has had an extended attribute, so they are worth looking for.
    pub const HAS_XATTRS: u8 = 1;
    /// It has file capabilities, which a write must remove.
    pub const HAS_CAPABILITY: u8 = 2;

    pub fn decode(id: u64, bytes: &[u8]) -> Result<(Self, FileType)> {
        let is_sound = |record: &Self| {
            record.size <= FILE_BYTES_MAX && record.held_blocks.max(record.end) < 1 << 55
        };
        let record = Self::read_from_bytes(bytes).ok().filter(is_sound);
        let decoded = record.and_then(|record| Some((record, FileType::decode(record.type_code)?)));
        decoded.ok_or_else(|| Error::damage(format!("inode {id} is malformed")))
    }
}
