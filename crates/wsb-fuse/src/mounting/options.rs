//! The options of `mount -o`.

use rustix::mount::MountFlags;

use crate::kernel::Release;

/// Generic options: the word that sets a flag, the word that clears it, and the flag.
const FLAG_WORDS: [(&str, &str, MountFlags); 6] = [
    ("ro", "rw", MountFlags::RDONLY),
    ("nosuid", "suid", MountFlags::NOSUID),
    ("nodev", "dev", MountFlags::NODEV),
    ("noexec", "exec", MountFlags::NOEXEC),
    ("noatime", "relatime", MountFlags::NOATIME),
    ("sync", "async", MountFlags::SYNCHRONOUS),
];
/// Words of fstab that are meant for mount(8), that ask for what is always so, or that only spare
/// a file system some writes.
const IDLE_WORDS: &str = "defaults auto noauto nofail _netdev user users nouser owner group \
    default_permissions acl user_xattr errors=remount-ro atime diratime nodiratime lazytime nolazytime";
const IDLE_PREFIXES: [&str; 4] = ["x-", "X-", "comment=", "user="];

/// What `-o` asked for.
pub struct MountOptions {
    /// The generic flags of mount(2).
    pub flags: MountFlags,
    /// Whether users other than the one who mounts may enter.
    pub allow_other: bool,
    /// Whether the devices are told of freed space.
    pub discard: bool,
    /// Whether the engine may use io_uring.
    pub io_uring: bool,
    /// Whether a thread may follow a busy caller, or poll for its requests.
    pub escorts: bool,
    /// The newest release whose features may be used.
    pub kernel: Release,
}

impl MountOptions {
    /// Applies the words in order, so that a later one overrides an earlier one.
    pub fn parse(words: &[String]) -> anyhow::Result<Self> {
        let (flags, kernel) = (MountFlags::empty(), Release::running());
        let mut options = Self {
            flags,
            allow_other: false,
            discard: true,
            io_uring: true,
            escorts: true,
            kernel,
        };
        for word in words {
            options.apply(word).map_err(anyhow::Error::msg)?;
        }
        Ok(options)
    }

    fn apply(&mut self, word: &str) -> Result<(), String> {
        if let Some((set, _, flag)) =
            FLAG_WORDS.iter().find(|(set, clear, _)| word == *set || word == *clear)
        {
            self.flags.set(*flag, word == *set);
        } else if let Some(release) = word.strip_prefix("kernel=") {
            let release: Release = release.parse()?;
            if release < Release::OLDEST {
                return Err(format!("{word}: the oldest supported release is 5.15"));
            }
            self.kernel = release.min(Release::running());
        } else {
            match word {
                "allow_other" => self.allow_other = true,
                "discard" | "nodiscard" => self.discard = word == "discard",
                "no_escort" => self.escorts = false,
                "no_io_uring" => self.io_uring = false,
                "" => {}
                _ if IDLE_WORDS.split(' ').any(|idle| idle == word) => {}
                _ if IDLE_PREFIXES.iter().any(|prefix| word.starts_with(prefix)) => {}
                _ => {
                    return Err(format!(
                        "unknown mount option '{word}'; `wsb-fuse mount --help` lists them"
                    ));
                }
            }
        }
        Ok(())
    }

    /// Whether the volume must not change.
    pub fn is_read_only(&self) -> bool {
        self.flags.contains(MountFlags::RDONLY)
    }

    /// Whether reads update access times.
    pub fn keeps_access_times(&self) -> bool {
        !self.flags.intersects(MountFlags::RDONLY | MountFlags::NOATIME)
    }
}
