//! The two-layer pool of 4 KiB frames behind scrap pages and the read cache.
//!
//! The lower layer maps huge-page slabs on demand and tracks them as zones of 64 frames. The upper
//! layer hands each thread one zone's free frames at a time. Allocation never waits or fails:
//! callers keep to the budget by looking at [`Pool::taken`] first.
//!
//! Lock order: a thread's batch, then the zones.

use std::alloc::{Layout, handle_alloc_error};
use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::sharded::Sharded;
use crate::units::{ALL_BLOCKS, BLOCK_BYTES, PAGE_BLOCKS, bits};

/// The number of a frame in its pool.
pub(super) type Frame = u32;

const ZONE_FRAMES: u32 = PAGE_BLOCKS as u32;
pub(super) const SLAB_FRAMES: u32 = 8192;
const SLAB_BYTES: usize = SLAB_FRAMES as usize * BLOCK_BYTES;
/// Each thread may overshoot the budget by one request; this allows for many thousands of them.
const SPARE_SLABS: usize = 2048;
/// A growing pool has up to this many zones faulted in ahead of it, and never more than it uses.
const WARM_ZONES: usize = 64;
const HUGE_PAGE_ZONES: usize = 8;

pub(crate) struct Pool {
    slabs: Box<[AtomicPtr<u8>]>,
    budget_frames: usize,
    taken: CachePadded<AtomicUsize>,
    wants_warming: AtomicBool,
    zones: CachePadded<Mutex<Zones>>,
    batches: Sharded<Mutex<Batch>>,
}

/// Free frames of one zone that a thread has taken for itself.
#[derive(Default)]
struct Batch {
    zone: u32,
    free: u64,
}

#[derive(Default)]
struct Zones {
    all: Vec<Zone>,
    /// Zones with every frame free, the most recently used last, since it is still in the CPU cache.
    empty: Vec<u32>,
    /// Zones that had only some frames free when they were listed.
    partial: Vec<u32>,
    /// Zones that have been faulted in and never used, in order.
    warm: VecDeque<u32>,
}

#[derive(Default)]
struct Zone {
    free: u64,
    in_partial: bool,
}

impl Pool {
    pub fn new(budget_frames: usize) -> Self {
        let slabs = budget_frames.div_ceil(SLAB_FRAMES as usize) + SPARE_SLABS;
        Self {
            slabs: (0..slabs).map(|_| AtomicPtr::default()).collect(),
            budget_frames,
            taken: CachePadded::default(),
            wants_warming: AtomicBool::new(false),
            zones: CachePadded::default(),
            batches: Sharded::default(),
        }
    }

    /// The frames that are in use or in a thread's batch.
    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    /// The frames that are free in threads' batches.
    pub fn batched(&self) -> usize {
        self.batches.all().map(|batch| batch.lock().free.count_ones() as usize).sum()
    }

    /// The frames that have ever been used, and so are resident.
    pub fn resident(&self) -> usize {
        self.zones.lock().all.len() * PAGE_BLOCKS
    }

    /// Whether the pool is growing, so that another thread should call [`Pool::warm`].
    pub fn wants_warming(&self) -> bool {
        self.wants_warming.load(Relaxed)
    }

    /// Faults in the zones that will be used next. Zeroing them costs as much as filling them, and
    /// this takes it off the callers' path.
    pub fn warm(&self) {
        // Only so much in one call, since the caller has other duties.
        for _ in (0..WARM_ZONES / HUGE_PAGE_ZONES).take_while(|_| self.wants_warming()) {
            let mut zones = self.zones.lock();
            if !self.is_short_of_warm_zones(&zones, 1) {
                return self.wants_warming.store(false, Relaxed);
            }
            let added = self.add_zones(&mut zones);
            drop(zones);
            // `MADV_POPULATE_WRITE` would hold a lock that a writer's `malloc` needs to grow the heap.
            for frame in added.start * ZONE_FRAMES..added.end * ZONE_FRAMES {
                // SAFETY: the frame is mapped, and on no list that another thread could take it from.
                unsafe { self.address(frame).write_volatile(0) };
            }
            self.zones.lock().warm.extend(added);
        }
    }

    fn is_short_of_warm_zones(&self, zones: &Zones, huge_pages: usize) -> bool {
        let (warm, more) = (zones.warm.len(), huge_pages * HUGE_PAGE_ZONES);
        warm + more <= WARM_ZONES.min(zones.all.len() - warm)
            && (zones.all.len() + more) * PAGE_BLOCKS <= self.budget_frames
    }

    /// The first byte of a frame that this pool handed out.
    pub(super) fn address(&self, frame: Frame) -> *mut u8 {
        // The slab was stored under the zones lock, before any of its frames was handed out.
        let slab = self.slabs[(frame / SLAB_FRAMES) as usize].load(Relaxed);
        slab.wrapping_add((frame % SLAB_FRAMES) as usize * BLOCK_BYTES)
    }

    /// Puts a free frame in each place of `frames` that `mask` names.
    pub(super) fn allocate(&self, frames: &mut [Frame; PAGE_BLOCKS], mask: u64) {
        if mask == ALL_BLOCKS && self.allocate_zone(frames) {
            return;
        }
        let mut batch = self.batches.local().lock();
        for block in bits(mask) {
            if batch.free == 0 {
                *batch = self.take_batch();
            }
            frames[block] = batch.zone * ZONE_FRAMES + batch.free.trailing_zeros();
            batch.free &= batch.free - 1;
        }
    }

    /// Takes back the frames in the places that `mask` names.
    pub(super) fn release(&self, frames: &[Frame; PAGE_BLOCKS], mask: u64) {
        let mut zones = self.zones.lock();
        let Zones { all, empty, partial, .. } = &mut *zones;
        for frame in bits(mask).map(|block| frames[block]) {
            let zone = &mut all[(frame / ZONE_FRAMES) as usize];
            zone.free |= 1 << (frame % ZONE_FRAMES);
            if zone.free == ALL_BLOCKS {
                empty.push(frame / ZONE_FRAMES);
            } else if !std::mem::replace(&mut zone.in_partial, true) {
                partial.push(frame / ZONE_FRAMES);
            }
        }
        self.taken.fetch_sub(mask.count_ones() as usize, Relaxed);
    }

    /// Gives a contiguous zone, unless the budget is mapped already and all of it is fragmented.
    pub(super) fn allocate_zone(&self, frames: &mut [Frame; PAGE_BLOCKS]) -> bool {
        let mut zones = self.zones.lock();
        if zones.empty.is_empty()
            && zones.warm.is_empty()
            && zones.all.len() * PAGE_BLOCKS >= self.budget_frames
        {
            return false;
        }
        let zone = self.take_empty(&mut zones).zone;
        *frames = std::array::from_fn(|block| zone * ZONE_FRAMES + block as u32);
        true
    }

    fn take_batch(&self) -> Batch {
        let mut zones = self.zones.lock();
        while let Some(number) = zones.partial.pop() {
            let zone = &mut zones.all[number as usize];
            zone.in_partial = false;
            if zone.free != 0 && zone.free != ALL_BLOCKS {
                return self.take(&mut zones, number);
            }
        }
        self.take_empty(&mut zones)
    }

    fn take_empty(&self, zones: &mut Zones) -> Batch {
        let zone = zones.empty.pop().unwrap_or_else(|| self.grow(zones));
        zones.all[zone as usize].free = ALL_BLOCKS;
        self.take(zones, zone)
    }

    fn take(&self, zones: &mut Zones, zone: u32) -> Batch {
        let free = std::mem::take(&mut zones.all[zone as usize].free);
        self.taken.fetch_add(free.count_ones() as usize, Relaxed);
        Batch { zone, free }
    }

    fn grow(&self, zones: &mut Zones) -> u32 {
        if zones.warm.is_empty() {
            let added = self.add_zones(zones);
            zones.warm.extend(added);
        }
        if self.is_short_of_warm_zones(zones, 2) {
            self.wants_warming.store(true, Relaxed);
        }
        zones.warm.pop_front().expect("a zone was added")
    }

    /// Maps zones up to the end of a huge page, or one at a time past the budget.
    fn add_zones(&self, zones: &mut Zones) -> Range<u32> {
        let first = zones.all.len();
        let end = (first + 1)
            .next_multiple_of(HUGE_PAGE_ZONES)
            .min(self.budget_frames / PAGE_BLOCKS)
            .max(first + 1);
        zones.all.resize_with(end, Zone::default);
        let slab = &self.slabs[first * PAGE_BLOCKS / SLAB_FRAMES as usize];
        if slab.load(Relaxed).is_null() {
            slab.store(map_slab(), Relaxed);
        }
        first as u32..end as u32
    }
}

fn map_slab() -> *mut u8 {
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new anonymous mapping at an address that the kernel picks aliases nothing.
    let slab = unsafe { mmap_anonymous(null_mut(), SLAB_BYTES, protection, MapFlags::PRIVATE) };
    let Ok(slab) = slab else { handle_alloc_error(Layout::new::<[u8; SLAB_BYTES]>()) };
    // Huge pages only make it faster. A forked child has no use for the slab, and copy-on-write
    // would make every frame fault again in the parent.
    for advice in [Advice::LinuxHugepage, Advice::LinuxDontFork] {
        // SAFETY: the range is the mapping just made, and neither advice changes its content.
        let _ = unsafe { madvise(slab, SLAB_BYTES, advice) };
    }
    slab.cast()
}

impl Drop for Pool {
    fn drop(&mut self) {
        for slab in self.slabs.iter_mut().map(|slab| *slab.get_mut()) {
            if slab.is_null() {
                break;
            }
            // SAFETY: every `Frames` keeps its pool alive, so nothing points into the slab now.
            let _ = unsafe { munmap(slab.cast(), SLAB_BYTES) };
        }
    }
}
