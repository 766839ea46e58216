//! Chooses the device that new blocks go to.

use std::sync::atomic::Ordering::Relaxed;

use super::Store;
use super::allocator::Purpose;
use crate::units::PAGE_BLOCKS;

/// A device with less free than one job is full.
const FULL_BLOCKS: u64 = 4 * PAGE_BLOCKS as u64;
/// File data leaves this fraction of the fast device to the catalog.
const CATALOG_SHARE: u64 = 8;
/// Migration drains the fast device once less than this fraction of it is free.
const DRAIN_SHARE: u64 = 4;
/// Multiples of this fall evenly over the 64-bit numbers, however few of them are taken.
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

impl Store {
    /// The fast device for what belongs there, while it has room. Else the device that will be
    /// done with its Bcount first; equals take turns in proportion to their free space.
    pub fn device_for(&self, purpose: Purpose) -> usize {
        if self.devices.count() == 1 {
            return 0;
        }
        let allocator = self.allocator.lock();
        if let Some(fast) = self.fast_device {
            let room = allocator.room(fast);
            if room.free_blocks < room.blocks / DRAIN_SHARE {
                self.fast_device_fills.raise();
            }
            let belongs = match purpose {
                Purpose::Catalog => room.free_blocks >= FULL_BLOCKS,
                Purpose::Small => {
                    room.free_blocks >= FULL_BLOCKS.max(room.blocks / CATALOG_SHARE)
                        && !self.devices.is_busy(fast)
                }
                _ => false,
            };
            if belongs {
                return fast;
            }
        }
        let free_blocks = |device: &usize| allocator.room(*device).free_blocks;
        let turn = self.next_device.fetch_add(1, Relaxed).wrapping_mul(GOLDEN_RATIO);
        let total: u64 = allocator.big_devices(0).map(|device| free_blocks(&device)).sum();
        let mut point = ((u128::from(turn) * u128::from(total)) >> 64) as u64;
        let holds_point = |device: &usize| match point.checked_sub(free_blocks(device)) {
            Some(rest) => {
                point = rest;
                false
            }
            None => true,
        };
        let first = allocator.big_devices(0).find(holds_point).unwrap_or(0);
        let rank = |device: &usize| {
            let room = allocator.room(*device);
            let lacks_slots = purpose == Purpose::Page && room.whole_blocks < FULL_BLOCKS;
            (room.free_blocks < FULL_BLOCKS, lacks_slots, self.devices.backlog(*device))
        };
        allocator.big_devices(first).min_by_key(rank).expect("a volume has a big device")
    }

    /// How many blocks should leave the fast device to make half of it free. It is 0 while the
    /// device has room, unless `early`, and no more than the big devices can easily take.
    pub fn fast_device_excess(&self, early: bool) -> u64 {
        let Some(fast) = self.fast_device else { return 0 };
        let allocator = self.allocator.lock();
        let room = allocator.room(fast);
        let excess = match room.free_blocks < room.blocks / DRAIN_SHARE {
            true => room.blocks / 2 - room.free_blocks,
            false if early => room.blocks - room.free_blocks,
            false => 0,
        };
        excess.min(allocator.big_room().free_blocks.saturating_sub(2 * FULL_BLOCKS) / 2)
    }
}
