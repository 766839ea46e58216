//! An empty loop device, which a `fuseblk` mount needs as its source.
//!
//! The mount claims its source exclusively, so the volume's real devices cannot serve.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, loop_config,
};
use rustix::fs::{MemfdFlags, memfd_create};

/// Another process can take a free device between our finding it and configuring it.
const ATTEMPTS: u32 = 64;

/// The kernel frees the device once this is dropped and no mount uses it, even after a crash.
pub struct LoopDevice {
    /// The device node.
    pub path: PathBuf,
    _open: File,
}

impl LoopDevice {
    /// Binds a free loop device to an empty file in memory.
    pub fn attach_empty() -> io::Result<Self> {
        let control = File::open("/dev/loop-control")?;
        let backing = memfd_create("wsb-fuse", MemfdFlags::CLOEXEC)?;
        // SAFETY: the structure holds only integers, for which zero is valid.
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        config.fd = backing.as_raw_fd().cast_unsigned();
        config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;

        for _ in 0..ATTEMPTS {
            // SAFETY: this request takes no argument.
            let number = unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) };
            if number < 0 {
                break;
            }
            let path = PathBuf::from(format!("/dev/loop{number}"));
            let device = File::options().read(true).write(true).open(&path)?;
            // SAFETY: this request reads one `loop_config`, which outlives the call.
            if unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, &config) } == 0 {
                return Ok(Self { path, _open: device });
            }
            if io::Error::last_os_error().raw_os_error() != Some(libc::EBUSY) {
                break;
            }
        }
        Err(io::Error::last_os_error())
    }
}
