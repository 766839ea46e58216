//! Making a new, empty store.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use zerocopy::{FromZeros, transmute};

use super::Store;
use super::superblock::{
    Content, DEVICE_BYTES_MAX, DEVICE_BYTES_MIN, FAST, LABEL_BYTES, LOG_SLOTS, MAGIC, Superblock,
    VERSION, probe,
};
use super::transaction::Transaction;
use crate::device::{Device, Devices};
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::options::FormatOptions;
use crate::units::{BlockAddress, DEVICES_MAX, MIB, PAGE_BLOCKS, PAGE_BYTES};

/// The log takes this fraction of a volume, within [`LOG_SLOTS`].
const LOG_SHARE: u64 = 32;

/// A number that neither repeats nor can be guessed.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(std::time::SystemTime::now())
}

pub(crate) fn check_device_size(bytes: u64) -> Result<()> {
    match bytes {
        ..DEVICE_BYTES_MIN => Err(Error::invalid(format!(
            "too small: {bytes} bytes, and a device needs at least 16 MiB"
        ))),
        DEVICE_BYTES_MIN..=DEVICE_BYTES_MAX => Ok(()),
        _ => Err(Error::new(
            libc::EFBIG,
            format!("too large: {bytes} bytes, and a device may have at most 1 PiB"),
        )),
    }
}

pub(super) fn check_device(device: &dyn Device, force: bool) -> Result<()> {
    check_device_size(device.size_bytes())?;
    let content = match if force { Content::Unknown } else { probe(device)? } {
        Content::Unknown => return Ok(()),
        Content::Foreign(content) => content,
        Content::Volume(..) | Content::Unreadable(_) => "a WSBuffer volume",
    };
    Err(Error::new(
        libc::EEXIST,
        format!("it already holds {content}; use --force to overwrite it"),
    ))
}

impl Store {
    /// Formats the devices with a catalog that holds `content`, whose only inode is number 1.
    pub fn format(
        devices: Vec<Arc<dyn Device>>,
        options: &FormatOptions,
        content: Transaction,
    ) -> Result<()> {
        if !(1..=DEVICES_MAX).contains(&devices.len()) {
            return Err(Error::invalid(format!(
                "a volume has 1 to {DEVICES_MAX} devices, not {}",
                devices.len()
            )));
        }
        if options.first_is_fast && devices.len() == 1 {
            return Err(Error::invalid("a fast device needs at least one other device"));
        }
        if options.label.len() > LABEL_BYTES {
            return Err(Error::invalid(format!(
                "the label is over the limit of {LABEL_BYTES} bytes"
            )));
        }
        let mut superblock = Superblock {
            magic: MAGIC,
            version: VERSION,
            volume_id: transmute!([random(), random()]),
            device_count: devices.len() as u32,
            clean: 1,
            next_inode: 2,
            ..Superblock::new_zeroed()
        };
        superblock.label[..options.label.len()].copy_from_slice(options.label.as_bytes());
        for (device, record) in devices.iter().zip(&mut superblock.devices) {
            check_device(&**device, options.force).map_err(|error| error.about(device.name()))?;
            record.slots = device.size_bytes() / PAGE_BYTES as u64;
        }
        superblock.devices[0].role = if options.first_is_fast { FAST } else { 0 };
        let sizes = || superblock.members().iter().map(|record| record.slots);
        let (largest, _) =
            sizes().enumerate().rev().max_by_key(|(_, slots)| *slots).expect("there is a device");
        let log_device = superblock.fast_device().unwrap_or(largest);
        let log_slots =
            (sizes().sum::<u64>() / LOG_SHARE).min(superblock.devices[log_device].slots / 2);
        superblock.log_slots = log_slots.clamp(LOG_SLOTS.start, LOG_SLOTS.end - 1);
        superblock.log_device = log_device as u32;

        // Erases old superblocks and other systems' signatures.
        let devices = Arc::new(Devices::new(devices, false));
        let zeros = BlockBuffer::zeroed(PAGE_BLOCKS);
        devices.write(superblock.members().iter().enumerate().flat_map(|(device, record)| {
            [0, record.slots - 1]
                .map(|slot| (BlockAddress::new(device, slot * PAGE_BLOCKS as u64), &zeros[..]))
        }))?;

        // A sparse image or a thin device would otherwise allocate a block in each early commit.
        let log_slot = |slot| BlockAddress::new(log_device, slot * PAGE_BLOCKS as u64);
        devices.write((1..=superblock.log_slots).map(|slot| (log_slot(slot), &zeros[..])))?;

        let store = Self::new(devices, superblock, MIB as usize);
        store.apply(&mut store.journal.lock(), content);
        let mut last = store.checkpointed.lock();
        store.checkpoint_with(&mut last, |_| {})?;
        last.repeat(&store.devices)
    }
}
