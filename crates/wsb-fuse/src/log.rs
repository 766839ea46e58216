//! Sends the messages of the engine and the daemon to standard error or the system log.

use std::sync::atomic::{AtomicBool, Ordering};

use syslog_tracing::{Facility, Options, Syslog};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::prelude::*;

static USES_SYSTEM_LOG: AtomicBool = AtomicBool::new(false);

/// Starts logging to standard error. Call it once.
pub fn start() {
    let system_log = Syslog::new(c"wsb-fuse", Options::LOG_PID, Facility::Daemon)
        .expect("the log is started once");
    let writer = system_log
        .with_filter(|_| USES_SYSTEM_LOG.load(Ordering::Relaxed))
        .or_else(std::io::stderr);
    // Reporting that standard error is closed would panic on standard error.
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
    // fuser warns of each request that is left to its defaults, such as locks and polls.
    let levels = Targets::new().with_default(Level::INFO).with_target("fuser", Level::ERROR);
    tracing_subscriber::registry()
        .with(lines.without_time().with_target(false).with_writer(writer))
        .with(levels)
        .init();
}

/// Sends all later messages to the system log.
pub fn use_system_log() {
    USES_SYSTEM_LOG.store(true, Ordering::Relaxed);
}
