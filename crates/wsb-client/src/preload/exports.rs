//! The functions of libc that are replaced. Each has the contract of its original, and ends by
//! calling that unless a lease has done the work.

use core::ffi::{c_int, c_uint, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use super::calls::{self, Buffers, Outcome};
use super::descriptors::{self, Descriptor};
use super::lease;
use super::system::{self, IoVector, keeping_errno};
use crate::handshake::{KEEP_OFFSETS, WILL_MAP, WILL_OVERRIDE_APPEND};

const VECTORS_MAX: c_int = 1024;

macro_rules! call_original {
    ($name:ident($($argument:ident: $kind:ty),*) -> $result:ty) => {{
        type Original = unsafe extern "C" fn($($kind),*) -> $result;
        core::mem::transmute::<*mut c_void, Original>($name::original())($($argument),*)
    }};
}

/// Defines each of `$name` to return the value of `$attempt`, or else to call the next library's.
macro_rules! replace {
    ($($($name:ident)|+: $arguments:tt -> $result:ty = $attempt:expr;)*) => {
        $($(replace!(@one $name $arguments -> $result = $attempt);)+)*

        /// Finds the originals when the library is loaded, since a signal handler could not.
        #[cfg(preload)]
        #[unsafe(link_section = ".init_array")]
        #[used]
        static FIND_ORIGINALS: extern "C" fn() = {
            extern "C" fn find() {
                $($($name::original();)+)*
            }
            find
        };
    };
    (@one $name:ident ($($argument:ident: $kind:ty),*) -> $result:ty = $attempt:expr) => {
        mod $name {
            #[inline(always)]
            pub fn original() -> *mut super::c_void {
                static FOUND: super::AtomicPtr<super::c_void> = super::AtomicPtr::new(super::null_mut());
                super::find_original(&FOUND, concat!(stringify!($name), "\0"))
            }
        }

        /// # Safety
        /// As for the function of libc.
        #[cfg_attr(preload, unsafe(no_mangle))]
        pub unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            // SAFETY: the arguments are as the original needs them, and it has this signature.
            unsafe {
                let attempt: Option<isize> = $attempt;
                let original = || call_original!($name($($argument: $kind),*) -> $result);
                attempt.map_or_else(original, |count| count as $result)
            }
        }
    };
}

#[inline(always)]
fn find_original(found: &AtomicPtr<c_void>, name: &str) -> *mut c_void {
    const RTLD_NEXT: *mut c_void = usize::MAX as _;
    if found.load(Relaxed).is_null() {
        // SAFETY: the name ends with a zero byte.
        found.store(unsafe { system::dlsym(RTLD_NEXT, name.as_ptr().cast()) }, Relaxed);
    }
    found.load(Relaxed)
}

replace! {
    read: (file: c_int, start: *mut u8, length: usize) -> isize =
        transfer(calls::read, file, &IoVector { start, length }, 1, None);
    __read_chk: (file: c_int, start: *mut u8, length: usize, room: usize) -> isize =
        transfer(calls::read, file, &IoVector { start, length }, (length <= room).into(), None);
    pread | pread64: (file: c_int, start: *mut u8, length: usize, at: i64) -> isize =
        transfer(calls::read, file, &IoVector { start, length }, 1, Some(at));
    __pread_chk | __pread64_chk: (file: c_int, start: *mut u8, length: usize, at: i64, room: usize) -> isize =
        transfer(calls::read, file, &IoVector { start, length }, (length <= room).into(), Some(at));
    readv: (file: c_int, vectors: *const IoVector, count: c_int) -> isize =
        transfer(calls::read, file, vectors, count, None);
    preadv | preadv64: (file: c_int, vectors: *const IoVector, count: c_int, at: i64) -> isize =
        transfer(calls::read, file, vectors, count, Some(at));
    preadv2 | preadv64v2: (file: c_int, vectors: *const IoVector, count: c_int, at: i64, flags: c_int) -> isize =
        transfer_with_flags(calls::read, file, vectors, count, at, flags);

    write: (file: c_int, start: *mut u8, length: usize) -> isize =
        transfer(calls::write, file, &IoVector { start, length }, 1, None);
    pwrite | pwrite64: (file: c_int, start: *mut u8, length: usize, at: i64) -> isize =
        transfer(calls::write, file, &IoVector { start, length }, 1, Some(at));
    writev: (file: c_int, vectors: *const IoVector, count: c_int) -> isize =
        transfer(calls::write, file, vectors, count, None);
    pwritev | pwritev64: (file: c_int, vectors: *const IoVector, count: c_int, at: i64) -> isize =
        transfer(calls::write, file, vectors, count, Some(at));
    pwritev2 | pwritev64v2: (file: c_int, vectors: *const IoVector, count: c_int, at: i64, flags: c_int) -> isize =
        transfer_with_flags(calls::write, file, vectors, count, at, flags);

    fsync | fdatasync: (file: c_int) -> c_int =
        descriptors::may_be_leased(file).then(|| through_lease(file, calls::sync)).flatten();

    lseek | lseek64: (file: c_int, distance: i64, whence: c_int) -> i64 = note_seek(file, whence);

    // The kernel cuts these off at the size that it knows.
    sendfile | sendfile64: (target: c_int, source: c_int, at: *mut i64, length: usize) -> isize =
        refresh_size(source);
    splice | copy_file_range: (source: c_int, from: *mut i64, target: c_int, to: *mut i64, length: usize, flags: c_uint) -> isize =
        refresh_size(source);

    close: (file: c_int) -> c_int = forget(file);
    fclose: (stream: *mut c_void) -> c_int = forget(keeping_errno(|| system::fileno(stream)));
    dup2: (old: c_int, new: c_int) -> c_int =
        replacing(new, || call_original!(dup2(old: c_int, new: c_int) -> c_int) as isize);
    dup3: (old: c_int, new: c_int, flags: c_int) -> c_int =
        replacing(new, || call_original!(dup3(old: c_int, new: c_int, flags: c_int) -> c_int) as isize);
    freopen | freopen64: (path: *const u8, mode: *const u8, stream: *mut c_void) -> isize =
        replacing(keeping_errno(|| system::fileno(stream)), || {
            call_original!(freopen(path: *const u8, mode: *const u8, stream: *mut c_void) -> isize)
        });

    setrlimit | setrlimit64: (resource: c_int, limits: *const c_void) -> c_int = note_limit(resource);
    prlimit | prlimit64: (process: c_int, resource: c_int, new: *const c_void, old: *mut c_void) -> c_int =
        note_limit(resource);
}

type Transfer = fn(&Descriptor, &Buffers, Option<i64>) -> Option<Outcome>;

/// # Safety
/// The vectors are valid for the call, or their count or address is one that the kernel refuses.
#[inline(always)]
unsafe fn transfer(
    call: Transfer,
    file: c_int,
    vectors: *const IoVector,
    count: c_int,
    offset: Option<i64>,
) -> Option<isize> {
    if !descriptors::may_be_leased(file) || vectors.is_null() || !(1..=VECTORS_MAX).contains(&count)
    {
        return None;
    }
    through_lease(file, |descriptor| {
        // SAFETY: by this function's contract.
        let buffers = unsafe { Buffers::new(core::slice::from_raw_parts(vectors, count as usize)) };
        call(descriptor, &buffers?, offset)
    })
}

/// # Safety
/// As for [`transfer`].
unsafe fn transfer_with_flags(
    call: Transfer,
    file: c_int,
    vectors: *const IoVector,
    count: c_int,
    offset: i64,
    flags: c_int,
) -> Option<isize> {
    const RWF_APPEND_OR_NOAPPEND: c_int = 0x30;
    if flags & RWF_APPEND_OR_NOAPPEND != 0 {
        descriptors::override_append(file, || {
            if warn_daemon(file, WILL_OVERRIDE_APPEND) {
                keeping_errno(|| system::wait_for_appends(file));
                warn_daemon(file, KEEP_OFFSETS);
            }
        });
    }
    if flags != 0 {
        return None;
    }
    // SAFETY: by this function's contract.
    unsafe { transfer(call, file, vectors, count, Some(offset).filter(|offset| *offset != -1)) }
}

#[inline(never)]
fn through_lease(file: c_int, call: impl FnOnce(&Descriptor) -> Option<Outcome>) -> Option<isize> {
    system::pthread_testcancel();
    let outcome = keeping_errno(|| call(&Descriptor::find(file)?))?;
    Some(outcome.inspect_err(|errno| system::set_errno(*errno)).map_or(-1, |count| count as isize))
}

/// A seek from the end could undo the range that a queued write has reserved at a shared offset.
/// It also costs a FUSE request while the file is leased.
fn note_seek(file: c_int, whence: c_int) -> Option<isize> {
    if whence == system::SEEK_END {
        descriptors::put_off_lease(file);
    }
    None
}

fn refresh_size(file: c_int) -> Option<isize> {
    if lease::is_any_granted() {
        keeping_errno(|| system::refresh_size(file));
    }
    None
}

fn forget(file: c_int) -> Option<isize> {
    descriptors::forget(file);
    None
}

fn replacing(file: c_int, call: impl FnOnce() -> isize) -> Option<isize> {
    Some(descriptors::replace(file, call))
}

fn note_limit(resource: c_int) -> Option<isize> {
    if resource == system::RLIMIT_FSIZE {
        descriptors::note_size_limit();
    }
    None
}

/// Returns whether a daemon took the warning. A read-only descriptor needs none, since opening it
/// has ended the file's leases.
fn warn_daemon(file: c_int, command: u32) -> bool {
    keeping_errno(|| {
        system::writable_flags(file).is_some()
            && system::identity(file).is_some()
            // SAFETY: the command takes no argument.
            && unsafe { system::ioctl(file, command.into(), 0_usize) } == 0
    })
}

/// A fault past the size that the kernel knows would be a `SIGBUS`.
///
/// # Safety
/// As for the function of libc.
#[cfg_attr(preload, unsafe(no_mangle))]
pub unsafe extern "C" fn mmap(
    start: usize,
    length: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> *mut c_void {
    const MAP_ANONYMOUS: c_int = 0x20;
    if flags & MAP_ANONYMOUS == 0 {
        warn_daemon(file, WILL_MAP);
    }
    let [protection, flags, file] = [protection, flags, file].map(i64::from);
    // SAFETY: these are the program's arguments. Allocators call this, so `dlsym` must not run.
    unsafe {
        system::syscall(system::SYS_MMAP, start, length, protection, flags, file, offset) as _
    }
}

/// # Safety
/// As for the function of libc.
#[cfg_attr(preload, unsafe(no_mangle))]
pub unsafe extern "C" fn mmap64(
    start: usize,
    length: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> *mut c_void {
    // SAFETY: the two are the same on 64-bit machines.
    unsafe { mmap(start, length, protection, flags, file, offset) }
}
