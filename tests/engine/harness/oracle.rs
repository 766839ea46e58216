//! Decides whether a state found after a crash is one that the promises allow. It knows the
//! operations made and which had returned, and nothing of how the engine stores them.
//!
//! - The namespace (names, modes, link targets and extended attributes) is as it was after some
//!   operation, no earlier than the last one that a sync covered.
//! - Each page of a file is as it was at some moment since the file was last synced, or since it
//!   was renamed over another if the namespace shows that. So no write inside a page is torn.
//! - At that moment the file reached as far into the page as it does now. So zeros never stand in
//!   for lost data, and an appended file is a prefix of its appends.
//! - Truncations apply in order, each to all the pages or to none.
//! - A punch is not promised to be atomic: its whole blocks may go before its edges do.

use std::collections::BTreeMap;
use std::ops::Range;

use wsb_core::{Allocate, RenameMode};

use super::content::Content;
use super::model::{Model, Serial};
use super::workload::Operation;
use super::{BLOCK, PAGE};

/// The states that a tree has been through. The first is durable.
pub struct History {
    events: Vec<Event>,
}

struct Event {
    operation: Operation,
    /// The simulator's clock before the call.
    began: u64,
    /// Its clock after the call, if that succeeded.
    returned: Option<u64>,
    after: Model,
    promise: Promise,
}

enum Promise {
    Nothing,
    /// The node's data is durable, and so is the namespace up to the event `named`.
    Node {
        serial: Serial,
        named: usize,
    },
    Everything,
    /// The file's data is durable if this rename is.
    Replacement(Serial),
}

/// A file as one operation left it.
struct Version<'a> {
    content: &'a Content,
    /// The whole blocks that the operation zeroed, if it was a punch.
    punched: Option<Range<u64>>,
}

/// The earliest events that a crash may go back to.
#[derive(Default)]
struct Floors {
    namespace: usize,
    all_files: usize,
    files: BTreeMap<Serial, usize>,
}

impl History {
    pub fn new(durable: Model) -> Self {
        let (operation, promise) = (Operation::Sync, Promise::Everything);
        Self {
            events: vec![Event { operation, began: 0, returned: Some(0), after: durable, promise }],
        }
    }

    pub fn latest(&self) -> &Model {
        &self.events[self.events.len() - 1].after
    }

    /// Adds an operation that took effect, or may have if it never `returned`.
    pub fn push(&mut self, operation: Operation, began: u64, returned: Option<u64>, after: Model) {
        let before = self.latest();
        let promise = match operation {
            Operation::Fsync(handle) | Operation::Fdatasync(handle) => {
                self.promise(before.handles[handle])
            }
            Operation::SyncPath(path) => self.promise(before.paths.get(path).copied()),
            Operation::Sync | Operation::Unmount => Promise::Everything,
            // This step is the timer that makes everything durable within seconds.
            Operation::Background(wsb_core::Step::Commit) => Promise::Everything,
            Operation::Rename(from, to, RenameMode::Replace)
                if before.paths.get(to).is_some_and(|&old| old != before.paths[from]) =>
            {
                Promise::Replacement(before.paths[from])
            }
            _ => Promise::Nothing,
        };
        self.events.push(Event { operation, began, returned, after, promise });
    }

    /// What syncing a node promises: its names and attributes, and a directory's entries.
    fn promise(&self, serial: Option<Serial>) -> Promise {
        let Some(serial) = serial else { return Promise::Nothing };
        let changed = |pair: &[Event]| {
            let (before, after) = (&pair[0].after, &pair[1].after);
            after.paths.iter().filter(|&(_, &named)| named == serial).any(|(path, _)| {
                before.paths.get(path) != Some(&serial)
                    || before.nodes[&serial].attributes != after.nodes[&serial].attributes
                    || !before.children(path).eq(after.children(path))
            })
        };
        Promise::Node {
            serial,
            named: self.events.windows(2).rposition(changed).map_or(0, |index| index + 1),
        }
    }

    /// Explains why `found` cannot be the result of a crash at `clock`, if it cannot.
    pub fn judge(&self, found: &Model, clock: u64) -> Result<(), String> {
        self.judge_between(found, clock, clock)
    }

    /// The same, holding the engine only to what it had acknowledged by `promised_clock`.
    pub fn judge_between(
        &self,
        found: &Model,
        promised_clock: u64,
        clock: u64,
    ) -> Result<(), String> {
        let begun = &self.events[..self.events.partition_point(|event| event.began < clock).max(1)];
        let mut floors = Floors::acknowledged(begun, promised_clock);
        let mut complaint = None;
        for (index, event) in begun.iter().enumerate() {
            if let Promise::Replacement(serial) = event.promise {
                floors.raise(serial, index);
            }
            if index < floors.namespace || !event.after.same_namespace(found) {
                continue;
            }
            // A later event with the same namespace only demands more.
            complaint = found.paths.iter().find_map(|(path, serial)| {
                let floor =
                    floors.files.get(serial).map_or(0, |&floor| floor).max(floors.all_files);
                let mut versions: Vec<_> =
                    begun[floor..].iter().filter_map(|event| event.version(*serial)).collect();
                versions.dedup_by(|later, earlier| {
                    later.punched.is_none() && later.content == earlier.content
                });
                let error = judge_content(&found.nodes[serial].content, &versions).err()?;
                Some(format!("{path}, durable as of operation {floor}: {error}"))
            });
            if complaint.is_none() {
                return Ok(());
            }
            break;
        }
        let complaint = complaint.unwrap_or_else(|| {
            format!("no namespace since operation {} was {:?}", floors.namespace, found.paths)
        });
        let recent = begun.iter().enumerate().skip(begun.len().saturating_sub(60));
        let lines = recent.map(|(index, event)| {
            format!(
                "\n{index:5} {:?}, clock {} to {:?}",
                event.operation, event.began, event.returned
            )
        });
        Err(format!(
            "{complaint}\nafter a crash at clock {clock}, following:{}",
            lines.collect::<String>()
        ))
    }
}

impl Floors {
    fn acknowledged(events: &[Event], clock: u64) -> Self {
        let mut floors = Self::default();
        for (index, event) in events.iter().enumerate() {
            match event.promise {
                _ if event.returned.is_none_or(|returned| returned >= clock) => {}
                Promise::Everything => (floors.namespace, floors.all_files) = (index, index),
                Promise::Node { serial, named } => {
                    floors.namespace = floors.namespace.max(named);
                    floors.raise(serial, index);
                }
                Promise::Nothing | Promise::Replacement(_) => {}
            }
        }
        floors
    }

    fn raise(&mut self, serial: Serial, index: usize) {
        let floor = self.files.entry(serial).or_default();
        *floor = index.max(*floor);
    }
}

impl Event {
    fn version(&self, serial: Serial) -> Option<Version<'_>> {
        let punched = match self.operation {
            Operation::Fallocate(handle, offset, len, Allocate::Punch | Allocate::Zero { .. })
                if self.after.handles[handle] == Some(serial) =>
            {
                Some(offset.next_multiple_of(BLOCK)..(offset + len) / BLOCK * BLOCK)
            }
            _ => None,
        };
        Some(Version { content: &self.after.nodes.get(&serial)?.content, punched })
    }
}

/// `versions` are all that the file has been, starting with the one that is durable.
fn judge_content(found: &Content, versions: &[Version]) -> Result<(), String> {
    // What a page may come from: the versions so far, each cut by the truncations that followed.
    let mut sources: Vec<Content> = Vec::new();
    // The same, with every later punch applied too.
    let mut with_punches: Vec<Content> = Vec::new();
    for (index, Version { content, punched }) in versions.iter().enumerate() {
        for source in sources.iter_mut().chain(&mut with_punches) {
            source.set_len(source.len.min(content.len));
        }
        if let Some(blocks) = punched {
            with_punches.iter_mut().for_each(|source| source.zero(blocks.clone()));
            sources.extend_from_slice(&with_punches);
        }
        sources.push(Content::clone(content));
        with_punches.push(Content::clone(content));
        let last_before_truncation =
            versions.get(index + 1).is_none_or(|next| next.content.len < content.len);
        let explained = |page: u64| {
            let end = found.len.min((page + 1) * PAGE);
            sources.iter().rev().any(|source| source.len >= end && source.same_page(found, page))
        };
        if last_before_truncation
            && found.len >= sources[0].len
            && (0..found.len.div_ceil(PAGE)).all(explained)
        {
            return Ok(());
        }
    }
    let differences = versions.iter().map(|Version { content, .. }| {
        format!("\n  {content:?}, differing in {:?}", content.difference(found))
    });
    Err(format!(
        "its {found:?} are no allowed mix of these versions:{}",
        differences.collect::<String>()
    ))
}
