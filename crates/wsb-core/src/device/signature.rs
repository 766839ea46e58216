//! Recognises other systems' data on a device, so that it is not overwritten by mistake.

/// Each kind of content, and bytes that it has at an offset within the first slot.
const SIGNATURES: &[(&str, usize, &[u8])] = &[
    ("an XFS file system", 0, b"XFSB"),
    ("an ext2, ext3 or ext4 file system", 0x438, &[0x53, 0xEF]),
    ("a Btrfs file system", 0x10040, b"_BHRfS_M"),
    ("an F2FS file system", 0x400, &[0x10, 0x20, 0xF5, 0xF2]),
    ("a bcache or bcachefs device", 0x1018, &[0xC6, 0x85, 0x73, 0xF6]),
    ("a ZFS pool", 0x4010, b"\0\0\0\x24\0\0\0\x20\0\0\0\x07version"),
    ("a JFS file system", 0x8000, b"JFS1"),
    ("a ReiserFS file system", 0x10034, b"ReIsEr"),
    ("a NILFS file system", 0x406, &[0x34, 0x34]),
    ("an EROFS file system", 0x400, &[0xE2, 0xE1, 0xF5, 0xE0]),
    ("a SquashFS file system", 0, b"hsqs"),
    ("an HFS+ file system", 0x400, b"H+\0\x04"),
    ("an APFS container", 32, b"NXSB"),
    ("an ISO 9660 file system", 0x8001, b"CD001"),
    ("a UDF file system", 0x8001, b"BEA01"),
    ("an NTFS file system", 3, b"NTFS    "),
    ("an exFAT file system", 3, b"EXFAT   "),
    ("a LUKS volume", 0, b"LUKS\xBA\xBE"),
    ("an LVM physical volume", 0x200, b"LABELONE"),
    ("a RAID member", 0, &[0xFC, 0x4E, 0x2B, 0xA9]),
    ("a RAID member", 0x1000, &[0xFC, 0x4E, 0x2B, 0xA9]),
    ("a Ceph BlueStore device", 0, b"bluestore block device"),
    ("a QCOW disk image", 0, b"QFI\xFB"),
    ("swap space", 0xFF6, b"SWAPSPACE2"),
    ("swap space", 0xFFF6, b"SWAPSPACE2"),
    ("a GPT partition table", 0x200, b"EFI PART"),
    ("a GPT partition table", 0x1000, b"EFI PART"),
    ("a partition table or a FAT file system", 0x1FE, &[0x55, 0xAA]),
];

/// What a device that starts with `head` holds, if it is something known.
pub(crate) fn foreign_content(head: &[u8]) -> Option<&'static str> {
    let found = |at: usize, magic| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    SIGNATURES.iter().find(|(_, at, magic)| found(*at, magic)).map(|(content, ..)| *content)
}
