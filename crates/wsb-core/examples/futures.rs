//! Stores a table of rows, then reads scattered rows with all the requests in flight at once.
//!
//! `cargo run -p wsb-core --example futures -- table.img`

use std::error::Error;

use futures_util::future::try_join_all;
use wsb_core::{Advice, FormatOptions, Options, Volume};

const ROW_BYTES: usize = 4096;
const ROWS: u64 = 10_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let image = std::env::args_os().nth(1).ok_or("usage: futures NEW_IMAGE")?;
    Volume::format(
        &[&image],
        &FormatOptions { size_bytes: Some(256 << 20), ..Default::default() },
    )?;
    let volume = Volume::open(&[&image], &Options::default())?;

    let table = &volume.create_file("table")?;
    for row in 0..ROWS {
        table.write_at_async(&[row as u8; ROW_BYTES], row * ROW_BYTES as u64).await?;
    }
    table.sync_async().await?;
    table.advise(0, 0, Advice::DontNeed)?;

    let first_byte = |row: u64| async move {
        let mut bytes = [0; ROW_BYTES];
        table.read_at_async(&mut bytes, row * ROW_BYTES as u64).await.map(|_| bytes[0])
    };
    println!("{:?}", try_join_all((0..ROWS).step_by(157).map(first_byte)).await?);
    Ok(volume.close()?)
}
