//! Decides from the order of requests when one caller has the mount to itself.

use std::time::{Duration, Instant};

/// A caller with this score is worth an escort.
const SCORE_ESCORTED: u32 = 6;
const SCORE_MAX: u32 = 32;
/// What a request costs that is not the leader's, or that overlaps another.
const PENALTY: u32 = 8;
/// A caller that pauses for longer would not notice what an escort saves.
const PAUSE_MAX: Duration = Duration::from_millis(1);

/// A running vote on which thread makes nearly all requests.
#[derive(Default)]
pub struct Streak {
    leader: u32,
    score: u32,
    last_reply: Option<Instant>,
}

impl Streak {
    /// Counts a request. Returns whether it continues a streak that is worth an escort.
    pub fn request(&mut self, caller: u32, now: Instant) -> bool {
        if caller != self.leader || self.pause(now) > PAUSE_MAX {
            self.disturb();
            if self.score == 0 {
                self.leader = caller;
            }
            return false;
        }
        self.score = SCORE_MAX.min(self.score + 1);
        self.score >= SCORE_ESCORTED
    }

    /// Counts a sign that one thread is not enough.
    pub fn disturb(&mut self) {
        self.score = self.score.saturating_sub(PENALTY);
    }

    pub fn reply(&mut self, now: Instant) {
        self.last_reply = Some(now);
    }

    /// The time since the last reply.
    pub fn pause(&self, now: Instant) -> Duration {
        self.last_reply.map_or(Duration::MAX, |reply| now - reply)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the requests of `callers`, each `pause` after a reply, are escorted.
    fn escorted(callers: impl Iterator<Item = u32>, pause: Duration) -> usize {
        let (mut streak, mut now) = (Streak::default(), Instant::now());
        let ask = |caller: &u32| {
            streak.reply(now);
            now += pause;
            streak.request(*caller, now)
        };
        callers.filter(ask).count()
    }

    #[test]
    fn only_a_brisk_caller_that_is_nearly_alone_is_escorted() {
        let brisk = PAUSE_MAX / 10;
        assert_eq!(escorted((0..1000).map(|_| 7), brisk), 994);
        assert_eq!(escorted((0..1000).map(|_| 7), PAUSE_MAX * 2), 0);
        assert_eq!(escorted((0..1000).map(|index| 7 + index % 2), brisk), 0);
        assert_eq!(escorted((0..1000).map(|index| 7 + u32::from(index % 5 == 4)), brisk), 0);
        assert_eq!(escorted((0..1000).map(|index| 7 + u32::from(index % 50 == 49)), brisk), 974);
        assert_eq!(escorted((0..1000).map(|index| 7 + index / 500), brisk), 985);
    }
}
