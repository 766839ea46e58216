//! Decides which threads wait for requests, and where.
//!
//! Most of a request's time goes into waking two idle cores, the server's and then the caller's.
//! So while one caller makes a streak of requests, one thread *escorts* it and the others rest:
//!
//! - The escort moves to the caller's core, and replies under `SCHED_IDLE`. The kernel then takes
//!   that core for idle and wakes the caller there, so the two take turns and no core is woken.
//! - If it may not do that, or if the caller does not wait, it polls for the next request.
//!
//! An escort can be held up, by a slow request or by a thread that wants its core. The *warden*
//! notices within two ticks, raises it and calls a resting thread. No lock is held and no
//! file-system code runs under `SCHED_IDLE`.
//!
//! fuser owns the threads and their blocking reads. The crew acts only inside handlers, in a
//! [`Turn`].

mod room;
mod scheduler;
mod streak;
mod trail;

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec};

use self::room::Room;
use self::scheduler::{Load, Thread};
use self::streak::Streak;

/// Threads block in `fsync` and on device reads, so a small machine needs more than it has cores,
/// and each keeps 2 MiB of buffers outside `--memory`.
const THREADS_MIN: usize = 8;
const THREADS_MAX: usize = 12;

/// How often the warden looks, while there is anything to look at.
const TICK: Duration = Duration::from_micros(500);
/// So many ticks without a request are a lull, in which the crew returns to blocking reads.
const LULL_TICKS: u32 = 6;
/// How long an escort polls after a reply to a waiting caller, and after one that ran ahead.
const POLL_TIME: Duration = Duration::from_micros(100);
const POLL_TIME_AHEAD: Duration = Duration::from_micros(400);
/// Requests that take longer than a wake-up are better served side by side.
const SERIAL_SERVICE_MAX: Duration = Duration::from_micros(25);

/// The threads that serve one connection.
#[derive(Default)]
pub struct Crew {
    state: Mutex<State>,
    resting: Condvar,
    warden: Condvar,
    /// While this is unset, every thread waits in a blocking read.
    means: OnceLock<Means>,
}

struct Means {
    connection: OwnedFd,
    load: Load,
    can_lower: bool,
}

#[derive(Default)]
struct State {
    /// Threads that are in fuser's read or on their way there.
    reading: usize,
    resting: usize,
    /// Requests in hand for which a caller waits.
    awaited: usize,
    /// Requests so far, by which the warden sees progress.
    requests: u64,
    streak: Streak,
    room: Room,
    /// Whether one thread is to serve alone. The last to leave fuser's read becomes the escort.
    is_solo: bool,
    escort: Option<Thread>,
    /// The thread that may be under `SCHED_IDLE`. Only it clears this, so the warden watches it
    /// even after it has been dismissed.
    lowered: Option<Thread>,
}

/// What the thread that caused a request, named by its id, does until the reply.
#[derive(Clone, Copy)]
pub enum Origin {
    Waiting(u32),
    /// It reads what came before, so another core serves it best.
    Working(u32),
    /// It has moved on, and the request is quick as a rule.
    Gone,
}

impl Crew {
    /// The number of threads that fuser must start.
    pub fn size() -> usize {
        std::thread::available_parallelism().map_or(1, usize::from).clamp(THREADS_MIN, THREADS_MAX)
    }

    /// Lets the crew escort callers on `connection`. Call this before the first request.
    pub fn start_escorting(self: &Arc<Self>, connection: OwnedFd) -> std::io::Result<()> {
        let Some(load) = Load::open() else { return Ok(()) };
        self.state.lock().reading = Self::size();
        let can_lower = Thread::can_be_lowered();
        self.means.get_or_init(|| Means { connection, load, can_lower });
        let crew = Arc::clone(self);
        std::thread::Builder::new().name("wsb-warden".into()).spawn(move || crew.watch()).map(drop)
    }

    /// Call this first in every handler.
    pub fn begin(&self, origin: Origin) -> Turn<'_> {
        let began = Instant::now();
        let mut turn = Turn { crew: self, origin, began, pause: Duration::ZERO };
        let Some(means) = self.means.get() else { return turn };
        let mut state = self.state.lock();
        state.reading -= 1;
        state.requests += 1;
        turn.pause = state.streak.pause(began);
        let is_solo = state.is_solo;
        let goes_solo = match origin {
            Origin::Gone => is_solo,
            _ if state.awaited > 0 => {
                state.streak.disturb();
                false
            }
            Origin::Waiting(thread) | Origin::Working(thread) => {
                state.streak.request(thread, began)
                    && state.room.allows(is_solo, began, || means.load.leaves_room())
            }
        };
        state.awaited += usize::from(matches!(origin, Origin::Waiting(_)));
        if !goes_solo {
            self.end_solo(&mut state);
        } else if !is_solo {
            state.is_solo = true;
            self.warden.notify_one();
        }
        turn
    }

    /// Dismisses the escort, and sees to it that some thread reads the next request.
    fn end_solo(&self, state: &mut State) {
        state.is_solo = false;
        if let Some(escort) = state.escort.take() {
            escort.unpin();
        }
        if state.reading == 0 {
            self.call_resting_thread(state);
        }
    }

    fn call_resting_thread(&self, state: &mut State) {
        if self.resting.notify_one() {
            state.resting -= 1;
            state.reading += 1;
        }
    }

    /// The warden's life. fuser lets the kernel unmount only once every handler has returned, so
    /// a lull ends all rest.
    fn watch(&self) {
        let means = self.means.wait();
        let (mut state, mut quiet_ticks) = (self.state.lock(), 0);
        loop {
            while !state.is_solo && state.resting == 0 && state.lowered.is_none() {
                self.warden.wait(&mut state);
            }
            let requests = state.requests;
            MutexGuard::unlocked(&mut state, || std::thread::sleep(TICK));
            quiet_ticks = if state.requests == requests { quiet_ticks + 1 } else { 0 };
            if quiet_ticks > 0 || state.lowered != state.escort {
                // It may have lost its core even before it sent its reply.
                state.lowered.map(Thread::raise);
            }
            if quiet_ticks == 0 {
                continue;
            }
            let is_held_up = means.has_request();
            if is_held_up && state.is_solo && state.lowered.is_some() {
                state.room.ban(Instant::now());
            }
            if is_held_up || quiet_ticks >= LULL_TICKS {
                self.call_resting_thread(&mut state);
                self.end_solo(&mut state);
            }
        }
    }
}

impl Means {
    /// Whether a read would return at once, be it with an error.
    fn has_request(&self) -> bool {
        let mut connection = [PollFd::new(&self.connection, PollFlags::IN)];
        rustix::event::poll(&mut connection, Some(&Timespec::default())) != Ok(0)
    }

    fn poll(&self, time: Duration) {
        let start = Instant::now();
        while !self.has_request() && start.elapsed() < time {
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
}

/// What a thread does around its reply.
enum Part {
    Read,
    Rest,
    Poll(Duration),
    Follow(u32),
}

impl Turn<'_> {
    /// Sends the reply, and returns when this thread should read the next request. Hold no lock.
    pub fn finish(self, reply: impl FnOnce()) {
        let Some(means) = self.crew.means.get() else { return reply() };
        let (this, now) = (Thread::current(), Instant::now());
        match self.choose_part(means, this, now) {
            Part::Read => reply(),
            Part::Rest => {
                reply();
                let mut state = self.crew.state.lock();
                if state.is_solo {
                    state.resting += 1;
                    self.crew.resting.wait(&mut state);
                } else {
                    state.reading += 1;
                }
            }
            Part::Poll(time) => {
                trail::leave();
                reply();
                means.poll(time);
            }
            Part::Follow(caller) => {
                let is_beside = trail::follow(caller, self.pause, now) && this.lower();
                reply();
                if is_beside {
                    this.raise();
                }
                let mut state = self.crew.state.lock();
                state.lowered = None;
                if state.escort != Some(this) {
                    // It may have pinned itself after it was dismissed.
                    trail::leave();
                } else if !is_beside {
                    drop(state);
                    means.poll(POLL_TIME);
                }
            }
        }
    }

    fn choose_part(&self, means: &Means, this: Thread, now: Instant) -> Part {
        let mut state = self.crew.state.lock();
        if !matches!(self.origin, Origin::Gone) {
            state.streak.reply(now);
        }
        if let Origin::Waiting(_) = self.origin {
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
            Origin::Working(_) => Part::Poll(POLL_TIME_AHEAD),
            _ if !means.can_lower => Part::Poll(POLL_TIME),
            Origin::Waiting(caller) if state.lowered.is_none() => {
                state.lowered = Some(this);
                Part::Follow(caller)
            }
            _ => Part::Read,
        }
    }
}
