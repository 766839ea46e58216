//! Reads every file back and compares it with what the plan wrote.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::plan::{BLOCK_BYTES, MIB, Mode, Op, Payloads, Plan, Write, pieces};
use crate::target::{Target, TargetFile};

const CHUNK_BYTES: u64 = MIB;
/// Reusing a little page cache is much quicker than faulting in a whole file's worth.
const CACHED_BYTES_MAX: u64 = 128 * MIB;

/// A write and who made it: 0 for the untimed scripts, then one number for each thread.
type Authored = (usize, Write);

/// The writes to each file since it was created; `None` for a file that must not exist.
fn histories(plan: &Plan) -> Vec<Option<Vec<Authored>>> {
    let mut files = vec![None; plan.paths.len()];
    for (author, script) in
        [(0, &plan.setup), (0, &plan.warm_up)].into_iter().chain((1..).zip(plan.concurrent()))
    {
        let mut open = 0;
        for op in &script.ops {
            match *op {
                Op::Open(file, mode) => {
                    open = file as usize;
                    if mode == Mode::Create {
                        files[open] = Some(Vec::new());
                    }
                }
                Op::Write(write) => files[open].get_or_insert_default().push((author, write)),
                Op::Remove(file) => files[file as usize] = None,
                _ => {}
            }
        }
    }
    files
}

pub fn verify(target: &impl Target, plan: &Plan, payloads: Payloads) -> Result<()> {
    let buffer = || vec![0; CHUNK_BYTES as usize];
    let mut verifier = Verifier { payloads, found: buffer(), expected: buffer() };
    for (path, history) in plan.paths.iter().zip(histories(plan)) {
        match history {
            Some(writes) => verifier.file(target, path, &writes),
            None => match target.stat(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                Err(error) => Err(error.into()),
                Ok(_) => bail!("{} exists but should not", path.display()),
            },
        }
        .with_context(|| format!("verifying {}", path.display()))?;
    }
    Ok(())
}

struct Verifier {
    payloads: Payloads,
    found: Vec<u8>,
    expected: Vec<u8>,
}

impl Verifier {
    fn file(&mut self, target: &impl Target, path: &Path, writes: &[Authored]) -> Result<()> {
        let len = writes.iter().map(|(_, write)| write.end()).max().unwrap_or(0);
        if let Some(found) = target.stat(path)? {
            ensure!(found == len, "it holds {found} bytes instead of {len}");
        }
        let mut chunks = vec![Vec::new(); len.div_ceil(CHUNK_BYTES) as usize];
        for &(author, write) in writes {
            for chunk in write.offset / CHUNK_BYTES..write.end().div_ceil(CHUNK_BYTES) {
                chunks[chunk as usize].push((author, write));
            }
        }
        let mut file = target.open(path, Mode::Read)?;
        for ((offset, len), writes) in pieces(len, CHUNK_BYTES).zip(chunks) {
            file.read(&mut self.found[..len as usize], offset)?;
            if let Some(wrong) = self.first_wrong_byte(offset, len as usize, &writes) {
                bail!("byte {} is not what was written", offset + wrong as u64);
            }
            if (offset + len).is_multiple_of(CACHED_BYTES_MAX) {
                target.evict(path)?;
            }
        }
        Ok(())
    }

    /// Where threads overlap, any one's last write may have won, so each is tried as the winner.
    fn first_wrong_byte(&mut self, offset: u64, len: usize, writes: &[Authored]) -> Option<usize> {
        const BLOCK: usize = BLOCK_BYTES as usize;
        let (found, expected) = (&mut self.found[..len], &mut self.expected[..len]);
        let mut winners: Vec<usize> = writes.iter().map(|(author, _)| *author).collect();
        winners.dedup();
        winners.retain(|author| *author != 0);
        // The last author has won once all writes are applied in order.
        winners.pop();
        let mut unexplained: Vec<(usize, Vec<bool>)> = Vec::new();
        expected.fill(0);
        for winner in [None].into_iter().chain(winners.into_iter().map(Some)) {
            for (_, write) in
                writes.iter().filter(|(author, _)| winner.is_none_or(|w| w == *author))
            {
                let (start, end) = (write.offset.max(offset), write.end().min(offset + len as u64));
                let source = &self.payloads.of(write)[(start - write.offset) as usize..];
                let destination = &mut expected[(start - offset) as usize..(end - offset) as usize];
                destination.copy_from_slice(&source[..destination.len()]);
            }
            let block = |start: usize| start..len.min(start + BLOCK);
            if winner.is_none() {
                unexplained.extend((0..len).step_by(BLOCK).map(|start| (start, Vec::new())));
            }
            unexplained.retain_mut(|(start, wrong)| {
                let (found, expected) = (&found[block(*start)], &expected[block(*start)]);
                if found == expected {
                    return false;
                }
                wrong.resize(found.len(), true);
                for ((wrong, found), expected) in wrong.iter_mut().zip(found).zip(expected) {
                    *wrong &= found != expected;
                }
                wrong.contains(&true)
            });
        }
        let (start, wrong) = unexplained.first()?;
        Some(start + wrong.iter().position(|wrong| *wrong)?)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::execute::Runner;
    use crate::plan::Script;
    use crate::target::Directory;

    /// Two threads overlap across a chunk boundary, and the first removes a second file.
    fn plan() -> Plan {
        let mut threads = [0, 1].map(|seed| Script::on_file(seed, 0, Mode::Write));
        threads[0].write(MIB - 5000, 9000).push(Op::Remove(1));
        threads[1].write(MIB - 100, 20_000);
        let mut plan = Plan::new(2, threads.into());
        plan.setup.create(0, 2 * MIB + 7).create(1, 10);
        plan
    }

    /// Runs the given threads one after another, applies `harm`, and verifies.
    fn outcome(order: &[usize], harm: impl FnOnce(&Path, fs::File)) -> Result<(), String> {
        let (root, plan, payloads) = (tempfile::tempdir().unwrap(), plan(), Payloads::new(1));
        let target = Directory::new(root.path()).unwrap();
        for script in [&plan.setup].into_iter().chain(order.iter().map(|at| &plan.threads[*at])) {
            Runner::new(&plan, script, payloads).run(&target).unwrap();
        }
        harm(root.path(), target.open(&plan.paths[0], Mode::ReadWrite).unwrap());
        verify(&target, &plan, payloads).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn either_of_two_overlapping_threads_may_win() {
        assert_eq!(outcome(&[0, 1], |_, _| ()), Ok(()));
        assert_eq!(outcome(&[1, 0], |_, _| ()), Ok(()));
    }

    #[test]
    fn lost_writes_wrong_bytes_lengths_and_names_are_caught() {
        assert!(outcome(&[0], |_, _| ()).unwrap_err().contains("is not what was written"));
        let flip = |_: &Path, file: fs::File| {
            let mut byte = [0];
            file.read_exact_at(&mut byte, 2 * MIB + 6).unwrap();
            file.write_all_at(&[!byte[0]], 2 * MIB + 6).unwrap();
        };
        assert!(outcome(&[0, 1], flip).unwrap_err().contains("byte 2097158 "));
        let grown = outcome(&[0, 1], |_, file| file.set_len(3 * MIB).unwrap());
        assert!(grown.unwrap_err().contains("bytes instead of"));
        let revived = outcome(&[0, 1], |root, _| fs::write(root.join("data.1"), "").unwrap());
        assert!(revived.unwrap_err().contains("should not"));
    }
}
