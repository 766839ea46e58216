//! Shuttle's models of publishing against revoking and draining.

use std::sync::Arc;

use shuttle::thread::spawn;

use super::sample::{Sample, push};
use super::*;

/// A clock on which every reading differs, and at which threads can switch.
fn clock() -> impl Fn() -> u64 + Clone {
    let ticks = Arc::new(AtomicU64::new(1));
    move || ticks.fetch_add(1, SeqCst)
}

fn drain_into(applied: &mut Vec<u8>, readers: &mut [Reader], clock: impl Fn() -> u64) {
    drain(readers, clock, |_, payload| {
        assert_eq!(payload[0], payload[payload.len() - 1], "a payload was overwritten");
        applied.push(payload[0]);
        true
    });
}

/// Every schedule. The third write wraps the ring, and fits only after a drain.
#[test]
fn a_write_is_applied_if_and_only_if_it_was_published() {
    let model = || {
        let sample = Sample::new();
        let (queue, mut readers) = (sample.0, [Reader::begin(sample.0)]);
        let client = spawn(move || {
            let mut writer = Writer::default();
            let writes = [(1, 700 << 10), (2, 700 << 10), (3, 690 << 10)].into_iter();
            let published = writes.filter(|(byte, length)| {
                push(&mut writer, &queue, (Some(0), *length, *byte), || 0) == Pushed::Published
            });
            published.map(|(byte, _)| byte).collect::<Vec<_>>()
        });
        let mut applied = Vec::new();
        drain_into(&mut applied, &mut readers, || 0);
        readers[0].revoke();
        drain_into(&mut applied, &mut readers, || 0);
        assert_eq!(applied, client.join().unwrap());
        assert!(!readers[0].is_malformed());
    };
    shuttle::check_dfs(model, None);
}

/// One client writes through two queues in turn, so each write returned before the next began.
#[test]
fn writes_land_in_the_order_in_which_they_returned() {
    let model = || {
        let (samples, clock) = ([Sample::new(), Sample::new()], clock());
        let queues = samples.each_ref().map(|sample| sample.0);
        let mut readers = queues.map(Reader::begin);
        let returned = Arc::new(AtomicU64::new(0));
        let (client_clock, count) = (clock.clone(), Arc::clone(&returned));
        let client = spawn(move || {
            let mut writers = [Writer::default(), Writer::default()];
            for (byte, index) in [0, 1, 0, 1].into_iter().enumerate() {
                let write = (Some(0), 1, byte as u8);
                if push(&mut writers[index], &queues[index], write, &client_clock)
                    != Pushed::Published
                {
                    break;
                }
                count.fetch_add(1, SeqCst);
            }
        });
        let mut applied = Vec::new();
        for round in 0..3 {
            if round == 1 {
                readers[1].revoke();
            }
            let returned_before = returned.load(SeqCst) as usize;
            drain_into(&mut applied, &mut readers, &clock);
            assert!(applied.len() >= returned_before, "a barrier missed a write");
        }
        client.join().unwrap();
        drain_into(&mut applied, &mut readers, &clock);
        assert_eq!(applied, (0..returned.load(SeqCst) as u8).collect::<Vec<_>>());
    };
    let schedules = shuttle::scheduler::RandomScheduler::new_from_seed(1, 20_000);
    shuttle::Runner::new(schedules, shuttle::Config::new()).run(model);
}
