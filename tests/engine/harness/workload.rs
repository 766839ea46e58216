//! The operations that workloads are made of, and how random ones are drawn.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use wsb_core::{Allocate, RenameMode, Step, XattrMode};

use super::{BLOCK, GIB, KIB, MIB, PAGE};

/// Relative to the workload's directory. Symbolic links are not followed.
pub type Path = &'static str;
/// Stands for a file descriptor. An operation on a closed one does nothing.
pub type Handle = usize;
pub const HANDLES: usize = 3;

/// Offsets come before lengths.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Creates the file if it is missing, and closes what the handle held.
    Open(Handle, Path),
    OpenUnnamed(Handle),
    Close(Handle),
    MakeDirectory(Path),
    Symlink(Path, u64),
    Link(Handle, Path),
    Unlink(Path),
    RemoveDirectory(Path),
    Rename(Path, Path, RenameMode),
    Chmod(Path, u16),
    SetXattr(Path, &'static str, u64, XattrMode),
    RemoveXattr(Path, &'static str),
    Write(Handle, u64, u64),
    Append(Handle, u64),
    SetLen(Handle, u64),
    Fallocate(Handle, u64, u64, Allocate),
    Read(Handle, u64, u64),
    Seek(Handle, u64),
    Fsync(Handle),
    Fdatasync(Handle),
    SyncPath(Path),
    Sync,
    Background(Step),
    /// Overwrites the file that fills the volume, which makes the engine reclaim space.
    OverwriteBallast,
    Unmount,
}

/// How far a random workload reaches into its files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// A few blocks, so that nearly all writes overlap.
    Blocks,
    /// Short writes around the first page boundaries.
    Boundaries,
    /// Writes of any size, up to several whole pages.
    Pages,
    /// The same, and offsets that need a tall index.
    Terabytes,
}

const FILES: &[Path] = &["a", "b", "c", "d/a", "d/b", "e/a", "d/e/a"];
const DIRECTORIES: &[Path] = &["d", "e", "d/e", "e/d"];
const XATTRS: &[&str] = &["user.one", "user.two"];
pub const STEPS: &[Step] = &[
    Step::Submit,
    Step::Submit,
    Step::Fill,
    Step::Fill,
    Step::Reap,
    Step::Reap,
    Step::Merge,
    Step::Commit,
    Step::Checkpoint,
    Step::Evict,
    Step::Migrate,
    Step::Migrate,
    Step::Migrate,
    Step::Urge,
    Step::Discard,
];

/// Up to `count` multiples of `unit`: exactly, off by one, or off by up to two blocks.
fn around(unit: u64, count: u64) -> impl Strategy<Value = u64> {
    let error = prop_oneof![3 => Just(0), 1 => -1..=1i64, 3 => -2 * BLOCK as i64..2 * BLOCK as i64];
    (0..=count, error)
        .prop_map(move |(multiple, error)| ((multiple * unit) as i64 + error).unsigned_abs())
}

fn offset(reach: Reach) -> BoxedStrategy<u64> {
    match reach {
        Reach::Blocks => around(BLOCK, 4).boxed(),
        Reach::Boundaries => prop_oneof![around(BLOCK, 8), around(PAGE, 2)].boxed(),
        Reach::Pages => prop_oneof![around(BLOCK, 128), around(PAGE, 4)].boxed(),
        Reach::Terabytes => {
            prop_oneof![8 => offset(Reach::Pages), 1 => around(16 * MIB, 2), 1 => around(1024 * GIB, 2)].boxed()
        }
    }
}

fn length(reach: Reach) -> BoxedStrategy<u64> {
    let short = prop_oneof![1..300u64, around(BLOCK, 3)];
    match reach {
        Reach::Blocks => short.boxed(),
        Reach::Boundaries => prop_oneof![9 => short, 1 => 0..100 * KIB].boxed(),
        _ => prop_oneof![6 => short, 2 => 0..PAGE, 1 => around(PAGE, 5)].boxed(),
    }
}

fn naming() -> impl Strategy<Value = Operation> {
    use Operation::*;
    let file = || prop_oneof![9 => select(FILES), 1 => select(DIRECTORIES)];
    let directory = || prop_oneof![1 => select(FILES), 9 => select(DIRECTORIES)];
    let rename = || {
        select(
            &[
                RenameMode::Replace,
                RenameMode::Replace,
                RenameMode::NoReplace,
                RenameMode::Exchange,
            ][..],
        )
    };
    let xattr =
        select(&[XattrMode::Any, XattrMode::Any, XattrMode::Create, XattrMode::Replace][..]);
    prop_oneof![
        10 => (0..HANDLES, file()).prop_map(|(handle, path)| Open(handle, path)),
        1 => (0..HANDLES).prop_map(OpenUnnamed),
        1 => (0..HANDLES).prop_map(Close),
        3 => directory().prop_map(MakeDirectory),
        1 => (file(), 1..4000u64).prop_map(|(path, len)| Symlink(path, len)),
        3 => (0..HANDLES, file()).prop_map(|(handle, path)| Link(handle, path)),
        4 => file().prop_map(Unlink),
        1 => directory().prop_map(RemoveDirectory),
        6 => (file(), file(), rename()).prop_map(|(from, to, mode)| Rename(from, to, mode)),
        2 => (directory(), directory(), rename()).prop_map(|(from, to, mode)| Rename(from, to, mode)),
        1 => (file(), 0..0o1000u16).prop_map(|(path, mode)| Chmod(path, mode)),
        3 => (file(), select(XATTRS), length(Reach::Blocks), xattr)
            .prop_map(|(path, name, len, mode)| SetXattr(path, name, len, mode)),
        1 => (file(), select(XATTRS)).prop_map(|(path, name)| RemoveXattr(path, name)),
        1 => directory().prop_map(SyncPath),
    ]
}

fn operation(reach: Reach) -> impl Strategy<Value = Operation> {
    use Operation::*;
    // Most work goes to one file, where it can collide.
    let handle = || prop_oneof![Just(0), 0..HANDLES];
    let range = || (handle(), offset(reach), length(reach));
    let allocate = prop_oneof![
        Just(Allocate::Punch),
        any::<bool>().prop_map(|keep_size| Allocate::Reserve { keep_size }),
        any::<bool>().prop_map(|keep_size| Allocate::Zero { keep_size }),
    ];
    prop_oneof![
        20 => naming(),
        24 => range().prop_map(|(handle, offset, len)| Write(handle, offset, len)),
        10 => (handle(), length(reach)).prop_map(|(handle, len)| Append(handle, len)),
        5 => (handle(), offset(reach)).prop_map(|(handle, len)| SetLen(handle, len)),
        5 => (range(), allocate)
            .prop_map(|((handle, offset, len), how)| Fallocate(handle, offset, len.max(1), how)),
        7 => range().prop_map(|(handle, offset, len)| Read(handle, offset, len)),
        2 => (handle(), offset(reach)).prop_map(|(handle, offset)| Seek(handle, offset)),
        5 => handle().prop_map(Fsync),
        2 => handle().prop_map(Fdatasync),
        1 => Just(Sync),
        28 => select(STEPS).prop_map(Background),
    ]
}

/// Workloads of up to `len_max` random operations, which start with every handle open.
pub fn workloads(
    reach: Reach,
    len_min: usize,
    len_max: usize,
) -> impl Strategy<Value = Vec<Operation>> {
    prop::collection::vec(operation(reach), len_min..=len_max).prop_map(|operations| {
        let opens = (0..HANDLES).map(|handle| Operation::Open(handle, FILES[handle]));
        opens.chain(operations).collect()
    })
}

/// The workload of this length that `seed` stands for.
pub fn random_workload(reach: Reach, len: usize, seed: u64) -> Vec<Operation> {
    let mut runner = TestRunner::new(seeded(seed));
    workloads(reach, len, len).new_tree(&mut runner).expect("nothing is filtered").current()
}

pub fn seeded(seed: u64) -> Config {
    Config { rng_seed: RngSeed::Fixed(seed), failure_persistence: None, ..Config::default() }
}
