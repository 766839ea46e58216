//! The daemon stays within `--memory` and its allowance, whatever it is asked to do.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::harness::{KIB, MIB, Scratch, noise, open};

#[test]
fn the_peak_stays_within_the_limit_and_64_mib() {
    need!(Fuse);
    const FILE_BYTES: usize = 256 * MIB;
    let scratch = Scratch::new();
    scratch.succeeds("mount --create 1G --memory 16M a.img mnt");
    let (file, mut buffer) = (open(&scratch.file("large")), noise(1, MIB));
    let offsets = (0..FILE_BYTES as u64).step_by(MIB);
    offsets.clone().for_each(|offset| file.write_all_at(&buffer, offset).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        file.write_all_at(&buffer[..300], random.usize(..FILE_BYTES - 300) as u64).unwrap();
    }
    offsets.for_each(|offset| file.read_exact_at(&mut buffer, offset).unwrap());
    for index in 0..10_000 {
        fs::write(scratch.file(&index.to_string()), &buffer[..index % 5000]).unwrap();
    }

    let status = fs::read_to_string(format!("/proc/{}/status", scratch.daemon())).unwrap();
    let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap();
    let peak_bytes = peak.parse::<usize>().unwrap() * KIB;
    assert!(peak_bytes <= (16 + 64) * MIB, "the peak was {} MiB", peak_bytes / MIB);
}
