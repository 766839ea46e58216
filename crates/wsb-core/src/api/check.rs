//! The offline check: the catalog's structure, the accounts of space, and every checksum.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use super::Volume;
use super::verifier::{CheckReport, Verifier};
use crate::data::{FileType, InodeRecord, PAGES_MAX, PageMap, StoredPages, page_keys};
use crate::device::{Device, open_all};
use crate::error::{Error, Result};
use crate::namespace::{Entry, FIRST_COOKIE, InodeId, decode_listing};
use crate::options::Options;
use crate::store::{BlockCensus, Key, Kind, Store, Tally};
use crate::units::{BLOCK_BYTES, MIB, PAGE_BLOCKS, bits, page_start};

pub(super) const MEMORY_BYTES: u64 = 512 * MIB;

impl Volume {
    /// Checks a volume that is not in use, without changing it.
    ///
    /// `progress` is told the bytes of file data that have been verified, and their total. Damage
    /// that keeps the volume from opening is an error with `EUCLEAN`.
    pub fn check(
        devices: &[impl AsRef<Path>],
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<CheckReport> {
        check(open_all(devices, false)?, progress)
    }

    /// Like [`Volume::check`], on devices of the caller's making.
    #[cfg(feature = "simulator")]
    pub fn check_on(devices: Vec<Arc<dyn Device>>) -> Result<CheckReport> {
        check(devices, &mut |_, _| {})
    }
}

fn check(devices: Vec<Arc<dyn Device>>, progress: &mut dyn FnMut(u64, u64)) -> Result<CheckReport> {
    let volume =
        Volume::recover(devices, &Options { read_only: true, ..Options::default() }, MEMORY_BYTES)?;
    let store = &volume.engine().store;
    let mut checker = Checker {
        store,
        progress,
        verifier: Verifier::new(store),
        census: BlockCensus::default(),
        marked: BTreeSet::new(),
        inodes: HashMap::default(),
    };
    checker.check_catalog();
    checker.verifier.verify_queued();
    checker.report_progress();
    checker.check_links();
    let Checker { mut verifier, census, .. } = checker;
    let report = &verifier.report;
    let counted = Tally {
        held_blocks: (report.data_bytes / BLOCK_BYTES as u64) as i64,
        inodes: (report.files + report.directories) as i64,
    };
    if counted != store.tally() {
        let fault = format!("the totals are {counted:?}, not {:?}", store.tally());
        verifier.note(None, Err(Error::damage(fault)));
    }
    store.verify_space(census).into_iter().for_each(|problem| verifier.note(None, Err(problem)));
    Ok(verifier.finish(&volume.inodes))
}

/// Whether a key is one that lookups and deletes would find.
fn is_well_formed(key: &Key) -> bool {
    let is_unnamed = key.name.is_empty();
    match key.kind() {
        Some(Kind::FreeMap | Kind::Cleanup) => is_unnamed && key.inode == 0,
        Some(Kind::Inode | Kind::Target) => is_unnamed && key.index() == 0 && key.inode != 0,
        Some(Kind::Hint) => key.inode == 0,
        Some(Kind::Entry) => key.index() == 0,
        Some(Kind::Listing) => is_unnamed && key.index() >= FIRST_COOKIE,
        Some(Kind::Xattr) => !is_unnamed,
        Some(Kind::Page) => page_keys(key.inode, 0..PAGES_MAX).contains(key),
        None => false,
    }
}

/// What is known of an inode number, from its record and from the entries that name it.
#[derive(Default)]
struct Seen {
    /// The type, link count and parent in its record.
    stated: Option<(FileType, u32, u64)>,
    names: u32,
    /// The type in the last entry that names it, and that entry's directory.
    named: Option<(FileType, u64)>,
}

/// The inode whose keys are being read, and what they add up to.
struct Current {
    id: u64,
    record: InodeRecord,
    file_type: FileType,
    entries: u64,
    listings: u64,
    subdirectories: u64,
    target_bytes: u64,
}

struct Checker<'a> {
    store: &'a Store,
    progress: &'a mut dyn FnMut(u64, u64),
    verifier: Verifier<'a>,
    census: BlockCensus,
    /// Inodes with a cleanup mark.
    marked: BTreeSet<u64>,
    inodes: HashMap<u64, Seen>,
}

impl Checker<'_> {
    fn require(&mut self, id: u64, holds: bool, fault: &str) {
        if !holds {
            self.verifier.note(Some(id), Err(Error::damage(fault)));
        }
    }

    fn check_catalog(&mut self) {
        let mut current = None::<Current>;
        for stored in self.store.catalog.scan(Key::everything()) {
            let (key, value) = match stored {
                Ok(stored) => stored,
                Err(error) => {
                    self.verifier.note(None, Err(error));
                    continue;
                }
            };
            if let Some(finished) = current.take_if(|current| current.id != key.inode) {
                self.check_inode(&finished);
            }
            let outcome = match (key.kind(), &mut current) {
                _ if !is_well_formed(&key) => Err(Error::damage("the catalog has a malformed key")),
                (Some(Kind::FreeMap | Kind::Hint), _) => Ok(()),
                (Some(Kind::Cleanup), _) => {
                    self.marked.insert(key.index());
                    Ok(())
                }
                (Some(Kind::Inode), None) => {
                    InodeRecord::decode(key.inode, &value).map(|(record, file_type)| {
                        let id = key.inode;
                        current = Some(Current {
                            id,
                            record,
                            file_type,
                            entries: 0,
                            listings: 0,
                            subdirectories: 0,
                            target_bytes: 0,
                        });
                    })
                }
                (Some(kind), Some(current)) => self.check_key(current, kind, &key, &value),
                _ => Err(Error::damage("the catalog has a key that belongs to no inode")),
            };
            self.verifier.note(Some(key.inode).filter(|id| *id != 0), outcome);
        }
        current.iter().for_each(|last| self.check_inode(last));
    }

    fn check_key(
        &mut self,
        current: &mut Current,
        kind: Kind,
        key: &Key,
        value: &[u8],
    ) -> Result<()> {
        match (kind, current.file_type) {
            (Kind::Entry, FileType::Directory) => current.entries += 1,
            (Kind::Listing, FileType::Directory) => {
                let listed = decode_listing(key, value)?;
                current.listings += 1;
                current.subdirectories += u64::from(listed.file_type == FileType::Directory);
                let child = self.inodes.entry(listed.id.0).or_default();
                (child.names, child.named) =
                    (child.names.saturating_add(1), Some((listed.file_type, current.id)));
                let by_name = self.store.catalog.get(&Key::named(
                    current.id,
                    Kind::Entry,
                    0,
                    listed.name.as_encoded_bytes(),
                ))?;
                let expected = Entry { id: listed.id.0, cookie: listed.cookie };
                if by_name.map(|value| Entry::decode(&value)).transpose()? != Some(expected)
                    || listed.cookie >= current.record.end
                {
                    return Err(Error::damage(format!(
                        "its entry {} is inconsistent",
                        listed.name.display()
                    )));
                }
            }
            (Kind::Target, FileType::Symlink) => current.target_bytes += value.len() as u64,
            (Kind::Xattr, _) if current.record.flags & InodeRecord::HAS_XATTRS != 0 => {}
            (Kind::Page, FileType::File) => {}
            _ => return Err(Error::damage(format!("it has a {kind:?} key, which it should not"))),
        }
        Ok(())
    }

    fn check_inode(&mut self, current: &Current) {
        let Current { id, record, file_type, .. } = *current;
        self.inodes.entry(id).or_default().stated = Some((file_type, record.links, record.parent));
        self.require(
            id,
            record.links > 0 || self.marked.contains(&id),
            "it has no name and is not an orphan",
        );
        self.require(id, self.store.has_issued(id), "its number would be given out again");
        self.verifier.count_inode(file_type == FileType::Directory);
        match file_type {
            FileType::Directory => {
                let is_counted = current.entries == record.size && current.listings == record.size;
                self.require(id, is_counted, "its entries do not match its count of them");
                self.require(id, record.end >= FIRST_COOKIE, "its next cookie is a reserved one");
                let links = u64::from(record.links);
                self.require(
                    id,
                    links == 2 + current.subdirectories || (links, record.size) == (0, 0),
                    "its link count is wrong",
                );
            }
            FileType::Symlink => self.require(
                id,
                current.target_bytes == record.size.max(1),
                "its target is missing",
            ),
            FileType::File => {
                let before = self.verifier.report.data_bytes;
                for page in StoredPages::new(&self.store.catalog, id, 0..PAGES_MAX) {
                    let outcome =
                        page.and_then(|(index, map)| self.check_page(id, &record, index, &map));
                    self.verifier.note(Some(id), outcome);
                }
                let held_blocks = (self.verifier.report.data_bytes - before) / BLOCK_BYTES as u64;
                self.require(id, held_blocks == record.held_blocks, "its count of blocks is wrong");
            }
            _ => {}
        }
    }

    fn check_page(
        &mut self,
        id: u64,
        record: &InodeRecord,
        index: u64,
        map: &PageMap,
    ) -> Result<()> {
        let offset = |block: usize| page_start(index) + (block * BLOCK_BYTES) as u64;
        if self.verifier.add_page(id, index, map).is_some() {
            self.report_progress();
        }
        let is_inside = bits(map.with_data()).all(|block| offset(block) < record.size)
            || self.marked.contains(&id);
        self.require(id, is_inside, "it has data past its size");
        let is_before_end = bits(map.held())
            .all(|block| index * (PAGE_BLOCKS as u64) + (block as u64) < record.end);
        self.require(id, is_before_end, "it has blocks past its recorded end");
        self.store.count_blocks(&mut self.census, map.blocks().map(|(_, stored)| stored.address))
    }

    fn report_progress(&mut self) {
        let (done_bytes, total_bytes) = self.verifier.progress();
        (self.progress)(done_bytes, total_bytes);
    }

    /// Compares each inode with the entries that name it, and sees that all hang from the root.
    fn check_links(&mut self) {
        let (inodes, InodeId(root)) = (std::mem::take(&mut self.inodes), InodeId::ROOT);
        let stated = |id: &u64| inodes.get(id).and_then(|seen| seen.stated);
        self.require(
            root,
            matches!(stated(&root), Some((FileType::Directory, 2.., parent)) if parent == root),
            "the root directory is missing or malformed",
        );
        for id in self.marked.clone() {
            self.require(id, stated(&id).is_some(), "it is marked for cleanup but does not exist");
        }
        let mut rooted = foldhash::HashSet::from_iter([root]);
        for (&id, seen) in &inodes {
            let Some((file_type, links, parent)) = seen.stated else {
                self.require(id, false, "its inode is missing");
                continue;
            };
            self.require(
                id,
                seen.named.is_none_or(|(named, _)| named == file_type),
                "its entry gives another type",
            );
            if file_type != FileType::Directory || links == 0 || id == root {
                self.require(
                    id,
                    seen.names == if id == root { 0 } else { links },
                    "its link count does not match its names",
                );
                continue;
            }
            self.require(
                id,
                seen.names == 1 && seen.named == Some((file_type, parent)),
                "it is not in its parent exactly once",
            );
            let ancestors =
                std::iter::successors(Some(id), |at| stated(at).map(|(.., parent)| parent));
            let mut path = foldhash::HashSet::default();
            let top = ancestors.into_iter().find(|at| rooted.contains(at) || !path.insert(*at));
            self.require(
                id,
                top.is_some_and(|top| rooted.contains(&top)),
                "it cannot be reached from the root",
            );
            rooted.extend(path);
        }
    }
}
