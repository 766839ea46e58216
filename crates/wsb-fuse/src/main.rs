//! The `wsb-fuse` command and its daemon. Each layer uses only those below it:
//!
//! ```text
//! commands     one file per verb
//! daemon       the life of a mount: detaching, signals, shutdown
//! translator   FUSE requests to calls of wsb-core
//! control      how commands talk to a running daemon
//! leases       the queues of preload clients
//! latency      how long requests take
//! findings     the report of a check or a scrub
//! mounting     attaching, finding and removing mounts; mount options
//! crew         which threads wait for requests, and on which cores
//! kernel, log  what this kernel can do; where messages go
//! ```

mod commands;
mod control;
mod crew;
mod daemon;
mod findings;
mod kernel;
mod latency;
mod leases;
mod log;
mod mounting;
mod translator;

fn main() -> std::process::ExitCode {
    log::start();
    commands::run()
}
