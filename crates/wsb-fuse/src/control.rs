//! How commands talk to a running daemon.
//!
//! Questions are reads of hidden extended attributes, so the kernel routes them and checks who
//! may ask. The outcome of a shutdown is known only after the mount has gone, so it comes over
//! an abstract socket with a random name, on which the daemon sends one [`Notice`] a line.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rustix::net::sockopt::socket_peercred;
use serde::{Deserialize, Serialize};

use crate::mounting::Mount;

/// The attribute that holds a [`Status`] as JSON.
pub const STATUS_ATTRIBUTE: &str = "system.wsb.status";
/// The attribute that holds the token in the name of the daemon's socket.
pub const SOCKET_ATTRIBUTE: &str = "system.wsb.socket";
/// How long after an unmount a daemon that still serves is taken to have another mount.
const LAST_MOUNT_WAIT: Duration = Duration::from_secs(10);

/// The state of a mounted volume.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// The daemon's process.
    pub pid: u32,
    /// Whether writable handles bypass the kernel's page cache.
    pub direct_handles: bool,
    /// How soon writes become durable without `fsync`.
    pub durable_within_ms: u64,
    /// The engine's counters.
    #[serde(flatten)]
    pub stats: wsb_core::Stats,
}

/// What a daemon tells its watchers, in this order.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// The watcher will get the later notices.
    Watching,
    /// The last mount has gone and the final flush has begun.
    Closing,
    /// The volume is closed, with this failure if any.
    Closed(Option<String>),
}

fn socket_address(token: &[u8]) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name([b"wsb-fuse/", token].concat())
}

fn send(mut watcher: &UnixStream, notice: &Notice) -> std::io::Result<()> {
    writeln!(watcher, "{}", serde_json::to_string(notice)?)
}

/// The daemon's side of the socket: the commands that wait for it to end.
pub struct Watchers {
    token: String,
    connected: Mutex<Vec<UnixStream>>,
}

impl Watchers {
    /// Starts to accept watchers that run as root or as the mount's owner.
    pub fn listen() -> Result<Arc<Self>> {
        let token = format!("{:016x}", fastrand::u64(..));
        let listener = UnixListener::bind_addr(&socket_address(token.as_bytes())?)
            .context("cannot make the control socket")?;
        let watchers = Arc::new(Self { token, connected: Mutex::default() });
        let shared = Arc::clone(&watchers);
        std::thread::Builder::new()
            .name("wsb-control".into())
            .spawn(move || listener.incoming().flatten().for_each(|peer| shared.admit(peer)))?;
        Ok(watchers)
    }

    fn admit(&self, watcher: UnixStream) {
        let trusted = socket_peercred(&watcher)
            .is_ok_and(|peer| peer.uid.is_root() || peer.uid == rustix::process::geteuid());
        let mut connected = self.connected.lock();
        // Watchers send nothing, so one whose end of file can be read has given up.
        let peek = rustix::net::RecvFlags::DONTWAIT | rustix::net::RecvFlags::PEEK;
        connected.retain(|earlier| rustix::net::recv(earlier, &mut [0], peek).is_err());
        if trusted && send(&watcher, &Notice::Watching).is_ok() {
            connected.push(watcher);
        }
    }

    /// The value of [`SOCKET_ATTRIBUTE`].
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Tells every watcher that is still there.
    pub fn tell(&self, notice: &Notice) {
        self.connected.lock().retain(|watcher| send(watcher, notice).is_ok());
    }
}

/// A command's side of the socket.
pub struct Watch(BufReader<UnixStream>);

impl Watch {
    /// Connects to the daemon of `mount`, or returns `None` if it has died.
    pub fn begin(mount: &Mount) -> Result<Option<Self>> {
        let Some(token) = mount.ask(SOCKET_ATTRIBUTE)? else { return Ok(None) };
        let stream = UnixStream::connect_addr(&socket_address(&token)?)
            .context("cannot reach the daemon; is it in another network namespace?")?;
        let mut watch = Self(BufReader::new(stream));
        match watch.next_notice()? {
            Some(Notice::Watching) => Ok(Some(watch)),
            _ => bail!("only root and the user who mounted the volume may unmount it"),
        }
    }

    fn next_notice(&mut self) -> std::io::Result<Option<Notice>> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line).ok())
    }

    /// After an unmount, waits until the daemon has closed the volume and ended.
    pub fn wait_for_end(mut self) -> Result<()> {
        self.0.get_ref().set_read_timeout(Some(LAST_MOUNT_WAIT))?;
        let mut outcome = Err(anyhow!("the daemon died before it had flushed everything"));
        loop {
            match self.next_notice() {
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
