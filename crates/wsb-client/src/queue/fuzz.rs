//! Seeded tests of the daemon's end: honest traffic arrives whole, and garbage does no harm.

use std::collections::VecDeque;

use fastrand::Rng;

use super::sample::{Sample, push};
use super::*;

fn any_write(random: &mut Rng) -> (Option<u64>, usize, u8) {
    let length = (1 << random.usize(..=20)).min(random.usize(1..=2 * WRITE_BYTES_MAX));
    (random.bool().then(|| random.u64(..1 << 40)), length, random.u8(..))
}

fn space_bytes(offset: Option<u64>, length: usize) -> u64 {
    (offset.map_or(4095, |offset| offset % 4096) + length as u64).next_multiple_of(4096)
}

#[test]
fn writes_arrive_in_order_and_a_full_ring_fits_its_space() {
    let (sample, mut random) = (Sample::new(), Rng::with_seed(1));
    let (mut readers, mut writer) = ([Reader::begin(sample.0)], Writer::default());
    for round in 0..200 {
        let mut sent = VecDeque::new();
        loop {
            let write = if round % 4 == 0 { (Some(4095), 2, 7) } else { any_write(&mut random) };
            match push(&mut writer, &sample.0, write, || 5) {
                Pushed::Published => sent.push_back(write),
                outcome => break assert_eq!(outcome, Pushed::Full),
            }
        }
        let needed: u64 = sent.iter().map(|write| space_bytes(write.0, write.1)).sum();
        assert!(needed <= SPACE_BYTES_MAX);
        let compare = |write, payload: &[u8]| {
            let (offset, length, byte) = sent.pop_front().unwrap();
            assert!(
                write == Write { offset, time_ns: byte.into() } && payload == vec![byte; length]
            );
            true
        };
        drain(&mut readers, || 5, compare);
        assert!(sent.is_empty() && !readers[0].is_revoked());
    }
}

/// Mostly values at the edges of what is valid.
fn any_word(random: &mut Rng, near: u64) -> u64 {
    let edges = [0, near, WRITE_BYTES_MAX as u64, RING_BYTES as u64, REVOKED, random.u64(..)];
    let nudge = [0, 1, 64, random.i64(..=1 << 21).max(0)][random.usize(..4)];
    edges[random.usize(..edges.len())].wrapping_add_signed(nudge * random.i64(-1..=1))
}

#[test]
fn garbage_never_leaves_the_ring_or_outgrows_its_space() {
    let (sample, mut random) = (Sample::new(), Rng::with_seed(2));
    let queue = sample.0;
    let ring = queue.ring_at(0) as usize..queue.ring_at(0) as usize + RING_BYTES;
    let (mut rejected, mut applied) = (0, 0);
    for _ in 0..3000 {
        let (mut readers, mut writer) = ([Reader::begin(queue)], Writer::default());
        for _ in 0..random.usize(1..20) {
            let mut starts = Vec::new();
            for _ in 0..random.usize(1..6) {
                starts.push(writer.position());
                let (offset, length, _) = any_write(&mut random);
                writer.push(&queue, Write { offset, time_ns: 0 }, length, || 5, |_| {});
            }
            let word = any_word(&mut random, writer.position());
            let target = match random.u8(..4) {
                0 => queue.memory().as_ptr().wrapping_add(128 * random.usize(..3)),
                1 => queue.ring_at(random.u64(..) & !7),
                _ => queue.ring_at(starts[random.usize(..starts.len())] + 8 * random.u64(..3)),
            };
            // SAFETY: the target is an aligned word of the sample.
            unsafe { target.cast::<u64>().write(word) };
            let mut needed = 0;
            let check = |Write { offset, .. }, payload: &[u8]| {
                let bytes = payload.as_ptr_range();
                assert!(ring.start <= bytes.start as usize && bytes.end as usize <= ring.end);
                assert!(offset.is_none_or(|at| at + payload.len() as u64 <= i64::MAX as u64));
                needed += space_bytes(offset, payload.len());
                applied += 1;
                random.u8(..) > 4
            };
            drain(&mut readers, || 5, check);
            assert!(needed <= 2 * SPACE_BYTES_MAX);
        }
        readers[0].revoke();
        drain(&mut readers, || 5, |_, _| true);
        rejected += usize::from(readers[0].is_malformed());
        // A client that clears the revoked bit publishes to nobody.
        queue.header().tail.0.store(readers[0].position() + 4096, SeqCst);
        drain(&mut readers, || u64::MAX, |_, _| panic!("applied after the end"));
    }
    assert!(rejected > 1000 && applied > 10_000, "{rejected} rejected, {applied} applied");
}

#[test]
fn garbage_calls_are_refused_or_in_bounds() {
    let (sample, mut random) = (Sample::new(), Rng::with_seed(3));
    let slot = (&raw const sample.0.header().call).cast_mut().cast::<u64>();
    let (mut reads, mut refusals) = (0, 0);
    for _ in 0..10_000 {
        let state_and_kind = random.u64(1..4) | random.u64(..5) << 32;
        let words = [state_and_kind, any_word(&mut random, 0), any_word(&mut random, 256 << 10)];
        // SAFETY: the slot has more than three words, all of them atomics.
        unsafe { slot.cast::<[u64; 3]>().write(words) };
        match sample.0.question().unwrap() {
            Some(Call::Read { offset, length }) => {
                assert!(length <= READ_BYTES_MAX && offset <= i64::MAX as u64);
                reads += 1;
            }
            call => refusals += usize::from(call.is_none()),
        }
    }
    assert!(reads > 100 && refusals > 100);
}
