//! Describes a volume from its superblock.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Store;
use super::space::Capacity;
use super::superblock::{Superblock, identify, sort_members};
use crate::device::Device;
use crate::error::Result;
use crate::units::{BLOCK_BYTES, PAGE_BYTES};

/// A volume's identity, layout and contents.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    /// The identifier that it was given at random, in lower case with hyphens.
    pub uuid: String,
    /// The name that it was given, which may be empty.
    pub label: String,
    /// The version of the format on its devices.
    pub format_version: u32,
    /// Whether it is in use.
    pub state: State,
    /// What data and metadata may occupy.
    pub total_bytes: u64,
    /// What is left of that.
    pub available_bytes: u64,
    /// Files, directories and other inodes.
    pub files: u64,
    /// All its devices, in their stored order.
    pub devices: Vec<DeviceInfo>,
}

/// Whether a volume is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It was closed, so it needs no recovery.
    Closed,
    /// Somebody has it open or crashed with it open. The figures are those of its last checkpoint.
    NotClosed,
    /// It is open here and takes changes.
    ReadWrite,
    /// It is open here and refuses changes, by choice or after a fault.
    ReadOnly,
}

/// One device of a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceInfo {
    /// The path by which it was named, or `None` if it was left out.
    pub name: Option<String>,
    /// How much of it the volume uses.
    pub size_bytes: u64,
    /// The part of that which holds the log.
    pub log_bytes: u64,
    /// Whether it is the fast device.
    pub fast: bool,
}

fn describe(superblock: &Superblock) -> Info {
    let total_blocks = Capacity::of(superblock).total_blocks();
    let used_blocks = superblock.catalog_blocks + superblock.tally.held_blocks as u64;
    let device = |number: usize| {
        let holds_log = number == superblock.log_device as usize;
        DeviceInfo {
            name: None,
            size_bytes: superblock.devices[number].slots * PAGE_BYTES as u64,
            log_bytes: if holds_log { superblock.log_slots * PAGE_BYTES as u64 } else { 0 },
            fast: superblock.fast_device() == Some(number),
        }
    };
    Info {
        uuid: uuid::Uuid::from_bytes(superblock.volume_id).to_string(),
        label: String::from_utf8_lossy(&superblock.label).trim_end_matches('\0').to_owned(),
        format_version: superblock.version,
        state: if superblock.clean == 0 { State::NotClosed } else { State::Closed },
        total_bytes: total_blocks * BLOCK_BYTES as u64,
        available_bytes: total_blocks.saturating_sub(used_blocks) * BLOCK_BYTES as u64,
        files: superblock.tally.inodes as u64,
        devices: (0..superblock.members().len()).map(device).collect(),
    }
}

impl Store {
    /// Describes the volume that some or all of these devices make up.
    pub fn inspect(devices: Vec<Arc<dyn Device>>) -> Result<Info> {
        let member = |device: Arc<dyn Device>| identify(&*device).map(|(copy, _)| (device, copy));
        let mut members = devices.into_iter().map(member).collect::<Result<Vec<_>>>()?;
        let mut info = describe(&sort_members(&mut members)?);
        for (device, copy) in members {
            if let Some(described) = info.devices.get_mut(copy.device_number as usize) {
                described.name = Some(device.name().to_owned());
            }
        }
        Ok(info)
    }

    pub fn info(&self) -> Info {
        let (mut info, space) = (describe(&self.checkpointed.lock().superblock), self.space());
        for (described, device) in info.devices.iter_mut().zip(self.devices.stats()) {
            described.name = Some(device.name);
        }
        let state = if self.check_writable().is_ok() { State::ReadWrite } else { State::ReadOnly };
        Info { state, available_bytes: space.available_bytes, files: space.files, ..info }
    }
}
