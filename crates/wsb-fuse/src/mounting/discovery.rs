//! Finds all the devices of a volume, given its UUID, its label or some of its block devices.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use wsb_core::{Info, Volume};

/// Replaces `UUID=` or `LABEL=` by the volume's devices, or adds the block devices that were left
/// out. Whatever else is wrong with the devices shows when the volume is opened.
pub fn find_devices(named: &[PathBuf]) -> Result<Vec<PathBuf>> {
    if let Some(tag) = named.iter().find_map(|name| Tag::parse(name)) {
        ensure!(named.len() == 1, "UUID= or LABEL= stands for all the devices, so name no others");
        return tag.find(&named[0]);
    }
    let mut devices = named.to_vec();
    if named.iter().all(|path| is_block_device(path))
        && let Ok(wanted) = Volume::inspect(named)
        && !is_complete(&wanted)
    {
        let fills_gap = |found: &Info| {
            let mut pairs = wanted.devices.iter().zip(&found.devices);
            found.uuid == wanted.uuid
                && pairs.all(|(wanted, found)| wanted.name.is_none() || found.name.is_none())
        };
        devices.extend(scan().filter(|(_, found)| fills_gap(found)).map(|(path, _)| path));
    }
    Ok(devices)
}

/// Whether more of the volume's devices may yet appear, as they do while a machine boots.
pub fn awaits_devices(found: &[PathBuf]) -> bool {
    found.iter().all(|path| is_block_device(path))
        && Volume::inspect(found).is_ok_and(|info| !is_complete(&info))
}

enum Tag<'a> {
    Uuid(&'a str),
    Label(&'a str),
}

impl<'a> Tag<'a> {
    /// The key may be in lower case, which mount(8) passes on without looking it up itself.
    fn parse(name: &'a Path) -> Option<Self> {
        let (key, value) = name.to_str()?.split_once('=')?;
        let value = value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value);
        match key {
            "UUID" | "uuid" => Some(Self::Uuid(value)),
            "LABEL" | "label" => Some(Self::Label(value)),
            _ => None,
        }
    }

    fn find(&self, as_typed: &Path) -> Result<Vec<PathBuf>> {
        let is_wanted = |info: &Info| match *self {
            Self::Uuid(uuid) => info.uuid.eq_ignore_ascii_case(uuid),
            Self::Label(label) => !label.is_empty() && info.label == label,
        };
        let (found, name): (Vec<_>, _) =
            (scan().filter(|(_, info)| is_wanted(info)).collect(), as_typed.display());
        let Some((_, first)) = found.first() else {
            bail!(
                "no block device that this user may read has a volume with {name}; \
                 name image files by their paths"
            );
        };
        if let Some((_, other)) = found.iter().find(|(_, other)| other.uuid != first.uuid) {
            bail!("two volumes have {name}; use UUID={} or UUID={}", first.uuid, other.uuid);
        }
        Ok(found.into_iter().map(|(path, _)| path).collect())
    }
}

fn is_block_device(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_block_device())
}

fn is_complete(info: &Info) -> bool {
    info.devices.iter().all(|device| device.name.is_some())
}

/// Every block device that holds part of a volume.
fn scan() -> impl Iterator<Item = (PathBuf, Info)> {
    let entries = std::fs::read_dir("/sys/class/block").into_iter().flatten().flatten();
    // A mirror's legs and a multipath device's paths show the same bytes as the device above them.
    let is_on_top = |entry: &std::fs::DirEntry| {
        entry.path().join("holders").read_dir().is_ok_and(|mut holders| holders.next().is_none())
    };
    entries.filter(is_on_top).filter_map(|entry| {
        let path = Path::new("/dev").join(entry.file_name());
        Volume::inspect(&[&path]).ok().map(|info| (path, info))
    })
}
