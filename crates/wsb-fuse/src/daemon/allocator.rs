//! Keeps glibc's allocator from holding memory that `--memory` does not count.

/// Call this before any thread starts.
pub fn keep_footprint_small() {
    #[cfg(target_env = "gnu")]
    for (parameter, value) in [
        // fuser gives each thread a zeroed 16 MiB buffer and uses 1 MiB of it. Only as a mapping
        // of its own does the rest stay untouched, and left alone glibc raises this threshold.
        (libc::M_MMAP_THRESHOLD, 2 << 20),
        (libc::M_TRIM_THRESHOLD, 4 << 20),
        // Memory freed in one arena cannot serve another, and requests land on any thread.
        (libc::M_ARENA_MAX, 2),
    ] {
        // SAFETY: mallopt takes plain numbers, and no other thread is allocating yet.
        unsafe { libc::mallopt(parameter, value) };
    }
}
