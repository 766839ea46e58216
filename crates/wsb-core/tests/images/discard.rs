//! What a volume takes of a sparse image, and what discards give back.

use std::os::unix::fs::MetadataExt;

use rustix::fs::{FallocateFlags, fallocate};
use wsb_core::Step;

use crate::{Images, MIB, noise};

#[test]
fn only_a_sparse_image_shrinks() {
    for (is_sparse, expected_mebibytes) in [(true, 32), (false, 0)] {
        let images = Images::new(1);
        let image = std::fs::File::options().write(true).open(&images.paths[0]).unwrap();
        if !is_sparse {
            fallocate(&image, FallocateFlags::empty(), 0, image.metadata().unwrap().len()).unwrap();
        }
        let (volume, kept) = (images.open(64 * MIB, true), noise(3 * MIB, 1));
        volume.write("gone", noise(32 * MIB, 2)).unwrap();
        volume.write("kept", &kept).and_then(|()| volume.sync()).unwrap();
        volume.remove_file("gone").and_then(|()| volume.wait_idle()).unwrap();
        let allocated = || image.metadata().unwrap().blocks() as f64 * 512.0 / MIB as f64;
        let before = allocated();
        volume.step(Step::Discard).unwrap();
        assert_eq!((before - allocated()).round() as u64, expected_mebibytes);
        assert_eq!(volume.stats().devices[0].discarded_bytes / MIB as u64, expected_mebibytes);
        drop(volume);
        images.assert_holds("kept", &kept);
    }
}

#[test]
fn a_new_sparse_image_has_its_log_allocated() {
    let images = Images::new(1);
    let image = std::fs::File::open(&images.paths[0]).unwrap();
    let first_hole = rustix::fs::seek(&image, rustix::fs::SeekFrom::Hole(0)).unwrap();
    let size_bytes = image.metadata().unwrap().len();
    assert!((size_bytes / 32..size_bytes / 8).contains(&first_hole), "{first_hole}");
}
