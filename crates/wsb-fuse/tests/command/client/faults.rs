//! Clients that die or stop, a daemon that dies, and a volume that fills up.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use rustix::process::{Signal, kill_process};

use super::*;
use crate::harness::{MIB, assert_fails, assert_holds, end_daemon, noise};

fn record(step: u64) -> Vec<u8> {
    noise(step, if step % 64 == 50 { 300_077 } else { 1 + step as usize * 997 % 5000 })
}

/// A child that writes records, and counts them once `finish` has returned too.
struct Writer {
    path: String,
    pid: Pid,
    steps: &'static AtomicU64,
}

impl Writer {
    fn start(path: String, flags: i32, finish: fn(&File) -> std::io::Result<()>) -> Self {
        let steps = shared_counter();
        let pid = fork(|| {
            let mut file = open_with(&path, flags);
            while file.write_all(&record(steps.load(SeqCst))).and_then(|()| finish(&file)).is_ok() {
                // Slow enough not to fill the volume.
                if steps.fetch_add(1, SeqCst) > 2000 {
                    std::thread::sleep(std::time::Duration::from_millis(20));
                }
            }
        });
        Self { path, pid, steps }
    }

    fn wait_for(&self, steps: u64) {
        while self.steps.load(SeqCst) < steps {
            let status = rustix::process::waitpid(Some(self.pid), WaitOptions::NOHANG).unwrap();
            assert!(status.is_none(), "the writer of {} ended", self.path);
            std::thread::yield_now();
        }
    }

    /// Requires a prefix of the records, which holds all the counted ones if `is_whole`.
    fn verify(&self, is_whole: bool) {
        let (found, steps) = (fs::read(&self.path).unwrap(), self.steps.load(SeqCst));
        let mut expected = (0..steps).map(record).collect::<Vec<_>>().concat();
        assert!(!is_whole || found.len() >= expected.len(), "{} lost a write", self.path);
        expected.extend(record(steps));
        assert!(expected.starts_with(&found), "{} is no prefix of its writes", self.path);
    }
}

#[test]
fn killed_and_stopped_clients_lose_nothing_and_block_nobody() {
    under_client(|| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut stopped = Vec::new();
        // More than there may be queues.
        for round in 0..status("/client/queues_max") + 2 {
            let flags = if round % 4 < 2 { 0 } else { libc::O_APPEND };
            let writer = Writer::start(format!("mnt/{round}"), flags, |_| Ok(()));
            writer.wait_for(random.u64(100..400));
            if round % 2 == 0 {
                kill_process(writer.pid, Signal::KILL).unwrap();
                assert_eq!(join(writer.pid), None);
                writer.verify(true);
            } else {
                kill_process(writer.pid, Signal::STOP).unwrap();
                rustix::process::waitpid(Some(writer.pid), WaitOptions::UNTRACED).unwrap();
                writer.verify(true);
                stopped.push(writer);
            }
            assert!(status("/client/queues") <= status("/client/queues_max"));
        }
        assert!(queued_writes() > 400);
        wait_until("the queues to be reclaimed", || status("/client/queues") == 0);
        for writer in stopped {
            let steps = writer.steps.load(SeqCst);
            kill_process(writer.pid, Signal::CONT).unwrap();
            writer.wait_for(steps + 100);
            kill_process(writer.pid, Signal::KILL).unwrap();
            join(writer.pid);
            writer.verify(true);
        }
    });
}

#[test]
fn when_the_daemon_dies_calls_fail_and_synced_bytes_survive() {
    under_client(|| {
        let mut random = fastrand::Rng::with_seed(2);
        let kills = std::env::var("WSB_KILLS").map_or(3, |count| count.parse().unwrap());
        for _ in 0..kills {
            let mut idle = leased("mnt/idle", 0);
            let synced = [
                Writer::start("mnt/fsync".into(), 0, File::sync_data),
                Writer::start("mnt/append".into(), libc::O_APPEND, File::sync_all),
                Writer::start("mnt/o_sync".into(), libc::O_SYNC, |_| Ok(())),
            ];
            let unsynced = Writer::start("mnt/unsynced".into(), 0, |_| Ok(()));
            synced
                .iter()
                .chain([&unsynced])
                .for_each(|writer| writer.wait_for(random.u64(50..150)));
            assert!(status("/client/syncs") > 50);
            end_daemon(Pid::from_raw(status("/pid") as i32).unwrap(), Signal::KILL);
            assert!(idle.write(b"late").is_err() && idle.sync_all().is_err());
            drop(idle);
            synced
                .iter()
                .chain([&unsynced])
                .for_each(|writer| assert_eq!(join(writer.pid), Some(0)));
            shell("$WSB umount mnt; $WSB mount --memory 256M a.img mnt");
            synced.iter().for_each(|writer| writer.verify(true));
            if fs::exists(&unsynced.path).unwrap() {
                unsynced.verify(false);
            }
            shell("rm mnt/*");
        }
    });
}

#[test]
fn a_sync_and_a_rename_cover_what_other_descriptors_have_queued() {
    under_client(|| {
        fs::write("mnt/synced", [0; 100]).unwrap();
        fs::write("mnt/replaced", "old").unwrap();
        let (first, second) = (open_with("mnt/synced", 0), open_with("mnt/synced", 0));
        let mut draft = leased("mnt/draft", 0);
        [&first, &second].into_iter().for_each(lease);
        draft.write_all(b"new").unwrap();
        fs::rename("mnt/draft", "mnt/replaced").unwrap();
        let daemon = Pid::from_raw(status("/pid") as i32).unwrap();
        first.write_all_at(&[7; 100], 0).unwrap();
        second.sync_all().unwrap();
        end_daemon(daemon, Signal::KILL);
        drop((first, second, draft));
        shell("$WSB umount mnt; $WSB mount a.img mnt");
        assert_holds(Path::new("mnt/synced"), &[7; 100]);
        assert_ne!(fs::read("mnt/replaced").unwrap(), b"");
    });
}

#[test]
fn no_space_comes_from_write_and_every_counted_byte_is_kept() {
    under_client(|| {
        let free_bytes =
            || rustix::fs::statfs("mnt").map(|it| it.f_bavail * it.f_bsize as u64).unwrap();
        let (mut dense, sparse) = (leased("mnt/dense", 0), leased("mnt/sparse", 0));
        let (bytes, mut counts) = (noise(1, 50_001), [0, 0]);
        let error = loop {
            // Each of the sparse file's writes takes two blocks.
            let outcome = dense.write(&bytes[counts[0] % bytes.len()..]).and_then(|count| {
                counts[0] += count;
                sparse.write_all_at(&[9, 9], counts[1] as u64 * 8192 + 4095)
            });
            match outcome {
                Ok(()) => counts[1] += 1,
                failure => break failure,
            }
        };
        assert_fails(error, Errno::NOSPC);
        assert!(free_bytes() < MIB as u64 && queued_writes() > 1000);
        dense.sync_all().and_then(|()| sparse.sync_all()).unwrap();
        assert_holds(
            Path::new("mnt/dense"),
            &bytes.repeat(counts[0] / bytes.len() + 1)[..counts[0]],
        );
        let found = fs::read("mnt/sparse").unwrap();
        assert!((0..counts[1]).all(|index| found[index * 8192 + 4095..][..2] == [9, 9]));
        assert!(status("/client/revoked/space") > 0);
    });
}

#[test]
fn unmounting_keeps_what_a_lease_has_queued() {
    under_client(|| {
        let mut file = leased("mnt/f", 0);
        file.write_all(b"queued").unwrap();
        end_daemon(Pid::from_raw(status("/pid") as i32).unwrap(), Signal::TERM);
        assert!(file.write(b"late").is_err());
        shell("$WSB mount a.img mnt");
        assert_holds(Path::new("mnt/f"), b"queued");
    });
}
