//! The catalog as readers see it: recent changes in memory, laid over the checkpointed tree.
//!
//! Lock order: the root, then the tables. A reader holds the root while it reads nodes, so once a
//! checkpoint has replaced the root, no read of an old node is in flight.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::key::{Key, Value};
use super::node::NodeRef;
use super::tree::Nodes;
use crate::error::Result;
use crate::sync::RwLock;

/// Changes since a checkpoint. `None` hides an older value.
pub(super) type Table = BTreeMap<Key, Option<Value>>;

pub(crate) struct Catalog {
    pub(super) nodes: Nodes,
    root: RwLock<NodeRef>,
    pub(super) tables: RwLock<Tables>,
}

#[derive(Default)]
pub(super) struct Tables {
    pub active: Table,
    /// What the running checkpoint is merging.
    frozen: Arc<Table>,
}

impl Catalog {
    pub(super) fn new(nodes: Nodes, root: NodeRef) -> Self {
        Self { nodes, root: RwLock::new(root), tables: RwLock::default() }
    }

    pub fn get(&self, key: &Key) -> Result<Option<Value>> {
        let root = self.root.read();
        let recent = {
            let tables = self.tables.read();
            tables.active.get(key).or_else(|| tables.frozen.get(key)).cloned()
        };
        recent.map_or_else(|| self.nodes.get(*root, key), Ok)
    }

    /// Whether a key can be looked up without reading a device.
    pub fn is_cached(&self, key: &Key) -> bool {
        self.nodes.has_path_to(self.root(), key)
    }

    /// Looks only at the last checkpoint.
    pub(super) fn get_checkpointed(&self, key: &Key) -> Result<Option<Value>> {
        self.nodes.get(*self.root.read(), key)
    }

    /// The entries in a range, in order. No lock is held between them, and after an error the scan
    /// goes on past the damage.
    pub fn scan(&self, keys: Range<Key>) -> Scan<'_> {
        Scan { catalog: self, left: keys, ready: Vec::new().into_iter(), window: 16 }
    }

    pub(super) fn root(&self) -> NodeRef {
        *self.root.read()
    }

    /// Sets the changes so far aside for a checkpoint.
    pub(super) fn freeze(&self) -> Arc<Table> {
        let mut tables = self.tables.write();
        tables.frozen = Arc::new(std::mem::take(&mut tables.active));
        Arc::clone(&tables.frozen)
    }

    /// Switches to the tree that holds the frozen changes.
    pub(super) fn install(&self, new_root: NodeRef) {
        let mut root = self.root.write();
        *root = new_root;
        self.tables.write().frozen = Arc::default();
    }
}

pub(crate) struct Scan<'a> {
    catalog: &'a Catalog,
    left: Range<Key>,
    ready: std::vec::IntoIter<(Key, Option<Value>)>,
    /// How many entries to take from each source. It grows, so short scans stay cheap.
    window: usize,
}

impl Scan<'_> {
    const WINDOW_MAX: usize = 256;

    /// Gathers the entries up to the first point where one of the sources has more to offer.
    fn refill(&mut self) -> Result<()> {
        let root = self.catalog.root.read();
        let leaf = self.catalog.nodes.leaf_for(*root, &self.left.start);
        let mut end = leaf
            .next_key
            .filter(|next| *next < self.left.end)
            .unwrap_or_else(|| self.left.end.clone());
        let mut found = Vec::new();
        let mut take = |source: &mut dyn Iterator<Item = (Key, Option<Value>)>, end: &mut Key| {
            found.extend(source.take(self.window));
            if let Some((next, _)) = source.next() {
                *end = next;
            }
        };
        let tables = self.catalog.tables.read();
        for table in [&tables.active, &tables.frozen] {
            let bound = end.clone();
            let entries = table.range(&self.left.start..&bound);
            take(&mut entries.map(|(key, value)| (key.clone(), value.clone())), &mut end);
        }
        drop(tables);
        if let Ok(Some(leaf)) = &leaf.node {
            let bound = end.clone();
            let first = leaf.search(self.left.start.borrowed()).unwrap_or_else(|after| after);
            let entries = (first..leaf.len()).map(|position| leaf.entry(position));
            let entries = entries.take_while(|(key, _)| *key < bound.borrowed());
            take(&mut entries.map(|(key, value)| (key.to_key(), Some(value.into()))), &mut end);
        }
        // The sort is stable, so the newest source comes first among equal keys.
        found.retain(|(key, _)| *key < end);
        found.sort_by(|(one, _), (other, _)| one.cmp(other));
        found.dedup_by(|(later, _), (earlier, _)| later == earlier);
        self.ready = found.into_iter();
        self.left.start = end;
        self.window = (self.window * 4).min(Self::WINDOW_MAX);
        leaf.node.map(drop)
    }
}

impl Iterator for Scan<'_> {
    type Item = Result<(Key, Value)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.ready.next() {
                Some((key, Some(value))) => return Some(Ok((key, value))),
                Some((_, None)) => {}
                None if self.left.is_empty() => return None,
                None => {
                    if let Err(error) = self.refill() {
                        return Some(Err(error));
                    }
                }
            }
        }
    }
}
