//! A page changes while a read of it is at the device. Real threads seldom hit this window, so
//! here the device makes the change itself, in the middle of the request.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::{Arc, Mutex};

use wsb_core::Step::{Checkpoint, Evict, Merge, Reap, Submit};
use wsb_core::{Allocate, Device, InodeId, Volume};

use crate::harness::driver::Driver;
use crate::harness::model::Model;
use crate::harness::workload::Operation::{self, *};
use crate::harness::*;

/// When the change happens, relative to the moment at which the read takes its bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Before,
    After,
}

type Change = Box<dyn FnOnce() + Send>;

struct Interrupted {
    device: Arc<dyn Device>,
    moment: Moment,
    change: Mutex<Option<Change>>,
}

impl Device for Interrupted {
    fn name(&self) -> &str {
        self.device.name()
    }

    fn size_bytes(&self) -> u64 {
        self.device.size_bytes()
    }

    fn read(&self, offset: u64, buffers: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        let Some(change) = self.change.lock().unwrap().take() else {
            return self.device.read(offset, buffers);
        };
        if self.moment == Moment::Before {
            change();
            return self.device.read(offset, buffers);
        }
        self.device.read(offset, buffers).inspect(|()| change())
    }

    fn write(&self, offset: u64, buffers: &[IoSlice<'_>], durable: bool) -> io::Result<()> {
        self.device.write(offset, buffers, durable)
    }

    fn flush(&self) -> io::Result<()> {
        self.device.flush()
    }
}

/// After each, another file takes the old blocks of the page, if they are free by then.
#[rustfmt::skip]
const CHANGES: &[&[Operation]] = &[
    &[Write(0, 0, PAGE), Background(Submit), Background(Reap)],
    &[Write(0, 0, PAGE), Sync, Background(Checkpoint)],
    &[Write(0, 5000, 100), Fsync(0)],
    &[Write(0, 5000, 9000), Background(Submit), Background(Reap), Background(Merge), Background(Reap)],
    &[Fallocate(0, 0, PAGE, Allocate::Punch), Sync, Background(Checkpoint)],
    &[SetLen(0, 0), SetLen(0, PAGE), Background(Checkpoint)],
];

fn overtake(is_committed: bool, moment: Moment, change: &'static [Operation]) {
    let simulator = formatted(&[SMALL_DEVICE], 0);
    let device = Arc::new(Interrupted {
        device: simulator.devices().remove(0),
        moment,
        change: Mutex::default(),
    });
    let volume =
        Arc::new(Volume::open_stepped(vec![device.clone()], &with_memory(8 * MIB)).unwrap());
    let mut driver = Driver::new(&simulator, &volume, InodeId::ROOT, Model::default(), 0);
    driver
        .run(&[Open(0, "a"), Open(1, "b"), Write(0, 0, PAGE), Background(Submit), Background(Reap)])
        .unwrap();
    if is_committed {
        driver.run(&[Sync]).unwrap();
    }
    driver.run(&[Background(Evict)]).unwrap();
    let driver = Arc::new(Mutex::new(driver));
    let modelled = || driver.lock().unwrap().history.latest().content(0).unwrap().read(0, PAGE);
    let old = modelled();
    let changer = Arc::clone(&driver);
    *device.change.lock().unwrap() = Some(Box::new(move || {
        let reuse = [Write(1, 0, 4 * PAGE), Background(Reap), Background(Evict)];
        changer.lock().unwrap().run(&[change, &reuse].concat()).unwrap();
    }));

    let found = volume.read("a").unwrap();
    assert!(device.change.lock().unwrap().is_none(), "the read did not reach the device");
    assert!(found == old || found == modelled(), "the read gave neither the old nor the new page");
    driver.lock().unwrap().verify().unwrap();
}

#[test]
fn an_overtaken_read_neither_fails_nor_caches_stale_blocks() {
    for change in CHANGES {
        for moment in [Moment::Before, Moment::After] {
            for is_committed in [false, true] {
                let _context =
                    Context(|| format!("{change:?} {moment:?}, committed: {is_committed}"));
                overtake(is_committed, moment, change);
            }
        }
    }
}
