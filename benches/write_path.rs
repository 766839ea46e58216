//! Scrap writes and the flushing of them, timed apart, on a volume in an image file.

use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use wsb_core::{File, FormatOptions, Options, Result, Volume};

const MIB: u64 = 1 << 20;
const FILE_BYTES: u64 = 128 * MIB;
const WRITES: u64 = 2_048;

/// Each pattern's name, its bytes per write, and the alignment of its offsets if they are random.
const PATTERNS: [(&str, u64, Option<u64>); 4] = [
    ("unaligned 300 B", 300, Some(1)),
    ("unaligned 4 KiB", 4096, Some(1)),
    ("aligned 4 KiB", 4096, Some(4096)),
    ("sequential 4 KiB", 4096, None),
];

/// How long a batch of writes took, and then how long it took to leave no background work.
struct Times {
    write: Duration,
    flush: Duration,
}

fn batch(volume: &Volume, file: &File, bytes: &[u8], offsets: &[u64]) -> Result<Times> {
    let start = Instant::now();
    for &offset in offsets {
        file.write_all_at(bytes, offset)?;
    }
    let write = start.elapsed();
    volume.wait_idle()?;
    Ok(Times { write, flush: start.elapsed() - write })
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let image = [directory.path().join("volume.img")];
    let size_bytes = Some(8 * FILE_BYTES);
    Volume::format(&image, &FormatOptions { size_bytes, ..FormatOptions::default() })?;
    let volume = Volume::open(&image, &Options::default())?;
    volume.write("data", vec![1; FILE_BYTES as usize])?;
    volume.wait_idle()?;
    let file = wsb_core::OpenOptions::new().write(true).open(&volume, "data")?;

    // Criterion sizes its runs by the wall time of the warm-up, which includes the untimed half.
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let mut rng = fastrand::Rng::with_seed(0);
    let mut measure = |name: &str, part: fn(Times) -> Duration| {
        let mut group = criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(WRITES));
        for (pattern, len, alignment) in PATTERNS {
            let bytes = vec![2; len as usize];
            let mut one_batch = |_| {
                let offset = |index| match alignment {
                    Some(unit) => rng.u64(..(FILE_BYTES - len) / unit) * unit,
                    None => index * len,
                };
                let offsets: Vec<u64> = (0..WRITES).map(offset).collect();
                part(batch(&volume, &file, &bytes, &offsets).expect("the volume takes writes"))
            };
            group.bench_function(pattern, |bencher| {
                bencher.iter_custom(|batches| (0..batches).map(&mut one_batch).sum());
            });
        }
    };
    measure("scrap write", |times| times.write);
    measure("flush", |times| times.flush);
    criterion.final_summary();
    Ok(volume.close()?)
}
