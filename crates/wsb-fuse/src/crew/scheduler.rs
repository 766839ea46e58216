//! What the crew asks of Linux's scheduler, and what it reads there.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::process::Pid;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

/// A thread of the daemon, which any other may move or raise.
#[derive(Clone, Copy, PartialEq)]
pub struct Thread(Pid);

impl Thread {
    pub fn current() -> Self {
        thread_local!(static CURRENT: Thread = Thread(gettid()));
        CURRENT.with(|thread| *thread)
    }

    /// Makes the thread's core count as idle when the kernel places a thread that it wakes.
    pub fn lower(self) -> bool {
        self.set_policy(libc::SCHED_IDLE)
    }

    pub fn raise(self) -> bool {
        self.set_policy(libc::SCHED_OTHER)
    }

    fn set_policy(self, policy: i32) -> bool {
        let priority = 0i32;
        // SAFETY: the kernel's sched_param is one int, which outlives the call. musl has no wrapper.
        unsafe {
            libc::syscall(libc::SYS_sched_setscheduler, self.0.as_raw_pid(), policy, &priority) == 0
        }
    }

    /// Whether the daemon runs under the ordinary policy and may return to it, which takes
    /// `CAP_SYS_NICE` or an `RLIMIT_NICE` of 20. A thread that can be thrown away finds out.
    pub fn can_be_lowered() -> bool {
        let probe = || {
            // SAFETY: the call takes a plain number.
            let policy = unsafe { libc::syscall(libc::SYS_sched_getscheduler, 0) };
            policy == libc::c_long::from(libc::SCHED_OTHER)
                && Self::current().lower()
                && Self::current().raise()
        };
        std::thread::spawn(probe).join().unwrap_or(false)
    }

    /// Confines the thread to `core`, if the daemon may run there.
    pub fn pin(self, core: usize) -> bool {
        let mut only = CpuSet::new();
        core < CpuSet::MAX_CPU && daemon_cores().is_set(core) && {
            only.set(core);
            sched_setaffinity(Some(self.0), &only).is_ok()
        }
    }

    pub fn unpin(self) {
        _ = sched_setaffinity(Some(self.0), &daemon_cores());
    }
}

/// The cores of the main thread, which is never pinned and which `taskset` changes.
fn daemon_cores() -> CpuSet {
    sched_getaffinity(Some(rustix::process::getpid())).unwrap_or_default()
}

/// A short file in /proc that is read again and again.
struct Gauge(File);

impl Gauge {
    fn read<T>(&self, parse: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        let mut text = [0; 1024];
        let length = self.0.read_at(&mut text, 0).ok()?;
        parse(&text[..length])
    }
}

/// Tells whether the machine has time to spare.
pub struct Load(Gauge);

impl Load {
    pub fn open() -> Option<Self> {
        File::open("/proc/loadavg").ok().map(Gauge).map(Self)
    }

    /// Whether every thread that wants a core, the asking one included, can have one of ours.
    pub fn leaves_room(&self) -> bool {
        self.0.read(runnable_threads).is_some_and(|threads| threads <= daemon_cores().count())
    }
}

/// Tells on which core a thread of another process last ran.
pub struct Whereabouts {
    pub thread: u32,
    status: Option<Gauge>,
}

impl Whereabouts {
    pub fn of(thread: u32) -> Self {
        let status = File::open(format!("/proc/{thread}/task/{thread}/stat")).ok().map(Gauge);
        Self { thread, status }
    }

    pub fn core(&self) -> Option<usize> {
        self.status.as_ref()?.read(last_core)
    }
}

fn runnable_threads(load: &[u8]) -> Option<u32> {
    str::from_utf8(load).ok()?.split([' ', '/']).nth(3)?.parse().ok()
}

/// The 39th field. The second is a name in brackets, which may hold any byte.
fn last_core(status: &[u8]) -> Option<usize> {
    let after_name = status.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(36)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_with_an_awkward_name_is_found_on_each_core() {
        let visit = || {
            let whereabouts = Whereabouts::of(gettid().as_raw_pid() as u32);
            for core in (0..CpuSet::MAX_CPU).filter(|core| daemon_cores().is_set(*core)) {
                assert!(Thread::current().pin(core));
                assert_eq!(whereabouts.core(), Some(core));
            }
            assert!(!Thread::current().pin(CpuSet::MAX_CPU));
            Thread::current().unpin();
            assert_eq!(sched_getaffinity(None).unwrap(), daemon_cores());
        };
        std::thread::Builder::new().name("a) 1 (b".into()).spawn(visit).unwrap().join().unwrap();
        assert_eq!(Whereabouts::of(0).core(), None);
    }

    #[test]
    fn the_load_counts_threads_that_want_a_core() {
        assert_eq!(runnable_threads(b"0.52 1.58 0.59 13/467 9021\n"), Some(13));
    }
}
