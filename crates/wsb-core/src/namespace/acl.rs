//! POSIX ACLs, in the form that Linux gives them as extended attributes, and their tie to the mode.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{Error, Result};
use crate::store::Reader;

pub(super) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub(super) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

const VERSION: u32 = 2;
const OWNER: u16 = 0x01;
const GROUP: u16 = 0x04;
const MASK: u16 = 0x10;
const OTHERS: u16 = 0x20;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Rule {
    tag: u16,
    permissions: u16,
    id: u32,
}

pub(super) struct Acl {
    rules: Vec<Rule>,
    /// The positions of the rules that the mode's owner, group and other bits stand for.
    classes: [usize; 3],
}

impl Acl {
    pub fn decode(value: &[u8]) -> Result<Self> {
        let mut reader = Reader(value);
        let version = reader.take::<u32>();
        let rules: Vec<Rule> = std::iter::from_fn(|| reader.take()).collect();
        let position = |tag| rules.iter().position(|rule| rule.tag == tag);
        match (position(OWNER), position(MASK).or(position(GROUP)), position(OTHERS)) {
            (Some(owner), Some(group), Some(others))
                if version == Some(VERSION) && reader.is_empty() =>
            {
                Ok(Self { rules, classes: [owner, group, others] })
            }
            _ => Err(Error::invalid("not a POSIX ACL")),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        [VERSION.as_bytes(), self.rules.as_bytes()].concat()
    }

    /// Whether it says more than a mode can.
    pub fn is_extended(&self) -> bool {
        self.rules.len() > self.classes.len()
    }

    pub fn mode(&self) -> u16 {
        self.classes.iter().fold(0, |mode, class| mode << 3 | self.rules[*class].permissions & 0o7)
    }

    pub fn set_mode(&mut self, mode: u16) {
        for (class, shift) in self.classes.into_iter().zip([6, 3, 0]) {
            self.rules[class].permissions = mode >> shift & 0o7;
        }
    }
}
