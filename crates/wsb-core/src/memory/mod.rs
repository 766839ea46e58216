//! Block-aligned memory: the frame pool for file data, and plain buffers for metadata.

mod buffer;
mod copy;
mod frames;
mod pool;

pub(crate) use buffer::BlockBuffer;
pub(crate) use copy::Landing;
pub(crate) use frames::Frames;
pub(crate) use pool::Pool;
