//! A simulated volume under test, and the means to find its structures and tamper with them.

use std::fs;
use std::io::{IoSlice, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use zerocopy::IntoBytes;

use crate::data::{InodeRecord, PAGES_MAX, PageMap, StoredPages};
use crate::simulator::{Simulator, Snapshot};
use crate::store::log::LogReader;
use crate::store::node::{Node, NodeRef};
use crate::store::superblock::{Superblock, assemble};
use crate::store::{Access, Key, Kind, Store, Transaction, Value};
use crate::units::{BLOCK_BYTES, BlockAddress, MIB, PAGE_BLOCKS, checksum};
use crate::{CheckReport, Options, Result, SalvageReport, Volume};

pub const DEVICE_BYTES: u64 = 16 * MIB;
const MEMORY_BYTES: u64 = 16 * MIB;

pub struct Subject(pub Simulator);

impl Subject {
    pub fn of(snapshot: &Snapshot) -> Self {
        Self(snapshot.start(1))
    }

    pub fn open(&self) -> Result<Volume> {
        self.open_as(false)
    }

    pub fn open_as(&self, read_only: bool) -> Result<Volume> {
        let options = Options { memory_bytes: Some(MEMORY_BYTES), read_only, ..Options::default() };
        Volume::open_stepped(self.0.devices(), &options)
    }

    pub fn check(&self) -> Result<CheckReport> {
        Volume::check_on(self.0.devices())
    }

    pub fn salvage(&self, out_dir: &Path) -> Result<SalvageReport> {
        let before = self.0.clock();
        let report = crate::api::salvage(self.0.devices(), out_dir, &mut |_, _| {});
        assert_eq!(self.0.clock(), before, "salvage wrote to a device");
        report
    }

    /// Writes the devices to image files.
    pub fn save(&self, directory: &Path) -> [PathBuf; 2] {
        let snapshot = self.0.snapshot();
        [0, 1].map(|device| {
            let path = directory.join(format!("{device}.img"));
            let image = fs::File::create(&path).unwrap();
            image.set_len(DEVICE_BYTES).unwrap();
            for (number, block) in snapshot.contents(device).blocks() {
                image.write_all_at(block, number * BLOCK_BYTES as u64).unwrap();
            }
            path
        })
    }

    pub fn read(&self, blocks: &[BlockAddress]) -> Vec<u8> {
        let mut bytes = vec![0; blocks.len() * BLOCK_BYTES];
        for (address, block) in blocks.iter().zip(bytes.chunks_mut(BLOCK_BYTES)) {
            let offset = address.block() * BLOCK_BYTES as u64;
            self.0.devices()[address.device()].read(offset, &mut [IoSliceMut::new(block)]).unwrap();
        }
        bytes
    }

    /// Changes blocks in place, and returns their new checksum.
    pub fn edit(&self, blocks: &[BlockAddress], edit: impl FnOnce(&mut [u8])) -> u32 {
        let mut bytes = self.read(blocks);
        edit(&mut bytes);
        for (address, block) in blocks.iter().zip(bytes.chunks(BLOCK_BYTES)) {
            let offset = address.block() * BLOCK_BYTES as u64;
            self.0.devices()[address.device()].write(offset, &[IoSlice::new(block)], true).unwrap();
        }
        checksum(&bytes)
    }

    /// Flips one bit of a block, beyond the header of any structure that starts there.
    pub fn spoil(&self, block: BlockAddress) {
        self.edit(&[block], |bytes| bytes[40] ^= 1);
    }

    pub fn superblock(&self) -> Superblock {
        assemble(self.0.devices()).unwrap().superblock
    }

    /// Where the copies of a generation of the superblock are.
    pub fn superblock_copies(generation: u64) -> [BlockAddress; 4] {
        let last_slot = DEVICE_BYTES / BLOCK_BYTES as u64 - PAGE_BLOCKS as u64;
        [(0, 0), (0, last_slot), (1, 0), (1, last_slot)]
            .map(|(device, slot)| BlockAddress::new(device, slot + generation % 2))
    }

    /// Changes a copy of the superblock, and gives it a valid checksum.
    pub fn forge_superblock(&self, copy: BlockAddress, edit: impl FnOnce(&mut [u8])) {
        self.edit(&[copy], |bytes| {
            edit(&mut bytes[..size_of::<Superblock>()]);
            bytes[12..16].fill(0);
            let sum = checksum(bytes);
            bytes[12..16].copy_from_slice(sum.as_bytes());
        });
    }

    /// The blocks of each commit that replay would apply.
    pub fn commits(&self) -> Vec<Vec<BlockAddress>> {
        let (store, superblock) = (self.store(Access::ReadOnly), self.superblock());
        let mut reader = LogReader::new(&store.devices, &superblock);
        let next = || {
            let start = reader.position.block;
            reader.next_commit().unwrap()?;
            Some((start..reader.position.block).map(|block| store.ring.address(block)).collect())
        };
        std::iter::from_fn(next).collect()
    }

    /// The nodes of a tree, root first, with the keys that each holds.
    pub fn nodes(&self, root: NodeRef) -> Vec<(NodeRef, Vec<Key>)> {
        let (store, mut nodes) = (self.store(Access::ReadOnly), Vec::new());
        let keys = |node: &Node| (0..node.len()).map(|at| node.key(at).to_key()).collect();
        store.catalog.nodes.walk(root, &mut |at, node| nodes.push((at, keys(node.unwrap()))));
        nodes
    }

    /// The first block of the catalog's leaf that holds a key.
    pub fn leaf_with(&self, key: &Key) -> BlockAddress {
        let nodes = self.nodes(self.superblock().catalog);
        nodes.iter().rfind(|(_, keys)| keys.contains(key)).unwrap().0.addresses[0]
    }

    /// Changes a node of the catalog or the ledger, and makes every checksum above it valid.
    pub fn forge_node(&self, node: NodeRef, edit: impl FnOnce(&mut [u8])) {
        let superblock = self.superblock();
        let nodes = [superblock.catalog, superblock.ledger].map(|root| self.nodes(root)).concat();
        let (mut old, mut new) =
            (node, NodeRef { checksum: self.edit(node.blocks(), edit), ..node });
        let find = |bytes: &[u8], wanted: NodeRef| {
            bytes.windows(size_of::<NodeRef>()).position(|bytes| bytes == wanted.as_bytes())
        };
        let relink = |bytes: &mut [u8], old: NodeRef, new: NodeRef| {
            let start = find(bytes, old).unwrap();
            new.write_to_prefix(&mut bytes[start..]).unwrap();
        };
        while ![superblock.catalog, superblock.ledger].contains(&old) {
            let is_parent = |it: &NodeRef| find(&self.read(it.blocks()), old).is_some();
            let parent = nodes.iter().map(|(node, _)| *node).find(is_parent).unwrap();
            let checksum = self.edit(parent.blocks(), |bytes| relink(bytes, old, new));
            (old, new) = (parent, NodeRef { checksum, ..parent });
        }
        for copy in Self::superblock_copies(superblock.generation) {
            self.forge_superblock(copy, |bytes| relink(bytes, old, new));
        }
    }

    /// Logs a transaction that no file operation would make.
    pub fn forge_commit(&self, fill: impl FnOnce(&Store, &mut Transaction)) {
        let (store, mut transaction) = (self.store(Access::ReadWrite), Transaction::default());
        fill(&store, &mut transaction);
        store.append(transaction).unwrap();
        store.sync().unwrap();
    }

    pub fn forge_inode(&self, path: &str, edit: impl FnOnce(&mut InodeRecord)) {
        let key = Key::new(self.id(path), Kind::Inode, 0);
        self.forge_commit(|store, transaction| {
            let stored = store.catalog.get(&key).unwrap().unwrap();
            let (mut record, _) = InodeRecord::decode(key.inode, &stored).unwrap();
            edit(&mut record);
            transaction.put(key, record.as_bytes());
        });
    }

    /// Logs an entry, by name and by cookie, without any check.
    pub fn forge_entry(&self, directory: &str, name: &[u8], path: &str) {
        let child = self.open_as(true).unwrap().symlink_metadata(path).unwrap();
        let (directory, cookie) =
            (self.id(directory), 1000 + u64::from(checksum(name)) + child.id.0);
        self.forge_commit(|_, transaction| {
            transaction
                .put(Key::named(directory, Kind::Entry, 0, name), [child.id.0, cookie].as_bytes());
            let listing = [child.id.0.as_bytes(), &[child.file_type as u8], name].concat();
            transaction.put(Key::new(directory, Kind::Listing, cookie), listing);
        });
    }

    pub fn entries(&self) -> Vec<(Key, Value)> {
        self.store(Access::ReadOnly).catalog.scan(Key::everything()).map(Result::unwrap).collect()
    }

    pub fn id(&self, path: &str) -> u64 {
        self.open_as(true).unwrap().symlink_metadata(path).unwrap().id.0
    }

    pub fn maps(&self, path: &str) -> Vec<PageMap> {
        let store = self.store(Access::ReadOnly);
        StoredPages::new(&store.catalog, self.id(path), 0..PAGES_MAX)
            .map(|it| it.unwrap().1)
            .collect()
    }

    /// Where a file's data is, in order.
    pub fn blocks(&self, path: &str) -> Vec<BlockAddress> {
        self.maps(path).iter().flat_map(PageMap::blocks).map(|(_, stored)| stored.address).collect()
    }

    fn store(&self, access: Access) -> Store {
        Store::open(self.0.devices(), access, false, MEMORY_BYTES as usize).unwrap()
    }
}
