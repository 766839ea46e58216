//! What the preload client adds to requests: its two ioctls, and attributes that include queued writes.

use std::time::Duration;

use fuser::{FileHandle, FopenFlags, OpenFlags};
use wsb_client::handshake::{KEEP_OFFSETS, LEASE, Token, WILL_MAP, WILL_OVERRIDE_APPEND};
use wsb_core::{InodeId, Metadata};

use super::{Refusal, Result, Translator};
use crate::leases::Cause;

/// Every change passes through this kernel, so it may keep names and attributes for long.
pub const CACHE_TIME: Duration = Duration::from_secs(24 * 60 * 60);

/// A node's attributes, and how long the kernel may keep them.
pub type Described = (Metadata, Duration);

/// An ioctl comes without the flags of its file, so the handle holds what a lease depends on.
pub const CACHED: FileHandle = FileHandle(0);
const DIRECT_WRITE_ONLY: FileHandle = FileHandle(1);
const DIRECT_READ_WRITE: FileHandle = FileHandle(2);
/// Access mode 3 allows only ioctls.
const DIRECT_WITHOUT_ACCESS: FileHandle = FileHandle(3);

pub fn handle(flags: OpenFlags, treatment: FopenFlags) -> FileHandle {
    match flags.0 & libc::O_ACCMODE {
        _ if !treatment.contains(FopenFlags::FOPEN_DIRECT_IO) => CACHED,
        libc::O_WRONLY => DIRECT_WRITE_ONLY,
        libc::O_RDWR => DIRECT_READ_WRITE,
        _ => DIRECT_WITHOUT_ACCESS,
    }
}

impl Translator {
    pub(super) fn ioctl(
        &self,
        id: InodeId,
        handle: FileHandle,
        command: u32,
        input: &[u8],
    ) -> Result<Vec<u8>> {
        let bar = |cause| Ok(self.leases.bar(id, cause).map(|()| Vec::new())?);
        match (command, input.first_chunk()) {
            _ if matches!(handle, CACHED | DIRECT_WITHOUT_ACCESS) => Err(Refusal(libc::ENOTTY)),
            (LEASE, Some(spare)) => {
                let (spare, may_read) = (Token::from_ne_bytes(*spare), handle == DIRECT_READ_WRITE);
                let offer = self.leases.offer(id, may_read, spare, || self.open_files.handles(id));
                let offer = offer.ok_or(Refusal(libc::EBUSY))?;
                // An append that began before the file was known would not see queued ones.
                self.open_files.get(id)?.unseen_writes.wait_for_writes();
                Ok(offer.to_bytes().into())
            }
            (WILL_MAP, _) => bar(Cause::PageCache),
            (WILL_OVERRIDE_APPEND, _) => bar(Cause::KernelAppend),
            (KEEP_OFFSETS, _) => {
                self.leases.keep_offsets(id);
                Ok(Vec::new())
            }
            _ => Err(Refusal(libc::ENOTTY)),
        }
    }

    pub(super) fn release(&self, id: InodeId, handle: FileHandle, flags: OpenFlags) {
        let uncount = || self.open_files.remove(id, flags, handle != CACHED);
        self.leases.release(id, uncount, || self.open_files.handles(id));
    }

    pub(super) fn attributes(&self, id: InodeId) -> Result<Described> {
        let time = if self.leases.settle(id) { Duration::ZERO } else { CACHE_TIME };
        Ok((self.volume.inodes().metadata(id)?, time))
    }

    /// For a node that another operation has just described, perhaps without its queued writes.
    pub(super) fn refreshed(&self, node: Metadata) -> Result<Described> {
        if self.leases.knows(node.id) { self.attributes(node.id) } else { Ok((node, CACHE_TIME)) }
    }
}
