//! Migration: chooses what to tidy next, a step at a time, and keeps out of the foreground's way.
//!
//! | In this order        | While                                                 |
//! |----------------------|-------------------------------------------------------|
//! | drain the fast device| under a quarter of it is free, until half is          |
//! | empty slots          | under half of the free space is in whole slots        |
//! | rewrite pages        | hints name scattered ones, and whole slots are ample  |
//! | merge patches        | hints name any, and the merge queue is empty          |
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
use crate::units::PAGE_BLOCKS;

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
    /// For each reason, the last region that was swept.
    swept: [Option<Hint>; 3],
    /// What is still to leave the fast device.
    drain_blocks: u64,
    /// What has left it since a drain last checkpointed.
    drained_blocks: u64,
    /// Emptying has done what it can until the count of freed blocks gets here.
    empty_after_freed: u64,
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
            self.discards && is_due && self.store.discard_batch()?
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
            if self.may_have_hints(Reason::OnFastDevice) && self.store.fast_device_excess(false) > 0
            {
                return;
            }
        }
    }

    /// Does one step of the most pressing task. Returns false if nothing is worth doing.
    pub(super) fn migrate(&self) -> Result<bool> {
        let state = &mut *self.migration.lock();
        if state.drain_blocks == 0 {
            state.drain_blocks = self.store.fast_device_excess(false);
        }
        self.drop_outdated_task(state)?;
        if state.task.is_none() {
            state.task = self.next_task(state)?;
        }
        match &mut state.task {
            None => return Ok(false),
            Some(Task::Survey(survey)) => match self.store.continue_survey(survey) {
                Some(slots) if slots.is_empty() => self.end_emptying(state, 0)?,
                Some(slots) => state.task = Some(Task::Sweep(Sweep::new(Goal::EmptySlots(slots)))),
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
        state.task.get_or_insert_with(|| Task::Survey(self.store.begin_survey()));
    }

    /// Gives up a hinted sweep that is no longer the thing to do. Its hint stays.
    fn drop_outdated_task(&self, state: &mut Migration) -> Result<()> {
        let Some(Task::Sweep(sweep)) = &mut state.task else { return Ok(()) };
        let is_outdated = match sweep.goal {
            Goal::Hinted(Reason::OnFastDevice, _) => state.drain_blocks == 0,
            Goal::Hinted(Reason::Scattered, _) if !self.has_slots_for_pages() => true,
            _ => state.drain_blocks > 0 && self.may_have_hints(Reason::OnFastDevice),
        };
        if is_outdated {
            self.record_moves(sweep)?;
            self.store.end_emptying();
            state.task = None;
        }
        Ok(())
    }

    fn next_task(&self, state: &mut Migration) -> Result<Option<Task>> {
        let swept = state.swept;
        let hinted = |reason: Reason| {
            let hint = self.begin_hint(reason, swept[reason as usize])?;
            Some(Task::Sweep(Sweep::new(Goal::Hinted(reason, hint))))
        };
        if state.drain_blocks > 0 {
            if let Some(task) = hinted(Reason::OnFastDevice) {
                return Ok(Some(task));
            }
            // The rest is the catalog's.
            self.end_drain(state)?;
        }
        let (spare, released_blocks) = (self.store.spare(), self.store.released_blocks());
        if lacks_whole_slots(spare, released_blocks)
            && spare.freed_blocks + released_blocks >= state.empty_after_freed
        {
            self.store.checkpoint()?;
            if lacks_whole_slots(self.store.spare(), 0) {
                return Ok(Some(Task::Survey(self.store.begin_survey())));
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

    /// Frees the `slots` that have been emptied. Another pass may follow at once if this one paid.
    fn end_emptying(&self, state: &mut Migration, slots: u64) -> Result<()> {
        state.task = None;
        let before = self.store.spare().whole_blocks;
        self.store.checkpoint()?;
        self.store.end_emptying();
        let gained = self.store.spare().whole_blocks.saturating_sub(before);
        let has_paid = gained > slots * PAGE_BLOCKS as u64 / 2;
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
