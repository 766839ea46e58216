//! The groups and capabilities of the process behind a request.
//!
//! A request names only a user and a group. The rest is read from /proc, which is slow, so ask
//! only in the rare cases that depend on it: set-id files and trusted attributes.

use rustix::thread::CapabilitySet;

/// The thread that made a request.
#[derive(Clone, Copy)]
pub struct Caller {
    uid: Option<u32>,
    gid: Option<u32>,
    thread: u32,
}

impl From<&fuser::Request> for Caller {
    fn from(request: &fuser::Request) -> Self {
        Self { uid: request.uid(), gid: request.gid(), thread: request.pid() }
    }
}

impl Caller {
    /// Whether the caller may change the mode of a file that belongs to `uid`.
    pub fn acts_as_owner(self, uid: u32) -> bool {
        self.uid == Some(uid) || self.has(CapabilitySet::FOWNER)
    }

    /// Whether the caller may keep the set-gid bit of a file in group `gid`.
    pub fn acts_as_member(self, gid: u32) -> bool {
        let lists_it = |groups: String| groups.split(' ').any(|group| group.parse() == Ok(gid));
        self.gid == Some(gid)
            || self.status("Groups:").is_some_and(lists_it)
            || self.has(CapabilitySet::FSETID)
    }

    /// Whether the caller is root and holds `capability`. /proc also shows capabilities that
    /// hold only in a user namespace, which anyone can make, so those of other users never count.
    pub fn has(self, capability: CapabilitySet) -> bool {
        let effective = || u64::from_str_radix(&self.status("CapEff:")?, 16).ok();
        self.uid == Some(0) && effective().is_none_or(|bits| bits & capability.bits() != 0)
    }

    /// A line of the thread's status, unless it is outside the daemon's pid namespace.
    fn status(self, key: &str) -> Option<String> {
        let status = std::fs::read(format!("/proc/{}/status", self.thread)).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().to_owned()))
    }
}
