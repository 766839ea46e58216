//! The superblock: a volume's identity, layout and latest checkpoint, copied to every device.
//!
//! Generation `g` goes to block `g % 2` of each device's first and last slot.

use std::cmp::Reverse;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::log::LogPosition;
use super::node::NodeRef;
use super::transaction::Tally;
use crate::device::{Device, Devices, foreign_content};
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::units::{
    BLOCK_BYTES, BlockAddress, DEVICES_MAX, MIB, PAGE_BLOCKS, PAGE_BYTES, checksum,
};

pub(super) const MAGIC: [u8; 8] = *b"WSBuffer";
pub(super) const VERSION: u32 = 1;
pub(super) const LABEL_BYTES: usize = 64;
pub(super) const DEVICE_BYTES_MIN: u64 = 16 * MIB;
pub(super) const DEVICE_BYTES_MAX: u64 = 1 << 50;
pub(super) const LOG_SLOTS: Range<u64> = 8..2049;
/// The role of a device that takes the log, the catalog and small runs of blocks.
pub(super) const FAST: u64 = 1;
/// No count of inodes, commits or checkpoints gets here, so adding to one cannot overflow.
pub(super) const COUNT_MAX: u64 = 1 << 55;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Superblock {
    pub magic: [u8; 8],
    pub version: u32,
    /// Of the whole block, with this field zero.
    pub checksum: u32,
    /// A release must refuse a volume that has a bit it does not know. None is defined.
    pub required_features: u64,
    pub volume_id: [u8; 16],
    pub label: [u8; LABEL_BYTES],
    pub generation: u64,
    /// Which device this copy is on.
    pub device_number: u32,
    pub device_count: u32,
    pub log_device: u32,
    /// 1 if the volume was closed, so the log holds nothing.
    pub clean: u32,
    /// The log takes this many slots after its device's first.
    pub log_slots: u64,
    /// Marks the commits that the current mount wrote.
    pub log_nonce: u64,
    /// Where replay starts.
    pub log_start: LogPosition,
    pub catalog: NodeRef,
    /// The blocks that this checkpoint took and gave up, which its own free maps cannot list.
    pub ledger: NodeRef,
    pub catalog_blocks: u64,
    pub tally: Tally,
    pub next_inode: u64,
    pub devices: [DeviceRecord; DEVICES_MAX],
    /// For each device: the free blocks in slots that are partly used. It only guides migration.
    pub stranded_blocks: [u64; DEVICES_MAX],
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct DeviceRecord {
    pub slots: u64,
    /// How many bits are set in the device's free maps.
    pub used_blocks: u64,
    /// The group at which to start looking for free slots.
    pub search_from: u64,
    /// [`FAST`], which only the log's device may be, or else 0.
    pub role: u64,
}

const _: () = assert!(size_of::<Superblock>() == 1552);

impl Superblock {
    pub fn members(&self) -> &[DeviceRecord] {
        &self.devices[..self.device_count as usize]
    }

    pub fn fast_device(&self) -> Option<usize> {
        self.members().iter().position(|record| record.role == FAST)
    }

    /// The slots of a device that hold neither superblocks nor the log.
    pub fn data_slots(&self, device: usize) -> Range<u64> {
        let log_slots = if device == self.log_device as usize { self.log_slots } else { 0 };
        1 + log_slots..self.devices[device].slots - 1
    }

    pub fn data_blocks(&self) -> u64 {
        let slots = (0..self.members().len()).map(|device| self.data_slots(device));
        slots.map(|slots| (slots.end - slots.start) * PAGE_BLOCKS as u64).sum()
    }

    /// Writes this generation to every device, durably.
    pub fn write(&self, devices: &Devices) -> Result<()> {
        // Totals that damage has driven out of range must not replace a superblock that opens.
        self.validate()?;
        let copies: Vec<_> =
            (0..self.members().len()).map(|device| self.copy_for(device)).collect();
        let pieces = copies.iter().enumerate();
        devices.write(
            pieces.flat_map(|(device, copy)| self.places(device).map(|at| (at, &copy[..]))),
        )?;
        devices.flush_all()
    }

    /// Where this generation goes on a device.
    pub fn places(&self, device: usize) -> [BlockAddress; 2] {
        [0, self.devices[device].slots - 1]
            .map(|slot| BlockAddress::new(device, slot * PAGE_BLOCKS as u64 + self.generation % 2))
    }

    pub fn copy_for(&self, device: usize) -> BlockBuffer {
        let mut block = BlockBuffer::default();
        block.extend(Self { device_number: device as u32, checksum: 0, ..*self }.as_bytes());
        block.pad();
        let sum = checksum(&block);
        block[CHECKSUM_FIELD].copy_from_slice(&sum.to_le_bytes());
        block
    }

    /// `None` if the block holds no intact superblock.
    fn decode(block: &mut [u8]) -> Option<Self> {
        let (superblock, _) = Self::read_from_prefix(block).ok()?;
        block[CHECKSUM_FIELD].fill(0);
        (superblock.magic == MAGIC && superblock.checksum == checksum(block)).then_some(superblock)
    }

    pub fn validate(&self) -> Result<()> {
        if self.version != VERSION || self.required_features != 0 {
            return Err(too_new(self.version));
        }
        let sizes = DEVICE_BYTES_MIN / PAGE_BYTES as u64..=DEVICE_BYTES_MAX / PAGE_BYTES as u64;
        let counts =
            [self.generation, self.log_start.block, self.log_start.sequence, self.next_inode];
        let totals = [self.catalog_blocks, self.tally.held_blocks as u64, self.tally.inodes as u64];
        let sound = (1..=DEVICES_MAX as u32).contains(&self.device_count)
            && self.device_number.max(self.log_device) < self.device_count
            && LOG_SLOTS.contains(&self.log_slots)
            && counts.iter().chain(&totals).all(|count| *count < COUNT_MAX)
            && self.members().iter().enumerate().all(|(device, record)| {
                let may_be_fast = device == self.log_device as usize && self.device_count > 1;
                sizes.contains(&record.slots)
                    && (record.role == 0 || record.role == FAST && may_be_fast)
                    && !self.data_slots(device).is_empty()
                    && record.used_blocks <= record.slots * PAGE_BLOCKS as u64
            });
        if sound { Ok(()) } else { Err(Error::damage("the superblock is malformed")) }
    }
}

const CHECKSUM_FIELD: Range<usize> = 12..16;

fn too_new(version: u32) -> Error {
    let needs = if version == VERSION {
        "features".to_owned()
    } else {
        format!("format version {version}")
    };
    let message =
        format!("the volume uses {needs} that this release cannot read; it needs a newer WSBuffer");
    Error::new(libc::ENOTSUP, message)
}

/// What a device holds.
pub(super) enum Content {
    /// The newest superblock, and whether both of its copies are intact.
    Volume(Box<Superblock>, bool),
    /// A volume with no intact superblock, and the version that it seems to have.
    Unreadable(u32),
    Foreign(&'static str),
    Unknown,
}

fn read_blocks(device: &dyn Device, slot: u64, blocks: usize) -> io::Result<BlockBuffer> {
    let mut buffer = BlockBuffer::zeroed(blocks);
    device.read(slot * PAGE_BYTES as u64, &mut [IoSliceMut::new(&mut buffer)]).map(|()| buffer)
}

/// The copies on a device that have their checksum, of either generation. They are not validated.
pub(super) fn intact_copies(device: &dyn Device) -> Vec<Superblock> {
    let copies_in = |slot: u64| -> Vec<_> {
        let mut blocks = read_blocks(device, slot, 2).unwrap_or_default();
        blocks.chunks_mut(BLOCK_BYTES).filter_map(Superblock::decode).collect()
    };
    let slots = device.size_bytes() / PAGE_BYTES as u64;
    let mut copies =
        if device.size_bytes() < 2 * BLOCK_BYTES as u64 { vec![] } else { copies_in(0) };
    // A device may have grown since it was formatted.
    let recorded = copies.first().and_then(|it| it.devices.get(it.device_number as usize));
    let last_slot = recorded.map_or(slots, |record| record.slots.min(slots)).saturating_sub(1);
    if last_slot > 0 {
        let volume_id = copies.first().map(|copy| copy.volume_id);
        let is_ours = |copy: &Superblock| volume_id.is_none_or(|id| id == copy.volume_id);
        copies.extend(copies_in(last_slot).into_iter().filter(is_ours));
    }
    copies
}

pub(super) fn probe(device: &dyn Device) -> Result<Content> {
    if device.size_bytes() < BLOCK_BYTES as u64 {
        return Ok(Content::Unknown);
    }
    let head = read_blocks(device, 0, 1);
    let seeming = head.as_ref().ok().and_then(|head| Superblock::read_from_prefix(head).ok());
    let seeming_version = seeming.filter(|(it, _)| it.magic == MAGIC).map(|(it, _)| it.version);
    // Another system's format may have left our copies in the last slot alone.
    if seeming_version.is_none()
        && device.size_bytes() >= PAGE_BYTES as u64
        && let Ok(slot) = read_blocks(device, 0, PAGE_BLOCKS)
        && let Some(content) = foreign_content(&slot)
    {
        return Ok(Content::Foreign(content));
    }
    let copies = intact_copies(device);
    Ok(match (copies.iter().max_by_key(|copy| copy.generation), seeming_version, head) {
        (Some(newest), ..) => {
            let is_whole =
                copies.iter().filter(|copy| copy.generation == newest.generation).count() > 1;
            Content::Volume(Box::new(*newest), is_whole)
        }
        (None, Some(version), _) => Content::Unreadable(version),
        (None, None, Err(error)) => {
            return Err(Error::new(libc::EIO, format!("read failed: {error}")));
        }
        (None, None, Ok(_)) => Content::Unknown,
    })
}

/// A device, and the newest superblock on it.
pub(super) type Member = (Arc<dyn Device>, Superblock);

/// The devices of one volume, in their stored order.
pub(super) struct Assembled {
    pub devices: Vec<Arc<dyn Device>>,
    pub superblock: Superblock,
    /// Some copy of the superblock is older or damaged.
    pub needs_repair: bool,
}

/// Checks that the devices are exactly those of one volume, and finds its newest superblock.
pub(super) fn assemble(devices: Vec<Arc<dyn Device>>) -> Result<Assembled> {
    let (mut members, mut needs_repair) = (Vec::new(), false);
    for device in devices {
        let (copy, is_whole) = identify(&*device)?;
        members.push((device, copy));
        needs_repair |= !is_whole;
    }
    let superblock = sort_members(&mut members)?;
    let is_outsider = |(_, copy): &&Member| copy.device_number >= superblock.device_count;
    if let Some((device, _)) = members.iter().find(is_outsider) {
        let fault = "not part of the volume: adding it was interrupted, so leave it out";
        return Err(Error::invalid(fault).about(device.name()));
    }
    if !members.iter().map(|(_, copy)| copy.device_number).eq(0..superblock.device_count) {
        let (count, named) = (superblock.device_count, members.len());
        let message =
            format!("a device is missing: the volume has {count} devices, and {named} were named");
        return Err(Error::new(libc::ENODEV, message));
    }
    members.iter().try_for_each(|member| check_member(member, &superblock))?;
    needs_repair |= members.iter().any(|(_, copy)| copy.generation != superblock.generation);
    let devices = members.into_iter().map(|(device, _)| device).collect();
    Ok(Assembled { devices, superblock, needs_repair })
}

/// Puts distinct devices of one volume in their stored order, and returns their newest superblock.
pub(super) fn sort_members(members: &mut [Member]) -> Result<Superblock> {
    let refuse_pair =
        |members: &[Member], fault: &str, is_bad: fn(&Superblock, &Superblock) -> bool| {
            match members.array_windows().find(|[one, other]| is_bad(&one.1, &other.1)) {
                Some([(one, _), (other, _)]) => {
                    Err(Error::invalid(format!("{} and {} {fault}", one.name(), other.name())))
                }
                None => Ok(()),
            }
        };
    refuse_pair(members, "belong to different volumes", |a, b| a.volume_id != b.volume_id)?;
    members.sort_by_key(|(_, copy)| copy.device_number);
    refuse_pair(members, "are copies of one device", |a, b| a.device_number == b.device_number)?;
    // A device that was never fully added may have a generation that the others then used again.
    let copies = members.iter().map(|(_, copy)| *copy);
    let newest = copies.max_by_key(|copy| (copy.generation, Reverse(copy.device_count)));
    newest.ok_or_else(|| Error::invalid("no device was named"))
}

/// Fails if a device lacks something that the `newest` superblock expects of it.
pub(super) fn check_member((device, copy): &Member, newest: &Superblock) -> Result<()> {
    let has = device.size_bytes();
    let needs = newest.devices[copy.device_number as usize].slots.saturating_mul(PAGE_BYTES as u64);
    // A crash can leave a device one generation behind. Every mount writes two.
    let fault = if copy.generation + 1 < newest.generation {
        "stale: the volume was used without this device".to_owned()
    } else if has < needs {
        format!("truncated: it has {has} bytes, but the volume needs {needs}")
    } else {
        return Ok(());
    };
    Err(Error::invalid(fault).about(device.name()))
}

/// A device's newest superblock, and whether both of its copies are intact.
pub(super) fn identify(device: &dyn Device) -> Result<(Superblock, bool)> {
    let identified = probe(device).and_then(|content| match content {
        Content::Volume(copy, is_whole) => copy.validate().map(|()| (*copy, is_whole)),
        Content::Unreadable(VERSION) => {
            Err(Error::damage("every copy of the superblock is damaged"))
        }
        Content::Unreadable(version) => Err(too_new(version)),
        Content::Foreign(content) => {
            Err(Error::invalid(format!("not a WSBuffer volume: it holds {content}")))
        }
        Content::Unknown => Err(Error::invalid("not a WSBuffer volume")),
    });
    identified.map_err(|error| error.about(device.name()))
}
