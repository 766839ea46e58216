//! The shared memory of a queue, and the mark in it by which a client sees that the daemon lives.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use wsb_client::queue::{HEADER_BYTES, QUEUE_BYTES, Queue};
use wsb_core::Escrow;

pub struct Memory {
    file: OwnedFd,
    queue: Queue,
    _share_of_limit: Escrow,
}

impl Memory {
    /// Makes a queue without a lease. Its size is sealed, so a client cannot cause a `SIGBUS` here.
    pub fn new(share_of_limit: Escrow) -> std::io::Result<Self> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = rustix::fs::memfd_create("wsb-queue", flags)?;
        rustix::fs::ftruncate(&file, QUEUE_BYTES as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address. Views of the mapping are kept only beside an
        // `Arc` of its owner.
        let queue = unsafe {
            let start =
                rustix::mm::mmap(null_mut(), QUEUE_BYTES, access, MapFlags::SHARED, &file, 0)?;
            Queue::new(NonNull::new_unchecked(start.cast()))
        };
        wsb_client::queue::Reader::begin(queue).revoke();
        Ok(Self { file, queue, _share_of_limit: share_of_limit })
    }

    pub fn queue(&self) -> Queue {
        self.queue
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Lets `fill` write the answer to a read.
    pub fn with_read_buffer<T>(&self, length: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        assert!(length <= wsb_client::queue::READ_BYTES_MAX);
        // SAFETY: the range is in the mapping, and of the daemon only the queue's thread uses it.
        // The engine only copies into it, so a client that writes there spoils just its answer.
        fill(unsafe { std::slice::from_raw_parts_mut(self.queue.read_buffer(), length) })
    }

    /// Runs `serve` with this thread's id in the queue. The word is on the thread's list of robust
    /// futexes, so the kernel clears it even after `SIGKILL`. The list itself is private, unlike
    /// that of a robust mutex, which a client could corrupt.
    pub fn marked_as_served(&self, serve: impl FnOnce()) {
        let (server, head_bytes) = (&self.queue.terms().server, 3 * size_of::<usize>());
        // A `struct robust_list_head`, followed by its one entry.
        let mut list = [0_usize; 4];
        let (head, entry) = (&raw mut list as usize, &raw mut list[3] as usize);
        // SAFETY: the list and the word outlive the second call. The daemon has no robust mutex
        // that would need the list which this replaces.
        unsafe {
            let futex_offset = (server.as_ptr() as usize).wrapping_sub(entry);
            (&raw mut list).write_volatile([entry, futex_offset, 0, head]);
            if libc::syscall(libc::SYS_set_robust_list, head, head_bytes) == 0 {
                server.store(rustix::thread::gettid().as_raw_pid() as u32, SeqCst);
                serve();
                server.store(0, SeqCst);
                libc::syscall(libc::SYS_set_robust_list, null::<u8>(), head_bytes);
            }
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // The client may keep its mapping for long, and needs only the header to learn the news.
        let (start, length) = (HEADER_BYTES as u64, (QUEUE_BYTES - HEADER_BYTES) as u64);
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        _ = rustix::fs::fallocate(&self.file, punch, start, length);
        // SAFETY: no view outlives the owner.
        _ = unsafe { rustix::mm::munmap(self.queue.memory().as_ptr().cast(), QUEUE_BYTES) };
    }
}

/// The number of a socket's network namespace, for which rustix has no call.
pub fn network_cookie(socket: &OwnedFd) -> std::io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let (socket, mut cookie, mut size) = (std::os::fd::AsRawFd::as_raw_fd(socket), 0_u64, 8);
    let target = (&raw mut cookie).cast();
    // SAFETY: the size is that of the target.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, SO_NETNS_COOKIE, target, &mut size) }
    {
        0 => Ok(cookie),
        _ => Err(std::io::Error::last_os_error()),
    }
}
