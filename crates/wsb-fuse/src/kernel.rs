//! What each Linux release offers a FUSE daemon, and what the daemon asks of it.

use std::str::FromStr;

use fuser::{InitFlags, KernelConfig};

/// The most that one read or write request carries.
pub const REQUEST_BYTES_MAX: u32 = 1 << 20;
/// Read-ahead, write-back and asynchronous requests that the kernel may have outstanding.
const BACKGROUND_REQUESTS_MAX: u16 = 64;

/// Capabilities that every release from 5.15 on offers.
const BASE_CAPABILITIES: InitFlags = InitFlags::FUSE_EXPORT_SUPPORT
    .union(InitFlags::FUSE_DONT_MASK)
    .union(InitFlags::FUSE_POSIX_ACL)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_DO_READDIRPLUS)
    .union(InitFlags::FUSE_READDIRPLUS_AUTO)
    .union(InitFlags::FUSE_PARALLEL_DIROPS)
    .union(InitFlags::FUSE_CACHE_SYMLINKS)
    .union(InitFlags::FUSE_NO_OPENDIR_SUPPORT)
    .union(InitFlags::FUSE_EXPLICIT_INVAL_DATA);

/// Later capabilities, each with a release that is too old to offer it.
const LATER_CAPABILITIES: [(InitFlags, Release); 2] = [
    (InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP, Release(6, 5)),
    (InitFlags::FUSE_HAS_SYNCFS, Release(7, 2)),
];

/// A Linux release. Some behaviour that matters has no capability flag, so only this tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(u32, u32);

/// What was agreed with the kernel.
#[derive(Clone, Copy, Default)]
pub struct Features {
    /// Writable handles bypass the page cache. Otherwise every handle writes through it.
    pub direct_handles: bool,
    /// Directories can be read without being opened.
    pub skips_opendir: bool,
}

impl Release {
    /// The oldest supported release.
    pub const OLDEST: Self = Self(5, 15);

    /// The running kernel's release.
    pub fn running() -> Self {
        rustix::system::uname().release().to_string_lossy().parse().unwrap_or(Self::OLDEST)
    }

    /// Whether `sync` and `syncfs` reach the daemon of a `fuseblk` mount.
    pub fn passes_sync_on(self) -> bool {
        self >= Self(6, 18)
    }

    /// Whether a direct write drops the pages that a racing read or fault has just cached
    /// (commit b359af8275a9). In 7.2 an `O_APPEND` write drops the wrong ones, until commit
    /// 26d7e1f5c407. Stable releases that have these fixes are not told from those that lack them.
    fn invalidates_after_direct_write(self) -> bool {
        self >= Self(6, 19) && self != Self(7, 2)
    }

    /// Asks for every useful capability that both this release and the connection have.
    pub fn negotiate(self, config: &mut KernelConfig) -> std::io::Result<Features> {
        let later = LATER_CAPABILITIES.iter().filter(|(_, too_old)| self > *too_old);
        let wanted = later.fold(BASE_CAPABILITIES, |flags, (flag, _)| flags | *flag);
        let agreed = wanted & config.capabilities();
        let refused = |what| std::io::Error::other(format!("FUSE refused the {what}"));
        config.add_capabilities(agreed).map_err(|_| refused("capabilities it offered"))?;
        config.set_max_write(REQUEST_BYTES_MAX).map_err(|_| refused("request size"))?;
        config.set_max_background(BACKGROUND_REQUESTS_MAX).map_err(|_| refused("queue length"))?;

        let direct_handles = agreed.contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP)
            && self.invalidates_after_direct_write();
        if direct_handles {
            // The requests of one long append must come in order, since a lease can move them.
            config.remove_capabilities(InitFlags::FUSE_ASYNC_DIO);
        }
        let skips_opendir = agreed.contains(InitFlags::FUSE_NO_OPENDIR_SUPPORT);
        Ok(Features { direct_handles, skips_opendir })
    }
}

/// Lets the kernel read one whole request ahead on a mount, where the handshake allows 128 KiB.
/// Further ahead is no faster: the reader's own core is then the limit.
pub fn widen_read_ahead(device_number: u64) {
    let (major, minor) = (rustix::fs::major(device_number), rustix::fs::minor(device_number));
    let suffix = if major == 0 { "" } else { "-fuseblk" };
    let setting = format!("/sys/class/bdi/{major}:{minor}{suffix}/read_ahead_kb");
    // Only root may, and not in every container.
    _ = std::fs::write(setting, (REQUEST_BYTES_MAX >> 10).to_string());
}

impl FromStr for Release {
    type Err = String;

    /// Reads the first two numbers of a text such as `6.1.0-18-amd64`.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut numbers = text.split(|letter: char| !letter.is_ascii_digit()).map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self(major, minor)),
            _ => Err(format!("'{text}' is not a Linux release such as 5.15")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Release;

    #[test]
    fn releases_compare_by_number() {
        let release = |text: &str| text.parse::<Release>().unwrap();
        assert!(!release("6.8.0-45-generic").passes_sync_on());
        assert!(release("6.18-rc1").passes_sync_on());
        assert!(release("10.0").passes_sync_on());
        assert!("6".parse::<Release>().is_err());
    }

    #[test]
    fn direct_handles_skip_the_release_that_mishandles_appends() {
        let releases = [(6, 18), (6, 19), (7, 1), (7, 2), (7, 3)];
        let are_coherent =
            releases.map(|(major, minor)| Release(major, minor).invalidates_after_direct_write());
        assert_eq!(are_coherent, [false, true, true, false, true]);
    }
}
