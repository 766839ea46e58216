//! Opening what remains of a damaged store, for salvage.
//!
//! Checksums guard every block, so a doubtful device or an older checkpoint can be read without
//! risk of wrong bytes. The ledger and the free maps serve only writers, and are not read.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::{Arc, Once};

use super::Store;
use super::log::LogReader;
use super::superblock::{Member, Superblock, check_member, identify, intact_copies, sort_members};
use crate::device::{Device, Devices};
use crate::error::{Error, Result};
use crate::sync::Mutex;
use crate::units::BLOCK_BYTES;

impl Store {
    pub(super) fn open_remains(devices: Vec<Arc<dyn Device>>, memory_bytes: usize) -> Result<Self> {
        let (mut members, mut strangers, mut checkpoints) = (Vec::new(), Vec::new(), Vec::new());
        for device in devices {
            let mut copies = intact_copies(&*device);
            copies.retain(|copy| copy.validate().is_ok());
            match (identify(&*device), copies.iter().max_by_key(|copy| copy.generation)) {
                (Err(error), Some(_)) if error.errno() == libc::ENOTSUP => return Err(error),
                (Ok((copy, _)), _) | (_, Some(&copy)) => members.push((device, copy)),
                (Err(error), None) => strangers.push((device, error)),
            }
            checkpoints.extend(copies);
        }
        if let ([], [(_, error), ..]) = (&members[..], &strangers[..]) {
            return Err(error.clone());
        }
        let newest = sort_members(&mut members)?;
        let losses = Arc::default();
        let devices =
            Arc::new(Devices::new(line_up(&members, &strangers, &newest, &losses), false));
        let open = |superblock: Superblock| Self {
            losses: Arc::clone(&losses),
            ..Self::new(Arc::clone(&devices), superblock, memory_bytes)
        };
        let mut store = open(newest);
        if let Err(error) = store.catalog.nodes.load(newest.catalog) {
            losses.lock().push(error.about("the last checkpoint is lost"));
            // The log that follows the checkpoint before it leads to the same state, if it is there.
            checkpoints.retain(|older| {
                older.device_count == newest.device_count
                    && store.catalog.nodes.load(older.catalog).is_ok()
            });
            if let Some(older) = checkpoints.into_iter().max_by_key(|older| older.generation) {
                store = open(older);
            }
        }
        if let Err(error) = store.replay_intact_commits(&newest) {
            losses.lock().push(error.about("the latest changes are lost"));
        }
        store.refuse_changes("the volume is being salvaged");
        store.journal.lock().closed = true;
        Ok(store)
    }

    /// Applies commits up to the first bad one, and fails if there should have been more.
    fn replay_intact_commits(&self, newest: &Superblock) -> Result<()> {
        let superblock = self.checkpointed.lock().superblock;
        if superblock.clean != 0 {
            return Ok(());
        }
        let mut reader = LogReader::new(&self.devices, &superblock);
        while let Some(commit) = reader.next_commit()? {
            self.apply(&mut self.journal.lock(), commit);
        }
        if reader.position.sequence < newest.log_start.sequence {
            return Err(reader.damage("is gone"));
        }
        reader.confirm_end()
    }
}

/// A stand-in for each of the volume's devices, whether or not it is there.
fn line_up(
    members: &[Member],
    strangers: &[(Arc<dyn Device>, Error)],
    newest: &Superblock,
    losses: &Arc<Mutex<Vec<Error>>>,
) -> Vec<Arc<dyn Device>> {
    losses.lock().extend(strangers.iter().map(|(_, error)| error.clone()));
    losses.lock().extend(members.iter().filter_map(|member| check_member(member, newest).err()));
    // A lone device without a superblock can only belong in a lone vacancy.
    let substitute = match strangers {
        [(device, _)] if members.len() + 1 == newest.members().len() => Some(device),
        _ => None,
    };
    let stand_in = |number: u32| -> Arc<dyn Device> {
        let member = members.iter().find(|(_, copy)| copy.device_number == number);
        let device = member.map(|(device, _)| device).or(substitute).cloned();
        let name = device.as_ref().map_or(format!("device {number}"), |it| it.name().to_owned());
        if device.is_none() {
            losses.lock().push(Error::new(libc::ENODEV, format!("{name} is missing")));
        }
        Arc::new(Forgiving { name, device, failed: Once::new(), losses: Arc::clone(losses) })
    };
    (0..newest.device_count).map(stand_in).collect()
}

/// A device that cannot be written, and gives zeros for each block that cannot be read. Such a
/// block then fails its checksum without taking the rest of its request along.
struct Forgiving {
    name: String,
    device: Option<Arc<dyn Device>>,
    failed: Once,
    losses: Arc<Mutex<Vec<Error>>>,
}

impl Device for Forgiving {
    fn name(&self) -> &str {
        &self.name
    }

    fn size_bytes(&self) -> u64 {
        i64::MAX as u64
    }

    fn read(&self, offset: u64, buffers: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        let read = |offset: u64, buffers: &mut [IoSliceMut<'_>]| {
            let end = offset + buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>();
            let device = self.device.as_ref().filter(|device| end <= device.size_bytes())?;
            Some(device.read(offset, buffers))
        };
        // A read may advance the slices that it is given.
        let mut whole: Vec<_> = buffers.iter_mut().map(|buffer| IoSliceMut::new(buffer)).collect();
        if let Some(Ok(())) = read(offset, &mut whole) {
            return Ok(());
        }
        let blocks = buffers.iter_mut().flat_map(|buffer| buffer.chunks_mut(BLOCK_BYTES));
        for (block, offset) in blocks.zip((offset..).step_by(BLOCK_BYTES)) {
            match read(offset, &mut [IoSliceMut::new(block)]) {
                Some(Ok(())) => continue,
                Some(Err(error)) => self.failed.call_once(|| {
                    let subject = format!("{}: some blocks cannot be read", self.name);
                    self.losses.lock().push(Error::from(error).about(subject));
                }),
                None => {}
            }
            block.fill(0);
        }
        Ok(())
    }

    fn write(&self, _: u64, _: &[IoSlice<'_>], _: bool) -> io::Result<()> {
        Err(io::Error::from_raw_os_error(libc::EROFS))
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}
