//! Keeps inodes without a name alive until the kernel forgets them.
//!
//! A removed directory may be someone's working directory, and a removed file may be reached
//! through an `O_PATH` descriptor; neither sends an open. Lookups are not counted, since that
//! costs memory for each inode the kernel knows. So the first forget ends the stay. It is almost
//! always the last, and after an early one only such descriptors notice: they get `ESTALE`.

use std::time::Duration;

use dashmap::DashMap;
use parking_lot::RwLock;
use wsb_core::{InodeId, Pin};

/// How long a forget that the kernel has queued is given to reach a thread.
const FORGET_WAIT: Duration = Duration::from_millis(5);
/// The longest that a request waits for the deletions of others.
const DELETION_WAIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Nameless {
    kept: DashMap<InodeId, Pin>,
    /// Shared by the threads that are deleting.
    deleting: RwLock<()>,
}

impl Nameless {
    /// Call this before replying, since the forget can follow at once.
    pub fn keep(&self, pin: Pin) {
        self.kept.insert(pin.id(), pin);
    }

    /// Lets go of `id`, which deletes it unless it is open or has a name again.
    pub fn release(&self, id: InodeId) {
        if self.kept.contains_key(&id) {
            let _deleting = self.deleting.read();
            drop(self.kept.remove(&id));
        }
    }

    /// Waits until files that were unlinked and closed have given their space back.
    pub fn wait_for_deletions(&self) {
        if !self.kept.is_empty() {
            std::thread::sleep(FORGET_WAIT);
        }
        drop(self.deleting.try_write_for(DELETION_WAIT));
    }

    pub fn clear(&self) {
        self.kept.clear();
    }
}
