//! The read path: scrap pages, then the clean cache, then the devices.
//!
//! A device read holds no lock and pins nothing. Afterwards each block is accepted only if it has
//! its checksum and the map still points at it, so a block that was reused meanwhile does no harm.

use std::ops::Range;
use std::sync::Arc;

use super::Engine;
use super::inode::Inode;
use super::page::{Page, SharedPage};
use super::page_map::{PageMap, StoredBlock};
use super::per_block::PerBlock;
use crate::error::{Error, Result};
use crate::memory::Frames;
use crate::units::{
    BLOCK_BYTES, BlockAddress, PAGE_BYTES, bits, blocks_touched, first_blocks, page_start,
    pages_touched, range_in_page,
};

/// The pages of a large request that are in flight together.
const PAGES_PER_FETCH: usize = 16;
/// A block that fails this often at one address is damaged, even if its page is evicted each time.
const DOUBTFUL_ROUNDS: usize = 16;

/// The part of a request that falls in one page.
struct Part<'a> {
    index: u64,
    range: Range<usize>,
    target: &'a mut [u8],
}

/// Blocks of a page that are being read.
pub(super) struct Fetch {
    pub shared: SharedPage,
    version: u32,
    stored: PerBlock<StoredBlock>,
    frames: Frames,
}

impl Fetch {
    pub fn pieces(&mut self) -> impl Iterator<Item = (BlockAddress, &mut [u8])> {
        self.frames.ensure(self.stored.mask());
        self.stored
            .iter()
            .zip(self.frames.blocks_mut())
            .map(|((_, stored), (_, frame))| (stored.address, frame))
    }

    /// Whether the page's map still points at the block that was read.
    fn is_current(&self, map: &PageMap, block: usize) -> bool {
        map.block(block).as_ref() == self.stored.get(block)
    }

    /// Whether a block that failed its checksum cannot have been overtaken by a change instead.
    fn proves_damage(&self, shared: &SharedPage, page: &Page, block: usize, rounds: usize) -> bool {
        let is_unchanged = Arc::ptr_eq(shared, &self.shared) && page.version == self.version;
        let is_current = || page.map.as_ref().is_some_and(|map| self.is_current(map, block));
        is_unchanged || rounds >= DOUBTFUL_ROUNDS && is_current()
    }

    /// Drops the blocks that fail their checksum, and returns which they are.
    pub fn drop_spoiled(&mut self) -> u64 {
        let spoiled =
            self.stored.iter().filter(|(block, stored)| !stored.matches(self.frames.block(*block)));
        let spoiled = spoiled.fold(0, |mask, (block, _)| mask | 1 << block);
        self.frames.release(spoiled);
        spoiled
    }
}

/// What a part of a request needs next.
enum Need {
    Nothing,
    Fetch(Box<Fetch>),
    /// The page is being read ahead in this lane.
    Arrival(SharedPage, u8),
}

impl Engine {
    /// Reads until `target` is full or the file ends.
    pub fn read(&self, inode: &Arc<Inode>, target: &mut [u8], offset: u64) -> Result<usize> {
        let available = |len: usize| inode.size().saturating_sub(offset).min(len as u64) as usize;
        let len = available(target.len());
        let (request, mut unread) = (offset..offset + len as u64, &mut target[..len]);
        let misses_max = PAGES_PER_FETCH.min(self.limits.frames / 1024).max(1);
        let (pages, mut misses) = (pages_touched(&request), Vec::new());
        let (mut is_stream, mut pages_ahead) = (false, 0);
        for index in pages.clone() {
            let range = range_in_page(&request, index);
            let target =
                unread.split_off_mut(..range.len()).expect("the parts add up to the request");
            let mut part = Part { index, range, target };
            let needs_map = |page: &Page| !page.scraps_cover(&range_in_page(&request, index));
            let need = self.with_page(inode, index, needs_map, |shared, page| {
                let continues = std::mem::replace(&mut page.read_end, part.range.end as u32)
                    as usize
                    == part.range.start;
                if index == pages.start {
                    is_stream = continues && (part.range.start > 0 || follows_stream(inode, index));
                }
                let was_ahead = usize::from(std::mem::take(&mut page.pages_ahead));
                let rest = !page.cached() & !first_blocks(part.range.start / BLOCK_BYTES);
                let need = self.serve(shared, page, &mut part, if is_stream { rest } else { 0 });
                let is_hit = matches!(need, Need::Nothing);
                // A stream passes each byte once, so its hits do not make a page hot.
                page.referenced |= is_hit && !continues && was_ahead == 0;
                if !is_hit {
                    // The patches may be from before this mount.
                    self.note_patches(inode, page);
                }
                pages_ahead = pages_ahead.max(was_ahead).max((!is_hit).into());
                need
            })?;
            match need {
                Need::Nothing => self.counters.hit_bytes.add(part.range.len()),
                need => misses.push((part, need)),
            }
            if index + 1 == pages.end && is_stream && pages_ahead > 0 {
                self.read_ahead(
                    inode,
                    pages.end,
                    pages_ahead.max((pages.end - pages.start) as usize),
                );
            }
            if misses.len() == misses_max || index + 1 == pages.end {
                self.fetch(inode, std::mem::take(&mut misses))?;
            }
            self.trim();
        }
        // Bytes that a truncate removed meanwhile would read as zeros.
        Ok(available(len))
    }

    /// Copies a part out if the page has all of it. If not, the blocks of `also` are read too.
    fn serve(&self, shared: &SharedPage, page: &mut Page, part: &mut Part<'_>, also: u64) -> Need {
        let missing = page.missing(&part.range);
        if missing == 0 {
            page.copy_out(part.range.start, part.target);
            Need::Nothing
        } else if let Some(lane) = page.read_lane {
            Need::Arrival(Arc::clone(shared), lane)
        } else {
            let blocks = missing | also & page.loaded_map().mapped();
            Need::Fetch(Box::new(self.prepare_fetch(shared, page, blocks)))
        }
    }

    pub(super) fn prepare_fetch(&self, shared: &SharedPage, page: &mut Page, blocks: u64) -> Fetch {
        let map = page.loaded_map();
        let stored =
            PerBlock::new(blocks, bits(blocks).filter_map(|block| map.block(block)).collect());
        Fetch {
            shared: Arc::clone(shared),
            version: page.version,
            stored,
            frames: Frames::new(&self.pool),
        }
    }

    fn fetch(&self, inode: &Inode, mut misses: Vec<(Part<'_>, Need)>) -> Result<()> {
        misses.iter().for_each(|(part, _)| self.counters.missed_bytes.add(part.range.len()));
        let mut rounds = 0;
        while !misses.is_empty() {
            rounds += 1;
            let fetches = misses.iter_mut().filter_map(|(_, need)| {
                if let Need::Fetch(fetch) = need { Some(fetch) } else { None }
            });
            let outcome = self.store.devices.read(fetches.flat_map(|fetch| fetch.pieces()));
            for (mut part, need) in std::mem::take(&mut misses) {
                let (index, mut fetched) = (part.index, None);
                match need {
                    Need::Fetch(mut fetch) => fetched = Some((fetch.drop_spoiled(), fetch)),
                    Need::Arrival(shared, lane) => self.wait_for_read_ahead(&shared, lane),
                    Need::Nothing => continue,
                }
                let finish = |shared: &SharedPage, page: &mut Page| {
                    if let Some((spoiled, mut fetch)) = fetched {
                        self.install(inode, page, &mut fetch);
                        let mut lost = bits(page.missing(&part.range) & spoiled);
                        if let Some(block) =
                            lost.find(|block| fetch.proves_damage(shared, page, *block, rounds))
                        {
                            outcome.clone()?;
                            return Err(self.damage(page, block));
                        }
                    }
                    // What is cached now may be evicted during the next round.
                    let all = blocks_touched(&part.range);
                    Ok(self.serve(shared, page, &mut part, all))
                };
                let need = self.with_page(inode, index, |_| true, finish)??;
                misses.extend((!matches!(need, Need::Nothing)).then_some((part, need)));
            }
        }
        Ok(())
    }

    /// Caches the verified blocks that the map still points at.
    pub(super) fn install(&self, inode: &Inode, page: &mut Page, fetch: &mut Fetch) {
        let uncached = fetch.frames.mask() & !page.cached();
        let map = page.loaded_map();
        let current = bits(uncached).filter(|block| fetch.is_current(map, *block));
        let current = current.fold(0, |mask, block| mask | 1 << block);
        bits(current).for_each(|block| map.apply_patch(block, fetch.frames.block_mut(block)));
        page.cache
            .get_or_insert_with(|| Box::new(Frames::new(&self.pool)))
            .take_from(&mut fetch.frames, current);
        self.settle(inode, page);
    }

    fn damage(&self, page: &mut Page, block: usize) -> Error {
        let offset = page_start(page.index) + (block * BLOCK_BYTES) as u64;
        let address = page.loaded_map().block(block).expect("a missing block is mapped").address;
        Error::damage(format!(
            "{}: the data at offset {offset} fails its checksum",
            self.store.devices.describe(address)
        ))
    }
}

/// Whether a reader has just finished the page before this one.
fn follows_stream(inode: &Inode, index: u64) -> bool {
    let before = index.checked_sub(1).and_then(|before| inode.pages.get(before));
    // This thread holds a page lock already, so it must not wait for another.
    before.is_some_and(|page| {
        page.try_lock().is_some_and(|page| page.read_end as usize == PAGE_BYTES)
    })
}
