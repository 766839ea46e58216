//! Finds free blocks. Free maps load by group, and leave memory when they match the catalog again.
//!
//! A block is busy from its allocation until the checkpoint that frees it, so nothing that a crash
//! could bring back is overwritten.

use std::collections::hash_map::Entry;
use std::ops::Range;

use foldhash::HashMap;
use zerocopy::FromBytes;

use super::catalog::Catalog;
use super::key::{Key, Kind};
use super::superblock::Superblock;
use crate::error::{Error, Result};
use crate::units::{ALL_BLOCKS, BlockAddress, Extent, PAGE_BLOCKS, bits};

pub(super) const GROUP_SLOTS: usize = 64;
/// The blocks in use in each slot of a group.
pub(super) type FreeMap = [u64; GROUP_SLOTS];

/// Names one free map.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct GroupId {
    pub device: usize,
    pub number: u64,
}

impl GroupId {
    /// The group of a slot, and the slot's position in it.
    pub fn of(slot: BlockAddress) -> (Self, usize) {
        let number = slot.block() / PAGE_BLOCKS as u64;
        let group = Self { device: slot.device(), number: number / GROUP_SLOTS as u64 };
        (group, number as usize % GROUP_SLOTS)
    }

    pub fn key(self) -> Key {
        Key::new(0, Kind::FreeMap, (self.device as u64) << 48 | self.number)
    }

    /// The free map in the last checkpoint. A group with no key is all free.
    pub fn load(self, catalog: &Catalog) -> Result<FreeMap> {
        let Some(value) = catalog.get_checkpointed(&self.key())? else {
            return Ok([0; GROUP_SLOTS]);
        };
        FreeMap::read_from_bytes(&value).map_err(|_| Error::damage("a free map is malformed"))
    }

    pub fn slot(self, position: usize) -> BlockAddress {
        let slot = self.number * GROUP_SLOTS as u64 + position as u64;
        BlockAddress::new(self.device, slot * PAGE_BLOCKS as u64)
    }
}

/// What blocks are for. Each purpose fills slots of its own, since their blocks die together.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// A whole page, which takes a whole slot if there is one.
    Page,
    /// Blocks of sparse pages and small files.
    Packed,
    Catalog,
}

/// The most that a group may have free.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Room {
    None,
    Blocks,
    Slots,
}

struct Group {
    busy: FreeMap,
    checkpointed: FreeMap,
}

/// One device's free space.
struct Area {
    slots: Range<u64>,
    free_blocks: u64,
    /// For each group. It starts hopeful and learns as groups are searched.
    room: Vec<Room>,
    /// Where the search for a whole slot starts, or `None` if there is no such slot.
    slot_cursor: Option<u64>,
    block_cursor: u64,
    /// The slot that each purpose is filling.
    open: [Option<BlockAddress>; 3],
}

pub(super) struct Allocator {
    areas: Vec<Area>,
    groups: HashMap<GroupId, Box<Group>>,
}

impl Allocator {
    pub fn new(superblock: &Superblock) -> Self {
        let area = |(device, record): (usize, &super::superblock::DeviceRecord)| {
            let (slots, groups) =
                (superblock.data_slots(device), record.slots.div_ceil(GROUP_SLOTS as u64));
            Area {
                free_blocks: ((slots.end - slots.start) * PAGE_BLOCKS as u64)
                    .saturating_sub(record.used_blocks),
                slots,
                room: vec![Room::Slots; groups as usize],
                slot_cursor: Some(record.search_from % groups),
                block_cursor: 0,
                open: [None; 3],
            }
        };
        Self {
            areas: superblock.members().iter().enumerate().map(area).collect(),
            groups: HashMap::default(),
        }
    }

    pub fn free_blocks(&self, device: usize) -> u64 {
        self.areas[device].free_blocks
    }

    pub fn search_from(&self, device: usize) -> u64 {
        self.areas[device].slot_cursor.unwrap_or(0)
    }

    /// Fills `blocks` with free blocks, from the `preferred` device as far as it has any.
    pub fn allocate(
        &mut self,
        catalog: &Catalog,
        preferred: usize,
        purpose: Purpose,
        blocks: &mut [BlockAddress],
    ) -> Result<()> {
        let mut unfilled = blocks.iter_mut();
        for device in (preferred..self.areas.len()).chain(0..preferred) {
            while unfilled.len() > 0 {
                let Some(free) = self.open_slot(catalog, device, purpose)? else { break };
                let mut taken = Extent { mask: 0, ..free };
                for (block, place) in bits(free.mask).zip(&mut unfilled) {
                    *place = free.slot.plus(block);
                    taken.mask |= 1 << block;
                }
                self.mark(catalog, taken, true)?;
            }
        }
        if unfilled.len() > 0 {
            Err(Error::new(libc::ENOSPC, "no free block is left"))
        } else {
            Ok(())
        }
    }

    /// Makes blocks busy or free, and returns how many of them were not so already.
    pub fn mark(&mut self, catalog: &Catalog, extent: Extent, busy: bool) -> Result<u64> {
        if !self.contains(extent.slot) {
            return Err(Error::damage("a record names blocks outside the volume's data area"));
        }
        let (id, position) = GroupId::of(extent.slot);
        let slot = &mut self.group(catalog, id)?.busy[position];
        let after = if busy { *slot | extent.mask } else { *slot & !extent.mask };
        let flipped = u64::from((std::mem::replace(slot, after) ^ after).count_ones());
        let area = &mut self.areas[id.device];
        if busy {
            area.free_blocks = area.free_blocks.saturating_sub(flipped);
            return Ok(flipped);
        }
        area.free_blocks += flipped;
        let room = &mut area.room[id.number as usize];
        if after == 0 {
            *room = Room::Slots;
            // Reusing the lowest slots first keeps a sparse image small.
            area.slot_cursor =
                Some(area.slot_cursor.map_or(id.number, |cursor| cursor.min(id.number)));
        } else if *room == Room::None {
            *room = Room::Blocks;
        }
        Ok(flipped)
    }

    /// Whether an address is the start of a data slot.
    pub fn contains(&self, slot: BlockAddress) -> bool {
        slot.block().is_multiple_of(PAGE_BLOCKS as u64)
            && self
                .areas
                .get(slot.device())
                .is_some_and(|area| area.slots.contains(&(slot.block() / PAGE_BLOCKS as u64)))
    }

    /// The blocks of a group that are not free.
    pub fn busy(&self, catalog: &Catalog, id: GroupId) -> Result<FreeMap> {
        self.groups.get(&id).map_or_else(|| id.load(catalog), |group| Ok(group.busy))
    }

    /// Learns of a free map that the catalog is about to switch to.
    pub fn checkpointed(&mut self, catalog: &Catalog, id: GroupId, map: FreeMap) -> Result<()> {
        self.group(catalog, id)?.checkpointed = map;
        Ok(())
    }

    pub fn forget_unchanged(&mut self) {
        self.groups.retain(|_, group| group.busy != group.checkpointed);
    }

    fn group(&mut self, catalog: &Catalog, id: GroupId) -> Result<&mut Group> {
        Ok(match self.groups.entry(id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let map = id.load(catalog)?;
                entry.insert(Box::new(Group { busy: map, checkpointed: map }))
            }
        })
    }

    /// The free blocks of the slot that `purpose` should fill next.
    fn open_slot(
        &mut self,
        catalog: &Catalog,
        device: usize,
        purpose: Purpose,
    ) -> Result<Option<Extent>> {
        if let Some(slot) = self.areas[device].open[purpose as usize] {
            let (id, position) = GroupId::of(slot);
            let mask = !self.group(catalog, id)?.busy[position];
            if mask != 0 {
                return Ok(Some(Extent { slot, mask }));
            }
        }
        let mut found = None;
        if let Some(cursor) = self.areas[device].slot_cursor {
            found = self.search(catalog, device, cursor, Room::Slots)?;
            self.areas[device].slot_cursor = found.map(|free| GroupId::of(free.slot).0.number);
        }
        let wants_more = !matches!(purpose, Purpose::Page) || found.is_none();
        if found.is_none() && self.areas[device].free_blocks > 0 {
            found = self.search(catalog, device, self.areas[device].block_cursor, Room::Blocks)?;
            self.areas[device].block_cursor =
                found.map_or(0, |free| GroupId::of(free.slot).0.number);
        }
        self.areas[device].open[purpose as usize] =
            found.filter(|_| wants_more).map(|free| free.slot);
        Ok(found)
    }

    /// Goes once round the device's groups, for a slot with the `wanted` room.
    fn search(
        &mut self,
        catalog: &Catalog,
        device: usize,
        from: u64,
        wanted: Room,
    ) -> Result<Option<Extent>> {
        for number in (from..self.areas[device].room.len() as u64).chain(0..from) {
            if self.areas[device].room[number as usize] < wanted {
                continue;
            }
            let id = GroupId { device, number };
            let group = self.group(catalog, id)?;
            let (busy, is_unchanged) = (group.busy, group.busy == group.checkpointed);
            let slots = (0..GROUP_SLOTS)
                .map(|position| Extent { slot: id.slot(position), mask: !busy[position] });
            let mut free =
                slots.filter(|free| free.mask != 0 && self.contains(free.slot)).peekable();
            let room_left = if free.peek().is_some() { Room::Blocks } else { Room::None };
            if let Some(found) = free.find(|free| wanted == Room::Blocks || free.mask == ALL_BLOCKS)
            {
                return Ok(Some(found));
            }
            self.areas[device].room[number as usize] = room_left;
            if is_unchanged {
                self.groups.remove(&id);
            }
        }
        Ok(None)
    }
}
