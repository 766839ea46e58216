//! The tree's only update: merging one sorted batch of changes into a new tree.
//!
//! The old tree is walked in key order. Entries of changed nodes flow into one open node for each
//! level, so neighbours that have shrunk join up; unchanged subtrees are linked as they are.

use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use super::codec::Reader;
use super::key::KeyRef;
use super::node::{NODE_PAYLOAD_BYTES, Node, NodeRef, OFFSET_BYTES};
use super::tree::Nodes;
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::units::{BLOCK_BYTES, BlockAddress, checksum};

/// A new value, or `None` to delete the key.
pub(super) type Change<'a> = (KeyRef<'a>, Option<&'a [u8]>);
/// Fills the slice with free blocks.
pub(super) type Allocate<'a> = &'a mut dyn FnMut(&mut [BlockAddress]) -> Result<()>;

const READ_BATCH_NODES: usize = 32;
const WRITE_BATCH_BYTES: usize = 1 << 20;

/// A tree that has been written, though not flushed.
#[derive(Default)]
pub(super) struct Merged {
    pub root: NodeRef,
    pub written: Vec<BlockAddress>,
    /// Nodes of the old tree that the new one does not use.
    pub replaced: Vec<NodeRef>,
}

pub(super) fn merge(
    nodes: &Nodes,
    root: NodeRef,
    changes: &[Change<'_>],
    allocate: Allocate<'_>,
) -> Result<Merged> {
    if changes.is_empty() {
        return Ok(Merged { root, ..Merged::default() });
    }
    let mut builder = Builder {
        nodes,
        allocate,
        levels: Vec::new(),
        unwritten: BlockBuffer::default(),
        merged: Merged::default(),
    };
    if root.is_empty_tree() {
        builder.insert_all(changes)?;
    } else {
        builder.rewrite(root, &*nodes.load(root)?, changes)?;
    }
    builder.finish()
}

/// Entries of one level that are not in a node yet.
#[derive(Default)]
struct Level {
    entries: Vec<u8>,
    ends: Vec<usize>,
}

impl Level {
    fn payload_bytes(&self) -> usize {
        self.entries.len() + self.ends.len() * OFFSET_BYTES
    }
}

struct Builder<'a, 'b> {
    nodes: &'a Nodes,
    allocate: Allocate<'b>,
    levels: Vec<Level>,
    /// The content of the last blocks of `merged.written`.
    unwritten: BlockBuffer,
    merged: Merged,
}

impl Builder<'_, '_> {
    fn rewrite(
        &mut self,
        reference: NodeRef,
        node: &Node,
        mut changes: &[Change<'_>],
    ) -> Result<()> {
        self.merged.replaced.push(reference);
        if node.level() == 0 {
            for (key, value) in (0..node.len()).map(|position| node.entry(position)) {
                let due = changes.iter().take_while(|(changed, _)| *changed <= key).count();
                let (due, later) = changes.split_at(due);
                self.insert_all(due)?;
                if due.last().is_none_or(|(changed, _)| *changed != key) {
                    self.push(0, key, value)?;
                }
                changes = later;
            }
            return self.insert_all(changes);
        }
        let mut touched = Vec::new();
        for position in 0..node.len() {
            let is_last = position + 1 == node.len();
            let count =
                changes.partition_point(|(key, _)| is_last || *key < node.key(position + 1));
            if count > 0 {
                touched.push((position, &changes[..count]));
                changes = &changes[count..];
            }
        }
        let mut next = 0;
        for batch in touched.chunks(READ_BATCH_NODES) {
            let references: Vec<_> =
                batch.iter().map(|(position, _)| node.child(*position)).collect();
            for (&(position, changes), child) in batch.iter().zip(self.nodes.load_all(&references))
            {
                self.keep_children(node, next..position)?;
                let child = self.nodes.adopt(node, position, child?)?;
                self.rewrite(node.child(position), &child, changes)?;
                next = position + 1;
            }
        }
        self.keep_children(node, next..node.len())
    }

    fn insert_all(&mut self, changes: &[Change<'_>]) -> Result<()> {
        changes
            .iter()
            .try_for_each(|(key, value)| value.map_or(Ok(()), |value| self.push(0, *key, value)))
    }

    fn keep_children(&mut self, node: &Node, positions: std::ops::Range<usize>) -> Result<()> {
        if !positions.is_empty() {
            (0..node.level()).try_for_each(|level| self.close(level))?;
        }
        positions
            .map(|position| node.entry(position))
            .try_for_each(|(key, child)| self.push(node.level(), key, child))
    }

    fn push(&mut self, level: usize, key: KeyRef<'_>, value: &[u8]) -> Result<()> {
        if self.levels.len() <= level {
            self.levels.resize_with(level + 1, Level::default);
        }
        let open = &mut self.levels[level];
        key.encode(|bytes| open.entries.extend_from_slice(bytes));
        open.entries.extend_from_slice(value);
        open.ends.push(open.entries.len());
        // Holding a second node's worth back lets `close` split the rest evenly.
        if open.payload_bytes() > 2 * NODE_PAYLOAD_BYTES {
            self.emit(level, NODE_PAYLOAD_BYTES)?;
        }
        Ok(())
    }

    fn close(&mut self, level: usize) -> Result<()> {
        while let Some(bytes) =
            self.levels.get(level).map(Level::payload_bytes).filter(|bytes| *bytes > 0)
        {
            self.emit(level, bytes.div_ceil(bytes.div_ceil(NODE_PAYLOAD_BYTES)))?;
        }
        Ok(())
    }

    /// Makes a node of the level's first entries, up to about `target_bytes`.
    fn emit(&mut self, level: usize, target_bytes: usize) -> Result<()> {
        let open = &mut self.levels[level];
        let fitting = open
            .ends
            .iter()
            .zip(1..)
            .take_while(|(end, count)| *end + count * OFFSET_BYTES <= target_bytes);
        let count = fitting.count().max(1);
        let (start, entry_bytes) = (self.unwritten.len(), open.ends[count - 1]);
        Node::encode(level, &open.entries[..entry_bytes], &open.ends[..count], &mut self.unwritten);
        open.entries.drain(..entry_bytes);
        open.ends.drain(..count);
        open.ends.iter_mut().for_each(|end| *end -= entry_bytes);

        let bytes = &self.unwritten[start..];
        let disordered = || Error::damage("the catalog's keys are out of order");
        let node = Arc::new(Node::parse(bytes).ok_or_else(disordered)?);
        let blocks = bytes.len() / BLOCK_BYTES;
        let mut reference =
            NodeRef { checksum: checksum(bytes), block_count: blocks as u32, ..NodeRef::default() };
        (self.allocate)(&mut reference.addresses[..blocks])?;
        self.merged.written.extend(reference.blocks());
        self.nodes.remember(reference, Arc::clone(&node));
        if self.unwritten.len() >= WRITE_BATCH_BYTES {
            self.write_out()?;
        }
        self.push(level + 1, node.key(0), reference.as_bytes())
    }

    fn write_out(&mut self) -> Result<()> {
        let first = self.merged.written.len() - self.unwritten.len() / BLOCK_BYTES;
        let addresses = self.merged.written[first..].iter().copied();
        self.nodes.devices.write(addresses.zip(self.unwritten.chunks(BLOCK_BYTES)))?;
        self.unwritten.set_len(0);
        Ok(())
    }

    fn finish(mut self) -> Result<Merged> {
        let mut level = 0;
        while let Some((open, above)) = self.levels[level..].split_first() {
            if level > 0 && open.ends.len() == 1 && above.iter().all(|open| open.ends.is_empty()) {
                let mut entry = Reader(&open.entries);
                KeyRef::decode(&mut entry);
                self.merged.root =
                    NodeRef::read_from_bytes(entry.0).expect("a branch holds references");
                break;
            }
            self.close(level)?;
            level += 1;
        }
        self.write_out()?;
        Ok(self.merged)
    }
}
