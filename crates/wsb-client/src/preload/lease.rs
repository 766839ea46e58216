//! The process's queues, and getting them from the daemon.
//!
//! A queue outlives its lease and serves the next file. A forked child has none: the kernel zeroes
//! the table for it and leaves out the shared memory.
//!
//! A lease has one lock for writes and one for calls, so that a sync holds up no writer. Its
//! binding changes only under both.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::ops::{Deref, DerefMut};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

use super::system::{self, Identity};
use crate::handshake::{LEASE, Offer, Token, socket_name};
use crate::queue::{Call, QUEUE_BYTES, Queue, Writer};

const LEASES_MAX: usize = 64;
/// How long a caller polls before it sleeps. That covers a commit or a read of a fast device.
const POLL_NS: u64 = 400_000;

type Table = [Lease; LEASES_MAX];
static TABLE: AtomicPtr<Table> = AtomicPtr::new(null_mut());
static IS_ANY_GRANTED: AtomicBool = AtomicBool::new(false);

/// All zeros is a lease without a queue.
pub struct Lease {
    writing: AtomicBool,
    calling: AtomicBool,
    /// About how many calls the lease has served.
    pub uses: AtomicU32,
    has_queue: UnsafeCell<bool>,
    binding: UnsafeCell<core::mem::MaybeUninit<Binding>>,
    written: UnsafeCell<Written>,
}

#[derive(Clone, Copy)]
struct Binding {
    queue: Queue,
    token: Token,
    file: Identity,
    survey: Survey,
}

/// What the lock for writes guards.
#[derive(Default)]
pub struct Written {
    pub writer: Writer,
    /// The end of the furthest write.
    pub end: u64,
    /// How much of the ring has been faulted in.
    pub warm_bytes: usize,
    /// Whether queued writes may make the file longer.
    pub may_extend: bool,
}

/// What is too slow to find out for each lease.
#[derive(Clone, Copy, Default)]
struct Survey {
    expiry_ns: u64,
    is_mount_synchronous: bool,
    /// The kernel cuts asynchronous reads off at the size that it knows.
    has_asynchronous_io: bool,
}

impl Survey {
    fn refresh(&mut self, descriptor: c_int, now_ns: u64) {
        if now_ns >= self.expiry_ns {
            self.expiry_ns = now_ns + 1_000_000_000;
            self.is_mount_synchronous = system::may_be_on_sync_mount(descriptor);
            self.has_asynchronous_io = system::may_use_asynchronous_io();
        }
    }
}

/// Why a descriptor has no lease.
pub enum Refusal {
    ForNow,
    ForGood,
}

struct Lock<'a>(&'a AtomicBool);

impl<'a> Lock<'a> {
    /// Gives up soon, since the holder may be the code that a signal handler interrupted.
    fn take(lock: &'a AtomicBool, retries: u32) -> Option<Self> {
        for _ in 0..retries {
            if !lock.swap(true, Acquire) {
                return Some(Self(lock));
            }
            system::sched_yield();
        }
        (!lock.swap(true, Acquire)).then(|| Self(lock))
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

/// A live lease on the right file, with one of its locks.
pub struct Held<T: 'static> {
    pub queue: Queue,
    guarded: *mut T,
    _lock: Lock<'static>,
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the lock guards it.
        unsafe { &*self.guarded }
    }
}

impl<T> DerefMut for Held<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock guards it.
        unsafe { &mut *self.guarded }
    }
}

/// Why a lease cannot be used.
pub enum Unusable {
    Busy,
    Over,
}

impl Lease {
    pub fn at(index: usize) -> Option<&'static Self> {
        // SAFETY: the table is never unmapped.
        unsafe { TABLE.load(Acquire).as_ref() }?.get(index)
    }

    pub fn for_write(&'static self, file: Identity) -> Result<Held<Written>, Unusable> {
        self.hold(Lock::take(&self.writing, 64), file, self.written.get())
    }

    pub fn for_call(&'static self, file: Identity) -> Result<Held<()>, Unusable> {
        self.hold(Lock::take(&self.calling, 2), file, core::ptr::dangling_mut())
    }

    fn hold<T>(
        &self,
        lock: Option<Lock<'static>>,
        file: Identity,
        guarded: *mut T,
    ) -> Result<Held<T>, Unusable> {
        let lock = lock.ok_or(Unusable::Busy)?;
        let is_live = |binding: &Binding| binding.file == file && binding.queue.is_leased();
        let queue = self.binding(&lock).filter(is_live).ok_or(Unusable::Over)?.queue;
        self.uses.store(self.uses.load(Relaxed).saturating_add(1), Relaxed);
        Ok(Held { queue, guarded, _lock: lock })
    }

    fn binding(&self, _either: &Lock<'_>) -> Option<Binding> {
        // SAFETY: both change only under both locks, and the flag says that there is a binding.
        unsafe { (*self.has_queue.get()).then(|| (*self.binding.get()).assume_init()) }
    }

    /// Sets the binding, and unmaps the queue of the old one if that is another.
    fn bind(&self, both: &(Lock<'_>, Lock<'_>), new: Option<Binding>) {
        let old = self.binding(&both.0);
        // SAFETY: with both locks held nobody else looks at the lease or uses its queue.
        unsafe {
            let mut written = Written::default();
            match old {
                Some(old) if new.is_some_and(|new| new.token == old.token) => {
                    written.warm_bytes = (*self.written.get()).warm_bytes;
                }
                Some(old) => _ = system::munmap(old.queue.memory().as_ptr(), QUEUE_BYTES),
                None => {}
            }
            *self.written.get() = written;
            *self.has_queue.get() = new.map(|new| (*self.binding.get()).write(new)).is_some();
        }
        self.uses.store(0, Relaxed);
    }

    fn lock_both(&self) -> Option<(Lock<'_>, Lock<'_>)> {
        Some((Lock::take(&self.calling, 0)?, Lock::take(&self.writing, 0)?))
    }

    /// Asks the daemon for a lease, on this entry's queue if it has one.
    fn begin(
        &self,
        both: &(Lock<'_>, Lock<'_>),
        descriptor: c_int,
        file: Identity,
    ) -> Result<(), Refusal> {
        let spare = self.binding(&both.0);
        let mut offer = Offer { token: spare.map_or(0, |spare| spare.token), ..Offer::default() };
        let before_ns = system::clock_ns();
        // SAFETY: the command has the size of an offer.
        if unsafe { system::ioctl(descriptor, LEASE.into(), &raw mut offer) } != 0 {
            let is_busy = system::errno() == system::EBUSY;
            return Err(if is_busy { Refusal::ForNow } else { Refusal::ForGood });
        }
        // In another time namespace our stamps would mean nothing to the daemon.
        if !(before_ns..=system::clock_ns()).contains(&offer.clock_ns) {
            return Err(Refusal::ForGood);
        }
        // Another thread may have replaced the descriptor.
        if offer.inode != file.inode || system::identity(descriptor) != Some(file) {
            return Err(Refusal::ForNow);
        }
        let mut survey = spare.map_or_else(Survey::default, |spare| spare.survey);
        survey.refresh(descriptor, before_ns);
        if survey.is_mount_synchronous {
            return Err(Refusal::ForGood);
        }
        let queue = match spare {
            Some(spare) if spare.token == offer.token => spare.queue,
            _ => fetch_queue(&offer).ok_or(Refusal::ForGood)?,
        };
        self.bind(both, Some(Binding { queue, token: offer.token, file, survey }));
        call(&queue, Call::Begin).ok_or(Refusal::ForNow)?;
        let may_extend = queue.terms().may_extend.load(Relaxed) != 0 && !survey.has_asynchronous_io;
        // SAFETY: both locks are held.
        unsafe { (*self.written.get()).may_extend = may_extend };
        IS_ANY_GRANTED.store(true, Relaxed);
        Ok(())
    }
}

fn fetch_queue(offer: &Offer) -> Option<Queue> {
    let (name, token) = (socket_name(offer.socket), offer.token.to_ne_bytes());
    let file = system::fetch_descriptor(&name, offer.network, &token)?;
    let memory = system::map(QUEUE_BYTES, Some(&file), system::MADV_DONTFORK)?;
    // SAFETY: the daemon sealed the file at this size, and only `bind` unmaps it.
    Some(unsafe { Queue::new(memory) })
}

fn table() -> Option<&'static Table> {
    if TABLE.load(Acquire).is_null() {
        let new = system::map(size_of::<Table>(), None, system::MADV_WIPEONFORK)?.as_ptr();
        if TABLE.compare_exchange(null_mut(), new.cast(), SeqCst, SeqCst).is_err() {
            // SAFETY: nobody else has seen this mapping.
            unsafe { system::munmap(new, size_of::<Table>()) };
        }
    }
    // SAFETY: the table is never unmapped, and zeros are valid in it.
    unsafe { TABLE.load(Acquire).as_ref() }
}

/// Whether the process has ever had a lease.
pub fn is_any_granted() -> bool {
    IS_ANY_GRANTED.load(Relaxed)
}

/// Returns the index of a lease for the descriptor, which is open on `file`.
pub fn acquire(descriptor: c_int, file: Identity) -> Result<usize, Refusal> {
    let table = table().ok_or(Refusal::ForGood)?;
    let (mut spare, mut vacant) = (None, None);
    for (index, lease) in table.iter().enumerate() {
        let Some(both) = lease.lock_both() else { continue };
        match lease.binding(&both.0) {
            Some(Binding { queue, file: leased, .. }) if queue.is_leased() => {
                // Such a lease is on the file's only handle, so the descriptor is a duplicate.
                if leased == file && queue.terms().may_extend.load(Relaxed) != 0 {
                    return Ok(index);
                }
            }
            Some(binding) if binding.queue.is_served() => {
                if binding.file.device == file.device {
                    spare.get_or_insert((index, both));
                }
            }
            _ => {
                lease.bind(&both, None);
                vacant.get_or_insert((index, both));
            }
        }
    }
    let (index, both) = spare.or(vacant).ok_or(Refusal::ForNow)?;
    table[index].begin(&both, descriptor, file).map(|()| index)
}

pub fn ring_doorbell(queue: &Queue) {
    let doorbell = queue.doorbell();
    doorbell.core.store(system::sched_getcpu() as u32, Relaxed);
    doorbell.rings.fetch_add(1, SeqCst);
    if doorbell.has_sleeper.load(SeqCst) != 0 && doorbell.has_sleeper.swap(0, SeqCst) != 0 {
        system::futex_wake(&doorbell.rings);
    }
}

/// Makes a call and waits. There is no answer if the lease or the daemon has ended.
pub fn call(queue: &Queue, call: Call) -> Option<i64> {
    queue.ask(call);
    ring_doorbell(queue);
    let sleep_from_ns = system::clock_ns() + POLL_NS;
    loop {
        if let Some(answer) = queue.answer() {
            return Some(answer).filter(|answer| *answer != -i64::from(system::ESTALE));
        } else if !queue.is_served() {
            return None;
        } else if system::clock_ns() < sleep_from_ns {
            system::sched_yield();
        } else {
            let (futex, value) = queue.await_answer();
            system::futex_wait(futex, value);
        }
    }
}
