//! The public API: volumes, paths and open files, and the offline check.

mod check;
mod file;
mod paths;
mod volume;

pub use check::CheckReport;
pub use file::{File, OpenOptions};
pub use volume::Volume;
