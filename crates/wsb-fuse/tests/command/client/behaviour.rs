//! A queued write is as visible, and as ordered, as any other.

use std::ffi::c_void;
use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit};

use super::*;
use crate::harness::{KIB, MIB, assert_fails, assert_holds, noise, set_mode};

#[test]
fn a_returned_write_is_visible_by_every_route() {
    /// Each is given the leased file, its path and its size, and returns what it sees.
    type Route = fn(&File, &str, usize) -> Vec<u8>;
    fn copied(copy: impl FnOnce(i32) -> isize) -> Vec<u8> {
        assert!(copy(File::create("mnt/copy").unwrap().as_raw_fd()) > 0);
        fs::read("mnt/copy").unwrap()
    }
    // SAFETY: nothing changes a file while it is mapped, and the copies get valid offsets.
    let routes: [Route; 7] = unsafe {
        [
            |_, path, _| fs::read(path).unwrap(),
            |_, path, _| memmap2::Mmap::map(&File::open(path).unwrap()).unwrap().to_vec(),
            |file, _, size| memmap2::MmapOptions::new().len(size).map(file).unwrap().to_vec(),
            |_, path, _| {
                Command::new("cat").arg(path).env_remove("LD_PRELOAD").output().unwrap().stdout
            },
            |file, _, size| {
                let mut bytes = vec![0; size];
                assert_eq!(rustix::io::pread(file, &mut bytes[..], 0), Ok(size));
                bytes
            },
            |file, _, _| copied(|to| libc::sendfile(to, file.as_raw_fd(), &mut 0, MIB)),
            |file, _, _| {
                copied(|to| libc::copy_file_range(file.as_raw_fd(), &mut 0, to, null_mut(), MIB, 0))
            },
        ]
    };
    under_client(|| {
        for (index, route) in routes.into_iter().enumerate() {
            let (path, bytes) = (format!("mnt/{index}"), noise(index as u64, 20_000));
            let mut file = leased(&path, 0);
            bytes.chunks(999).for_each(|part| file.write_all(part).unwrap());
            assert!(route(&file, &path, bytes.len()) == bytes, "route {index}");
        }
        let mut file = leased("mnt/sized", 0);
        let sizes: [fn(&File) -> u64; 4] = [
            |file| file.metadata().unwrap().len(),
            |_| fs::metadata("mnt/sized").unwrap().len(),
            |mut file| file.seek(SeekFrom::End(0)).unwrap(),
            |file| rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(0)).unwrap(),
        ];
        for (count, size) in (1..=40).zip(sizes.iter().cycle()) {
            file.write_all(b"12345").unwrap();
            fs::read_dir("mnt").unwrap().take(count as usize % 3).for_each(drop);
            assert_eq!(size(&file), 5 * count);
        }
        assert!(queued_writes() > 100);
    });
}

#[test]
fn a_mapping_made_without_the_client_sees_later_writes() {
    use rustix::mm::{MapFlags, ProtFlags};
    under_client(|| {
        let file = open_with("mnt/f", 0);
        file.write_all_at(&[1; 8192], 0).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and lies inside the file.
        unsafe {
            let map = rustix::mm::mmap(null_mut(), 8192, access, MapFlags::SHARED, &file, 0);
            let map = map.unwrap().cast::<u8>();
            lease(&file);
            for byte in 2..200 {
                file.write_all_at(&[byte], 5000).unwrap();
                assert_eq!(map.add(5000).read_volatile(), byte);
                map.add(5001).write_volatile(byte);
            }
            rustix::mm::munmap(map.cast(), 8192).unwrap();
        }
        assert_eq!(fs::read("mnt/f").unwrap()[4999..5003], [1, 199, 199, 1]);
        assert_eq!(status("/client/revoked/page_cache"), 1);
    });
}

/// One step of every kind of call, on a file of the mount or on its twin outside.
fn random_call(mut file: &File, seed: u64) -> Result<(u64, Vec<u8>), Option<i32>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let length = if random.u8(..40) == 0 { random.usize(..3 * MIB) } else { 1 << random.u8(..15) };
    let (offset, mut bytes) = (random.u64(..2 * MIB as u64), noise(seed, length));
    let (head, tail) = bytes.split_at_mut(length / 3);
    let count = match random.u32(..2000) {
        0..400 => file.write(&bytes),
        400..800 => file.write_at(&bytes, offset),
        800..900 => {
            file.write_vectored(&[IoSlice::new(tail), IoSlice::new(&[]), IoSlice::new(head)])
        }
        900..950 => rustix::io::pwrite(file, &bytes, offset).map_err(Into::into),
        950..1200 => file.read(&mut bytes),
        1200..1500 => file.read_at(&mut bytes, offset),
        1500..1600 => file.read_vectored(&mut [IoSliceMut::new(tail), IoSliceMut::new(head)]),
        1600..1800 => file.seek(SeekFrom::Start(offset)).map(|_| 0),
        // Through the library, this would end the lease.
        1800..1850 => {
            rustix::fs::seek(file, rustix::fs::SeekFrom::End(-5)).map(|_| 0).map_err(Into::into)
        }
        1850..1950 => file.metadata().map(|metadata| metadata.len() as usize),
        1950..1980 => file.write_at(&bytes, u64::MAX - offset),
        1980..1992 => file.sync_data().map(|()| 0),
        1992..1996 => file.set_len(offset).map(|()| 0),
        _ => {
            let flags = rustix::fs::fcntl_getfl(file).unwrap() ^ rustix::fs::OFlags::APPEND;
            rustix::fs::fcntl_setfl(file, flags).map(|()| 0).map_err(Into::into)
        }
    };
    count.map(|count| (count as u64, bytes)).map_err(|error| error.raw_os_error())
}

#[test]
fn random_calls_give_what_the_kernel_gives() {
    under_client(|| {
        let (file, twin) = (leased("mnt/f", 0), open_with("twin", 0));
        for seed in 0..6000 {
            assert!(random_call(&file, seed) == random_call(&twin, seed), "call {seed} differs");
            let positions = [&file, &twin].map(|mut file| file.stream_position().unwrap());
            assert_eq!(positions[0], positions[1], "after call {seed}");
        }
        assert_holds(Path::new("mnt/f"), &fs::read("twin").unwrap());
        assert!(queued_writes() > 500 && status("/client/reads") > 500);
    });
}

#[test]
fn overlapping_writes_land_in_the_order_in_which_they_returned() {
    under_client(|| {
        fs::write("mnt/f", [0; 16 * KIB]).unwrap();
        let files = [open_with("mnt/f", 0), open_with("mnt/f", 0), open_with("mnt/f", 0)];
        let turn = shared_counter();
        // Turn `n` overwrites all that earlier turns wrote from byte `8 * n` on.
        let take_turns = |index: u64| {
            for number in (index..1500).step_by(3) {
                while turn.load(SeqCst) != number {
                    std::thread::yield_now();
                }
                let bytes = number.to_le_bytes().repeat(1500 - number as usize);
                files[index as usize].write_all_at(&bytes, 8 * number).unwrap();
                turn.fetch_add(1, SeqCst);
            }
        };
        let child = fork(|| take_turns(0));
        std::thread::scope(|scope| {
            scope.spawn(|| take_turns(1));
            take_turns(2);
        });
        assert_eq!(join(child), Some(0));
        let expected: Vec<u8> = (0..1500_u64).flat_map(u64::to_le_bytes).collect();
        assert!(fs::read("mnt/f").unwrap().starts_with(&expected));
        assert!(queued_writes() > 1000);
    });
}

/// Requires that a file is records of writer and sequence, with each writer's in order.
#[track_caller]
fn count_records<const WRITERS: usize>(path: &str) -> [u32; WRITERS] {
    let (bytes, mut counts) = (fs::read(path).unwrap(), [0; WRITERS]);
    for found in bytes.chunks(RECORD_BYTES) {
        assert_eq!(found, record(found[0], counts[found[0] as usize]));
        counts[found[0] as usize] += 1;
    }
    counts
}

const RECORD_BYTES: usize = 37;

fn record(writer: u8, sequence: u32) -> [u8; RECORD_BYTES] {
    let mut bytes = [0xee; RECORD_BYTES];
    bytes[0] = writer;
    bytes[1..5].copy_from_slice(&sequence.to_le_bytes());
    bytes
}

#[test]
fn appends_from_several_processes_and_threads_are_whole() {
    under_client(|| {
        let append = |mut file: &File, writer| {
            (0..1500).for_each(|sequence| file.write_all(&record(writer, sequence)).unwrap());
        };
        let file = leased("mnt/log", libc::O_APPEND);
        let children = [
            fork(|| append(&file, 0)),
            fork(|| append(&open_with("mnt/log", libc::O_APPEND), 1)),
            fork(|| (0..1500).for_each(|at| _ = rustix::io::write(&file, &record(2, at)).unwrap())),
        ];
        append(&file, 3);
        assert_eq!(children.map(join), [Some(0); 3]);
        assert_eq!(count_records("mnt/log"), [1500; 4]);

        for (path, flags) in [("mnt/appended", libc::O_APPEND), ("mnt/shared", 0)] {
            let file = &leased(path, flags);
            std::thread::scope(|scope| {
                (0..3).for_each(|writer| _ = scope.spawn(move || append(file, writer)))
            });
            assert_eq!(count_records(path), [1500; 3]);
        }
        assert!(queued_writes() > 3000);
    });
}

const RWF_APPEND: i32 = 0x10;
const RWF_NOAPPEND: i32 = 0x20;

/// Writes an `X` at offset 2, unless the flags say otherwise.
fn write_with_flags(file: &File, flags: i32) {
    let vector = libc::iovec { iov_base: c"X".as_ptr().cast_mut().cast(), iov_len: 1 };
    // SAFETY: the vector is valid.
    assert_eq!(unsafe { libc::pwritev2(file.as_raw_fd(), &vector, 1, 2, flags) }, 1);
}

#[test]
fn flags_that_override_append_put_bytes_where_they_say() {
    under_client(|| {
        let cases = [
            ("mnt/0", libc::O_APPEND, RWF_NOAPPEND, "abXdef"),
            ("mnt/1", 0, RWF_APPEND, "abcdefX"),
        ];
        for (path, open_flags, flags, expected) in cases {
            let mut file = leased(path, open_flags);
            file.write_all(b"abcdef").unwrap();
            write_with_flags(&file, flags);
            assert_eq!(fs::read_to_string(path).unwrap(), expected);
        }
    });
}

#[test]
fn flags_that_override_append_spare_queued_bytes_in_a_race() {
    under_client(|| {
        for round in 0..200 {
            let (path, is_append) = (format!("mnt/{round}"), round % 2 == 0);
            let file = &leased(&path, if is_append { libc::O_APPEND } else { 0 });
            let start = std::sync::Barrier::new(2);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    start.wait();
                    write_with_flags(file, if is_append { RWF_NOAPPEND } else { RWF_APPEND });
                });
                file.write_all_at(b"abcdef", 0).unwrap();
                start.wait();
                if is_append {
                    rustix::io::write(file, b"Y").unwrap();
                } else {
                    write_with_flags(file, RWF_APPEND);
                }
            });
            let expected = if is_append { "abXdefY" } else { "abcdefXX" };
            assert_eq!(fs::read_to_string(path).unwrap(), expected);
        }
    });
}

#[test]
fn an_asynchronous_read_sees_a_write_past_the_old_end() {
    under_client(|| {
        let (mut context, mut bytes, mut event) = (0_u64, [0_u8; 4], [0_u64; 4]);
        // SAFETY: the kernel fills in the number.
        assert_eq!(unsafe { libc::syscall(libc::SYS_io_setup, 1, &raw mut context) }, 0);
        let file = leased("mnt/f", 0);
        file.write_all_at(b"late", 100).unwrap();
        // A `struct iocb` for a read.
        let request = [0, 0, (file.as_raw_fd() as u64) << 32, &raw mut bytes as u64, 4, 100, 0, 0];
        let (requests, one) = ([&raw const request], 1_usize);
        // SAFETY: everything outlives the request, for which the second call waits.
        unsafe {
            libc::syscall(libc::SYS_io_submit, context, one, &raw const requests);
            libc::syscall(libc::SYS_io_getevents, context, one, one, &raw mut event, null::<u8>());
        }
        assert_eq!((event[2], &bytes), (4, b"late"));
    });
}

#[test]
fn a_synchronous_mount_queues_nothing() {
    under_client(|| {
        shell("$WSB umount mnt; $WSB mount -o sync a.img mnt");
        let mut file = open_with("mnt/f", 0);
        (0..100).for_each(|_| file.write_all(b"durable").unwrap());
        assert!(queued_writes() == 0 && status("/log_commits") >= 100);
    });
}

#[test]
fn writers_that_seek_a_shared_offset_to_the_end_overwrite_nothing() {
    under_client(|| {
        let file = leased("mnt/f", 0);
        let append = || {
            for _ in 0..1000 {
                (&file).seek(SeekFrom::End(0)).unwrap();
                (&file).write_all(&[1; 100]).unwrap();
            }
        };
        let child = fork(append);
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(append)));
        assert_eq!(join(child), Some(0));
        assert_holds(Path::new("mnt/f"), &vec![1; 4 * 1000 * 100]);
    });
}

static TARGET: AtomicI32 = AtomicI32::new(-1);
static WRITTEN: AtomicI32 = AtomicI32::new(0);

#[expect(invalid_runtime_symbol_definitions, reason = "a cancelled thread unwinds out of it")]
unsafe extern "C-unwind" {
    fn write(descriptor: i32, bytes: *const u8, length: usize) -> isize;
}

extern "C-unwind" fn write_next_record() {
    let bytes = record(1, WRITTEN.load(SeqCst) as u32);
    // SAFETY: the length is that of the bytes.
    assert_eq!(unsafe { write(TARGET.load(SeqCst), bytes.as_ptr(), RECORD_BYTES) }, 37);
    WRITTEN.fetch_add(1, SeqCst);
}

#[test]
fn a_signal_handler_may_write_in_the_middle_of_a_write() {
    under_client(|| {
        let mut file = leased("mnt/f", 0);
        TARGET.store(file.as_raw_fd(), SeqCst);
        let mut count = 0;
        // SAFETY: the handler only writes, and this thread outlives the one that signals it.
        let this = unsafe {
            libc::signal(libc::SIGUSR1, write_next_record as *const () as usize);
            libc::pthread_self()
        };
        std::thread::scope(|scope| {
            let signaller = scope.spawn(|| {
                while WRITTEN.load(SeqCst) < 100 {
                    // SAFETY: as above.
                    unsafe { libc::pthread_kill(this, libc::SIGUSR1) };
                    std::thread::sleep(Duration::from_micros(100));
                }
            });
            while !signaller.is_finished() && count < 2_000_000 {
                file.write_all(&record(0, count)).unwrap();
                count += 1;
            }
        });
        assert_eq!(count_records("mnt/f"), [count, WRITTEN.load(SeqCst) as u32]);
    });
}

#[test]
fn a_cancelled_thread_stops_in_write_and_leaves_the_queue_usable() {
    extern "C-unwind" fn write_for_ever(_: *mut c_void) -> *mut c_void {
        loop {
            write_next_record();
        }
    }
    under_client(|| {
        let mut file = leased("mnt/f", 0);
        TARGET.store(file.as_raw_fd(), SeqCst);
        let (mut thread, mut outcome) = (0, null_mut());
        // SAFETY: the thread's frames have nothing to drop, and the two ABIs differ only in that.
        unsafe {
            type Start = extern "C" fn(*mut c_void) -> *mut c_void;
            let start = std::mem::transmute::<*const (), Start>(write_for_ever as _);
            assert_eq!(libc::pthread_create(&mut thread, null(), start, null_mut()), 0);
            while WRITTEN.load(SeqCst) < 1000 {
                std::thread::yield_now();
            }
            libc::pthread_cancel(thread);
            libc::pthread_join(thread, &mut outcome);
        }
        assert_eq!(outcome as isize, -1);
        lease(&file);
        let before = queued_writes();
        (0..100).for_each(|sequence| file.write_all(&record(0, sequence)).unwrap());
        assert!(queued_writes() > before);
        let [ours, theirs] = count_records("mnt/f");
        assert!(ours == 100 && theirs >= WRITTEN.load(SeqCst) as u32);
    });
}

#[test]
fn times_set_id_bits_and_size_limits_hold() {
    under_client(|| {
        let time = |path| fs::metadata(path).map(|it| (it.mtime(), it.mtime_nsec())).unwrap();
        let mut file = leased("mnt/f", 0);
        for _ in 0..10 {
            fs::write("mnt/before", "1").unwrap();
            file.write_all(b"2").unwrap();
            fs::write("mnt/after", "3").unwrap();
            std::thread::sleep(Duration::from_millis(11));
            assert!(["mnt/before", "mnt/f", "mnt/after"].map(time).is_sorted());
        }
        file.write_all(b"4").unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_eq!(time("mnt/f"), (0, 0));

        lease(&file);
        let limit = libc::rlimit { rlim_cur: 100, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the limit is valid, and no handler is replaced.
        unsafe {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &limit);
        }
        assert_fails(file.write_at(b"5", 100), Errno::FBIG);
        rustix::process::setrlimit(Resource::Fsize, Rlimit { current: None, maximum: None })
            .unwrap();

        lease(&file);
        set_mode(Path::new("mnt/f"), 0o4777);
        let before = queued_writes();
        (0..100).for_each(|_| file.write_all(b"6").unwrap());
        assert!(queued_writes() == before && status("/client/refused/set_id") > 0);
    });
}
