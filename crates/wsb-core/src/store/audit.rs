//! Reads the catalog's nodes back from the devices while the store is in use.

use std::ops::Range;
use std::sync::Arc;

use super::Store;
use super::key::Key;
use super::tree::Nodes;
use crate::error::Result;

/// Room for the path to a leaf, and for that leaf's neighbours.
const CACHE_BYTES: usize = 4 << 20;

impl Store {
    /// Runs `work` while no block that the catalog names can be freed.
    pub fn between_checkpoints<T>(&self, work: impl FnOnce() -> T) -> T {
        let _last = self.checkpointed.lock();
        work()
    }

    /// Verifies the tree a leaf at a time. Each item has the keys that it covers, and the bytes
    /// that were read for it. No lock is held between items.
    pub fn audit_nodes(&self) -> impl Iterator<Item = (Range<Key>, u64, Result<()>)> {
        // The catalog's own cache would hide damage to the nodes that it holds.
        let nodes = Nodes::new(Arc::clone(&self.devices), CACHE_BYTES);
        let mut next = Some(Key::everything().start);
        std::iter::from_fn(move || {
            let start = next.take()?;
            let find = || nodes.leaf_for(self.catalog.root(), &start);
            let mut leaf = find();
            if leaf.node.is_err() {
                // A checkpoint may have replaced the node and reused its blocks.
                leaf = self.between_checkpoints(find);
            }
            next.clone_from(&leaf.next_key);
            let bytes = leaf.node.iter().flatten().map(|node| node.bytes() as u64).sum();
            let end = leaf.next_key.unwrap_or(Key::everything().end);
            Some((start..end, bytes, leaf.node.map(drop)))
        })
    }
}
