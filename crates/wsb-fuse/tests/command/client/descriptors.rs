//! However a descriptor is copied, replaced or inherited, each write reaches the file that it names.

use std::ffi::c_void;
use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryMessage, SendAncillaryMessage};

use super::*;
use crate::harness::assert_fails;

#[track_caller]
fn assert_text(path: &str, text: &str) {
    assert_eq!(fs::read_to_string(path).unwrap(), text);
}

#[test]
fn duplicates_children_and_programs_share_one_offset() {
    under_client(|| {
        let mut file = leased("mnt/f", 0);
        let mut duplicate = file.try_clone().unwrap();
        for _ in 0..50 {
            file.write_all(b"a").unwrap();
            duplicate.write_all(b"b").unwrap();
        }
        assert_eq!(join(fork(|| (0..50).for_each(|_| file.write_all(b"c").unwrap()))), Some(0));
        file.write_all(b"d").unwrap();
        let script = "for i in $(seq 50); do printf e; done; exec printf f";
        assert!(
            Command::new("sh").args(["-c", script]).stdout(duplicate).status().unwrap().success()
        );
        file.write_all(b"g").unwrap();
        assert_eq!(file.stream_position().unwrap(), 203);
        assert!(queued_writes() > 50);
        assert_text(
            "mnt/f",
            &format!("{}{}d{}fg", "ab".repeat(50), "c".repeat(50), "e".repeat(50)),
        );
    });
}

#[test]
fn a_vfork_child_may_replace_the_descriptor() {
    extern "C" fn child(numbers: *mut c_void) -> i32 {
        // SAFETY: the parent passes two open descriptors, and waits.
        unsafe {
            let [leased, other] = *numbers.cast::<[i32; 2]>();
            libc::write(leased, c"b".as_ptr().cast(), 1);
            libc::dup2(other, leased);
            (0..40).map(|_| 1 - libc::write(leased, c"x".as_ptr().cast(), 1) as i32).sum()
        }
    }
    under_client(|| {
        let (mut file, other) = (leased("mnt/f", 0), open_with("mnt/other", 0));
        file.write_all(b"a").unwrap();
        let (mut stack, mut numbers) =
            (vec![0_u128; 1 << 14], [file.as_raw_fd(), other.as_raw_fd()]);
        let (top, flags) = (stack.as_mut_ptr_range().end, libc::CLONE_VM | libc::CLONE_VFORK);
        // SAFETY: this is `vfork`, on a stack of its own.
        let pid = unsafe {
            libc::clone(child, top.cast(), flags | libc::SIGCHLD, (&raw mut numbers).cast())
        };
        assert_eq!(join(Pid::from_raw(pid).unwrap()), Some(0));
        (0..40).for_each(|_| file.write_all(b"c").unwrap());
        assert_text("mnt/f", &format!("ab{}", "c".repeat(40)));
        assert_text("mnt/other", &"x".repeat(40));
    });
}

#[test]
fn a_reused_number_never_reaches_the_old_file() {
    // SAFETY: each is given a descriptor to close.
    let closers: [fn(i32); 4] = unsafe {
        [
            |number| _ = libc::close(number),
            |number| _ = libc::fclose(libc::fdopen(number, c"w".as_ptr())),
            |number| _ = libc::syscall(libc::SYS_close, number),
            |number| _ = libc::syscall(libc::SYS_close_range, number, number, 0),
        ]
    };
    under_client(|| {
        for (index, close) in closers.into_iter().enumerate() {
            for new in ["mnt/new", "outside"] {
                let old = format!("mnt/old-{index}-{}", new.len());
                let mut file = leased(&old, 0);
                file.write_all(b"old").unwrap();
                // Keeps the handle, and so the lease, alive.
                let (_duplicate, number) = (file.try_clone().unwrap(), file.into_raw_fd());
                close(number);
                let mut file = File::create(new).unwrap();
                assert_eq!(file.as_raw_fd(), number);
                file.write_all(b"new").unwrap();
                assert_text(new, "new");
                assert_text(&old, "old");
            }
        }
    });
}

#[test]
fn a_signal_handler_may_rotate_the_file_in_the_middle_of_a_write() {
    static NUMBERS: [AtomicI32; 2] = [const { AtomicI32::new(0) }; 2];
    extern "C" fn rotate() {
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(NUMBERS[0].swap(-1, SeqCst), NUMBERS[1].load(SeqCst)) };
    }
    under_client(|| {
        for round in 0..60 {
            let paths = ["old", "new"].map(|age| format!("mnt/{age}-{round}"));
            let (mut file, new) = (leased(&paths[0], 0), open_with(&paths[1], 0));
            let _keeps_lease = file.try_clone().unwrap();
            NUMBERS[0].store(new.as_raw_fd(), SeqCst);
            NUMBERS[1].store(file.as_raw_fd(), SeqCst);
            // SAFETY: the handler is safe anywhere, and this thread outlives the other.
            let this = unsafe {
                libc::signal(libc::SIGUSR1, rotate as *const () as usize);
                libc::pthread_self()
            };
            let mut count = 0_u32;
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(std::time::Duration::from_micros(200));
                    // SAFETY: as above.
                    unsafe { libc::pthread_kill(this, libc::SIGUSR1) };
                });
                while NUMBERS[0].load(SeqCst) != -1 {
                    file.write_all(&count.to_le_bytes()).unwrap();
                    count += 1;
                }
            });
            let found = paths.map(|path| fs::read(path).unwrap()).concat();
            assert!(found.into_iter().eq((0..count).flat_map(u32::to_le_bytes)), "round {round}");
        }
    });
}

#[test]
fn threads_that_share_an_offset_read_each_record_once() {
    under_client(|| {
        fs::write("mnt/f", (0..6000_u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>()).unwrap();
        let file = leased("mnt/f", 0);
        let read_all = || {
            let (mut found, mut bytes) = (Vec::new(), [0; 4]);
            while (&file).read(&mut bytes).unwrap() == 4 {
                found.push(u32::from_le_bytes(bytes));
                if found.len() % 200 == 0 {
                    // Revokes the lease under the other thread.
                    file.set_len(24_000).unwrap();
                }
            }
            found
        };
        let mut found = std::thread::scope(|scope| {
            [scope.spawn(read_all), scope.spawn(read_all)].map(|it| it.join().unwrap()).concat()
        });
        found.sort();
        assert!(found.into_iter().eq(0..6000) && status("/client/reads") > 0);
    });
}

#[test]
fn stdio_and_shell_redirections_mix_with_queued_writes() {
    under_client(|| {
        for (name, flags) in [("mnt/plain", 0), ("mnt/append", libc::O_APPEND)] {
            let mut file = leased(name, flags);
            // SAFETY: the stream owns a duplicate, and is closed once.
            unsafe {
                let stream = libc::fdopen(libc::dup(file.as_raw_fd()), c"w".as_ptr());
                for _ in 0..100 {
                    file.write_all(b"write ").unwrap();
                    libc::fputs(c"stdio ".as_ptr(), stream);
                    libc::fflush(stream);
                }
                libc::fclose(stream);
            }
            assert_text(name, &"write stdio ".repeat(100));
        }
        let before = queued_writes();
        shell(
            "count() { for i in $(seq $1 $2); do echo $i; done; }
            { count 1 100; seq 101 200; (count 201 300); count 301 400; } > mnt/log
            count 401 500 >> mnt/log
            exec 3>> mnt/log; count 501 600 >&3; echo 601 >> mnt/log; count 602 700 >&3
            seq 700 | cmp - mnt/log",
        );
        assert!(queued_writes() > before + 100);
    });
}

#[test]
fn a_passed_descriptor_continues_where_the_sender_stopped() {
    under_client(|| {
        let (near, far) = UnixStream::pair().unwrap();
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let receiver = fork(|| {
            let (mut control, mut byte) = (net::RecvAncillaryBuffer::new(&mut room), [0]);
            let buffers = &mut [IoSliceMut::new(&mut byte)];
            net::recvmsg(&far, buffers, &mut control, net::RecvFlags::empty()).unwrap();
            let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
                panic!("no descriptor came");
            };
            let mut file = File::from(files.next().unwrap());
            (0..100).for_each(|_| file.write_all(b"b").unwrap());
        });
        let mut file = leased("mnt/f", libc::O_APPEND);
        (0..100).for_each(|_| file.write_all(b"a").unwrap());
        let files = [file.as_fd()];
        let mut control = net::SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&near, &[IoSlice::new(&[0])], &mut control, net::SendFlags::empty()).unwrap();
        assert_eq!(join(receiver), Some(0));
        (&file).write_all(b"c").unwrap();
        assert_text("mnt/f", &format!("{}{}c", "a".repeat(100), "b".repeat(100)));
    });
}

#[test]
fn record_locks_outlast_a_lease() {
    under_client(|| {
        let lock =
            |file: &File| rustix::fs::fcntl_lock(file, FlockOperation::NonBlockingLockExclusive);
        let mut file = open_with("mnt/f", 0);
        lock(&file).unwrap();
        for _ in 0..2 {
            lease(&file);
            file.write_all(b"locked").unwrap();
            let rival = fork(|| assert_fails(lock(&open_with("mnt/f", 0)), Errno::AGAIN));
            assert_eq!(join(rival), Some(0));
        }
    });
}

#[test]
fn a_queue_allows_only_what_its_descriptor_allows() {
    under_client(|| {
        let mut file = File::create("mnt/f").unwrap();
        lease(&file);
        file.write_all(b"secret").unwrap();
        assert_fails(std::os::unix::fs::FileExt::read_at(&file, &mut [0], 0), Errno::BADF);

        // The same number, for the same file, with less access.
        let (_duplicate, number) = (file.try_clone().unwrap(), file.into_raw_fd());
        let path_only = rustix::fs::open("mnt/f", rustix::fs::OFlags::PATH, 0.into()).unwrap();
        // SAFETY: the number is ours.
        let mut file = unsafe {
            libc::syscall(libc::SYS_dup3, path_only.as_raw_fd(), number, 0);
            File::from_raw_fd(number)
        };
        assert_fails(file.write(b"more"), Errno::BADF);

        let mut offer = wsb_client::handshake::Offer::default();
        let reader = File::open("mnt/f").unwrap();
        // SAFETY: the command has the size of an offer.
        let outcome = unsafe {
            libc::ioctl(reader.as_raw_fd(), wsb_client::handshake::LEASE as _, &raw mut offer)
        };
        assert_eq!((outcome, offer.token), (-1, 0));
        assert_text("mnt/f", "secret");
    });
}
