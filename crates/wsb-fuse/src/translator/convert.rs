//! Converts between the types of fuser and those of wsb-core.

use std::time::UNIX_EPOCH;

use fuser::{
    FallocateFlags, FileAttr, FileType as Kind, INodeNo, RenameFlags, TimeOrNow, XattrFlags,
};
use wsb_core::{Allocate, BLOCK_BYTES, FileType, Metadata, RenameMode, SetTime, XattrMode};

use super::{Refusal, Result};

/// Programs size their buffers by a file's `st_blksize`, and each write of a buffer is a request.
const BUFFER_BYTES: u32 = 64 << 10;

/// The entry that tells the kernel to remember that a name does not exist.
pub const ABSENT: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: UNIX_EPOCH,
    mtime: UNIX_EPOCH,
    ctime: UNIX_EPOCH,
    crtime: UNIX_EPOCH,
    kind: Kind::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: 0,
    flags: 0,
};

pub fn attributes(metadata: &Metadata) -> FileAttr {
    FileAttr {
        ino: INodeNo(metadata.id.0),
        size: metadata.len,
        blocks: metadata.allocated_bytes.div_ceil(512),
        atime: metadata.accessed,
        mtime: metadata.modified,
        ctime: metadata.changed,
        crtime: metadata.created,
        kind: kind(metadata.file_type),
        perm: metadata.mode,
        nlink: metadata.links,
        uid: metadata.uid,
        gid: metadata.gid,
        rdev: metadata.rdev,
        blksize: if metadata.file_type == FileType::File {
            BUFFER_BYTES
        } else {
            BLOCK_BYTES as u32
        },
        flags: 0,
    }
}

pub fn kind(file_type: FileType) -> Kind {
    match file_type {
        FileType::File => Kind::RegularFile,
        FileType::Directory => Kind::Directory,
        FileType::Symlink => Kind::Symlink,
        FileType::Fifo => Kind::NamedPipe,
        FileType::Socket => Kind::Socket,
        FileType::CharDevice => Kind::CharDevice,
        FileType::BlockDevice => Kind::BlockDevice,
    }
}

/// The type that `mknod` is to make.
pub fn node_type(kind: Kind) -> Result<FileType> {
    match kind {
        Kind::RegularFile => Ok(FileType::File),
        Kind::NamedPipe => Ok(FileType::Fifo),
        Kind::Socket => Ok(FileType::Socket),
        Kind::CharDevice => Ok(FileType::CharDevice),
        Kind::BlockDevice => Ok(FileType::BlockDevice),
        Kind::Directory | Kind::Symlink => Err(Refusal(libc::EINVAL)),
    }
}

pub fn time(time: TimeOrNow) -> SetTime {
    match time {
        TimeOrNow::Now => SetTime::Now,
        TimeOrNow::SpecificTime(time) => SetTime::At(time),
    }
}

pub fn rename_mode(flags: RenameFlags) -> Result<RenameMode> {
    match flags.bits() {
        0 => Ok(RenameMode::Replace),
        libc::RENAME_NOREPLACE => Ok(RenameMode::NoReplace),
        libc::RENAME_EXCHANGE => Ok(RenameMode::Exchange),
        _ => Err(Refusal(libc::EINVAL)),
    }
}

pub fn xattr_mode(flags: XattrFlags) -> XattrMode {
    if flags.contains(XattrFlags::XATTR_CREATE) {
        XattrMode::Create
    } else if flags.contains(XattrFlags::XATTR_REPLACE) {
        XattrMode::Replace
    } else {
        XattrMode::Any
    }
}

pub fn allocation(flags: FallocateFlags) -> Result<Allocate> {
    let keep_size = flags.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE);
    match flags.bits() & !libc::FALLOC_FL_KEEP_SIZE {
        0 => Ok(Allocate::Reserve { keep_size }),
        libc::FALLOC_FL_ZERO_RANGE => Ok(Allocate::Zero { keep_size }),
        libc::FALLOC_FL_PUNCH_HOLE => Ok(Allocate::Punch),
        _ => Err(Refusal(libc::EOPNOTSUPP)),
    }
}
