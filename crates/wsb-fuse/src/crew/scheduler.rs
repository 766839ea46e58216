//! What the crew asks of Linux's scheduler, and what it reads there.

use std::fs::File;
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::RawDir;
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

    pub fn with_id(id: u32) -> Option<Self> {
        Pid::from_raw(id.try_into().ok()?).map(Self)
    }

    pub fn id(self) -> u32 {
        self.0.as_raw_pid().cast_unsigned()
    }

    /// Visits the daemon's threads that are lowered or pinned.
    pub fn for_each_confined(mut visit: impl FnMut(Self)) {
        let Ok(tasks) = File::open("/proc/self/task") else { return };
        let (mut buffer, has_cores) = ([MaybeUninit::uninit(); 2048], daemon_cores().count() > 1);
        let mut tasks = RawDir::new(tasks, &mut buffer);
        while let Some(Ok(task)) = tasks.next() {
            let id = task.file_name().to_str().ok().and_then(|name| name.parse().ok());
            let Some(thread) = id.and_then(Self::with_id) else { continue };
            let is_pinned = || sched_getaffinity(Some(thread.0)).is_ok_and(|set| set.count() == 1);
            if thread.has_policy(libc::SCHED_IDLE) || has_cores && is_pinned() {
                visit(thread);
            }
        }
    }

    /// How long the thread has had a core.
    pub fn running_time(self) -> Option<Duration> {
        // The clock of one thread, as pthread_getcpuclockid names it.
        let clock = !self.0.as_raw_pid() << 3 | 6;
        let mut time = MaybeUninit::<libc::timespec>::zeroed();
        // SAFETY: the call writes only `time`, for which zeros are valid too.
        let (outcome, time) =
            unsafe { (libc::clock_gettime(clock, time.as_mut_ptr()), time.assume_init()) };
        (outcome == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    fn has_policy(self, policy: i32) -> bool {
        // SAFETY: the call takes a plain number.
        unsafe {
            libc::syscall(libc::SYS_sched_getscheduler, self.0.as_raw_pid())
                == libc::c_long::from(policy)
        }
    }

    /// Makes the thread's core count as idle when the kernel places a thread that it wakes.
    pub fn lower(self) -> bool {
        self.set_policy(libc::SCHED_IDLE)
    }

    /// Returns false if the thread lives on under `SCHED_IDLE`.
    pub fn raise(self) -> bool {
        self.set_policy(libc::SCHED_OTHER) || !self.has_policy(libc::SCHED_IDLE)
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
            let this = Self::current();
            this.has_policy(libc::SCHED_OTHER) && this.lower() && this.raise()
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

/// Without an I/O priority of its own, a lowered thread's requests would be of the idle class. Gives
/// this thread, and those that it starts, the one that they have now by default.
pub fn fix_io_priority() {
    const THREAD: i32 = 1;
    const CLASS_SHIFT: u32 = 13;
    const BEST_EFFORT: i32 = 2;
    let level = (rustix::process::getpriority_process(None).unwrap_or(0) + 20) / 5;
    // SAFETY: the calls take plain numbers.
    unsafe {
        if libc::syscall(libc::SYS_ioprio_get, THREAD, 0) >> CLASS_SHIFT == 0 {
            libc::syscall(libc::SYS_ioprio_set, THREAD, 0, BEST_EFFORT << CLASS_SHIFT | level);
        }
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

/// Tells what a thread of any process is doing, without allocating.
pub struct Whereabouts {
    pub thread: u32,
    status: Option<Gauge>,
}

impl Whereabouts {
    pub fn of(thread: u32) -> Self {
        let mut path = std::io::Cursor::new([0; 64]);
        _ = write!(path, "/proc/{thread}/task/{thread}/stat");
        let path = str::from_utf8(&path.get_ref()[..path.position() as usize]).unwrap_or_default();
        let status = File::open(path).ok().map(Gauge);
        Self { thread, status }
    }

    /// Where it last ran.
    pub fn core(&self) -> Option<usize> {
        self.field(39)
    }

    pub fn is_runnable(&self) -> bool {
        self.field(3) == Some('R')
    }

    /// Counts as proc_pid_stat(5) does. The second field is a name in brackets, which may hold any byte.
    fn field<T: std::str::FromStr>(&self, number: usize) -> Option<T> {
        self.status.as_ref()?.read(|status| {
            let after_name = status.rsplit(|byte| *byte == b')').next()?;
            str::from_utf8(after_name).ok()?.split_whitespace().nth(number - 3)?.parse().ok()
        })
    }
}

fn runnable_threads(load: &[u8]) -> Option<u32> {
    str::from_utf8(load).ok()?.split([' ', '/']).nth(3)?.parse().ok()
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
            assert!(whereabouts.is_runnable());
            assert!(!Thread::current().pin(CpuSet::MAX_CPU));
            Thread::current().unpin();
            assert_eq!(sched_getaffinity(None).unwrap(), daemon_cores());
        };
        std::thread::Builder::new().name("a) 1 (b".into()).spawn(visit).unwrap().join().unwrap();
        assert_eq!(Whereabouts::of(0).core(), None);
    }

    #[test]
    fn a_thread_that_inherits_the_idle_policy_is_found() {
        let is_found = || {
            let mut found = Vec::new();
            Thread::for_each_confined(|thread| found.push(thread));
            found.contains(&Thread::current())
        };
        let parent = move || {
            assert!(!is_found());
            assert!(Thread::current().running_time() > Some(Duration::ZERO));
            assert!(Thread::current().lower());
            assert!(std::thread::spawn(is_found).join().unwrap());
        };
        std::thread::spawn(parent).join().unwrap();
    }

    #[test]
    fn the_load_counts_threads_that_want_a_core() {
        assert_eq!(runnable_threads(b"0.52 1.58 0.59 13/467 9021\n"), Some(13));
    }
}
