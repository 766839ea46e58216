//! A patch: byte ranges laid over one block, or over a hole, and stored in the catalog.
//!
//! Patches let part of a block become durable without a read. They also carry small synced writes
//! and the whole of a tiny file.

use std::ops::Range;
use std::sync::Arc;

use zerocopy::IntoBytes;

use super::segments::Segments;
use crate::store::{Reader, Value};
use crate::units::{BLOCK_BYTES, overlap, relative};

/// A count, that many start and end offsets, and then their bytes. All numbers are `u16`.
#[derive(Clone)]
pub(super) struct Patch(Value);

impl Patch {
    /// The given ranges of a block's image.
    pub fn new(ranges: &Segments, image: &[u8]) -> Self {
        let len = 2 + 4 * ranges.count() + ranges.valid_bytes();
        let mut value: Value = std::iter::repeat_n(0, len).collect();
        let mut unfilled = Arc::get_mut(&mut value).expect("the value is new");
        let mut add = |bytes: &[u8]| {
            unfilled.split_off_mut(..bytes.len()).expect("it was measured").copy_from_slice(bytes)
        };
        add((ranges.count() as u16).as_bytes());
        ranges.iter().for_each(|range| add([range.start as u16, range.end as u16].as_bytes()));
        ranges.iter().for_each(|range| add(&image[range]));
        Self(value)
    }

    pub fn decode(value: Value) -> Option<Self> {
        let mut reader = Reader(&value);
        let (count, mut from, mut bytes) = (reader.take::<u16>()?, 0, 0);
        for _ in 0..count {
            let [start, end] = reader.take::<[u16; 2]>()?.map(usize::from);
            if start < from || end <= start || end > BLOCK_BYTES {
                return None;
            }
            (from, bytes) = (end, bytes + end - start);
        }
        (count > 0 && reader.0.len() == bytes).then_some(Self(value))
    }

    pub fn value(&self) -> &Value {
        &self.0
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let mut reader = Reader(&self.0[2..self.data_start()]);
        std::iter::from_fn(move || {
            reader.take::<[u16; 2]>().map(|[start, end]| start.into()..end.into())
        })
    }

    /// Copies the patch onto `target`, which holds the block from `offset` on.
    pub fn overlay(&self, offset: usize, target: &mut [u8]) {
        let mut data = &self.0[self.data_start()..];
        for range in self.ranges() {
            let part = overlap(&range, &(offset..offset + target.len()));
            if !part.is_empty() {
                target[relative(&part, offset)]
                    .copy_from_slice(&data[relative(&part, range.start)]);
            }
            data = &data[range.len()..];
        }
    }

    /// Fills `target` as a hole with an optional patch would.
    pub fn over_zeros(patch: Option<&Self>, offset: usize, target: &mut [u8]) {
        target.fill(0);
        if let Some(patch) = patch {
            patch.overlay(offset, target);
        }
    }

    fn data_start(&self) -> usize {
        2 + 4 * usize::from(u16::from_le_bytes([self.0[0], self.0[1]]))
    }
}
