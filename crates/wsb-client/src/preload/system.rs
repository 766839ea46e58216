//! The parts of libc and Linux that the library uses. None of the wrappers is a cancellation point.

use core::ffi::{c_char, c_int, c_long, c_ulong, c_void};
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::AtomicU32;

pub const O_ACCMODE: c_int = 3;
pub const O_RDONLY: c_int = 0;
pub const O_RDWR: c_int = 2;
pub const O_APPEND: c_int = 0o2000;
/// `O_SYNC` includes this bit.
pub const O_DSYNC: c_int = 0o10000;
pub const O_NOATIME: c_int = 0o1000000;
pub const SEEK_SET: c_int = 0;
pub const SEEK_CUR: c_int = 1;
pub const SEEK_END: c_int = 2;
pub const EBUSY: c_int = 16;
pub const ESTALE: c_int = 116;
pub const RLIMIT_FSIZE: c_int = 1;
pub const MADV_DONTFORK: c_int = 10;
pub const MADV_WIPEONFORK: c_int = 18;
pub const MADV_POPULATE_WRITE: c_int = 23;

const AT_STATX_DONT_SYNC: c_long = 0x4000;

const IS_X86: bool = cfg!(target_arch = "x86_64");
pub const SYS_MMAP: c_long = if IS_X86 { 9 } else { 222 };
const SYS_CLOSE: c_long = if IS_X86 { 3 } else { 57 };
const SYS_CONNECT: c_long = if IS_X86 { 42 } else { 203 };
const SYS_SENDTO: c_long = if IS_X86 { 44 } else { 206 };
const SYS_RECVMSG: c_long = if IS_X86 { 47 } else { 212 };
const SYS_FSYNC: c_long = if IS_X86 { 74 } else { 82 };
const SYS_PWRITE: c_long = if IS_X86 { 18 } else { 68 };
const SYS_PWRITEV: c_long = if IS_X86 { 296 } else { 70 };
const SYS_PREADV: c_long = if IS_X86 { 295 } else { 69 };
const SYS_OPENAT: c_long = if IS_X86 { 257 } else { 56 };
const SYS_READ: c_long = if IS_X86 { 0 } else { 63 };
const SYS_FUTEX: c_long = if IS_X86 { 202 } else { 98 };
const SYS_STATX: c_long = if IS_X86 { 332 } else { 291 };

#[derive(Clone, Copy)]
#[repr(C)]
pub struct IoVector {
    pub start: *mut u8,
    pub length: usize,
}

#[link(name = "c")]
#[link(name = "dl")]
#[link(name = "pthread")]
unsafe extern "C" {
    pub safe fn lseek(descriptor: c_int, offset: i64, whence: c_int) -> i64;
    pub safe fn sched_getcpu() -> c_int;
    pub safe fn sched_yield() -> c_int;
    pub safe fn pthread_testcancel();
    pub fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    pub fn fileno(stream: *mut c_void) -> c_int;
    pub fn ioctl(descriptor: c_int, command: c_ulong, ...) -> c_int;
    pub fn madvise(start: *mut u8, length: usize, advice: c_int) -> c_int;
    pub fn munmap(start: *mut u8, length: usize) -> c_int;
    pub fn syscall(number: c_long, ...) -> c_long;
    safe fn __errno_location() -> *mut c_int;
    safe fn clock_gettime(clock: c_int, time: &mut [i64; 2]) -> c_int;
    safe fn fstatfs(descriptor: c_int, words: &mut [u64; 15]) -> c_int;
    safe fn getrlimit(resource: c_int, limits: &mut [u64; 2]) -> c_int;
    safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn bind(socket: c_int, address: *const u8, length: u32) -> c_int;
    fn fcntl(descriptor: c_int, command: c_int, ...) -> c_int;
    fn getsockopt(socket: c_int, level: c_int, name: c_int, to: *mut u64, size: *mut u32) -> c_int;
    fn setsockopt(socket: c_int, level: c_int, name: c_int, from: *const i64, size: u32) -> c_int;
}

pub fn errno() -> c_int {
    // SAFETY: libc gives the address of this thread's variable.
    unsafe { *__errno_location() }
}

pub fn set_errno(errno: c_int) {
    // SAFETY: as above.
    unsafe { *__errno_location() = errno };
}

/// Runs `work`, whose failures are none of the program's business.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let (before, outcome) = (errno(), work());
    set_errno(before);
    outcome
}

fn read_clock(clock: c_int) -> i64 {
    let mut time = [0; 2];
    clock_gettime(clock, &mut time);
    time[0] * 1_000_000_000 + time[1]
}

pub fn clock_ns() -> u64 {
    const CLOCK_MONOTONIC: c_int = 1;
    read_clock(CLOCK_MONOTONIC) as u64
}

/// The clock that file times come from.
pub fn time_of_day_ns() -> i64 {
    const CLOCK_REALTIME_COARSE: c_int = 5;
    read_clock(CLOCK_REALTIME_COARSE)
}

pub fn has_file_size_limit() -> bool {
    let mut limits = [0; 2];
    getrlimit(RLIMIT_FSIZE, &mut limits) != 0 || limits[0] != u64::MAX
}

/// The flags of a descriptor that is open for writing.
pub fn writable_flags(descriptor: c_int) -> Option<c_int> {
    const F_GETFL: c_int = 3;
    // SAFETY: this command takes no argument.
    let flags = unsafe { fcntl(descriptor, F_GETFL) };
    (flags >= 0 && flags & O_ACCMODE != O_RDONLY).then_some(flags)
}

/// What tells one file from all others.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
}

fn statx(descriptor: c_int, flags: c_long, mask: c_long) -> Option<[u64; 32]> {
    const AT_EMPTY_PATH: c_long = 0x1000;
    let (mut words, path) = ([0; 32], c"".as_ptr());
    // SAFETY: the path is a string, and the words have the size of a `struct statx`.
    let outcome = unsafe {
        syscall(SYS_STATX, descriptor, path, AT_EMPTY_PATH | flags, mask, &raw mut words)
    };
    (outcome == 0).then_some(words)
}

/// The regular file that a descriptor is open on now. The kernel knows without asking the daemon.
pub fn identity(descriptor: c_int) -> Option<Identity> {
    const STATX_TYPE_AND_INO: c_long = 0x101;
    let words = statx(descriptor, AT_STATX_DONT_SYNC, STATX_TYPE_AND_INO)?;
    let is_regular = words[3] >> 32 & 0o170000 == 0o100000;
    is_regular.then_some(Identity { device: words[17], inode: words[4] })
}

/// Makes the kernel ask the daemon for the file's size, if queued writes may have changed it.
pub fn refresh_size(descriptor: c_int) {
    const STATX_SIZE: c_long = 0x200;
    statx(descriptor, 0, STATX_SIZE);
}

/// An empty write waits for the inode's lock, which the kernel holds throughout an append.
pub fn wait_for_appends(descriptor: c_int) {
    // SAFETY: the kernel reads no byte.
    unsafe { syscall(SYS_PWRITE, descriptor, c"".as_ptr(), 0_usize, 0_usize) };
}

fn counted(outcome: c_long) -> Result<usize, c_int> {
    usize::try_from(outcome).map_err(|_| errno())
}

pub fn sync(descriptor: c_int) -> Result<usize, c_int> {
    // SAFETY: the call takes only a number.
    counted(unsafe { syscall(SYS_FSYNC, descriptor) })
}

pub fn write_at(descriptor: c_int, vectors: &[IoVector], offset: u64) -> Result<usize, c_int> {
    let (start, count) = (vectors.as_ptr(), vectors.len());
    // SAFETY: the kernel only reads the vectors, and checks what they point at.
    counted(unsafe { syscall(SYS_PWRITEV, descriptor, start, count, offset, 0_usize) })
}

/// # Safety
/// The vectors may be written.
pub unsafe fn read_at(
    descriptor: c_int,
    vectors: &[IoVector],
    offset: u64,
) -> Result<usize, c_int> {
    let (start, count) = (vectors.as_ptr(), vectors.len());
    // SAFETY: by this function's contract.
    counted(unsafe { syscall(SYS_PREADV, descriptor, start, count, offset, 0_usize) })
}

/// Whether the descriptor's mount has the option `sync`, which its own flags do not show.
pub fn may_be_on_sync_mount(descriptor: c_int) -> bool {
    const SYS_STATMOUNT: c_long = 457;
    const STATX_MNT_ID_UNIQUE: c_long = 0x4000;
    const STATMOUNT_SB_BASIC: u64 = 1;
    /// The same bit in the answers of both calls.
    const SYNCHRONOUS: u64 = 16;
    let mount = statx(descriptor, AT_STATX_DONT_SYNC, STATX_MNT_ID_UNIQUE).map_or(0, |it| it[18]);
    let (request, mut words) = ([24, mount, STATMOUNT_SB_BASIC], [0; 15]);
    let (room, none) = (size_of_val(&words), 0_usize);
    // SAFETY: the request starts with its own size, and the room is that of the words.
    if unsafe { syscall(SYS_STATMOUNT, &raw const request, &raw mut words, room, none) } == 0 {
        return words[4] & SYNCHRONOUS != 0;
    }
    // This works in any mount namespace, but asks the daemon, which may wait for deletions.
    fstatfs(descriptor, &mut words) != 0 || words[10] & SYNCHRONOUS != 0
}

/// Whether the process has mapped the ring of an io_uring or of Linux AIO.
pub fn may_use_asynchronous_io() -> bool {
    const O_CLOEXEC: c_int = 0o2000000;
    const NAMES: [&[u8]; 2] = [b"[io_uring]", b"[aio]"];
    // SAFETY: the path is a string, and absolute.
    let maps = unsafe { syscall(SYS_OPENAT, 0, c"/proc/self/maps".as_ptr(), O_CLOEXEC) };
    let Some(maps) = (maps >= 0).then(|| Owned(maps as c_int)) else { return true };
    // Small, since a signal handler's stack may be.
    let (mut text, mut matched) = ([0_u8; 512], [0; NAMES.len()]);
    loop {
        // SAFETY: the length is that of the buffer.
        let read = counted(unsafe { syscall(SYS_READ, maps.0, text.as_mut_ptr(), text.len()) });
        let Ok(length @ 1..) = read else { return read.is_err() };
        for byte in text.iter().take(length) {
            for (name, matched) in NAMES.iter().zip(&mut matched) {
                *matched = if name.get(*matched) == Some(byte) { *matched + 1 } else { 0 };
                if *matched == name.len() {
                    return true;
                }
            }
        }
    }
}

pub fn futex_wake(futex: &AtomicU32) {
    // SAFETY: the futex is a live word.
    unsafe { syscall(SYS_FUTEX, futex.as_ptr(), 1, 1) };
}

/// Sleeps while the futex has `value`, for at most a tenth of a second.
pub fn futex_wait(futex: &AtomicU32, value: u32) {
    let timeout: [i64; 2] = [0, 100_000_000];
    // SAFETY: the futex is a live word, and the timeout a `struct timespec`.
    unsafe { syscall(SYS_FUTEX, futex.as_ptr(), 0, value, &raw const timeout) };
}

/// Maps a shared file, or else private zeros, and requires the kernel to take `advice`.
pub fn map(length: usize, file: Option<&Owned>, advice: c_int) -> Option<NonNull<u8>> {
    const READ_AND_WRITE: c_long = 3;
    let (flags, file): (c_long, c_long) = file.map_or((0x22, -1), |file| (1, file.0.into()));
    // SAFETY: the kernel chooses the address, and nobody else knows the mapping yet.
    unsafe {
        let start = syscall(SYS_MMAP, 0_usize, length, READ_AND_WRITE, flags, file, 0_usize);
        let start = NonNull::new(if start == -1 { null_mut() } else { start as *mut u8 })?;
        if madvise(start.as_ptr(), length, advice) != 0 {
            munmap(start.as_ptr(), length);
            return None;
        }
        Some(start)
    }
}

/// A descriptor that the library has for a moment. It is never one of the program's files.
pub struct Owned(c_int);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the descriptor is ours.
        unsafe { syscall(SYS_CLOSE, self.0) };
    }
}

/// Sends `message` to an abstract datagram socket, and returns the descriptor that it answers with.
pub fn fetch_descriptor(name: &[u8; 27], network: u64, message: &[u8]) -> Option<Owned> {
    const AF_UNIX: u8 = 1;
    const SOCK_DGRAM_AND_CLOEXEC: c_int = 2 | 0o2000000;
    const SOL_SOCKET: c_int = 1;
    const SO_RCVTIMEO: c_int = 20;
    const SO_NETNS_COOKIE: c_int = 71;
    const MSG_DONTWAIT: c_long = 0x40;
    const MSG_CMSG_CLOEXEC: c_long = 0x4000_0000;
    /// The level and the type of a control message that holds descriptors.
    const RIGHTS: u64 = 1 | 1 << 32;

    let socket = Some(socket(AF_UNIX.into(), SOCK_DGRAM_AND_CLOEXEC, 0)).filter(|it| *it >= 0)?;
    let _closes = Owned(socket);
    let mut address = [0; 30];
    address[0] = AF_UNIX;
    address[3..].copy_from_slice(name);
    let (mut cookie, mut cookie_bytes, timeout) = (0, 8, [1_i64, 0]);
    let mut control = [0_u64; 3];
    // A `struct msghdr` with nothing but a control buffer.
    let mut header = [0, 0, 0, 0, &raw mut control as usize, size_of_val(&control), 0];
    let (text, none) = (message.as_ptr(), 0_usize);
    // SAFETY: each pointer is to a local of the size that goes with it.
    let is_answered = unsafe {
        getsockopt(socket, SOL_SOCKET, SO_NETNS_COOKIE, &raw mut cookie, &raw mut cookie_bytes) == 0
            && cookie == network
            && setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, timeout.as_ptr(), 16) == 0
            // The family alone makes the kernel choose a name.
            && bind(socket, address.as_ptr(), 2) == 0
            && syscall(SYS_CONNECT, socket, address.as_ptr(), address.len()) == 0
            && syscall(SYS_SENDTO, socket, text, message.len(), MSG_DONTWAIT, none, none) > 0
            && syscall(SYS_RECVMSG, socket, &raw mut header, MSG_CMSG_CLOEXEC) >= 0
    };
    (is_answered && control[1] == RIGHTS).then(|| Owned(control[2] as c_int))
}
