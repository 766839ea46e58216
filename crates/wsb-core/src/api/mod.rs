//! The public API: volumes, paths and open files, the offline check, and salvage.

mod check;
mod file;
mod paths;
mod salvage;
mod volume;

pub use check::CheckReport;
pub use file::{File, OpenOptions};
pub use salvage::SalvageReport;
#[cfg(all(test, not(feature = "model-check")))]
pub(crate) use salvage::salvage;
pub use volume::Volume;
