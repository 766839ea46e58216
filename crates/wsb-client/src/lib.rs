//! The preload client, which takes a program's data calls off FUSE. It follows CrossFS, with the
//! daemon in the place of the firmware.
//!
//! ```text
//! preload     the functions that replace libc's; exported only from the shared library
//! handshake   how a descriptor gets a queue
//! queue       the shared memory, with the client's end and the daemon's
//! ```

#![cfg_attr(preload, no_std)]

pub mod handshake;
#[cfg(all(not(test), any(target_arch = "x86_64", target_arch = "aarch64")))]
#[doc(hidden)]
pub mod preload;
pub mod queue;

/// The shared library. On processors other than x86-64 and AArch64 it replaces nothing.
#[cfg(not(preload))]
pub const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libwsb_client.so"));

#[cfg(preload)]
#[panic_handler]
fn abort_on_panic(_: &core::panic::PanicInfo) -> ! {
    #[link(name = "c")]
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
