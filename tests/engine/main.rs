//! Holds the engine to its promises, through its public API and on simulated devices.
//! `docs/contributing.md` says what each module proves.

mod concurrency;
mod crashes;
mod devices;
mod faults;
mod full_volumes;
mod harness;
mod migration;
mod overtaken_reads;
mod reference;
mod scrubs;
mod self_checks;
