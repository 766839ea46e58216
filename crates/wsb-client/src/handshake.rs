//! How a descriptor gets a queue.
//!
//! 1. The client sends [`LEASE`] on the descriptor, which proves its access, with the token of a
//!    spare queue or with zero. The daemon answers with an [`Offer`].
//! 2. If the offer names a new queue, the client sends its token to the daemon's datagram socket
//!    and gets the memory in return.
//! 3. The client makes the call [`Begin`](crate::queue::Call::Begin) on the queue.

/// A queue's secret name.
pub type Token = u128;

/// The argument of [`LEASE`], in both directions.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Offer {
    /// The queue.
    pub token: Token,
    /// Makes up the [`socket_name`].
    pub socket: u64,
    /// The cookie of the socket's network namespace. In another, anybody could own that name.
    pub network: u64,
    /// The daemon's monotonic clock, which the client's stamps must agree with.
    pub clock_ns: u64,
    /// The file.
    pub inode: u64,
}

const OFFER_BYTES: usize = size_of::<Offer>();

impl Offer {
    /// The bytes that the ioctl returns.
    pub fn to_bytes(self) -> [u8; OFFER_BYTES] {
        // SAFETY: the fields are integers, with no padding between them.
        unsafe { core::mem::transmute(self) }
    }
}

/// Counts up with each change of the queue format, so that other versions get `ENOTTY`.
const VERSION: u32 = 2;
const COMMAND: u32 = 0xbf << 8 | VERSION << 2;
/// The ioctl that asks for a lease. `EBUSY` means that a later one may succeed.
pub const LEASE: u32 = 3 << 30 | (OFFER_BYTES as u32) << 16 | COMMAND;
/// The ioctl that announces an `mmap`, of which the kernel tells the daemon nothing.
pub const WILL_MAP: u32 = COMMAND | 1;
/// The ioctl that announces `RWF_APPEND` or `RWF_NOAPPEND`, which the kernel does not pass on.
pub const WILL_OVERRIDE_APPEND: u32 = COMMAND | 2;
/// The ioctl that follows it, once no append is left whose offset may be short of the end.
pub const KEEP_OFFSETS: u32 = COMMAND | 3;

/// The daemon's address in the abstract namespace.
pub fn socket_name(socket: u64) -> [u8; 27] {
    let mut name = *b"wsb-queues/0000000000000000";
    for (index, digit) in name[11..].iter_mut().enumerate() {
        *digit = b"0123456789abcdef"[(socket >> (4 * index)) as usize % 16];
    }
    name
}
