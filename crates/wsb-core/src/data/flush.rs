//! OTflush. A flusher freezes pages, fills what must be filled (stage 1), and submits their blocks
//! as a few large writes (stage 2). Writers go on with a new scrap page meanwhile.

use std::sync::Arc;

use super::Engine;
use super::inode::Inode;
use super::lanes::Lane;
use super::page::{Flushing, Page, SharedPage};
use super::page_map::{PageMap, StoredBlock};
use super::patch::Patch;
use super::per_block::PerBlock;
use super::plan::{Circumstances, Fill, Origin, Plan, Policy, plan};
use super::scrap::Scrap;
use crate::device::Payload;
use crate::error::Result;
use crate::memory::Frames;
use crate::store::Purpose;
use crate::units::{ALL_BLOCKS, BLOCK_BYTES, BlockAddress, PAGE_BLOCKS, bits, checksum, has_bit};

/// A job is one request of the largest size, if its blocks are adjacent.
pub(super) const JOB_BLOCKS: usize = 256;
/// A job is gathered if it lies in this many pieces, and memory is not too small for the copy.
const GATHERED_RUNS_MIN: usize = 32;
const GATHERING_FRAMES_MIN: usize = (32 << 20) / BLOCK_BYTES;
/// Fewer blocks of a page than this are not worth a run of their own on a big device.
pub(super) const SMALL_BLOCKS: u32 = 16;
/// The most that a patch can add to the catalog.
const BLOCKS_PER_PATCH: u64 = 2;

/// One page on its way to the devices.
pub(super) struct PageFlush {
    inode: Arc<Inode>,
    shared: SharedPage,
    scrap: Arc<Scrap>,
    plan: Plan,
    purpose: Purpose,
    /// The old content of the blocks that stage 1 reads.
    bases: PerBlock<(StoredBlock, Option<Patch>)>,
    /// Those blocks, complete. Readers share the scrap page, so it cannot be filled in place.
    filled: Option<Box<Frames>>,
    stored: Vec<StoredBlock>,
    keep_clean: u64,
    written_end: usize,
}

/// Pages that are written together.
pub(super) struct Job {
    /// By purpose, since the blocks of one purpose are adjacent on a device.
    pub flushes: Vec<PageFlush>,
    /// Empty, or a copy of all their blocks in order.
    gathered: Vec<Frames>,
}

impl PageFlush {
    fn block(&self, block: usize) -> &[u8] {
        self.filled
            .as_deref()
            .filter(|_| has_bit(self.plan.read, block))
            .unwrap_or(&self.scrap.frames)
            .block(block)
    }
}

impl Job {
    /// Pinning a scattered frame for a device costs more than copying it, so those are gathered.
    fn new(engine: &Engine, mut flushes: Vec<PageFlush>) -> Self {
        flushes.sort_by_key(|flush| flush.purpose as usize);
        let mut job = Self { flushes, gathered: Vec::new() };
        if engine.limits.frames < GATHERING_FRAMES_MIN {
            return job;
        }
        let blocks: Vec<_> = job.blocks().collect();
        let runs = blocks.chunk_by(|one, next| one.as_ptr_range().end == next.as_ptr()).count();
        if runs < (blocks.len() / 4).max(GATHERED_RUNS_MIN) {
            return job;
        }
        let gather = |blocks: &[&[u8]]| {
            let mut zone = Frames::contiguous(&engine.pool)?;
            for (place, block) in blocks.iter().enumerate() {
                zone.block_mut(place).copy_from_slice(block);
            }
            Some(zone)
        };
        let gathered = blocks.chunks(PAGE_BLOCKS).map(gather).collect::<Option<_>>();
        job.gathered = gathered.unwrap_or_default();
        job
    }

    fn blocks(&self) -> impl Iterator<Item = &[u8]> {
        let blocks = self
            .flushes
            .iter()
            .flat_map(|flush| bits(flush.plan.write).map(move |block| (flush, block)));
        blocks.enumerate().map(|(place, (flush, block))| {
            match self.gathered.get(place / PAGE_BLOCKS) {
                Some(zone) => zone.block(place % PAGE_BLOCKS),
                None => flush.block(block),
            }
        })
    }
}

impl Payload for Job {
    fn pieces(&self) -> impl Iterator<Item = (BlockAddress, &[u8])> {
        self.flushes
            .iter()
            .flat_map(|flush| &flush.stored)
            .map(|stored| stored.address)
            .zip(self.blocks())
    }
}

enum Added {
    Done,
    /// An earlier flush of the page is in flight.
    InFlight,
    NeedsRoom,
}

/// Gathers pages into jobs. It holds its lane from the first frozen page until the job is submitted.
pub(super) struct Flusher<'a> {
    engine: &'a Engine,
    policy: Policy,
    lane: Option<Lane<'a, Job>>,
    job: Vec<PageFlush>,
    promised_blocks: usize,
    /// Dirty blocks that this flusher has dealt with.
    pub moved_blocks: usize,
    /// Those of them that became patches.
    pub patches: usize,
}

impl<'a> Flusher<'a> {
    pub fn new(engine: &'a Engine, policy: Policy) -> Self {
        Self {
            engine,
            policy,
            lane: None,
            job: Vec::new(),
            promised_blocks: 0,
            moved_blocks: 0,
            patches: 0,
        }
    }

    /// Starts flushing a page, unless a flush of it is in flight already.
    pub fn add(&mut self, inode: &Arc<Inode>, index: u64) -> Result<()> {
        self.try_add(inode, index).map(drop)
    }

    /// Ensures that a flush has begun that has all that was written to the page before this call.
    pub fn add_all_of(&mut self, inode: &Arc<Inode>, index: u64) -> Result<()> {
        if let Added::InFlight = self.try_add(inode, index)? {
            self.submit()?;
            self.engine.wait_for_flush(inode, index)?;
            // A flush that is in flight now began later, so it serves as well.
            self.try_add(inode, index)?;
        }
        Ok(())
    }

    /// Starts writing again the blocks that `choose` picks from a page's map. A page that is being
    /// changed, or whose map cannot be read, is left alone.
    pub fn add_misplaced(
        &mut self,
        inode: &Arc<Inode>,
        index: u64,
        choose: impl Fn(&PageMap) -> u64,
    ) -> Result<()> {
        loop {
            let engine = self.engine;
            let add = |shared: &SharedPage, page: &mut Page| match choose(page.loaded_map()) {
                _ if page.scrap.is_some() => Added::Done,
                _ if page.flushing.is_some() => Added::InFlight,
                0 => Added::Done,
                moves => self.freeze(inode, shared, page, moves),
            };
            match engine.with_page(inode, index, |_| true, add).unwrap_or(Added::Done) {
                Added::Done => return Ok(()),
                Added::InFlight => {
                    self.submit().and_then(|()| engine.wait_for_flush(inode, index))?
                }
                Added::NeedsRoom => self.begin_job()?,
            }
        }
    }

    fn begin_job(&mut self) -> Result<()> {
        self.submit()?;
        self.promised_blocks = self.engine.promise_blocks(JOB_BLOCKS)?;
        self.lane = Some(self.engine.lanes.take_any());
        Ok(())
    }

    fn try_add(&mut self, inode: &Arc<Inode>, index: u64) -> Result<Added> {
        let (engine, merges) = (self.engine, self.policy.fill == Fill::Always);
        let needs_map = |page: &Page| page.scrap.as_ref().map_or(merges, |scrap| !scrap.is_full());
        while merges || inode.pages.get(index).is_some() {
            let added =
                engine.with_page(inode, index, needs_map, |shared, page| match &page.flushing {
                    Some(_) if page.scrap.is_some() => Added::InFlight,
                    None if page.scrap.is_some() || merges => self.freeze(inode, shared, page, 0),
                    _ => Added::Done,
                });
            // Dirty data whose map cannot be read can never be flushed.
            match engine.store.vital(added)? {
                Added::NeedsRoom => self.begin_job()?,
                added => return Ok(added),
            }
        }
        Ok(Added::Done)
    }

    fn freeze(
        &mut self,
        inode: &Arc<Inode>,
        shared: &SharedPage,
        page: &mut Page,
        moves: u64,
    ) -> Added {
        let engine = self.engine;
        let file_bytes = inode.bytes_in_page(page.index);
        let fill = if engine.has_too_many_patches() { Fill::Always } else { self.policy.fill };
        let policy = Policy { fill, ..self.policy };
        let fill_whole_pages = engine.tuning.fill_whole_pages;
        let circumstances =
            Circumstances { policy, file_bytes, moves, may_patch: true, fill_whole_pages };
        let mut plan = plan(page, circumstances);
        let mut charge = u64::from(plan.patch.count_ones()) * BLOCKS_PER_PATCH;
        if charge > 0 && !engine.store.available.try_take(charge) {
            (plan, charge) =
                (super::plan::plan(page, Circumstances { may_patch: false, ..circumstances }), 0);
        }
        if plan.write | plan.patch == 0 {
            return Added::Done;
        }
        let Some(left) = self.promised_blocks.checked_sub(plan.write.count_ones() as usize) else {
            engine.store.available.adjust(charge as i64);
            return Added::NeedsRoom;
        };
        self.promised_blocks = left;
        self.moved_blocks += (plan.write | plan.patch).count_ones() as usize;
        self.patches += plan.patch.count_ones() as usize;
        engine.list_page(inode, page);

        let keep_clean = match &page.map {
            Some(map) if self.policy.keep_clean => page.dirty() | map.patched() | page.cached(),
            _ if page.dirty() == ALL_BLOCKS => 0,
            _ => page.cached(),
        };
        let mut scrap = page.scrap.take().map_or_else(|| Scrap::new(&engine.pool), |scrap| *scrap);
        // Zeros that a truncate wrote past the end do not count.
        let written_end = scrap.segments.end().min(file_bytes);
        let mut bases = PerBlock::default();
        if let Some(map) = &mut page.map {
            map.unrecorded.charged_blocks += charge;
            if !policy.log_only {
                engine.note_deferred_reads((plan.patch & map.mapped()).count_ones());
            }
            for block in bits(plan.write & !scrap.segments.whole_blocks()) {
                if let Some(stored) = map.block(block).filter(|_| has_bit(plan.read, block)) {
                    bases.insert(block, (stored, map.patch(block).cloned()));
                } else {
                    let cache = page.cache.as_ref().filter(|cache| has_bit(cache.mask(), block));
                    scrap.complete(block, cache.map(|cache| cache.block(block)), map.patch(block));
                }
            }
        }
        if plan.write == 0 {
            engine.publish_patches(inode, page, &scrap, plan.patch, written_end);
            return Added::Done;
        }
        let scrap = Arc::new(scrap);
        let lane = self.lane.as_ref().expect("promised blocks come with a lane").number;
        page.flushing = Some(Flushing { scrap: Arc::clone(&scrap), lane });
        let (inode, shared) = (Arc::clone(inode), Arc::clone(shared));
        self.job.push(PageFlush {
            inode,
            shared,
            scrap,
            plan,
            purpose: Purpose::Page,
            bases,
            filled: None,
            stored: Vec::new(),
            keep_clean,
            written_end,
        });
        Added::Done
    }

    /// Fills and submits the pages gathered so far, and gives the lane up.
    pub fn submit(&mut self) -> Result<()> {
        let Some(mut lane) = self.lane.take() else { return Ok(()) };
        let (engine, mut job) = (self.engine, std::mem::take(&mut self.job));
        let unused_blocks = std::mem::take(&mut self.promised_blocks) + engine.fill(&mut job);
        engine.store.return_promise(unused_blocks);
        engine.store.check_healthy()?;
        let origin = self.policy.origin;
        job.iter_mut().for_each(|flush| flush.purpose = engine.purpose(flush.plan.write, origin));
        let mut job = Job::new(engine, job);
        engine.place(&mut job)?;
        engine.submit_job(&mut lane, job)?;
        if origin != Origin::Caller && engine.are_callers_waiting() {
            engine.shorten(&mut lane);
        }
        Ok(())
    }
}

impl Engine {
    /// Stage 1. A block whose old content cannot be read keeps its new bytes as a patch, so they are
    /// safe and the damage stays visible. Returns the number of such blocks.
    fn fill(&self, job: &mut [PageFlush]) -> usize {
        let mut reads = Vec::new();
        for flush in job.iter_mut().filter(|flush| flush.plan.read != 0) {
            let filled = flush.filled.insert(Box::new(Frames::new(&self.pool)));
            filled.ensure(flush.plan.read);
            reads.extend(
                flush
                    .bases
                    .iter()
                    .zip(filled.blocks_mut())
                    .map(|((_, (stored, _)), (_, frame))| (stored.address, frame)),
            );
            self.counters.fills.add(1);
        }
        if reads.is_empty() {
            return 0;
        }
        self.counters.fill_bytes.add(reads.len() * BLOCK_BYTES);
        // The checksums tell which blocks a failure spoiled.
        let _ = self.store.devices.read(reads);
        let mut unreadable = 0;
        for flush in job {
            let Some(filled) = &mut flush.filled else { continue };
            for (block, (stored, patch)) in flush.bases.iter() {
                let frame = filled.block_mut(block);
                if stored.matches(frame) {
                    patch.iter().for_each(|patch| patch.overlay(0, frame));
                    flush.scrap.overlay(block * BLOCK_BYTES, frame);
                } else {
                    tracing::error!(
                        "{}: inode {} is damaged",
                        self.store.devices.describe(stored.address),
                        flush.inode.id
                    );
                    flush.plan.write &= !(1 << block);
                    flush.plan.patch |= flush.scrap.frames.mask() & 1 << block;
                    unreadable += 1;
                }
            }
        }
        unreadable
    }

    fn purpose(&self, blocks: u64, origin: Origin) -> Purpose {
        match origin {
            _ if blocks == ALL_BLOCKS => Purpose::Page,
            _ if blocks.count_ones() >= SMALL_BLOCKS => Purpose::Packed,
            Origin::Emptying => Purpose::Evacuated,
            Origin::Caller | Origin::Background if self.store.fast_device.is_some() => {
                Purpose::Small
            }
            _ => Purpose::Packed,
        }
    }

    /// Gives each block an address on the least busy device, and its checksum.
    fn place(&self, job: &mut Job) -> Result<()> {
        let mut checksums = job.blocks().map(checksum).collect::<Vec<_>>().into_iter();
        let job = &mut job.flushes;
        for flushes in job.chunk_by_mut(|one, next| one.purpose == next.purpose) {
            let purpose = flushes[0].purpose;
            let count: u32 = flushes.iter().map(|flush| flush.plan.write.count_ones()).sum();
            if count == 0 {
                continue;
            }
            let mut addresses = vec![BlockAddress::default(); count as usize];
            self.store.allocate(self.store.device_for(purpose), purpose, &mut addresses)?;
            if purpose != Purpose::Page && !self.tuning.pack_blocks {
                // No block follows its predecessor then, so each is a request of its own.
                addresses.reverse();
            }
            let mut addresses = addresses.into_iter();
            for flush in flushes {
                let blocks = addresses
                    .by_ref()
                    .zip(&mut checksums)
                    .take(flush.plan.write.count_ones() as usize);
                flush.stored =
                    blocks.map(|(address, checksum)| StoredBlock { address, checksum }).collect();
            }
        }
        Ok(())
    }

    /// Makes a finished flush the page's map.
    pub(super) fn publish(&self, flush: PageFlush) -> Result<()> {
        let PageFlush {
            inode,
            shared,
            scrap,
            plan,
            mut filled,
            stored,
            keep_clean,
            written_end,
            ..
        } = flush;
        self.counters.flushes.add(1);
        self.counters.flush_bytes.add(stored.len() * BLOCK_BYTES);
        let mut page = shared.lock();
        page.flushing = None;
        page.version = page.version.wrapping_add(1);
        let mut scrap = Arc::into_inner(scrap).expect("readers only borrow the frozen page");
        let replaces_unread = page.map.is_none();
        let map = page.map.get_or_insert_default();
        map.unrecorded.replaces_unread |= replaces_unread;
        map.unrecorded.ticket = self.store.devices.ticket();
        let unused = map.set_blocks(plan.write, stored);

        let kept = plan.write & keep_clean;
        if kept != 0 || page.cache.is_some() {
            let cache = page.cache.get_or_insert_with(|| Box::new(Frames::new(&self.pool)));
            cache.release(plan.write);
            cache.take_from(&mut scrap.frames, kept & !plan.read);
            filled.iter_mut().for_each(|filled| cache.take_from(filled, kept & plan.read));
        }
        self.publish_patches(&inode, &mut page, &scrap, plan.patch, written_end);
        drop(page);
        self.store.free_blocks(unused)
    }

    /// The last step of every flush, and the only one if it writes no block.
    fn publish_patches(
        &self,
        inode: &Inode,
        page: &mut Page,
        scrap: &Scrap,
        blocks: u64,
        written_end: usize,
    ) {
        let map = page.loaded_map();
        map.unrecorded.written_end = map.unrecorded.written_end.max(written_end);
        for block in bits(blocks) {
            map.set_patch(block, Some(scrap.to_patch(block, map.patch(block))));
        }
        if let Some(cache) = &mut page.cache {
            for block in bits(blocks & cache.mask()) {
                scrap.overlay(block * BLOCK_BYTES, cache.block_mut(block));
            }
        }
        if blocks != 0 {
            self.counters.patches.add(blocks.count_ones() as usize);
            self.note_patches(inode, page);
        }
        self.settle(inode, page);
    }
}
