//! Checksums and submits full pages on a spare core, while an escort takes the next request.

use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};

use wsb_core::FullPages;

/// A porter that is this many batches behind is waiting for a core or for the devices.
const BATCHES_MAX: usize = 8;

pub struct Porter(SyncSender<FullPages>);

impl Porter {
    pub fn start() -> std::io::Result<Self> {
        let (sender, batches) = sync_channel::<FullPages>(BATCHES_MAX);
        // A failure stays with the volume, and the next write or fsync reports it.
        let work = move || batches.into_iter().for_each(|pages| drop(pages.submit()));
        std::thread::Builder::new().name("wsb-porter".into()).spawn(work)?;
        Ok(Self(sender))
    }

    pub fn carry(&self, pages: FullPages) -> wsb_core::Result<()> {
        self.0.try_send(pages).or_else(
            |(TrySendError::Full(pages) | TrySendError::Disconnected(pages))| pages.submit(),
        )
    }
}
