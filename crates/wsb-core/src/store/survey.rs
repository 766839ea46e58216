//! Finds the slots that are most worth emptying, when whole slots run short.

use std::collections::BinaryHeap;
use std::sync::Arc;

use zerocopy::FromBytes;

use super::Store;
use super::allocator::{FreeMap, GroupId, SlotSet, Spare};
use super::key::{Key, Kind};
use crate::units::{BlockAddress, PAGE_BLOCKS};

/// Emptying a slot with more blocks than this costs too much for what it gains.
const USED_BLOCKS_MAX: u32 = 56;
const MAPS_PER_STEP: usize = 1024;
/// What a candidate takes in the survey, and then in the set of slots.
const CANDIDATE_BYTES: usize = 128;

/// A pass over the free maps of the last checkpoint.
pub(crate) struct Survey {
    next_index: u64,
    wanted_slots: usize,
    /// The emptiest slots so far, by the blocks that they have in use.
    candidates: BinaryHeap<(u32, BlockAddress)>,
}

impl Store {
    /// The free space of the big devices.
    pub fn spare(&self) -> Spare {
        self.allocator.lock().big_room()
    }

    /// Blocks that the next checkpoint will free.
    pub fn released_blocks(&self) -> u64 {
        self.journal.lock().active.released_blocks
    }

    /// Begins to look for enough slots to make three quarters of the stranded space whole. The
    /// last quarter has room for their blocks.
    pub fn begin_survey(&self) -> Survey {
        let spare = self.spare();
        let stranded_slots = (spare.free_blocks - spare.whole_blocks) as usize / PAGE_BLOCKS;
        let wanted_slots = (stranded_slots * 3 / 4).min(self.table_bytes_max / CANDIDATE_BYTES);
        Survey { next_index: 0, wanted_slots: wanted_slots.max(1), candidates: BinaryHeap::new() }
    }

    /// Reads some more maps. After the last it returns the chosen slots, which the allocator then
    /// avoids until [`Store::end_emptying`].
    pub fn continue_survey(&self, survey: &mut Survey) -> Option<Arc<SlotSet>> {
        let keys = Key::new(0, Kind::FreeMap, survey.next_index)..Key::new(0, Kind::Cleanup, 0);
        let mut maps = self.catalog.scan(keys).flatten();
        for (key, value) in maps.by_ref().take(MAPS_PER_STEP) {
            survey.next_index = key.index() + 1;
            let group = GroupId::from_index(key.index());
            let Ok(map) = FreeMap::read_from_bytes(&value) else { continue };
            for (position, used) in map.iter().map(|slot| slot.count_ones()).enumerate() {
                if (1..=USED_BLOCKS_MAX).contains(&used) && Some(group.device) != self.fast_device {
                    survey.candidates.push((used, group.slot(position)));
                    if survey.candidates.len() > survey.wanted_slots {
                        survey.candidates.pop();
                    }
                }
            }
        }
        maps.next().is_none().then(|| {
            let slots = Arc::new(survey.candidates.drain().map(|(_, slot)| slot).collect());
            self.allocator.lock().avoid(Some(Arc::clone(&slots)));
            slots
        })
    }

    pub fn end_emptying(&self) {
        self.allocator.lock().avoid(None);
    }
}
