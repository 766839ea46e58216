//! The library that is preloaded. Each layer uses only those below it:
//!
//! ```text
//! exports       the functions of libc that are replaced
//! calls         a read, write or sync through a lease, or else nothing
//! descriptors   which descriptors are worth a lease
//! lease         the process's queues, and getting them from the daemon
//! system        the parts of libc that all this needs
//! ```
//!
//! The code runs wherever `write` may: in signal handlers, in a `vfork` child, in a thread that is
//! being cancelled. So it never allocates and never waits long for a lock, and it reaches a
//! cancellation point only with no lock held. Any call can be left to the kernel instead, since
//! the daemon applies a file's queued writes before it serves a request for that file.

mod calls;
mod descriptors;
pub mod exports;
mod lease;
mod system;
