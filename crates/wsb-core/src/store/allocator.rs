//! Finds free blocks. Free maps load by group, and leave memory when they match the catalog again.
//!
//! A block is busy from its allocation until the checkpoint that frees it, so nothing that a crash
//! could bring back is overwritten.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use zerocopy::FromBytes;

use super::catalog::Catalog;
use super::discard::Undiscarded;
use super::key::{Key, Kind};
use super::superblock::Superblock;
use crate::error::{Error, Result};
use crate::units::{ALL_BLOCKS, BlockAddress, Extent, PAGE_BLOCKS, bits};

pub(super) const GROUP_SLOTS: usize = 64;
/// The blocks in use in each slot of a group.
pub(super) type FreeMap = [u64; GROUP_SLOTS];
pub(crate) type SlotSet = HashSet<BlockAddress>;

const DEVICE_SHIFT: u32 = 48;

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
        Key::new(0, Kind::FreeMap, (self.device as u64) << DEVICE_SHIFT | self.number)
    }

    pub fn from_index(index: u64) -> Self {
        Self { device: (index >> DEVICE_SHIFT) as usize, number: index % (1 << DEVICE_SHIFT) }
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
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// A whole page, which takes a whole slot if there is one.
    Page,
    /// Blocks of sparse pages and small files.
    Packed,
    /// The same, a few to a page, on a volume with a fast device.
    Small,
    /// The same, out of a slot that is being emptied. They fill gaps, to spare the whole slots.
    Evacuated,
    Catalog,
}

/// The free space of one device, or of several.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spare {
    pub blocks: u64,
    pub free_blocks: u64,
    /// Those of them that are in wholly free slots.
    pub whole_blocks: u64,
    /// A count of the blocks that have ever been freed in this mount.
    pub freed_blocks: u64,
}

/// Updates a count of the free blocks in partly used slots, for a slot whose use has changed.
pub(super) fn restrand(stranded_blocks: &mut u64, before: u64, after: u64) {
    let stranded = |used: u64| u64::from(used.count_zeros()) % PAGE_BLOCKS as u64;
    *stranded_blocks =
        stranded_blocks.saturating_add(stranded(after)).saturating_sub(stranded(before));
}

/// The most that a group may have free.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    None,
    Blocks,
    Slots,
}

/// What a search accepts.
#[derive(Clone, Copy, PartialEq)]
enum Wanted {
    Slot,
    /// The free blocks of a partly used slot that is not avoided.
    Gap,
    Blocks,
}

struct Group {
    busy: FreeMap,
    checkpointed: FreeMap,
}

/// One device's free space.
struct Area {
    slots: Range<u64>,
    free_blocks: u64,
    stranded_blocks: u64,
    freed_blocks: u64,
    /// For each group. It starts hopeful and learns as groups are searched.
    room: Vec<Room>,
    /// Where the search for a whole slot starts, or `None` if there is no such slot.
    slot_cursor: Option<u64>,
    /// The same for a gap in a slot that is not avoided.
    gap_cursor: Option<u64>,
    block_cursor: u64,
    /// The slot that each purpose is filling.
    open: [Option<BlockAddress>; 5],
}

pub(super) struct Allocator {
    areas: Vec<Area>,
    groups: HashMap<GroupId, Box<Group>>,
    fast_device: Option<usize>,
    /// Slots that migration is emptying. Their free blocks are the last to be used.
    avoided: Option<Arc<SlotSet>>,
    pub undiscarded: Undiscarded,
}

impl Allocator {
    pub fn new(superblock: &Superblock) -> Self {
        let mut allocator = Self {
            areas: Vec::new(),
            groups: HashMap::default(),
            fast_device: superblock.fast_device(),
            avoided: None,
            undiscarded: Undiscarded::default(),
        };
        (0..superblock.members().len()).for_each(|device| allocator.add_area(superblock, device));
        allocator
    }

    /// Takes on the next device.
    pub fn add_area(&mut self, superblock: &Superblock, device: usize) {
        let (slots, record) = (superblock.data_slots(device), superblock.devices[device]);
        let groups = record.slots.div_ceil(GROUP_SLOTS as u64);
        self.areas.push(Area {
            free_blocks: ((slots.end - slots.start) * PAGE_BLOCKS as u64)
                .saturating_sub(record.used_blocks),
            stranded_blocks: superblock.stranded_blocks[device],
            freed_blocks: 0,
            slots,
            room: vec![Room::Slots; groups as usize],
            slot_cursor: Some(record.search_from % groups),
            gap_cursor: None,
            block_cursor: 0,
            open: Default::default(),
        });
    }

    /// A device that is still being added has none.
    pub fn free_blocks(&self, device: usize) -> u64 {
        self.areas.get(device).map_or(0, |area| area.free_blocks)
    }

    pub fn room(&self, device: usize) -> Spare {
        let Area { ref slots, free_blocks, stranded_blocks, freed_blocks, slot_cursor, .. } =
            self.areas[device];
        let whole_blocks = slot_cursor.map_or(0, |_| free_blocks.saturating_sub(stranded_blocks));
        let blocks = (slots.end - slots.start) * PAGE_BLOCKS as u64;
        Spare { blocks, free_blocks, whole_blocks, freed_blocks }
    }

    pub fn big_room(&self) -> Spare {
        self.big_devices(0).map(|device| self.room(device)).fold(Spare::default(), |sum, room| {
            Spare {
                blocks: sum.blocks + room.blocks,
                free_blocks: sum.free_blocks + room.free_blocks,
                whole_blocks: sum.whole_blocks + room.whole_blocks,
                freed_blocks: sum.freed_blocks + room.freed_blocks,
            }
        })
    }

    /// Every device but the fast one, going round from `first`.
    pub fn big_devices(&self, first: usize) -> impl Iterator<Item = usize> + use<> {
        let fast_device = self.fast_device;
        (first..self.areas.len()).chain(0..first).filter(move |it| Some(*it) != fast_device)
    }

    pub fn avoid(&mut self, slots: Option<Arc<SlotSet>>) {
        let is_avoided =
            |slot: &mut BlockAddress| slots.as_ref().is_some_and(|it| it.contains(slot));
        for area in &mut self.areas {
            area.gap_cursor = slots.is_some().then_some(0);
            area.open.iter_mut().for_each(|open| _ = open.take_if(is_avoided));
        }
        self.avoided = slots;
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
        for device in
            std::iter::once(preferred).chain(self.big_devices(preferred)).chain(self.fast_device)
        {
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
        let before = std::mem::replace(slot, after);
        let flipped = u64::from((before ^ after).count_ones());
        let area = &mut self.areas[id.device];
        restrand(&mut area.stranded_blocks, before, after);
        if busy {
            area.free_blocks = area.free_blocks.saturating_sub(flipped);
            if before == 0 {
                self.undiscarded.remove(extent.slot);
            }
            return Ok(flipped);
        }
        area.free_blocks += flipped;
        area.freed_blocks += flipped;
        let room = &mut area.room[id.number as usize];
        if after == 0 {
            self.undiscarded.insert(extent.slot);
            *room = Room::Slots;
            // Reusing the lowest slots first keeps a sparse image small.
            area.slot_cursor =
                Some(area.slot_cursor.map_or(id.number, |cursor| cursor.min(id.number)));
        } else if *room == Room::None {
            *room = Room::Blocks;
        }
        Ok(flipped)
    }

    /// Makes up to `count` slots busy that are free and have not been discarded, in order.
    pub fn take_undiscarded(
        &mut self,
        catalog: &Catalog,
        count: usize,
    ) -> Result<Vec<BlockAddress>> {
        let mut taken = Vec::new();
        while taken.len() < count
            && let Some(slot) = self.undiscarded.first()
        {
            self.undiscarded.remove(slot);
            let (id, position) = GroupId::of(slot);
            // The set is only a hint: a mistake in it must not cost data.
            if self.group(catalog, id)?.busy[position] == 0 {
                self.mark(catalog, Extent { slot, mask: ALL_BLOCKS }, true)?;
                taken.push(slot);
            }
        }
        Ok(taken)
    }

    /// Frees a slot that has been discarded. That is no new free space.
    pub fn give_back(&mut self, catalog: &Catalog, slot: BlockAddress) -> Result<()> {
        let flipped = self.mark(catalog, Extent { slot, mask: ALL_BLOCKS }, false)?;
        self.areas[slot.device()].freed_blocks -= flipped;
        self.undiscarded.remove(slot);
        Ok(())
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
        let order = match purpose {
            Purpose::Evacuated => [Wanted::Gap, Wanted::Slot, Wanted::Blocks],
            _ => [Wanted::Slot, Wanted::Gap, Wanted::Blocks],
        };
        let mut found = None;
        for wanted in order {
            let area = &self.areas[device];
            let cursor = match wanted {
                Wanted::Slot => area.slot_cursor,
                Wanted::Gap => area.gap_cursor,
                Wanted::Blocks => (area.free_blocks > 0).then_some(area.block_cursor),
            };
            let Some(cursor) = cursor.filter(|_| found.is_none()) else { continue };
            found = self.search(catalog, device, cursor, wanted)?;
            let (area, group) =
                (&mut self.areas[device], found.map(|it| GroupId::of(it.slot).0.number));
            match wanted {
                Wanted::Slot => area.slot_cursor = group,
                Wanted::Gap => area.gap_cursor = group,
                Wanted::Blocks => area.block_cursor = group.unwrap_or(0),
            }
        }
        let is_used_up = |free: &Extent| purpose == Purpose::Page && free.mask == ALL_BLOCKS;
        self.areas[device].open[purpose as usize] =
            found.filter(|free| !is_used_up(free)).map(|free| free.slot);
        Ok(found)
    }

    /// Goes once round the device's groups, for a slot with the `wanted` room.
    fn search(
        &mut self,
        catalog: &Catalog,
        device: usize,
        from: u64,
        wanted: Wanted,
    ) -> Result<Option<Extent>> {
        let needed = if wanted == Wanted::Slot { Room::Slots } else { Room::Blocks };
        for number in (from..self.areas[device].room.len() as u64).chain(0..from) {
            if self.areas[device].room[number as usize] < needed {
                continue;
            }
            let id = GroupId { device, number };
            let group = self.group(catalog, id)?;
            let (busy, is_unchanged) = (group.busy, group.busy == group.checkpointed);
            let slots = (0..GROUP_SLOTS)
                .map(|position| Extent { slot: id.slot(position), mask: !busy[position] });
            let mut room_left = Room::None;
            for free in slots.filter(|free| free.mask != 0 && self.contains(free.slot)) {
                let room = if free.mask == ALL_BLOCKS { Room::Slots } else { Room::Blocks };
                let is_avoided = || self.avoided.as_ref().is_some_and(|it| it.contains(&free.slot));
                if room >= needed && (wanted != Wanted::Gap || room == needed && !is_avoided()) {
                    return Ok(Some(free));
                }
                room_left = room_left.max(room);
            }
            self.areas[device].room[number as usize] = room_left;
            if is_unchanged {
                self.groups.remove(&id);
            }
        }
        Ok(None)
    }
}
