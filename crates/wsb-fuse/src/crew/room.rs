//! Decides whether the machine has room for an escort, which is of use only beside an idle core.

use std::time::{Duration, Instant};

/// How often the machine's load is read.
const READING_INTERVAL: Duration = Duration::from_millis(1);
/// So many crowded readings in a row end an escort; a flush alone can cause one or two.
const CROWDED_READINGS_MAX: u32 = 3;
/// After an escort has lost its core there is none for a time. That time doubles with each loss
/// that comes within `RELAPSE_TIME` of the last ban's end, so losses stay out of the tail latency.
const BAN_MIN: Duration = Duration::from_millis(2);
const BAN_MAX: Duration = Duration::from_secs(2);
const RELAPSE_TIME: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Room {
    crowded_readings: u32,
    next_reading: Option<Instant>,
    ban: Duration,
    banned_until: Option<Instant>,
}

impl Room {
    /// Whether an escort may begin or, if `is_under_way`, go on. `read_load` says whether there
    /// is a core for every thread that wants one.
    pub fn allows(
        &mut self,
        is_under_way: bool,
        now: Instant,
        read_load: impl FnOnce() -> bool,
    ) -> bool {
        if Some(now) < self.banned_until {
            return false;
        }
        if Some(now) >= self.next_reading {
            self.next_reading = Some(now + READING_INTERVAL);
            self.crowded_readings =
                if read_load() { 0 } else { self.crowded_readings.saturating_add(1) };
        }
        self.crowded_readings < if is_under_way { CROWDED_READINGS_MAX } else { 1 }
    }

    /// Notes that a request waited because the escort had lost its core.
    pub fn ban(&mut self, now: Instant) {
        let is_relapse = self.banned_until.is_some_and(|end| now < end + RELAPSE_TIME);
        self.ban = if is_relapse { BAN_MAX.min(self.ban * 2) } else { BAN_MIN };
        self.banned_until = Some(now + self.ban);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_keeps_an_escort_from_starting_and_ends_one_if_it_lasts() {
        let (mut room, start) = (Room::default(), Instant::now());
        let at = |readings| start + READING_INTERVAL * readings;
        assert!(!room.allows(false, at(0), || false));
        assert!(room.allows(false, at(1), || true));
        assert!(room.allows(true, at(1), || panic!("the load was read twice in an interval")));
        assert_eq!(
            [2, 3, 4].map(|time| room.allows(true, at(time), || false)),
            [true, true, false]
        );
    }

    #[test]
    fn bans_grow_while_escorts_keep_losing_their_core() {
        let (mut room, mut now) = (Room::default(), Instant::now());
        let mut ban_after = |calm: Duration| {
            now += calm;
            let start = now;
            room.ban(now);
            while !room.allows(false, now, || true) {
                now += BAN_MIN;
            }
            now - start
        };
        assert_eq!([(); 3].map(|()| ban_after(Duration::ZERO)), [1, 2, 4].map(|n| BAN_MIN * n));
        assert_eq!((0..20).map(|_| ban_after(Duration::ZERO)).max(), Some(BAN_MAX));
        assert_eq!(ban_after(RELAPSE_TIME), BAN_MIN);
    }
}
