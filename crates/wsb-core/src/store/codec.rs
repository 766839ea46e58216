//! Bounds-checked reading of stored bytes.

use zerocopy::FromBytes;

/// Consumes a byte string from the front. Every method gives `None` past the end.
pub(crate) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Option<T> {
        let (value, rest) = T::read_from_prefix(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }

    pub fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
