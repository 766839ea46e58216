//! Sizes as people type them. All units are binary.

use anyhow::{Context, Result};

pub fn parse(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text);
    size.with_context(|| format!("`{text}` is not a size such as 4096, 64k or 1.5GiB"))
}

/// The shortest exact spelling, such as `64k`.
pub fn short(bytes: u64) -> String {
    let units = [(30, "g"), (20, "m"), (10, "k")];
    let unit = units.into_iter().find(|(shift, _)| bytes.trailing_zeros() >= *shift);
    unit.map_or(bytes.to_string(), |(shift, suffix)| format!("{}{suffix}", bytes >> shift))
}
