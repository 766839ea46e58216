//! How commands talk to a running daemon.
//!
//! Questions are reads of hidden extended attributes, so the kernel routes them and checks who
//! may ask. What takes long or outlasts the mount goes over an abstract socket with a random name:
//! a command sends one [`Request`], and the daemon answers with one [`Notice`] a line.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::num::NonZeroU64;
use std::ops::ControlFlow;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rustix::net::sockopt::socket_peercred;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use wsb_core::Volume;

use crate::findings::Findings;
use crate::latency::{Histogram, Latencies};
use crate::mounting::Mount;

/// The attribute that holds a [`Status`] as JSON.
pub const STATUS_ATTRIBUTE: &str = "system.wsb.status";
/// The attribute that holds a [`wsb_core::Info`] as JSON.
pub const INFO_ATTRIBUTE: &str = "system.wsb.info";
/// The attribute that holds the token in the name of the daemon's socket.
pub const SOCKET_ATTRIBUTE: &str = "system.wsb.socket";
/// How long after an unmount a daemon that still serves is taken to have another mount.
const LAST_MOUNT_WAIT: Duration = Duration::from_secs(10);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The state of a mounted volume.
#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    /// The daemon's process.
    pub pid: u32,
    /// Whether writable handles bypass the kernel's page cache.
    pub direct_handles: bool,
    /// How soon writes become durable without `fsync`.
    pub durable_within_ms: u64,
    /// How long the daemon has taken to serve requests.
    pub latencies: Latencies<Histogram>,
    /// The preload client's traffic.
    pub client: crate::leases::ClientStats,
    /// The engine's counters.
    #[serde(flatten)]
    pub stats: wsb_core::Stats,
}

/// What a command asks of a daemon.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Tell of the daemon's end.
    Watch,
    /// Scrub at this many bytes a second, for as long as the command listens.
    Scrub(Option<NonZeroU64>),
    /// Add the device at this absolute path. It is part of the volume once this is accepted.
    Add { device: OsString, force: bool },
}

/// What a daemon tells a command.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// The request is being served. This or `Failed` comes first.
    Accepted,
    /// The request has come to nothing, for this reason.
    Failed(String),
    /// The bytes that are done, and their total.
    Progress(u64, u64),
    /// The scrub has ended.
    Scrubbed(Findings),
    /// The last mount has gone and the final flush has begun.
    Closing,
    /// The volume is closed, with this failure if any.
    Closed(Option<String>),
}

fn socket_address(token: &[u8]) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name([b"wsb-fuse/", token].concat())
}

fn send(mut peer: &UnixStream, message: &impl Serialize) -> std::io::Result<()> {
    peer.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// The next message, or `None` once the peer has gone.
fn receive<T: DeserializeOwned>(peer: &mut impl BufRead) -> std::io::Result<Option<T>> {
    let mut line = String::new();
    match peer.read_line(&mut line) {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(None),
        outcome => outcome.map(|_| serde_json::from_str(&line).ok()),
    }
}

/// The daemon's side of the socket.
pub struct Listener {
    token: String,
    volume: Weak<Volume>,
    /// The commands that wait for the daemon to end.
    watchers: Mutex<Vec<UnixStream>>,
    scrubbing: Mutex<()>,
}

impl Listener {
    /// Starts to serve commands that run as root or as the mount's owner.
    pub fn start(volume: &Arc<Volume>) -> Result<Arc<Self>> {
        let token = format!("{:016x}", fastrand::u64(..));
        let socket = UnixListener::bind_addr(&socket_address(token.as_bytes())?)
            .context("cannot make the control socket")?;
        let (volume, watchers, scrubbing) = (Arc::downgrade(volume), Mutex::default(), ().into());
        let listener = Arc::new(Self { token, volume, watchers, scrubbing });
        let shared = Arc::clone(&listener);
        std::thread::Builder::new()
            .name("wsb-control".into())
            .spawn(move || socket.incoming().flatten().for_each(|peer| shared.admit(peer)))?;
        Ok(listener)
    }

    fn admit(self: &Arc<Self>, peer: UnixStream) {
        let is_trusted = socket_peercred(&peer)
            .is_ok_and(|peer| peer.uid.is_root() || peer.uid == rustix::process::geteuid());
        if !is_trusted {
            let reason = "only root and the user who mounted the volume may do that";
            _ = send(&peer, &Notice::Failed(reason.into()));
            return;
        }
        let listener = Arc::clone(self);
        _ = std::thread::Builder::new().spawn(move || {
            if let Err(error) = listener.serve(&peer) {
                _ = send(&peer, &Notice::Failed(format!("{error:#}")));
            }
        });
    }

    fn serve(&self, peer: &UnixStream) -> Result<()> {
        let request = receive(&mut BufReader::new(peer))?;
        match request.context("the daemon runs another version of wsb-fuse")? {
            Request::Watch => self.add_watcher(peer),
            Request::Scrub(bytes_per_second) => self.scrub(peer, bytes_per_second),
            Request::Add { device, force } => {
                self.volume.upgrade().context("the volume is closed")?.add_device(device, force)?;
                Ok(send(peer, &Notice::Accepted)?)
            }
        }
    }

    fn add_watcher(&self, peer: &UnixStream) -> Result<()> {
        let mut watchers = self.watchers.lock();
        // Watchers send nothing more, so one whose end of file can be read has given up.
        let peek = rustix::net::RecvFlags::DONTWAIT | rustix::net::RecvFlags::PEEK;
        watchers.retain(|earlier| rustix::net::recv(earlier, &mut [0], peek).is_err());
        watchers.push(peer.try_clone()?);
        Ok(send(peer, &Notice::Accepted)?)
    }

    fn scrub(&self, peer: &UnixStream, bytes_per_second: Option<NonZeroU64>) -> Result<()> {
        let alone = self.scrubbing.try_lock().context("another scrub is running; wait for it")?;
        let volume = self.volume.upgrade().context("the volume is closed")?;
        send(peer, &Notice::Accepted)?;
        let mut told = Instant::now();
        let report = volume.scrub(bytes_per_second, &mut |done_bytes, total_bytes| {
            if told.elapsed() >= PROGRESS_INTERVAL {
                told = Instant::now();
                if send(peer, &Notice::Progress(done_bytes, total_bytes)).is_err() {
                    return ControlFlow::Break(());
                }
            }
            ControlFlow::Continue(())
        })?;
        drop((alone, volume));
        report.problems.iter().for_each(|problem| tracing::error!("scrub: {problem}"));
        Ok(send(peer, &Notice::Scrubbed(report.into()))?)
    }

    /// The value of [`SOCKET_ATTRIBUTE`].
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Tells every watcher that is still there.
    pub fn tell(&self, notice: &Notice) {
        self.watchers.lock().retain(|watcher| send(watcher, notice).is_ok());
    }
}

/// Reads an attribute of `mount` that holds JSON.
pub fn ask<T: DeserializeOwned>(mount: &Mount, attribute: &str) -> Result<T> {
    let answer = mount.ask(attribute)?.ok_or_else(|| has_died(mount))?;
    serde_json::from_slice(&answer).context("the daemon runs another version of wsb-fuse")
}

/// The error for a mount whose daemon does not answer.
pub fn has_died(mount: &Mount) -> anyhow::Error {
    anyhow!("the daemon of {} has died; mount the volume again", mount.path.display())
}

/// A command's side of the socket.
pub struct Connection(BufReader<UnixStream>);

impl Connection {
    /// Has the daemon of `mount` accept a request, or returns `None` if it has died.
    pub fn open(mount: &Mount, request: &Request) -> Result<Option<Self>> {
        let Some(token) = mount.ask(SOCKET_ATTRIBUTE)? else { return Ok(None) };
        let stream = UnixStream::connect_addr(&socket_address(&token)?)
            .context("cannot reach the daemon; is it in another network namespace?")?;
        // A daemon that refuses us hangs up without reading, and its answer says why.
        _ = send(&stream, request);
        let mut connection = Self(BufReader::new(stream));
        Ok(connection.next_notice()?.map(|_| connection))
    }

    /// The next notice, or `None` once the daemon has ended. `Failed` comes as an error.
    pub fn next_notice(&mut self) -> Result<Option<Notice>> {
        match receive(&mut self.0)? {
            Some(Notice::Failed(reason)) => bail!(reason),
            notice => Ok(notice),
        }
    }

    /// After [`Request::Watch`] and an unmount, waits until the daemon has closed the volume and
    /// ended.
    pub fn wait_for_end(mut self) -> Result<()> {
        self.0.get_ref().set_read_timeout(Some(LAST_MOUNT_WAIT))?;
        let mut outcome = Err(anyhow!("the daemon died before it had flushed everything"));
        loop {
            match receive(&mut self.0) {
                Ok(None) => return outcome,
                Ok(Some(Notice::Closed(failure))) => {
                    outcome = failure.map_or(Ok(()), |cause| Err(anyhow!(cause)));
                }
                Ok(Some(_)) => self.0.get_ref().set_read_timeout(None)?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => bail!(
                    "the volume is still mounted elsewhere (a bind mount or another mount \
                     namespace), so its devices stay in use"
                ),
                Err(error) => return Err(error.into()),
            }
        }
    }
}
