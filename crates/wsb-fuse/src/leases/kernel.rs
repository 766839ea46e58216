//! What the daemon tells the kernel about a leased file.
//!
//! These fail only if the connection is gone, and the kernel's copy of the file with it.

use std::os::fd::{AsRawFd, OwnedFd};

use fuser::{INodeNo, Notifier};
use wsb_core::InodeId;

pub struct Kernel {
    pub notifier: Notifier,
    pub connection: OwnedFd,
}

impl Kernel {
    /// Writes back and drops the file's pages. This waits for their locks.
    pub fn drop_pages(&self, id: InodeId) -> std::io::Result<()> {
        self.notifier.inval_inode(INodeNo(id.0), 0, 0)
    }

    /// Also voids the attributes in replies that are on their way.
    pub fn drop_attributes(&self, id: InodeId) -> std::io::Result<()> {
        self.notifier.inval_inode(INodeNo(id.0), -1, 0)
    }

    /// Raises the kernel's size of the file. This waits for the lock of the last page.
    ///
    /// A reply to `GETATTR` is not enough, since the kernel drops one that another has overtaken.
    /// The only other way is to store bytes in the page cache, which could be stale by then. So
    /// this stores the last byte from a null pointer: the size is raised, and then the copy fails.
    pub fn raise_size(&self, id: InodeId, size_bytes: u64) {
        /// A `fuse_out_header` and a `fuse_notify_store_out`.
        #[repr(C)]
        struct Store([u32; 2], [u64; 3], [u32; 2]);
        const FUSE_NOTIFY_STORE: u32 = 4;
        let Some(offset) = size_bytes.checked_sub(1) else { return };
        let length = size_of::<Store>();
        let mut store = Store([length as u32 + 1, FUSE_NOTIFY_STORE], [0, id.0, offset], [1, 0]);
        let parts = [
            libc::iovec { iov_base: (&raw mut store).cast(), iov_len: length },
            libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 1 },
        ];
        // SAFETY: the kernel only reads the parts, and checks what they point at.
        unsafe { libc::writev(self.connection.as_raw_fd(), parts.as_ptr(), 2) };
    }
}
