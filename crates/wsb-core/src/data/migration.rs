//! Migration: chooses what to tidy next, a step at a time, and keeps out of the foreground's way.
//!
//! | In this order        | While                                                 |
//! |----------------------|-------------------------------------------------------|
//! | drain the fast device| under a quarter of it is free, until half is          |
//! | empty slots          | under half of the free space is in whole slots        |
//! | rewrite pages        | hints name scattered ones, and whole slots are ample  |
//! | merge patches        | hints name any, and the merge queue is empty          |
//! | prune hints          | the fast device has gained some                       |
//! | discard              | enough slots are freed, and the volume is calm        |
//!
//! Nothing depends on any of it. The lock on its state comes before all the engine's other locks.

use std::time::{Duration, Instant};

use super::Engine;
use super::calm::Calm;
use super::hints::{Hint, Reason};
use super::sweep::{Goal, Sweep};
use crate::error::Result;
use crate::store::{Spare, Survey};
use crate::units::{BLOCK_BYTES, PAGE_BLOCKS};

/// How long migration rests when it has no work, and after each step while the volume is in use.
const REST: Duration = Duration::from_millis(500);
/// Freed slots wait this long, in case they are needed again, and until there are this many.
const DISCARD_AFTER_CALM: Duration = Duration::from_secs(10);
const DISCARD_SLOTS_MIN: u64 = 16;
/// Rewriting a page is in vain unless it gets a whole slot.
const WHOLE_BLOCKS_MIN: u64 = 8 * PAGE_BLOCKS as u64;
const DRAINED_BLOCKS_MIN: u64 = 8 * PAGE_BLOCKS as u64;

#[derive(Default)]
pub(super) struct Migration {
    task: Option<Task>,
    /// A pass that empties slots, while a drain goes first.
    parked: Option<Task>,
    /// For each reason, the last region that was swept.
    swept: [Option<Hint>; 3],
    /// What is still to leave the fast device.
    drain_blocks: u64,
    /// What has left it since a drain last checkpointed.
    drained_blocks: u64,
    /// Emptying has done what it can until the count of freed blocks gets here.
    empty_after_freed: u64,
    /// [`Engine::emptying_score`] when this pass began.
    score_before: u64,
    /// The last hint that was checked for having no pages left.
    pruned: Option<Hint>,
}

enum Task {
    Survey(Survey),
    Sweep(Sweep),
}

fn lacks_whole_slots(spare: Spare, released_blocks: u64) -> bool {
    spare.whole_blocks < (spare.free_blocks + released_blocks) / 2
}

impl Engine {
    /// One turn of the migration thread.
    pub(super) fn tend(&self, calm: &mut Calm) -> Result<()> {
        let calm = calm.observe(self.load(), Instant::now());
        let goes_on = if self.store.check_writable().is_err() {
            false
        } else if self.migrate()? {
            calm >= REST || self.migration.lock().drain_blocks > 0
        } else {
            let is_due =
                calm >= DISCARD_AFTER_CALM && self.store.undiscarded_slots() >= DISCARD_SLOTS_MIN;
            is_due && self.store.discard_batch()?
        };
        if !goes_on {
            self.rest();
        }
        Ok(())
    }

    /// Ends early only if the fast device needs draining.
    fn rest(&self) {
        let end = Instant::now() + REST;
        while !self.is_stopping()
            && let Some(left) = end.checked_duration_since(Instant::now())
        {
            self.store.fast_device_fills.wait(left);
            if self.drainable_blocks() > 0 {
                return;
            }
        }
    }

    /// Without hints, what fills the fast device is the catalog, which stays there.
    fn drainable_blocks(&self) -> u64 {
        match self.may_have_hints(Reason::OnFastDevice) {
            true => self.store.fast_device_excess(false),
            false => 0,
        }
    }

    /// Does one step of the most pressing task. Returns false if nothing is worth doing.
    pub(super) fn migrate(&self) -> Result<bool> {
        let state = &mut *self.migration.lock();
        if state.drain_blocks == 0 {
            state.drain_blocks = self.drainable_blocks();
        }
        self.drop_outdated_task(state)?;
        if state.task.is_none() {
            state.task = self.next_task(state)?;
        }
        match &mut state.task {
            None => return self.prune_hints(&mut state.pruned),
            Some(Task::Survey(survey)) => match self.store.continue_survey(survey) {
                Some(slots) if slots.is_empty() => self.end_emptying(state, 0)?,
                Some(slots) => {
                    state.task = Some(Task::Sweep(self.begin_sweep(Goal::EmptySlots(slots))));
                }
                None => {}
            },
            Some(Task::Sweep(sweep)) => {
                let moved_blocks = self.continue_sweep(sweep)? as u64;
                let is_draining = matches!(sweep.goal, Goal::Hinted(Reason::OnFastDevice, _));
                match &sweep.goal {
                    _ if !sweep.is_done() => {}
                    &Goal::Hinted(reason, hint) => {
                        self.end_hint(hint)?;
                        (state.task, state.swept[reason as usize]) = (None, Some(hint));
                    }
                    Goal::EmptySlots(slots) => {
                        let slots = slots.len() as u64;
                        self.end_emptying(state, slots)?;
                    }
                }
                if is_draining {
                    state.drain_blocks = state.drain_blocks.saturating_sub(moved_blocks);
                    state.drained_blocks += moved_blocks;
                    if state.drain_blocks == 0 {
                        self.end_drain(state)?;
                    }
                }
            }
        }
        Ok(true)
    }

    /// Makes the next steps empty slots and drain the fast device, however much room there is.
    #[cfg(feature = "simulator")]
    pub(super) fn urge_migration(&self) {
        let state = &mut *self.migration.lock();
        state.drain_blocks = self.store.fast_device_excess(true);
        if state.task.is_none() && state.parked.is_none() {
            state.task = Some(self.begin_emptying(state));
        }
    }

    /// Sets a sweep aside that is no longer the thing to do. A hinted one is found again by its hint.
    fn drop_outdated_task(&self, state: &mut Migration) -> Result<()> {
        let Some(Task::Sweep(sweep)) = &mut state.task else { return Ok(()) };
        let is_outdated = match sweep.goal {
            Goal::Hinted(Reason::OnFastDevice, _) => state.drain_blocks == 0,
            Goal::Hinted(Reason::Scattered, _) if !self.has_slots_for_pages() => true,
            _ => state.drain_blocks > 0,
        };
        if is_outdated {
            self.record_moves(sweep)?;
            if matches!(sweep.goal, Goal::EmptySlots(_)) {
                state.parked = state.task.take();
            }
            state.task = None;
        }
        Ok(())
    }

    fn next_task(&self, state: &mut Migration) -> Result<Option<Task>> {
        let swept = state.swept;
        let hinted = |reason: Reason| {
            let hint = self.begin_hint(reason, swept[reason as usize])?;
            Some(Task::Sweep(self.begin_sweep(Goal::Hinted(reason, hint))))
        };
        if state.drain_blocks > 0 {
            if let Some(task) = hinted(Reason::OnFastDevice) {
                return Ok(Some(task));
            }
            // The rest is the catalog's.
            self.end_drain(state)?;
        }
        if state.parked.is_some() {
            return Ok(state.parked.take());
        }
        let (spare, released_blocks) = (self.store.spare(), self.store.released_blocks());
        if lacks_whole_slots(spare, released_blocks)
            && spare.freed_blocks + released_blocks >= state.empty_after_freed
        {
            self.store.checkpoint()?;
            if lacks_whole_slots(self.store.spare(), 0) {
                return Ok(Some(self.begin_emptying(state)));
            }
            self.put_off_emptying(state);
        }
        let rewriting = self.has_slots_for_pages().then(|| hinted(Reason::Scattered));
        // Recent patches are the merge queue's, which lets them wait for more of their page.
        let merging = || (self.pending_merges() == 0).then(|| hinted(Reason::Patched)).flatten();
        Ok(rewriting.flatten().or_else(merging))
    }

    /// Frees what has been drained. A device that is full of catalog drains a few blocks at a
    /// time, and those are not worth a checkpoint each.
    fn end_drain(&self, state: &mut Migration) -> Result<()> {
        state.drain_blocks = 0;
        self.drop_outdated_task(state)?;
        if state.drained_blocks < DRAINED_BLOCKS_MIN {
            return Ok(());
        }
        state.drained_blocks = 0;
        self.store.checkpoint()
    }

    /// Rewriting takes whole slots and frees single blocks, so it stops before streams lack slots.
    fn has_slots_for_pages(&self) -> bool {
        let spare = self.store.spare();
        spare.whole_blocks >= WHOLE_BLOCKS_MIN
            && !lacks_whole_slots(spare, self.store.released_blocks())
    }

    /// The free blocks in whole slots, and those that writers may have taken: a pass is not to
    /// blame for them.
    fn emptying_score(&self) -> u64 {
        let written_bytes = self.counters.direct_bytes.get() + self.counters.scrap_bytes.get();
        self.store.spare().whole_blocks + written_bytes / BLOCK_BYTES as u64
    }

    fn begin_emptying(&self, state: &mut Migration) -> Task {
        state.score_before = self.emptying_score();
        Task::Survey(self.store.begin_survey())
    }

    /// Frees the `slots` that have been emptied. Another pass may follow at once if this one paid.
    fn end_emptying(&self, state: &mut Migration, slots: u64) -> Result<()> {
        state.task = None;
        self.store.checkpoint()?;
        self.store.end_emptying();
        let gained = self.emptying_score().saturating_sub(state.score_before);
        let has_paid = gained > slots * PAGE_BLOCKS as u64 / 4;
        self.put_off_emptying(state);
        if has_paid && lacks_whole_slots(self.store.spare(), 0) {
            state.empty_after_freed = 0;
        }
        Ok(())
    }

    fn put_off_emptying(&self, state: &mut Migration) {
        let spare = self.store.spare();
        state.empty_after_freed =
            spare.freed_blocks + (spare.free_blocks / 16).max(WHOLE_BLOCKS_MIN);
    }
}
