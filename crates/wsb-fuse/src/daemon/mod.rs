//! The life of a mount: open the volume, attach it, serve until an unmount or a signal, close.

mod allocator;
pub mod background;
mod panic;

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use wsb_core::{Options, Volume};

use crate::control::{Listener, Notice};
use crate::crew::Crew;
use crate::mounting::{Mount, MountOptions, Route};
use crate::translator::{Requests, Translator};

/// The path by which this program starts itself, even after its file has been replaced.
const THIS_PROGRAM: &str = "/proc/self/exe";
/// How soon everything becomes durable where the daemon never hears of `sync`.
const DURABLE_WITHOUT_SYNC: Duration = Duration::from_secs(1);

enum Event {
    Unmounted(std::io::Result<()>),
    Signalled,
}

/// A mounted volume whose requests are being served.
pub struct Daemon {
    translator: Arc<Translator>,
    control: Arc<Listener>,
    mount: Mount,
    events: mpsc::Receiver<Event>,
}

impl Daemon {
    /// Opens the volume on `devices` and mounts it on `directory`.
    pub fn start(
        route: Route,
        devices: &[PathBuf],
        directory: &Path,
        memory_bytes: Option<u64>,
        options: &MountOptions,
    ) -> Result<Self> {
        panic::end_process_on_panic();
        allocator::keep_footprint_small();
        let mut engine = Options {
            memory_bytes,
            read_only: options.is_read_only(),
            io_uring: options.io_uring,
            discard: options.discard,
            ..Options::default()
        };
        if !route.passes_sync_on(options) {
            engine.durable_within = DURABLE_WITHOUT_SYNC;
        }
        let volume = Arc::new(Volume::open(devices, &engine)?);
        let control = Listener::start(&volume)?;
        let translator = Arc::new(Translator::new(volume, &engine, options, Arc::clone(&control)));

        // From here on a signal must not leave a dead mount behind.
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
        let name = std::path::absolute(&devices[0])?;
        // A relative path would still lead to the directory under the mount.
        let directory = directory.canonicalize()?;
        let crew = Arc::new(Crew::default());
        let session = route
            .attach(
                Requests(Arc::clone(&translator), Arc::clone(&crew)),
                &name,
                &directory,
                options,
            )
            .with_context(|| format!("cannot mount on {}", directory.display()))?;
        translator.notify_through(session.notifier(), session.as_fd().try_clone_to_owned()?);
        if options.escorts {
            crew.start_escorting(session.as_fd().try_clone_to_owned()?)?;
        }
        let mount = Mount::require(&directory)?;
        crate::kernel::widen_read_ahead(mount.device_number);

        let (unmounted, events) = mpsc::channel();
        let signalled = unmounted.clone();
        std::thread::spawn(move || unmounted.send(Event::Unmounted(session.run())));
        std::thread::spawn(move || {
            signals.forever().next().map(|_| signalled.send(Event::Signalled))
        });
        Ok(Self { translator, control, mount, events })
    }

    /// Serves until the volume is unmounted or a signal arrives, then closes the volume.
    pub fn run(self) -> Result<()> {
        let served = match self.events.recv()? {
            Event::Unmounted(served) => served.context("the FUSE connection failed"),
            Event::Signalled => detach(&self.mount),
        };
        let outcome = self.translator.close().context("the final flush failed").and(served);
        // Frees the devices, unless a detached mount is still in use: then our exit does.
        drop(self.translator);
        self.control
            .tell(&Notice::Closed(outcome.as_ref().err().map(|error| format!("{error:#}"))));
        outcome
    }
}

/// Has another process unmount. A thread of ours would wait in the kernel for our own replies,
/// and if we were killed meanwhile it would keep the connection open and never end.
fn detach(mount: &Mount) -> Result<()> {
    let status = Command::new(THIS_PROGRAM)
        .args(["detach", &mount.device_number.to_string()])
        .arg(&mount.path)
        .status()
        .context("cannot start the process that unmounts")?;
    status.success().then_some(()).ok_or_else(|| anyhow!("cannot unmount {}", mount.path.display()))
}
