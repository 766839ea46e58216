//! The block device that the contenders take turns on.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use rustix::fs::{Advice, SeekFrom, seek};
use tempfile::NamedTempFile;

use crate::plan::{BLOCK_BYTES, GIB, MIB, aligned_buffer};
use crate::process::{check_interrupt, command, run};
use crate::size;

/// Follows the device's bytes in an image, so that no other file is ever taken for one.
const TRAILER: &[u8] = b"wsb-bench scratch image\n";
const FILL_BYTES: u64 = 4 * MIB;

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
#[group(skip)]
pub struct Options {
    /// Size of a new scratch image
    #[arg(long, default_value = "8G", value_parser = size::parse)]
    size: u64,
    /// Keep the scratch image in this file and reuse it next time [default: a temporary one in
    /// /var/tmp]
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// Use this block device instead of a scratch image; needs --destroy
    #[arg(long, conflicts_with_all = ["image", "size"], requires = "destroy")]
    device: Option<PathBuf>,
    /// Confirm that everything on --device may be destroyed
    #[arg(long, requires = "device")]
    destroy: bool,
}

pub struct Scratch {
    pub path: PathBuf,
    pub description: String,
    /// A scratch loop device detaches itself when this closes, however the process ends.
    device: File,
    /// The file behind a scratch loop device.
    image: Option<File>,
}

impl Scratch {
    pub fn new(options: &Options) -> Result<Self> {
        if let Some(path) = &options.device {
            return Self::borrow(path).with_context(|| format!("cannot use {}", path.display()));
        }
        ensure!(rustix::process::geteuid().is_root(), "a scratch loop device needs root");
        let Some(path) = &options.image else {
            return Self::attach(new_image(Path::new("/var/tmp"), options.size)?.path());
        };
        if !path.exists() {
            let directory = std::path::absolute(path)?.with_file_name("");
            new_image(&directory, options.size)?.persist_noclobber(path)?;
        }
        Self::attach(path).with_context(|| format!("cannot use {}", path.display()))
    }

    fn borrow(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.file_type().is_block_device(), "it is not a block device");
        // This fails if the device is mounted or otherwise claimed.
        File::options().write(true).custom_flags(libc::O_EXCL).open(path)?;
        let (path, description) = (path.canonicalize()?, path.display().to_string());
        Ok(Self { device: File::open(&path)?, path, description, image: None })
    }

    fn attach(image_path: &Path) -> Result<Self> {
        let image = File::open(image_path)?;
        let size_bytes = image.metadata()?.len().saturating_sub(BLOCK_BYTES);
        let mut trailer = [0; TRAILER.len()];
        let is_ours = image.read_exact_at(&mut trailer, size_bytes).is_ok() && trailer == TRAILER;
        ensure!(is_ours, "it is not a scratch image made by wsb-bench");
        // Locking the image would shut out the engine, which locks a loop device's file itself.
        let image_path = std::path::absolute(image_path)?;
        let users = run(command("losetup").arg("--associated").arg(&image_path))?;
        ensure!(users.is_empty(), "it is in use: {users}");
        let path = PathBuf::from(run(command("losetup")
            .args(["--direct-io=on", "--find", "--show", &format!("--sizelimit={size_bytes}")])
            .arg(&image_path))?);
        let device = File::open(&path);
        // The kernel puts off detaching a device that is open until its last close.
        run(command("losetup").arg("--detach").arg(&path))?;
        let description = format!("direct-I/O loop device of {}", size::short(size_bytes));
        Ok(Self { path, description, device: device?, image: Some(image) })
    }

    /// Forgets the last contender: its signatures, and its blocks in the device's page cache.
    pub fn wipe(&self) -> Result<()> {
        let drop_cache = || rustix::fs::fadvise(&self.device, 0, None, Advice::DontNeed);
        drop_cache()?;
        run(command("wipefs").args(["--all", "--quiet"]).arg(&self.path))?;
        Ok(drop_cache()?)
    }

    /// Writes out what a `mkfs` has zeroed. A loop device leaves such blocks unwritten in its image,
    /// which would slow the first synced write to each.
    pub fn fill_holes(&self) -> Result<()> {
        let Some(image) = &self.image else { return Ok(()) };
        let device = File::options().write(true).open(&self.path)?;
        let mut end = 0;
        // The trailer is data, so every hole inside the image has an end.
        while let start = seek(image, SeekFrom::Hole(end))?
            && start < image.metadata()?.len()
        {
            end = seek(image, SeekFrom::Data(start))?.min(start + FILL_BYTES);
            device.write_all_at(&vec![0; (end - start) as usize], start)?;
        }
        Ok(device.sync_all()?)
    }
}

/// Writes an image in full, so that no run pays for allocating its blocks.
fn new_image(directory: &Path, size_bytes: u64) -> Result<NamedTempFile> {
    ensure!(size_bytes >= GIB, "the scratch device needs at least 1 GiB");
    let context = || format!("making a scratch image in {}", directory.display());
    let space = rustix::fs::statvfs(directory).with_context(context)?;
    let free_bytes = space.f_bavail * space.f_frsize;
    ensure!(size_bytes < free_bytes, "{}: only {} MiB are free", context(), free_bytes / MIB);
    let image = NamedTempFile::with_prefix_in("wsb-bench-", directory).with_context(context)?;
    let direct = File::options().write(true).custom_flags(libc::O_DIRECT).open(&image);
    let mut direct = direct.with_context(context)?;
    let buffer = aligned_buffer(FILL_BYTES as usize);
    buffer.fill(0);
    let progress = crate::report::progress(size_bytes / FILL_BYTES);
    progress.set_message("writing the scratch image");
    for _ in ProgressBar::wrap_iter(&progress, 0..size_bytes / FILL_BYTES) {
        check_interrupt()?;
        direct.write_all(buffer).with_context(context)?;
    }
    buffer[..TRAILER.len()].copy_from_slice(TRAILER);
    direct.write_all(&buffer[..BLOCK_BYTES as usize]).with_context(context)?;
    direct.sync_all()?;
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_someone_else_is_neither_an_image_nor_a_device() {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, [7; 3 * BLOCK_BYTES as usize]).unwrap();
        let refusal = |scratch: Result<Scratch>| scratch.err().unwrap().to_string();
        assert!(refusal(Scratch::attach(file.path())).contains("not a scratch image"));
        assert!(refusal(Scratch::borrow(file.path())).contains("not a block device"));
    }
}
