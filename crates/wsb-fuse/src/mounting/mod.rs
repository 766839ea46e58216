//! Finding a volume's devices, attaching a FUSE connection to a directory, and finding and removing
//! such mounts.

mod attach;
mod discovery;
mod loop_device;
mod options;
mod table;

pub use attach::Route;
pub use discovery::{awaits_devices, find_devices};
pub use options::MountOptions;
pub use table::Mount;

/// The file system's name in the mount table, after `fuse.` or `fuseblk.`.
const SUBTYPE: &str = "wsb";
