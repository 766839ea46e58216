//! A queue on the heap, for tests.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;

use super::{Header, Pushed, QUEUE_BYTES, Queue, Write, Writer};

const LAYOUT: Layout = match Layout::from_size_align(QUEUE_BYTES, 4096) {
    Ok(layout) => layout,
    Err(_) => panic!("the size is small"),
};

pub struct Sample(pub Queue);

impl Sample {
    pub fn new() -> Self {
        // SAFETY: the layout is not empty, and is what a queue needs until it is dropped.
        let queue = unsafe {
            let memory = NonNull::new(alloc_zeroed(LAYOUT)).unwrap();
            memory.cast::<Header>().write(Header::default());
            Queue::new(memory)
        };
        queue.terms().server.store(1, SeqCst);
        Self(queue)
    }
}

impl Drop for Sample {
    fn drop(&mut self) {
        // SAFETY: `new` made both, and the tests keep no view beyond their sample.
        unsafe {
            self.0.memory().cast::<Header>().drop_in_place();
            dealloc(self.0.memory().as_ptr(), LAYOUT);
        }
    }
}

/// Pushes `length` copies of `byte`.
pub fn push(
    writer: &mut Writer,
    queue: &Queue,
    (offset, length, byte): (Option<u64>, usize, u8),
    clock_ns: impl FnOnce() -> u64,
) -> Pushed {
    let write = Write { offset, time_ns: byte.into() };
    // SAFETY: the writer gives room for `length` bytes.
    writer.push(queue, write, length, clock_ns, |to| unsafe { to.write_bytes(byte, length) })
}
