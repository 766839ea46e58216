//! Carries the translator's operations over fuser: unpacks each request and sends its reply.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use fuser::*;
use wsb_core::{BLOCK_BYTES, FileType as NodeType, InodeId, Metadata, NewNode};

use super::data::Position;
use super::leasing::{CACHE_TIME, CACHED, Described, handle};
use super::{Refusal, Result, Translator, convert};
use crate::crew::{Crew, Origin, Turn};

/// Inode numbers are never reused.
const GENERATION: Generation = Generation(0);
const NAME_BYTES_MAX: u32 = 255;
/// A read of this size for the page cache is taken to run ahead of its reader.
const READ_AHEAD_BYTES_MIN: u32 = 256 << 10;

/// The file system that fuser sees.
pub struct Requests(pub Arc<Translator>, pub Arc<Crew>);

impl Requests {
    /// Begins a request whose caller waits. Every handler begins a turn before it does any work.
    fn begin(&self, request: &Request) -> Turn<'_> {
        self.1.begin(Origin::Waiting(request.pid()))
    }
}

/// Finishes `$turn`: sends `$reply` the outcome's error, or else evaluates `$send` with its value.
macro_rules! answer {
    ($turn:expr, $reply:ident, $outcome:expr, $value:pat => $send:expr) => {{
        let (turn, outcome) = ($turn, $outcome);
        turn.finish(|| match outcome {
            Ok($value) => $send,
            Err(error) => $reply.error(Refusal::from(error).into()),
        });
    }};
}

fn id(inode: INodeNo) -> InodeId {
    InodeId(inode.0)
}

fn position(inode: INodeNo, offset: u64) -> Position {
    Position { id: id(inode), offset }
}

fn new_node(file_type: NodeType, mode: Mode, umask: Mode, owner: Owner) -> NewNode<'static> {
    let Owner { uid, gid, .. } = owner;
    NewNode { file_type, mode: mode.bits(), umask: umask.bits(), uid, gid, rdev: 0, target: &[] }
}

fn send_entry(turn: Turn<'_>, reply: ReplyEntry, outcome: Result<Described>) {
    answer!(turn, reply, outcome, (node, time) => {
        reply.entry_with_ttls(&time, &CACHE_TIME, &convert::attributes(&node), GENERATION);
    });
}

fn send_created(
    turn: Turn<'_>,
    reply: ReplyCreate,
    flags: OpenFlags,
    outcome: Result<(Metadata, FopenFlags)>,
) {
    answer!(turn, reply, outcome, (file, mode) => {
        reply.created(&CACHE_TIME, &convert::attributes(&file), GENERATION, handle(flags, mode), mode);
    });
}

/// A caller with no room asks for the size.
fn send_xattr(turn: Turn<'_>, reply: ReplyXattr, room_bytes: u32, outcome: Result<Vec<u8>>) {
    answer!(turn, reply, outcome, value => match room_bytes as usize {
        0 => reply.size(value.len() as u32),
        room_bytes if room_bytes < value.len() => reply.error(Errno::ERANGE),
        _ => reply.data(&value),
    });
}

// Each argument of a signature on a line of its own would triple this table.
#[rustfmt::skip]
impl Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let features = self.0.kernel.negotiate(config)?;
        self.0.features.get_or_init(|| features);
        Ok(())
    }

    fn destroy(&self) {
        // umount(8) waits for this. The daemon reports the outcome.
        _ = self.0.close();
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let turn = self.begin(request);
        let space = self.0.space();
        let block_bytes = BLOCK_BYTES as u32;
        let blocks = |bytes| bytes / u64::from(block_bytes);
        let (total, free) = (blocks(space.total_bytes), blocks(space.available_bytes));
        let (files, free_files) = (space.files + space.available_files, space.available_files);
        turn.finish(|| {
            reply.statfs(total, free, free, files, free_files, block_bytes, NAME_BYTES_MAX, block_bytes);
        });
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.sync_volume(), () => reply.ok());
    }

    // Names

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let turn = self.begin(request);
        match self.0.lookup(id(parent), name).transpose() {
            Some(outcome) => send_entry(turn, reply, outcome.and_then(|node| self.0.refreshed(node))),
            None => turn.finish(|| reply.entry(&CACHE_TIME, &convert::ABSENT, GENERATION)),
        }
    }

    fn forget(&self, _: &Request, inode: INodeNo, _lookups: u64) {
        let turn = self.1.begin(Origin::Gone);
        self.0.nameless.release(id(inode));
        turn.finish(|| ());
    }

    fn batch_forget(&self, _: &Request, inodes: &[Forget]) {
        let turn = self.1.begin(Origin::Gone);
        inodes.iter().for_each(|inode| self.0.nameless.release(id(inode.ino())));
        turn.finish(|| ());
    }

    fn mknod(
        &self, request: &Request, parent: INodeNo, name: &OsStr, kind: FileType, mode: Mode,
        umask: Mode, rdev: u32, owner: Owner, _: &[SecurityContext<'_>], reply: ReplyEntry,
    ) {
        let turn = self.begin(request);
        send_entry(turn, reply, convert::node_type(kind).and_then(|file_type| {
            let node = NewNode { rdev, ..new_node(file_type, mode, umask, owner) };
            self.0.make(request.into(), id(parent), name, node)
        }));
    }

    fn mkdir(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode,
        owner: Owner, _: &[SecurityContext<'_>], reply: ReplyEntry,
    ) {
        let turn = self.begin(request);
        let node = new_node(NodeType::Directory, mode, umask, owner);
        send_entry(turn, reply, self.0.make(request.into(), id(parent), name, node));
    }

    fn symlink(
        &self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner,
        _: &[SecurityContext<'_>], reply: ReplyEntry,
    ) {
        let turn = self.begin(request);
        let node = new_node(NodeType::Symlink, Mode::from_bits_retain(0o777), Mode::empty(), owner);
        let node = NewNode { target: target.as_os_str().as_bytes(), ..node };
        send_entry(turn, reply, self.0.make(request.into(), id(parent), name, node));
    }

    fn create(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: Mode, umask: Mode,
        flags: OpenFlags, _: bool, owner: Owner, _: &[SecurityContext<'_>], reply: ReplyCreate,
    ) {
        let turn = self.begin(request);
        let node = new_node(NodeType::File, mode, umask, owner);
        send_created(turn, reply, flags, self.0.create(request.into(), id(parent), Some(name), node, flags));
    }

    fn tmpfile(
        &self, request: &Request, parent: INodeNo, mode: Mode, umask: Mode, flags: OpenFlags,
        _: bool, owner: Owner, _: &[SecurityContext<'_>], reply: ReplyCreate,
    ) {
        let turn = self.begin(request);
        let node = new_node(NodeType::File, mode, umask, owner);
        send_created(turn, reply, flags, self.0.create(request.into(), id(parent), None, node, flags));
    }

    fn link(&self, request: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let turn = self.begin(request);
        send_entry(turn, reply, self.0.link(id(inode), id(parent), name));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let turn = self.begin(request);
        let outcome = self.0.remove_name(|inodes| inodes.unlink(id(parent), name));
        answer!(turn, reply, outcome, () => reply.ok());
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let turn = self.begin(request);
        let outcome = self.0.remove_name(|inodes| inodes.remove_dir(id(parent), name));
        answer!(turn, reply, outcome, () => reply.ok());
    }

    fn rename(
        &self, request: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let turn = self.begin(request);
        let outcome = convert::rename_mode(flags)
            .and_then(|mode| self.0.rename((id(parent), name), (id(new_parent), new_name), mode));
        answer!(turn, reply, outcome, () => reply.ok());
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.read_link(id(inode)), target => reply.data(&target));
    }

    // Directories

    fn opendir(&self, request: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let turn = self.begin(request);
        if self.0.features().skips_opendir {
            // The kernel stops asking, and caches listings.
            turn.finish(|| reply.error(Errno::ENOSYS));
        } else {
            turn.finish(|| reply.opened(CACHED, FopenFlags::empty()));
        }
    }

    fn readdir(
        &self, request: &Request, inode: INodeNo, _: FileHandle, cookie: u64, mut reply: ReplyDirectory,
    ) {
        let turn = self.begin(request);
        let outcome = self.0.list(id(inode), cookie, |entry| {
            let kind = convert::kind(entry.file_type);
            reply.add(INodeNo(entry.id.0), entry.cookie, kind, &entry.name)
        });
        answer!(turn, reply, outcome, () => reply.ok());
    }

    fn readdirplus(
        &self, request: &Request, inode: INodeNo, _: FileHandle, cookie: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let turn = self.begin(request);
        let outcome = self.0.list(id(inode), cookie, |entry| {
            match self.0.attributes(entry.id) {
                Ok((node, time)) => {
                    let attributes = convert::attributes(&node);
                    reply.add_with_ttls(entry.cookie, &entry.name, &time, &CACHE_TIME, &attributes, GENERATION)
                }
                // A damaged inode is still listed; looking it up gives the error.
                Err(_) => {
                    let kind = convert::kind(entry.file_type);
                    reply.add_without_attr(INodeNo(entry.id.0), entry.cookie, kind, &entry.name)
                }
            }
        });
        answer!(turn, reply, outcome, () => reply.ok());
    }

    fn fsyncdir(&self, request: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.volume.inodes().sync(id(inode)), () => reply.ok());
    }

    // Attributes

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let turn = self.begin(request);
        let outcome = self.0.attributes(id(inode));
        answer!(turn, reply, outcome, (node, time) => reply.attr(&time, &convert::attributes(&node)));
    }

    fn statx(
        &self, request: &Request, inode: INodeNo, _: Option<FileHandle>, _: StatxMask, reply: ReplyStatx,
    ) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.attributes(id(inode)), (node, time) => {
            let basic = StatxAttr::from(convert::attributes(&node));
            reply.statx(&time, &StatxAttr { btime: Some(node.created), ..basic });
        });
    }

    fn setattr(
        &self, request: &Request, inode: INodeNo, changes: SetAttr, _: Option<FileHandle>,
        drops_set_id: bool, reply: ReplyAttr,
    ) {
        let turn = self.begin(request);
        let outcome = self.0.set_attributes(request.into(), id(inode), &changes, drops_set_id);
        answer!(turn, reply, outcome, (node, time) => reply.attr(&time, &convert::attributes(&node)));
    }

    fn getxattr(&self, request: &Request, inode: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let turn = self.begin(request);
        send_xattr(turn, reply, room, self.0.get_xattr(id(inode), name));
    }

    fn listxattr(&self, request: &Request, inode: INodeNo, room: u32, reply: ReplyXattr) {
        let turn = self.begin(request);
        send_xattr(turn, reply, room, self.0.list_xattrs(request.into(), id(inode)));
    }

    fn setxattr(
        &self, request: &Request, inode: INodeNo, name: &OsStr, value: &[u8], flags: XattrFlags, _: u32,
        drops_set_gid: bool, reply: ReplyEmpty,
    ) {
        let turn = self.begin(request);
        let mode = convert::xattr_mode(flags);
        let outcome = self.0.set_xattr(id(inode), name, value, mode, drops_set_gid);
        answer!(turn, reply, outcome, () => reply.ok());
    }

    fn removexattr(&self, request: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.remove_xattr(id(inode), name), () => reply.ok());
    }

    // Open files

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.open(id(inode), flags), mode => reply.opened(handle(flags, mode), mode));
    }

    fn release(
        &self, _: &Request, inode: INodeNo, handle: FileHandle, flags: OpenFlags,
        _: Option<LockOwner>, _: bool, reply: ReplyEmpty,
    ) {
        let turn = self.1.begin(Origin::Gone);
        self.0.release(id(inode), handle, flags);
        turn.finish(|| reply.ok());
    }

    fn read(
        &self, request: &Request, inode: INodeNo, _: FileHandle, offset: u64, size: u32,
        flags: OpenFlags, lock_owner: Option<LockOwner>, reply: ReplyData,
    ) {
        // Only a read into the caller's own buffer names a lock owner.
        let fills_cache = lock_owner.is_none();
        let runs_ahead = fills_cache && size >= READ_AHEAD_BYTES_MIN;
        let turn = if runs_ahead { self.1.begin(Origin::Working) } else { self.begin(request) };
        self.0.read(position(inode, offset), size as usize, flags, fills_cache, |outcome| {
            answer!(turn, reply, outcome, data => reply.data(data));
        });
    }

    fn write(
        &self, request: &Request, inode: INodeNo, _: FileHandle, offset: u64, data: &[u8],
        kind: WriteFlags, flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let turn = self.begin(request);
        let submit = |pages| turn.submit(pages);
        let outcome = self.0.write(request.into(), position(inode, offset), data, kind, flags, submit);
        answer!(turn, reply, outcome, written_bytes => reply.written(written_bytes as u32));
    }

    fn fsync(&self, request: &Request, inode: INodeNo, _: FileHandle, only_data: bool, reply: ReplyEmpty) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.sync_file(id(inode), only_data), () => reply.ok());
    }

    fn fallocate(
        &self, request: &Request, inode: INodeNo, _: FileHandle, offset: u64, length: u64,
        flags: FallocateFlags, reply: ReplyEmpty,
    ) {
        let turn = self.begin(request);
        let outcome = convert::allocation(flags)
            .and_then(|how| self.0.allocate(request.into(), position(inode, offset), length, how));
        answer!(turn, reply, outcome, () => reply.ok());
    }

    fn lseek(
        &self, request: &Request, inode: INodeNo, _: FileHandle, offset: u64, whence: Whence,
        reply: ReplyLseek,
    ) {
        let turn = self.begin(request);
        answer!(turn, reply, self.0.seek(position(inode, offset), whence), found => reply.offset(found));
    }

    fn ioctl(
        &self, request: &Request, inode: INodeNo, handle: FileHandle, _: IoctlFlags, command: u32,
        input: &[u8], _: u32, reply: ReplyIoctl,
    ) {
        let turn = self.begin(request);
        // A lease starts a thread.
        turn.dismiss_escort();
        let outcome = self.0.ioctl(id(inode), handle, command, input);
        answer!(turn, reply, outcome, output => reply.ioctl(0, &output));
    }

    fn copy_file_range(
        &self, request: &Request, source: INodeNo, _: FileHandle, source_offset: u64,
        target: INodeNo, _: FileHandle, target_offset: u64, length: u64, _: CopyFileRangeFlags,
        reply: ReplyCopyFileRange,
    ) {
        let turn = self.begin(request);
        let (from, to) = (position(source, source_offset), position(target, target_offset));
        answer!(turn, reply, self.0.copy(request.into(), from, to, length), bytes => reply.copied(bytes));
    }
}
