//! Attaching a FUSE connection to a directory, and finding and removing such mounts.

mod attach;
mod loop_device;
mod options;
mod table;

pub use attach::Route;
pub use options::MountOptions;
pub use table::Mount;

/// The file system's name in the mount table, after `fuse.` or `fuseblk.`.
const SUBTYPE: &str = "wsb";
