//! The public API: volumes, paths and open files, the offline check, the scrub, and salvage.

mod check;
mod escrow;
mod file;
mod full_pages;
mod paths;
mod salvage;
mod scrub;
mod verifier;
mod volume;

pub use escrow::Escrow;
pub use file::{File, OpenOptions};
pub use full_pages::FullPages;
pub use salvage::SalvageReport;
#[cfg(all(test, not(feature = "model-check")))]
pub(crate) use salvage::salvage;
pub use verifier::CheckReport;
pub use volume::Volume;
