//! Tells a block device, or the file system under an image, that bytes are no longer needed.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rustix::fs::FallocateFlags;
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

const BLKDISCARD: Opcode = opcode::none(0x12, 119);
const LOOP_MAJOR: u32 = 7;

#[derive(Clone, Copy)]
pub(super) enum Discard {
    Never,
    PunchHole,
    Command,
}

impl Discard {
    /// An image that is allocated in full stays so, even behind a loop device: holes would make
    /// later writes slower, and let them fail when the file system around the image fills.
    pub fn for_device(metadata: &Metadata, aliases: &[File]) -> Self {
        let is_sparse = |image: &Metadata| image.blocks() * 512 < image.len();
        let has_sparse_image = || aliases.iter().flat_map(File::metadata).any(|it| is_sparse(&it));
        if metadata.is_file() {
            if is_sparse(metadata) { Self::PunchHole } else { Self::Never }
        } else if rustix::fs::major(metadata.rdev()) != LOOP_MAJOR || has_sparse_image() {
            Self::Command
        } else {
            Self::Never
        }
    }

    pub fn run(self, file: &File, bytes: Range<u64>) -> io::Result<()> {
        let len = bytes.end - bytes.start;
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match self {
            Self::Never => Err(io::ErrorKind::Unsupported.into()),
            Self::PunchHole => Ok(rustix::fs::fallocate(file, punch, bytes.start, len)?),
            Self::Command => {
                // SAFETY: the request reads a start and a length, as two 64-bit numbers.
                Ok(unsafe { ioctl(file, Setter::<BLKDISCARD, [u64; 2]>::new([bytes.start, len])) }?)
            }
        }
    }
}
