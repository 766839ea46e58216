//! SXArray: the lock-free radix tree that finds a file's pages.
//!
//! There is one root for each height, so the tree grows without moving anything and a file of one
//! page needs no node. Lookups only load. Inserts use compare-and-swap. A removal clears one entry
//! and leaves empty nodes for reuse until [`SxArray::prune`]. Page state is never kept here.
//!
//! Pruning seals a node by swapping each of its null slots for a marker. An insert that wins a slot
//! first makes the pruner undo its marks; one that meets a marker starts again from the root.

use std::marker::PhantomData;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crossbeam::epoch::{self, Guard};

use crate::sync::{AtomicPtr, yield_now};

const FANOUT_BITS: u32 = 6;
const FANOUT: usize = 1 << FANOUT_BITS;
/// Enough for the 2^45 pages of the largest file.
const HEIGHTS: usize = 9;
const SEALED: *mut () = without_provenance_mut(1);

/// Null, [`SEALED`], a leaked `Arc<T>` at height 0, or a leaked `Box<Node>` above that.
type Slot = AtomicPtr<()>;
type Node = [Slot; FANOUT];
pub(crate) const NODE_BYTES: usize = size_of::<Node>();

/// A concurrent map from indexes below 2^48 to shared values.
pub struct SxArray<T> {
    /// Root `h` holds the indexes that have exactly `h` digits in base 64.
    roots: [Slot; HEIGHTS],
    values: PhantomData<Arc<T>>,
}

impl<T: Send + Sync + 'static> Default for SxArray<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Send + Sync + 'static> SxArray<T> {
    /// An empty array, which allocates nothing.
    pub fn new() -> Self {
        Self { roots: Default::default(), values: PhantomData }
    }

    /// The value at `index`.
    pub fn get(&self, index: u64) -> Option<Arc<T>> {
        let guard = epoch::pin();
        Self::value(self.find(index, &guard, |_| None)?, &guard)
    }

    /// The value at `index`, after storing a new one if there was none.
    pub fn get_or_insert_with(&self, index: u64, make: impl FnOnce() -> Arc<T>) -> Arc<T> {
        if let Some(value) = self.get(index) {
            return value;
        }
        let new = make();
        let leaked = Arc::into_raw(Arc::clone(&new)).cast_mut().cast();
        let guard = epoch::pin();
        loop {
            if let Some(slot) = self.find(index, &guard, |slot| add_node(slot, &guard)) {
                if slot.compare_exchange(null_mut(), leaked, SeqCst, SeqCst).is_ok() {
                    return new;
                }
                if let Some(winner) = Self::value(slot, &guard) {
                    // SAFETY: `leaked` came from `into_raw` above and was never published.
                    drop(unsafe { Arc::<T>::from_raw(leaked.cast()) });
                    return winner;
                }
            }
            yield_now();
        }
    }

    /// Clears the entry at `index`.
    pub fn remove(&self, index: u64) {
        let guard = epoch::pin();
        let Some(slot) = self.find(index, &guard, |_| None) else { return };
        let clear = |value| is_occupied(value).then(null_mut);
        if let Ok(value) = slot.try_update(SeqCst, SeqCst, clear) {
            // SAFETY: the swap made this thread the owner of the slot's reference.
            let value = unsafe { Arc::<T>::from_raw(value.cast()) };
            guard.defer(move || drop(value));
        }
    }

    /// The entry with the lowest index that is at least `from`.
    pub fn next(&self, from: u64) -> Option<(u64, Arc<T>)> {
        let guard = epoch::pin();
        (height_of(from)..HEIGHTS)
            .find_map(|height| Self::next_below(&self.roots[height], height, 0, from, &guard))
    }

    /// Frees the nodes that have become empty.
    pub fn prune(&self) {
        let guard = epoch::pin();
        for (height, root) in self.roots.iter().enumerate() {
            prune_below(root, height, &guard);
        }
    }

    /// Walks to the slot of `index`, asking `absent` for each node that is not there.
    fn find<'a>(
        &'a self,
        index: u64,
        guard: &'a Guard,
        absent: impl Fn(&'a Slot) -> Option<&'a Node>,
    ) -> Option<&'a Slot> {
        let height = height_of(index);
        (0..height as u32).rev().try_fold(&self.roots[height], |slot, level| {
            let node = node_in(slot, guard).or_else(|| absent(slot))?;
            Some(&node[(index >> (level * FANOUT_BITS)) as usize % FANOUT])
        })
    }

    fn next_below(
        slot: &Slot,
        height: usize,
        base: u64,
        from: u64,
        guard: &Guard,
    ) -> Option<(u64, Arc<T>)> {
        let Some(below) = height.checked_sub(1) else {
            return Some((base, Self::value(slot, guard)?));
        };
        let shift = below as u32 * FANOUT_BITS;
        let skipped = (from.saturating_sub(base) >> shift) as usize;
        node_in(slot, guard)?.iter().zip(0u64..).skip(skipped).find_map(|(child, digit)| {
            Self::next_below(child, below, base + (digit << shift), from, guard)
        })
    }

    /// A new reference to the value in a slot of height 0.
    fn value(slot: &Slot, _pinned: &Guard) -> Option<Arc<T>> {
        let value = slot.load(SeqCst);
        // SAFETY: the slot's own reference is dropped only after every pinned thread has moved on.
        is_occupied(value).then(|| unsafe {
            Arc::<T>::increment_strong_count(value.cast());
            Arc::from_raw(value.cast())
        })
    }
}

fn height_of(index: u64) -> usize {
    (u64::BITS - index.leading_zeros()).div_ceil(FANOUT_BITS) as usize
}

fn is_occupied(content: *mut ()) -> bool {
    content.addr() > SEALED.addr()
}

/// The node in a slot above height 0.
fn node_in<'a>(slot: &'a Slot, _pinned: &'a Guard) -> Option<&'a Node> {
    let node = slot.load(SeqCst);
    // SAFETY: a pruned node is freed only after every pinned thread has moved on.
    is_occupied(node).then(|| unsafe { &*node.cast::<Node>() })
}

/// Puts a node in an empty slot. Returns whichever is there then, if the slot is not sealed.
fn add_node<'a>(slot: &'a Slot, guard: &'a Guard) -> Option<&'a Node> {
    let node = Box::into_raw(Box::<Node>::new(std::array::from_fn(|_| Slot::default())));
    if slot.compare_exchange(null_mut(), node.cast(), SeqCst, SeqCst).is_err() {
        // SAFETY: the node was never published.
        drop(unsafe { Box::from_raw(node) });
    }
    node_in(slot, guard)
}

fn prune_below(slot: &Slot, height: usize, guard: &Guard) {
    let Some(below) = height.checked_sub(1) else { return };
    let Some(node) = node_in(slot, guard) else { return };
    node.iter().for_each(|child| prune_below(child, below, guard));
    if !node.iter().all(|child| child.load(SeqCst).is_null()) {
        return;
    }
    let seal = |child: &&Slot| child.compare_exchange(null_mut(), SEALED, SeqCst, SeqCst).is_ok();
    let sealed = node.iter().take_while(seal).count();
    if sealed < FANOUT {
        node[..sealed].iter().rev().for_each(|child| child.store(null_mut(), SeqCst));
        return;
    }
    // Only the thread that sealed a node unlinks it, so the slot still holds that node.
    let unlinked = slot.swap(null_mut(), SeqCst);
    // SAFETY: the node is unreachable now, holds nothing, and is freed once no thread is pinned.
    unsafe { guard.defer_unchecked(move || drop(Box::from_raw(unlinked.cast::<Node>()))) };
}

impl<T> Drop for SxArray<T> {
    fn drop(&mut self) {
        fn free<T>(slot: &Slot, height: usize) {
            let content = slot.load(SeqCst);
            if !is_occupied(content) {
                return;
            }
            if height == 0 {
                // SAFETY: no other thread can reach the array, and the slot owns this reference.
                drop(unsafe { Arc::<T>::from_raw(content.cast()) });
            } else {
                // SAFETY: likewise, the slot owns this node.
                let node = unsafe { Box::from_raw(content.cast::<Node>()) };
                node.iter().for_each(|child| free::<T>(child, height - 1));
            }
        }
        self.roots.iter().enumerate().for_each(|(height, root)| free::<T>(root, height));
    }
}

#[cfg(all(test, not(feature = "model-check")))]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn agrees_with_an_ordered_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let (array, mut model) = (SxArray::new(), BTreeMap::new());
        for step in 0..50_000 {
            let index = random.u64(..70) << (6 * random.u32(..7));
            match random.u8(..100) {
                0 => array.prune(),
                1..50 => {
                    array.remove(index);
                    model.remove(&index);
                }
                _ => assert_eq!(
                    *array.get_or_insert_with(index, || Arc::new(step)),
                    *model.entry(index).or_insert(step)
                ),
            }
            let next = array.next(index + 1).map(|(index, value)| (index, *value));
            assert_eq!(
                next,
                model.range(index + 1..).next().map(|(index, value)| (*index, *value))
            );
            assert_eq!(array.get(index).as_deref(), model.get(&index));
        }
        model.keys().for_each(|index| array.remove(*index));
        array.prune();
        assert!(array.roots.iter().all(|root| root.load(SeqCst).is_null()));
    }
}
