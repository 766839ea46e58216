//! A set of byte ranges within a page, kept sorted and merged.

use std::ops::Range;

use smallvec::SmallVec;

use crate::units::{blocks_inside, overlap};

/// Fifteen segments live in the header itself; more spill to the heap.
#[derive(Clone, Default)]
pub(super) struct Segments(SmallVec<[u32; 2], 15>);

impl Segments {
    /// Adds a range that is not empty, joining every segment that it meets.
    pub fn insert(&mut self, range: Range<usize>) {
        let (start, end) = (range.start as u32, range.end as u32);
        let first = self.0.partition_point(|[_, until]| *until < start);
        let met = self.0[first..].iter().take_while(|[from, _]| *from <= end).count();
        if met == 0 {
            return self.0.insert(first, [start, end]);
        }
        self.0[first] = [start.min(self.0[first][0]), end.max(self.0[first + met - 1][1])];
        if met > 1 {
            self.0.drain(first + 1..first + met);
        }
    }

    pub fn remove(&mut self, range: &Range<usize>) {
        let (before, after) = (0..range.start, range.end..usize::MAX);
        *self = self.within(&before).chain(self.within(&after)).collect();
    }

    /// The parts of the segments that lie in `range`.
    pub fn within(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> + Clone {
        let first = self.0.partition_point(|[_, end]| *end as usize <= range.start);
        let clipped = self.0[first..]
            .iter()
            .map(|[start, end]| overlap(&(*start as usize..*end as usize), range));
        clipped.take_while(|part| !part.is_empty())
    }

    /// The parts of `range` that no segment covers.
    pub fn gaps(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut from = range.start;
        let parts = self.within(range).chain(std::iter::once(range.end..range.end));
        parts
            .map(move |part| std::mem::replace(&mut from, part.end)..part.start)
            .filter(|gap| !gap.is_empty())
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.0.iter().map(|[start, end]| *start as usize..*end as usize)
    }

    pub fn covers(&self, range: &Range<usize>) -> bool {
        self.gaps(range).next().is_none()
    }

    pub fn whole_blocks(&self) -> u64 {
        self.iter().fold(0, |mask, segment| mask | blocks_inside(&segment))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn valid_bytes(&self) -> usize {
        self.iter().map(|segment| segment.len()).sum()
    }

    /// Where the last segment ends.
    pub fn end(&self) -> usize {
        self.0.last().map_or(0, |[_, end]| *end as usize)
    }

    pub fn heap_bytes(&self) -> usize {
        if self.0.spilled() { self.0.capacity() * size_of::<[u32; 2]>() } else { 0 }
    }
}

impl FromIterator<Range<usize>> for Segments {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut segments = Self::default();
        ranges.into_iter().for_each(|range| segments.insert(range));
        segments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_bitmap() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut segments, mut model) = (Segments::default(), [false; 400]);
        for _ in 0..20_000 {
            let start = random.usize(..390);
            let (range, valid) = (start..start + random.usize(1..10), random.bool());
            assert_eq!(segments.covers(&range), model[range.clone()].iter().all(|valid| *valid));
            if valid {
                segments.insert(range.clone())
            } else {
                segments.remove(&range)
            }
            model[range].fill(valid);
            assert!(segments.iter().flatten().eq((0..400).filter(|at| model[*at])));
            assert_eq!(
                segments.count(),
                model.chunk_by(|a, b| a == b).filter(|run| run[0]).count()
            );
        }
    }
}
