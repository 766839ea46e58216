//! Adding a device to an open volume.
//!
//! The new device gets its superblock before any other names it. So after a crash the volume opens
//! with the new device if that has a superblock, and without it if no other device knows of it.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Store;
use super::format::check_device;
use super::space::Capacity;
use super::superblock::Superblock;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::BlockBuffer;
use crate::units::{BLOCK_BYTES, DEVICES_MAX, PAGE_BLOCKS, PAGE_BYTES};

impl Store {
    /// If the device is refused or cannot be written, the volume is as it was.
    pub fn add_device(&self, device: Arc<dyn Device>, force: bool) -> Result<()> {
        let mut last = self.checkpointed.lock();
        self.check_writable()?;
        let (before, number) = (last.superblock, last.superblock.members().len());
        if number == DEVICES_MAX {
            return Err(Error::invalid(format!("a volume has at most {DEVICES_MAX} devices")));
        }
        let mut next = Superblock {
            generation: before.generation + 1,
            device_count: before.device_count + 1,
            ..before
        };
        next.devices[number] = zerocopy::FromZeros::new_zeroed();
        next.devices[number].slots = device.size_bytes() / PAGE_BYTES as u64;
        next.stranded_blocks[number] = 0;
        check_device(&*device, force)
            .and_then(|()| self.devices.check_newcomer(&*device))
            .map_err(|error| error.about(device.name()))?;
        if let Err(error) = enlist(&*device, &next, number) {
            // It may have its superblock, and must not pass for the next device that is added.
            self.vital(last.repeat(&self.devices))?;
            return Err(error.about(device.name()));
        }

        self.devices.push(device);
        last.superblock = next;
        // After the second generation, none names the volume without the device.
        self.vital(next.write(&self.devices).and_then(|()| last.repeat(&self.devices)))?;
        self.allocator.lock().add_area(&next, number);
        let (old, new) = (Capacity::of(&before), Capacity::of(&next));
        *self.capacity.write() = new;
        self.unpromised.fetch_add((new.data_blocks - old.data_blocks) as i64, Relaxed);
        self.available.adjust(new.total_blocks() as i64 - old.total_blocks() as i64);
        Ok(())
    }
}

/// Erases old superblocks and signatures, and then makes the device's first superblock durable.
fn enlist(device: &dyn Device, superblock: &Superblock, number: usize) -> Result<()> {
    let write = |first_block: u64, bytes: &[u8]| {
        let offset = first_block * BLOCK_BYTES as u64;
        device.write(offset, &[IoSlice::new(bytes)], true)
    };
    let (places, zeros) = (superblock.places(number), BlockBuffer::zeroed(PAGE_BLOCKS));
    for place in places {
        write(place.slot().block(), &zeros)?;
    }
    let copy = superblock.copy_for(number);
    Ok(places.iter().try_for_each(|place| write(place.block(), &copy))?)
}
