//! Tests of the `wsb-fuse` command as people use it, on real mounts.
//!
//! A test that needs what the machine lacks says so and returns, unless `CI=true`.

#[macro_use]
mod harness;

mod bad_input;
mod client;
mod coherence;
mod devices;
mod kills;
mod lifecycle;
mod memory;
mod permissions;
mod posix;
mod reports;
mod round_trips;
mod system;
