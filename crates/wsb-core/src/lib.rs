//! WSBuffer's engine: a crash-safe POSIX file system in user space, on raw devices or image files.
//!
//! Start at [`Volume`] and [`File`], which are shaped like `std::fs`. Servers such as the FUSE
//! daemon use [`Inodes`].
//!
//! Each layer uses only those below it:
//!
//! | Layer               | Job                                                            |
//! |---------------------|----------------------------------------------------------------|
//! | `api`               | volumes, paths, open files, check, scrub, salvage              |
//! | `namespace`         | directories, links, attributes                                 |
//! | `data`              | scrap pages, OTflush, commits, the read cache                  |
//! | `store`             | superblocks, log, catalog, allocator, checkpoints, recovery    |
//! | `device`            | one trait; io_uring or pread/pwrite; Bcount                    |
//! | `memory`, `sxarray` | the frame pool; the concurrent radix tree                      |

mod api;
mod data;
mod device;
mod error;
mod memory;
#[cfg(all(test, feature = "model-check"))]
mod models;
mod namespace;
mod options;
mod sharded;
mod signal;
mod stats;
mod store;
mod sxarray;
mod sync;
mod units;

pub use api::{CheckReport, Escrow, File, FullPages, OpenOptions, SalvageReport, Volume};
#[cfg(feature = "simulator")]
pub use data::Step;
pub use data::{Advice, Allocate, FileType};
#[cfg(feature = "simulator")]
pub use device::{Device, simulator};
pub use error::{Error, Result};
pub use namespace::{
    DirEntry, InodeId, Inodes, Metadata, NewNode, Pin, ReadDir, RenameMode, SetAttributes, SetTime,
    XattrMode,
};
pub use options::{FormatOptions, Options, Tuning};
pub use stats::{DeviceStats, Space, Stats};
pub use store::{DeviceInfo, Info, State};
#[cfg(feature = "simulator")]
pub use sxarray::SxArray;
pub use units::BLOCK_BYTES;

/// Compiles the manual's examples with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/embedding.md")]
struct Manual;
