//! The locks and atomics through which threads hand state over.
//!
//! For the models they are shuttle's, which make every use a point where threads can switch. A lock
//! that is held across such a point must come from here; leaf locks and statistics need not.

pub(crate) use self::chosen::*;

#[cfg(not(all(test, feature = "model-check")))]
mod chosen {
    pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
    pub use std::thread::yield_now;

    pub use dashmap::Entry;
    pub use parking_lot::{Mutex, MutexGuard, RwLock};

    pub type DashMap<K, V> = dashmap::DashMap<K, V, foldhash::fast::RandomState>;
}

#[cfg(all(test, feature = "model-check"))]
mod chosen {
    pub use shuttle::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
    pub use shuttle::thread::yield_now;
    pub use shuttle_dashmap::{DashMap, Entry};
    pub use shuttle_parking_lot::{Mutex, MutexGuard, RwLock};
}
