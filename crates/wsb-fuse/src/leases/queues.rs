//! Making queues, finding them by their token, and handing their memory to clients.

use std::collections::HashMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::net::{
    AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    SocketFlags, SocketType,
};
use rustix::thread::sched_setaffinity;
use wsb_client::handshake::{Offer, Token, socket_name};
use wsb_client::queue::QUEUE_BYTES;

use super::file::Ticket;
use super::memory::Memory;
use super::server::Server;
use super::{Cause, Context, clock_ns};

/// Queues take at most this part of the memory limit.
const MEMORY_SHARE: u64 = 16;
/// Each has a thread and a descriptor.
const QUEUES_MAX: u64 = 256;

/// A queue as the rest of the daemon reaches it.
pub struct Entry {
    pub memory: Arc<Memory>,
    /// The lease that the queue's client may take up.
    pub ticket: Mutex<Option<Ticket>>,
}

type Entries = Mutex<HashMap<Token, Arc<Entry>>>;

pub struct Queues {
    entries: Arc<Entries>,
    servers: Mutex<Vec<JoinHandle<()>>>,
    count_max: u64,
    /// An offer without its token and time, once the socket listens.
    address: OnceLock<Option<Offer>>,
    context: Arc<Context>,
}

impl Queues {
    pub(super) fn new(context: Arc<Context>, memory_limit_bytes: u64) -> Self {
        Self {
            entries: Arc::default(),
            servers: Mutex::default(),
            count_max: (memory_limit_bytes / MEMORY_SHARE / QUEUE_BYTES as u64).min(QUEUES_MAX),
            address: OnceLock::new(),
            context,
        }
    }

    pub fn count_and_limit(&self) -> (u64, u64) {
        (self.entries.lock().len() as u64, self.count_max)
    }

    /// Leaves the ticket with the queue `spare`, or with a new one.
    pub fn offer(&self, spare: Token, ticket: Ticket) -> Result<Offer, Cause> {
        if self.context.is_closed.load(SeqCst) {
            return Err(Cause::Closed);
        }
        let listen = || self.listen().inspect_err(|error| warn("socket", error)).ok();
        let address = self.address.get_or_init(listen).ok_or(Cause::Failure)?;
        let found = self.entries.lock().get(&spare).map(|entry| (spare, Arc::clone(entry)));
        let (token, entry) = found.map_or_else(|| self.add(), Ok)?;
        *entry.ticket.lock() = Some(ticket);
        Ok(Offer { token, clock_ns: clock_ns(), ..address })
    }

    fn add(&self) -> Result<(Token, Arc<Entry>), Cause> {
        let failed = |error| {
            warn("queue", &error);
            Cause::Failure
        };
        let mut entries = self.entries.lock();
        if entries.len() as u64 >= self.count_max {
            return Err(Cause::QueueLimit);
        }
        let token = secret().map_err(failed)?;
        let memory = Memory::new(self.context.inodes.set_memory_aside(QUEUE_BYTES));
        let memory = Arc::new(memory.map_err(failed)?);
        let entry = Arc::new(Entry { memory, ticket: Mutex::default() });
        let (table, context) = (Arc::clone(&self.entries), Arc::clone(&self.context));
        let (served, (started, start)) = (Arc::clone(&entry), mpsc::channel());
        let serve = move || {
            served.memory.marked_as_served(|| {
                _ = started.send(());
                Server::new(&served, &context).serve_until_idle();
            });
            drop(started);
            table.lock().remove(&token);
        };
        let mut servers = self.servers.lock();
        servers.retain(|server| !server.is_finished());
        servers.push(self.spawn("wsb-queue", serve).map_err(failed)?);
        start.recv().map_err(|_| Cause::Failure)?;
        entries.insert(token, Arc::clone(&entry));
        Ok((token, entry))
    }

    fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> std::io::Result<JoinHandle<()>> {
        let cores = self.context.cores;
        std::thread::Builder::new().name(name.into()).spawn(move || {
            // The thread that starts this one may be pinned.
            _ = cores.map(|cores| sched_setaffinity(None, &cores));
            work();
        })
    }

    fn listen(&self) -> std::io::Result<Offer> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
        let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let name = secret()? as u64;
        rustix::net::bind(&socket, &SocketAddrUnix::new_abstract_name(&socket_name(name))?)?;
        let network = super::memory::network_cookie(&socket)?;
        let entries = Arc::clone(&self.entries);
        self.spawn("wsb-queues", move || {
            loop {
                // A failure concerns only that sender, whose wait runs out.
                _ = Self::hand_out(&entries, &socket);
            }
        })?;
        Ok(Offer { socket: name, network, ..Offer::default() })
    }

    /// Answers one token with its queue's memory. Anybody can send, so this waits for nobody.
    fn hand_out(entries: &Entries, socket: &OwnedFd) -> std::io::Result<()> {
        let mut token = [0; size_of::<Token>()];
        let (_, _, sender) = rustix::net::recvfrom(socket, &mut token, RecvFlags::empty())?;
        let entry = entries.lock().get(&Token::from_ne_bytes(token)).cloned();
        if let Some((sender, entry)) = sender.zip(entry) {
            let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, files) = (SendAncillaryBuffer::new(&mut room), [entry.memory.file()]);
            control.push(SendAncillaryMessage::ScmRights(&files));
            let message = [IoSlice::new(&[])];
            rustix::net::sendmsg_addr(
                socket,
                &sender,
                &message,
                &mut control,
                SendFlags::DONTWAIT,
            )?;
        }
        Ok(())
    }
}

impl Drop for Queues {
    /// Waits for the queues' threads, which would keep the devices open.
    fn drop(&mut self) {
        self.context.is_closed.store(true, SeqCst);
        self.servers.get_mut().drain(..).for_each(|server| _ = server.join());
    }
}

fn secret() -> std::io::Result<Token> {
    let mut bytes = [0; size_of::<Token>()];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(Token::from_ne_bytes(bytes))
}

fn warn(what: &str, error: &std::io::Error) {
    tracing::warn!("cannot make a {what} for a client, which stays on FUSE: {error}");
}
