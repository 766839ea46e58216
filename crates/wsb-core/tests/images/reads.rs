//! Streams, the cache and advice.

use std::ops::Range;

use wsb_core::{Advice, File, Volume};

use crate::{Images, MIB, bytes_read, holding, noise};

#[test]
fn streams_are_read_ahead_and_random_reads_are_not() {
    let (images, content) = (Images::new(1), noise(64 * MIB, 5));
    images.open(256 * MIB, true).write("file", &content).unwrap();
    let bytes_read = |offsets: &mut dyn Iterator<Item = usize>| {
        let volume = images.open(1024 * MIB, true);
        let (file, mut block) = (volume.open_file("file").unwrap(), [0; 4096]);
        for offset in offsets {
            file.read_exact_at(&mut block, offset as u64).unwrap();
            assert!(block == content[offset..][..4096]);
        }
        let device = volume.stats().devices.remove(0);
        (device.reads, device.read_bytes)
    };
    let two_streams = (0..32 * MIB).step_by(4096).flat_map(|offset| [offset, offset + 32 * MIB]);
    let (requests, bytes) = bytes_read(&mut two_streams.into_iter());
    assert!(requests < 128 && bytes < 66 << 20, "{requests} requests read {bytes} bytes");
    let (_, bytes) = bytes_read(&mut (0..1000).map(|number| number * 7919 % 16_384 * 4096));
    assert!(bytes < 5 << 20, "{bytes} bytes were read");
}

/// Reads a range in order, and returns how many whole MiB the devices gave meanwhile.
fn scan(
    volume: &Volume,
    file: &File,
    content: &[u8],
    range: Range<usize>,
    call_bytes: usize,
) -> usize {
    let (before, mut found) = (bytes_read(volume), vec![0; call_bytes]);
    for offset in range.clone().step_by(call_bytes) {
        let found = &mut found[..call_bytes.min(range.end - offset)];
        file.read_exact_at(found, offset as u64).unwrap();
        assert!(found == &content[offset..][..found.len()], "at {offset}");
    }
    (bytes_read(volume) - before) / MIB
}

#[test]
fn a_long_stream_is_cached_on_its_second_pass() {
    let content = noise(96 * MIB, 6);
    let images = holding(&content);
    for call_bytes in [10_007, MIB, 20 * MIB + 1] {
        let volume = images.open(256 * MIB, true);
        let file = volume.open_file("file").unwrap();
        let pass = || scan(&volume, &file, &content, 0..content.len(), call_bytes);
        assert_eq!(pass(), 96);
        assert!(volume.stats().cached_bytes <= 5 << 20, "{:?}", volume.stats());
        assert!(pass() >= 90);
        assert_eq!(pass(), 0);
    }
}

#[test]
fn a_stream_whose_requests_overtake_each_other_is_still_one() {
    let content = noise(96 * MIB, 12);
    let images = holding(&content);
    let volume = images.open(256 * MIB, true);
    let file = volume.open_file("file").unwrap();
    let order = (0..96).step_by(6).flat_map(|first| [0, 1, 2, 4, 3, 5].map(|next| first + next));
    for mib in order {
        scan(&volume, &file, &content, mib * MIB..(mib + 1) * MIB, MIB);
    }
    assert_eq!(bytes_read(&volume) / MIB, 96);
    assert!(volume.stats().cached_bytes <= 12 << 20, "{:?}", volume.stats());
}

#[test]
fn a_large_random_read_fetches_only_its_own_blocks() {
    let content = noise(64 * MIB, 7);
    let images = holding(&content);
    let volume = images.open(256 * MIB, true);
    let file = volume.open_file("file").unwrap();
    scan(&volume, &file, &content, 100..200, 100);
    let before = bytes_read(&volume);
    scan(&volume, &file, &content, 3 * MIB + 5000..24 * MIB + 9000, 64 * MIB);
    assert_eq!(bytes_read(&volume) - before, 21 * MIB + 8192);
}

#[test]
fn a_hot_set_outlives_the_reading_of_many_files() {
    let (hot, cold) = (noise(16 * MIB, 8), noise(2 * MIB, 9));
    let images = holding(&hot);
    let volume = images.open(32 * MIB, true);
    (0..80).for_each(|name| volume.write(name.to_string(), &cold).unwrap());
    volume.sync().unwrap();
    let (file, mut block) = (volume.open_file("file").unwrap(), [0; 4096]);
    let mut use_hot_set = || {
        let before = bytes_read(&volume);
        for number in 0..4096 {
            file.read_exact_at(&mut block, number * 1999 % 4096 * 4096).unwrap();
        }
        bytes_read(&volume) - before
    };
    use_hot_set();
    use_hot_set();
    (0..80).for_each(|name| assert!(volume.read(name.to_string()).unwrap() == cold));
    let missed_bytes = use_hot_set();
    assert!(missed_bytes <= hot.len() / 20, "{missed_bytes} bytes were evicted");
}

#[test]
fn advice_decides_what_is_read_and_kept() {
    let content = noise(32 * MIB, 10);
    let images = holding(&content);
    let volume = images.open(1024 * MIB, false);
    let file = volume.open_file("file").unwrap();
    let cached_mib = || volume.stats().cached_bytes as usize / MIB;
    let start_over = |advice| {
        scan(&volume, &file, &content, 0..content.len(), MIB);
        for advice in [Advice::Normal, Advice::DontNeed, advice] {
            file.advise(0, 0, advice).unwrap();
        }
    };

    start_over(Advice::Random);
    assert_eq!(volume.stats().cached_bytes, 0);
    let requests = crate::reads(&volume.stats());
    assert_eq!(scan(&volume, &file, &content, 0..MIB, 4096), 1);
    assert_eq!(crate::reads(&volume.stats()) - requests, 256);

    start_over(Advice::Sequential);
    scan(&volume, &file, &content, 5000..5001, 1);
    assert!(scan(&volume, &file, &content, 7 * MIB..7 * MIB + 1, 1) >= 6, "it was under way");

    start_over(Advice::NoReuse);
    scan(&volume, &file, &content, 0..content.len(), 65_536);
    assert_eq!(cached_mib(), 1);

    start_over(Advice::WillNeed);
    assert!(cached_mib() >= 22, "all but the last window has arrived");
    scan(&volume, &file, &content, 0..content.len(), MIB);
    file.advise(MIB as u64 - 1, 3 * MIB as u64, Advice::DontNeed).unwrap();
    assert_eq!(volume.stats().cached_bytes as usize, 29 * MIB + 4096);
    for advice in [Advice::WillNeed, Advice::DontNeed] {
        file.advise(u64::MAX - 1, u64::MAX, advice).unwrap();
    }
}

#[test]
fn dropping_changed_pages_loses_nothing() {
    let (images, content) = (Images::new(1), noise(MIB + 12_345, 11));
    let volume = images.open(64 * MIB, true);
    let file = volume.create_file("file").unwrap();
    for end in [8192, 100_000, content.len()] {
        file.append(&content[file.len() as usize..end]).unwrap();
        file.advise(0, 0, Advice::DontNeed).unwrap();
        assert!(volume.read("file").unwrap() == content[..end]);
    }
    drop((file, volume));
    images.assert_holds("file", &content);
}
