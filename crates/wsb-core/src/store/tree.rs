//! Reading the copy-on-write B+tree: verified, cached nodes, and walks through them.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::key::{Key, KeyRef, Value};
use super::node::{NODE_BLOCKS_MAX, Node, NodeRef};
use crate::device::Devices;
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::units::{BLOCK_BYTES, checksum};

const NODE_BYTES_MAX: usize = NODE_BLOCKS_MAX * BLOCK_BYTES;
const NEIGHBOURS: usize = 8;

#[derive(Clone)]
struct NodeBytes;

impl Weighter<NodeRef, Arc<Node>> for NodeBytes {
    fn weight(&self, _: &NodeRef, node: &Arc<Node>) -> u64 {
        node.bytes() as u64 + 128
    }
}

/// The nodes of every tree of a volume.
pub(super) struct Nodes {
    pub devices: Arc<Devices>,
    cache: Cache<NodeRef, Arc<Node>, NodeBytes>,
}

/// The leaf where a key belongs.
pub(super) struct Leaf {
    /// `None` in an empty tree.
    pub node: Result<Option<Arc<Node>>>,
    /// Where the tree goes on after this leaf, or after the damaged subtree.
    pub next_key: Option<Key>,
}

impl Nodes {
    pub fn new(devices: Arc<Devices>, cache_bytes: usize) -> Self {
        let cache =
            Cache::with_weighter(cache_bytes / NODE_BYTES_MAX + 1, cache_bytes as u64, NodeBytes);
        Self { devices, cache }
    }

    pub fn cached_bytes(&self) -> u64 {
        self.cache.weight()
    }

    pub fn remember(&self, reference: NodeRef, node: Arc<Node>) {
        self.cache.insert(reference, node);
    }

    pub fn forget(&self, reference: &NodeRef) {
        self.cache.remove(reference);
    }

    pub fn load(&self, reference: NodeRef) -> Result<Arc<Node>> {
        match self.cache.get(&reference) {
            Some(node) => Ok(node),
            None => self.load_all(&[reference]).remove(0),
        }
    }

    /// While the cache has room, a miss brings the node's neighbours along: they were written side
    /// by side, so they cost little more than it does.
    fn load_child(&self, parent: &Node, position: usize) -> Result<Arc<Node>> {
        if let Some(child) = self.cache.get(&parent.child(position)) {
            return Ok(child);
        }
        let has_room = self.cache.weight() + ((NEIGHBOURS * NODE_BYTES_MAX) as u64)
            < self.cache.capacity() / 4 * 3;
        let count = if has_room { NEIGHBOURS } else { 1 };
        let first = position - position % count;
        let group: Vec<_> = (first..parent.len().min(first + count))
            .map(|position| parent.child(position))
            .collect();
        // A neighbour's bad sector fails the request that they share.
        self.load_all(&group)
            .swap_remove(position - first)
            .or_else(|_| self.load(parent.child(position)))
    }

    /// Loads several nodes, with all their reads in flight together.
    pub fn load_all(&self, references: &[NodeRef]) -> Vec<Result<Arc<Node>>> {
        let cached: Vec<_> = references.iter().map(|reference| self.cache.get(reference)).collect();
        let missing = references.iter().zip(&cached).filter(|(_, node)| node.is_none());
        let addresses: Vec<_> =
            missing.flat_map(|(reference, _)| reference.blocks()).copied().collect();
        let mut buffer = BlockBuffer::zeroed(addresses.len());
        let outcome = self.devices.read(addresses.into_iter().zip(buffer.chunks_mut(BLOCK_BYTES)));
        let mut unparsed = &buffer[..];
        let mut parse = |reference: &NodeRef| {
            let bytes;
            (bytes, unparsed) = unparsed.split_at(reference.blocks().len() * BLOCK_BYTES);
            if checksum(bytes) != reference.checksum {
                outcome.clone()?;
                return Err(self.damage(reference, "fails its checksum"));
            }
            let node =
                Arc::new(Node::parse(bytes).ok_or_else(|| self.damage(reference, "is malformed"))?);
            self.remember(*reference, Arc::clone(&node));
            Ok(node)
        };
        references
            .iter()
            .zip(cached)
            .map(|(reference, node)| node.map_or_else(|| parse(reference), Ok))
            .collect()
    }

    /// Accepts a child only where its parent says it belongs, which also rules out cycles.
    pub fn adopt(&self, parent: &Node, position: usize, child: Arc<Node>) -> Result<Arc<Node>> {
        let fits = child.level() + 1 == parent.level()
            && child.key(0) == parent.key(position)
            && (position + 1 == parent.len()
                || child.key(child.len() - 1) < parent.key(position + 1));
        if fits { Ok(child) } else { Err(self.damage(&parent.child(position), "is out of place")) }
    }

    pub fn get(&self, root: NodeRef, key: &Key) -> Result<Option<Value>> {
        let Some(leaf) = self.descend(root, key.borrowed(), |_| {})? else { return Ok(None) };
        Ok(leaf.search(key.borrowed()).ok().map(|position| leaf.entry(position).1.into()))
    }

    /// Whether the cache has every node from the root to a key's leaf.
    pub fn has_path_to(&self, root: NodeRef, key: &Key) -> bool {
        let child = |node: &Arc<Node>| {
            let place = (node.level() > 0).then(|| node.child(node.child_for(key.borrowed())))?;
            self.cache.peek(&place).filter(|child| child.level() < node.level())
        };
        root.is_empty_tree()
            || std::iter::successors(self.cache.peek(&root), child).any(|node| node.level() == 0)
    }

    pub fn leaf_for(&self, root: NodeRef, key: &Key) -> Leaf {
        let mut next_key = None;
        let node = self.descend(root, key.borrowed(), |next| next_key = Some(next.to_key()));
        Leaf { node, next_key }
    }

    /// Visits every node that can be read, parents first, and reports each one that cannot.
    pub fn walk(&self, root: NodeRef, visit: &mut impl FnMut(NodeRef, Result<&Node>)) {
        if !root.is_empty_tree() {
            self.walk_below(root, self.load(root), visit);
        }
    }

    fn walk_below(
        &self,
        reference: NodeRef,
        node: Result<Arc<Node>>,
        visit: &mut impl FnMut(NodeRef, Result<&Node>),
    ) {
        visit(reference, node.as_deref().map_err(Error::clone));
        let Some(node) = node.ok().filter(|node| node.level() > 0) else { return };
        let children: Vec<_> = (0..node.len()).map(|position| node.child(position)).collect();
        for (position, child) in self.load_all(&children).into_iter().enumerate() {
            let child = child.and_then(|child| self.adopt(&node, position, child));
            self.walk_below(children[position], child, visit);
        }
    }

    /// Tells `bounded_by` of each ever closer key that lies beyond the path taken.
    fn descend(
        &self,
        root: NodeRef,
        key: KeyRef<'_>,
        mut bounded_by: impl FnMut(KeyRef<'_>),
    ) -> Result<Option<Arc<Node>>> {
        if root.is_empty_tree() {
            return Ok(None);
        }
        let mut node = self.load(root)?;
        while node.level() > 0 {
            let position = node.child_for(key);
            if position + 1 < node.len() {
                bounded_by(node.key(position + 1));
            }
            node = self.adopt(&node, position, self.load_child(&node, position)?)?;
        }
        Ok(Some(node))
    }

    fn damage(&self, reference: &NodeRef, fault: &str) -> Error {
        let place = self.devices.describe(reference.addresses[0]);
        Error::damage(format!("{place}: a catalog node {fault}"))
    }
}
