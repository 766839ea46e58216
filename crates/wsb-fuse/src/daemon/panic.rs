//! Ends the daemon when any of its threads panics.
//!
//! A thread that died alone would leave its locks held and its callers waiting. Once the process
//! is gone they get `ENOTCONN`, and the next mount recovers as after any crash.

/// Installs the hook that logs a panic and aborts.
pub fn end_process_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let backtrace = std::backtrace::Backtrace::force_capture();
        tracing::error!(
            "internal error; the daemon is ending, and synced data is safe: thread {} {panic}\n\
             {backtrace}",
            thread.name().unwrap_or("without a name")
        );
        std::process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    #[test]
    fn a_panic_in_another_thread_ends_the_process_with_a_message() {
        const IS_CHILD: &str = "WSB_TEST_PANIC_CHILD";
        if std::env::var_os(IS_CHILD).is_some() {
            let no_core = rustix::process::Rlimit { current: Some(0), maximum: Some(0) };
            rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
            crate::log::start();
            super::end_process_on_panic();
            _ = std::thread::spawn(|| panic!("a broken invariant")).join();
            return;
        }
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
            .env(IS_CHILD, "1")
            .output()
            .unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(message.contains("internal error") && message.contains("a broken invariant"));
    }
}
