//! The `wsb-fuse` command and its daemon. Each layer uses only those below it:
//!
//! ```text
//! commands     one file per verb
//! daemon       the life of a mount: detaching, signals, shutdown
//! translator   FUSE requests to calls of wsb-core
//! control      how commands talk to a running daemon
//! mounting     attaching, finding and removing mounts; mount options
//! kernel, log  what this kernel can do; where messages go
//! ```

mod commands;
mod control;
mod daemon;
mod kernel;
mod log;
mod mounting;
mod translator;

fn main() -> std::process::ExitCode {
    log::start();
    commands::run()
}
