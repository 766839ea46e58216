//! Decides which threads wait for requests, and where.
//!
//! Most of a request's time goes into waking two idle cores, the server's and then the caller's.
//! So while one caller makes a streak of requests, one thread *escorts* it and the others rest:
//!
//! - The escort moves to the caller's core and *lowers* itself to `SCHED_IDLE`. The kernel then
//!   takes that core for idle and wakes the caller there, so the two take turns and no core is woken.
//! - If it may not do that, it polls for the next request.
//! - It leaves the pages that its writes fill to the *porter*.
//!
//! An escort can be held up, by a slow request or by a thread that wants its core. The *warden*
//! notices within two ticks, raises it and calls a resting thread.
//!
//! fuser owns the threads and their blocking reads. The crew acts only inside handlers, in a
//! [`Turn`].

mod porter;
mod room;
mod scheduler;
mod streak;
mod trail;
mod warden;

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use wsb_core::FullPages;

use self::porter::Porter;
use self::room::Room;
use self::scheduler::{Load, Thread};
use self::streak::Streak;

/// Threads block in `fsync` and on device reads, so a small machine needs more than it has cores,
/// and each keeps 2 MiB of buffers outside `--memory`.
const THREADS_MIN: usize = 8;
const THREADS_MAX: usize = 12;

/// How long an escort that is not beside its caller polls after a reply.
const POLL_TIME: Duration = Duration::from_micros(100);
/// A caller that pauses for longer gains too little from an escort that stays lowered.
const LOWERED_PAUSE_MAX: Duration = Duration::from_micros(50);
/// Requests that take longer than a wake-up are better served side by side.
const SERIAL_SERVICE_MAX: Duration = Duration::from_micros(25);

/// The threads that serve one connection.
#[derive(Default)]
pub struct Crew {
    /// Not parking_lot's, whose unlock can wait for a thread that has lost its core.
    state: Mutex<State>,
    resting: Condvar,

    /// While this is unset, every thread waits in a blocking read.
    means: OnceLock<Means>,
}

struct Means {
    connection: OwnedFd,
    load: Load,
    porter: Porter,
    warden: std::thread::Thread,
    /// The id of the thread to raise if the state's lock stays taken.
    last_lowered: AtomicU32,
}

#[derive(Default)]
struct State {
    /// Threads that are in fuser's read or on their way there.
    reading: usize,
    resting: usize,
    /// Calls for a resting thread that none has answered yet.
    calls: usize,
    /// Requests in hand for which a caller waits.
    awaited: usize,
    /// Requests so far, by which the warden sees progress.
    requests: u64,
    streak: Streak,
    room: Room,
    /// Whether one thread is to serve alone. The last to leave fuser's read becomes the escort.
    is_solo: bool,
    escort: Option<Thread>,
    can_lower: bool,
    is_lowered: bool,
    /// Whether the next request was left in the queue by an escort that had lost its core.
    is_next_late: bool,
}

impl State {
    fn lowered(&self) -> Option<Thread> {
        self.escort.filter(|_| self.is_lowered)
    }

    /// A change of policy costs a third of a request, so the escort stays lowered between them.
    fn lower(&mut self, means: &Means) {
        if let Some(escort) = self.escort.filter(|_| self.can_lower && !self.is_lowered) {
            means.last_lowered.store(escort.id(), Relaxed);
            self.is_lowered = escort.lower();
        }
    }

    fn raise(&mut self) {
        if self.lowered().is_some_and(|escort| !escort.raise()) {
            self.can_lower = false;
            tracing::warn!(
                "a thread cannot leave SCHED_IDLE, since the daemon's limits have changed"
            );
        }
        self.is_lowered = false;
    }
}

/// What the thread that caused a request, named by its id, does until the reply.
#[derive(Clone, Copy)]
pub enum Origin {
    Waiting(u32),
    /// It reads what came before, so another core serves it best.
    Working,
    /// It has moved on, and the request is quick as a rule.
    Gone,
}

impl Crew {
    /// The number of threads that fuser must start.
    pub fn size() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from).clamp(THREADS_MIN, THREADS_MAX)
    }

    /// Lets the crew escort callers on `connection`. Call this on the thread that will start fuser's.
    pub fn start_escorting(self: &Arc<Self>, connection: OwnedFd) -> std::io::Result<()> {
        // This count heeds a CPU quota, which polling would use up.
        let has_cores = std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        let Some(load) = Load::open().filter(|_| has_cores) else { return Ok(()) };
        scheduler::fix_io_priority();
        let can_lower = Thread::can_be_lowered();
        *self.lock() = State { reading: Self::size(), can_lower, ..State::default() };
        let (crew, porter) = (Arc::clone(self), Porter::start()?);
        let warden = std::thread::Builder::new().name("wsb-warden".into());
        let warden = warden.spawn(move || crew.watch())?.thread().clone();
        self.means.get_or_init(|| Means {
            connection,
            load,
            porter,
            warden,
            last_lowered: 0.into(),
        });
        Ok(())
    }

    /// Call this first in every handler.
    pub fn begin(&self, origin: Origin) -> Turn<'_> {
        let began = Instant::now();
        let mut turn = Turn {
            crew: self,
            origin,
            began,
            pause: Duration::ZERO,
            is_solo: false,
            has_handed_over: Cell::new(false),
        };
        let Some(means) = self.means.get() else { return turn };
        let mut state = self.lock();
        state.reading -= 1;
        state.requests += 1;
        turn.pause = state.streak.pause(began);
        // If nobody waited for it, the escort merely gave way to its caller.
        if std::mem::take(&mut state.is_next_late) && matches!(origin, Origin::Waiting(_)) {
            state.room.ban(began);
        }
        let is_solo = state.is_solo;
        let goes_solo = match origin {
            Origin::Gone => is_solo,
            Origin::Waiting(thread) if state.awaited == 0 => {
                state.streak.request(thread, began)
                    && state.room.allows(is_solo, began, || means.load.leaves_room())
            }
            Origin::Waiting(_) | Origin::Working => {
                state.streak.disturb();
                false
            }
        };
        state.awaited += usize::from(matches!(origin, Origin::Waiting(_)));
        if !goes_solo {
            self.end_solo(&mut state);
        } else if !is_solo {
            state.is_solo = true;
            means.warden.unpark();
        }
        turn.is_solo = goes_solo;
        turn
    }

    /// Dismisses the escort, and sees to it that some thread reads the next request.
    fn end_solo(&self, state: &mut State) {
        state.is_solo = false;
        state.raise();
        if let Some(escort) = state.escort.take() {
            escort.unpin();
        }
        if state.reading == 0 {
            self.call_resting_thread(state);
        }
    }

    fn call_resting_thread(&self, state: &mut State) {
        if state.resting > 0 {
            state.resting -= 1;
            state.reading += 1;
            state.calls += 1;
            self.resting.notify_one();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Means {
    /// Whether a read would return at once, be it with an error.
    fn has_request(&self) -> bool {
        let mut connection = [PollFd::new(&self.connection, PollFlags::IN)];
        rustix::event::poll(&mut connection, Some(&Timespec::default())) != Ok(0)
    }

    fn poll(&self) {
        let start = Instant::now();
        while !self.has_request() && start.elapsed() < POLL_TIME {
            // The caller may have woken on this very core.
            std::thread::yield_now();
        }
    }
}

/// One thread's work on one request.
#[must_use = "a turn ends with `finish`"]
pub struct Turn<'a> {
    crew: &'a Crew,
    origin: Origin,
    began: Instant,
    /// The time from the previous reply to this request.
    pause: Duration,
    is_solo: bool,
    has_handed_over: Cell<bool>,
}

/// What a thread does around its reply.
enum Part {
    Read,
    Rest,
    Poll,
    Follow(u32),
}

impl Turn<'_> {
    /// Submits pages that this request has filled, or has the porter do it if a core is free.
    pub fn submit(&self, pages: FullPages) -> wsb_core::Result<()> {
        let Some(means) = self.crew.means.get().filter(|_| self.is_solo) else {
            return pages.submit();
        };
        self.has_handed_over.set(true);
        means.porter.carry(pages)
    }

    /// Call this before starting a thread, which would inherit an escort's policy and core.
    pub fn dismiss_escort(&self) {
        if self.is_solo {
            self.crew.end_solo(&mut self.crew.lock());
        }
    }

    /// Sends the reply, and returns when this thread should read the next request. Hold no lock.
    pub fn finish(self, reply: impl FnOnce()) {
        let Some(means) = self.crew.means.get() else { return reply() };
        let (this, now) = (Thread::current(), Instant::now());
        match self.choose_part(means, this, now) {
            Part::Read => reply(),
            Part::Rest => {
                reply();
                let mut state = self.crew.lock();
                if state.is_solo {
                    state.resting += 1;
                    let called = self.crew.resting.wait_while(state, |state| state.calls == 0);
                    called.unwrap_or_else(PoisonError::into_inner).calls -= 1;
                } else {
                    state.reading += 1;
                }
            }
            Part::Poll => {
                trail::leave();
                reply();
                means.poll();
            }
            Part::Follow(caller) => {
                let is_beside = trail::follow(caller, self.pause, now);
                let mut state = self.crew.lock();
                let is_escort = state.escort == Some(this);
                match (is_escort, is_beside) {
                    (true, true) => state.lower(means),
                    (true, false) => state.raise(),
                    // It may have pinned itself after it was dismissed.
                    (false, _) => trail::leave(),
                }
                drop(state);
                reply();
                // A core that looks idle draws other work, such as the porter's.
                if self.has_handed_over.get() || self.pause > LOWERED_PAUSE_MAX {
                    self.crew.lock().raise();
                }
                if is_escort && !is_beside {
                    means.poll();
                }
            }
        }
    }

    fn choose_part(&self, means: &Means, this: Thread, now: Instant) -> Part {
        let mut state = self.crew.lock();
        if let Origin::Waiting(_) = self.origin {
            state.streak.reply(now);
            state.awaited -= 1;
            let was_slow = now - self.began > SERIAL_SERVICE_MAX;
            if state.escort == Some(this) && was_slow && means.has_request() {
                state.streak.disturb();
                self.crew.end_solo(&mut state);
            }
        }
        if state.is_solo && state.escort.is_none() && state.reading == 0 {
            state.escort = Some(this);
            trail::leave();
        }
        if state.is_solo && state.escort != Some(this) {
            return Part::Rest;
        }
        state.reading += 1;
        match self.origin {
            _ if !state.is_solo => Part::Read,
            _ if !state.can_lower => Part::Poll,
            Origin::Waiting(caller) => Part::Follow(caller),
            Origin::Working | Origin::Gone => Part::Read,
        }
    }
}
