//! What is counted of queues and leases.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use indicatif::HumanBytes as Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// Why a lease was refused or ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A handle of the file was closed.
    Closed,
    /// The file is mapped, or open through the kernel's page cache.
    PageCache,
    /// The lease could extend the file, which now has a second handle or lease.
    SecondHandle,
    /// An append came through the kernel, or a write had `RWF_APPEND` or `RWF_NOAPPEND`.
    KernelAppend,
    /// The file was truncated, or its mode, owner, times or extended attributes changed.
    Attributes,
    /// The file is set-uid or set-gid.
    SetId,
    /// One of those happened between the offer and its acceptance.
    Overtaken,
    /// The volume is nearly full.
    Space,
    /// There are as many queues as the memory limit allows.
    QueueLimit,
    /// The queue was unused for a while.
    Idle,
    /// The client broke the queue's format.
    Malformed,
    /// An error, which is in the daemon's log.
    Failure,
}

/// The preload client's traffic since the volume was mounted.
#[derive(Default, Serialize, Deserialize)]
pub struct ClientStats {
    /// Queues now.
    pub queues: u64,
    /// The most that there may be.
    pub queues_max: u64,
    /// Leases now.
    pub leases: u64,
    /// Leases ever.
    pub granted: u64,
    /// Records applied.
    pub writes: u64,
    /// Their payload.
    pub written_bytes: u64,
    /// Reads answered.
    pub reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// Syncs answered.
    pub syncs: u64,
    /// Leases that were asked for in vain.
    pub refused: BTreeMap<Cause, u64>,
    /// Leases that have ended.
    pub revoked: BTreeMap<Cause, u64>,
}

impl ClientStats {
    /// The lines for `wsb-fuse stats`; none if no client has asked for a lease.
    pub fn describe(&self) -> Vec<String> {
        if self.granted == 0 && self.refused.is_empty() {
            return Vec::new();
        }
        let list = |causes: &BTreeMap<Cause, u64>| {
            let name = |cause| serde_json::json!(cause).as_str().unwrap_or("").to_owned();
            let items = causes.iter().map(|(cause, count)| format!("{count} {}", name(cause)));
            items.reduce(|list, item| format!("{list}, {item}")).unwrap_or_else(|| "none".into())
        };
        let Self { queues, queues_max, leases, granted, writes, reads, syncs, .. } = self;
        let (written, read) = (Bytes(self.written_bytes), Bytes(self.read_bytes));
        vec![
            format!(
                "client       {writes} writes ({written}), {reads} reads ({read}), {syncs} syncs"
            ),
            format!(
                "leases       {leases} now, {granted} granted; {queues} of {queues_max} queues"
            ),
            format!("             refused: {}", list(&self.refused)),
            format!("             revoked: {}", list(&self.revoked)),
        ]
    }
}

#[derive(Default)]
pub struct Counts {
    pub granted: AtomicU64,
    pub writes: AtomicU64,
    pub written_bytes: AtomicU64,
    pub reads: AtomicU64,
    pub read_bytes: AtomicU64,
    pub syncs: AtomicU64,
    refused: Mutex<BTreeMap<Cause, u64>>,
    revoked: Mutex<BTreeMap<Cause, u64>>,
}

impl Counts {
    pub fn note_refusal(&self, cause: Cause) {
        *self.refused.lock().entry(cause).or_default() += 1;
    }

    pub fn note_end(&self, cause: Cause) {
        *self.revoked.lock().entry(cause).or_default() += 1;
    }

    pub fn snapshot(&self) -> ClientStats {
        ClientStats {
            granted: self.granted.load(Relaxed),
            writes: self.writes.load(Relaxed),
            written_bytes: self.written_bytes.load(Relaxed),
            reads: self.reads.load(Relaxed),
            read_bytes: self.read_bytes.load(Relaxed),
            syncs: self.syncs.load(Relaxed),
            refused: self.refused.lock().clone(),
            revoked: self.revoked.lock().clone(),
            ..ClientStats::default()
        }
    }
}
