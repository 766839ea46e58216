//! Workloads that imitate applications: Filebench's three mixes, and checkpoint and restart.

use crate::plan::{FileIndex, Finish, GIB, KIB, MIB, Mode, Op, Plan, Script};

/// A tenth of the WSBuffer paper's file set, so that it fits the scratch device.
const FILES: u32 = 1_000;
const DIRECTORIES: u32 = 50;
const LOOPS: u32 = 800;

#[derive(Clone, Copy)]
pub enum Personality {
    Fileserver,
    Webproxy,
    Varmail,
}

/// One thread of a mix. It has its own share of the files, so that their contents are predictable.
struct Client {
    script: Script,
    /// The files that exist, with their lengths.
    present: Vec<(FileIndex, u64)>,
    absent: Vec<FileIndex>,
    log: (FileIndex, u64),
    file_mean_bytes: u64,
    append_mean_bytes: u64,
}

impl Client {
    fn around(&mut self, mean_bytes: u64) -> u64 {
        self.script.rng.u64(1..2 * mean_bytes)
    }

    fn pick(&mut self) -> usize {
        self.script.rng.usize(..self.present.len())
    }

    /// Creates a file and returns its place in `present`.
    fn create(&mut self, len: u64) -> usize {
        let file = self.absent.swap_remove(self.script.rng.usize(..self.absent.len()));
        self.script.create(file, len);
        self.present.push((file, len));
        self.present.len() - 1
    }

    fn open(&mut self, mode: Mode) -> usize {
        let place = self.pick();
        self.script.push(Op::Open(self.present[place].0, mode));
        place
    }

    fn append(&mut self, place: usize) -> &mut Script {
        let len = self.around(self.append_mean_bytes);
        self.present[place].1 += len;
        self.script.write(self.present[place].1 - len, len)
    }

    fn scan(&mut self, place: usize) -> &mut Script {
        self.script.scan(self.present[place].1, self.file_mean_bytes)
    }

    fn read_some_file(&mut self) {
        let place = self.open(Mode::Read);
        self.scan(place).push(Op::Close).lap();
    }

    fn remove_some_file(&mut self) {
        let place = self.pick();
        let (file, _) = self.present.swap_remove(place);
        self.absent.push(file);
        self.script.push(Op::Remove(file)).lap();
    }

    fn fileserver(&mut self) {
        let len = self.around(self.file_mean_bytes);
        self.create(len);
        self.script.push(Op::Close).lap();
        let place = self.open(Mode::Write);
        self.append(place).push(Op::Close).lap();
        self.read_some_file();
        self.remove_some_file();
        let place = self.pick();
        self.script.push(Op::Stat(self.present[place].0)).lap();
    }

    fn webproxy(&mut self) {
        self.remove_some_file();
        let place = self.create(0);
        self.append(place).push(Op::Close).lap();
        for _ in 0..5 {
            self.read_some_file();
        }
        let ((file, end), len) = (self.log, self.around(16 * KIB));
        self.script.push(Op::Open(file, Mode::Write)).write(end, len).push(Op::Close).lap();
        self.log.1 += len;
    }

    fn varmail(&mut self) {
        self.remove_some_file();
        let place = self.create(0);
        self.append(place).push(Op::Fsync).push(Op::Close).lap();
        let place = self.open(Mode::ReadWrite);
        self.scan(place);
        self.append(place).push(Op::Fsync).push(Op::Close).lap();
        self.read_some_file();
    }
}

/// A mix with the file and request sizes of the WSBuffer paper's Table 1.
pub fn filebench(personality: Personality, threads: u32) -> Plan {
    let (file_mean_bytes, append_mean_bytes, one_loop): (_, _, fn(&mut Client)) = match personality
    {
        Personality::Fileserver => (2 * MIB, MIB, Client::fileserver),
        Personality::Webproxy => (2 * MIB, MIB, Client::webproxy),
        Personality::Varmail => (MIB, 64 * KIB, Client::varmail),
    };
    let path = |file| format!("dir.{}/data.{file}", file % DIRECTORIES).into();
    let mut plan = Plan {
        directories: (0..DIRECTORIES).map(|index| format!("dir.{index}").into()).collect(),
        paths: (0..FILES + threads).map(path).collect(),
        finish: Finish::Sync,
        ..Plan::new(0, Vec::new())
    };
    for thread in 0..threads {
        let mut client = Client {
            script: Script::new(thread.into()),
            present: Vec::new(),
            absent: (thread..FILES).step_by(threads as usize).collect(),
            log: (FILES + thread, 0),
            file_mean_bytes,
            append_mean_bytes,
        };
        client.script.create(client.log.0, 0);
        for _ in 0..client.absent.len() * 4 / 5 {
            let len = client.around(file_mean_bytes);
            client.create(len);
        }
        plan.setup.ops.append(&mut client.script.ops);
        for _ in 0..LOOPS / threads {
            one_loop(&mut client);
        }
        plan.threads.push(client.script);
    }
    plan
}

const SHARDS: u32 = 2;

/// Passes over one shard of a checkpoint: large arrays, each behind a small header.
fn shard(file: FileIndex, mode: Mode) -> Script {
    let mut script = Script::on_file(file.into(), file, mode);
    let mut layout = fastrand::Rng::with_seed(file.into());
    let call = if mode == Mode::Read { Script::read } else { Script::write };
    let mut end = 0;
    while end < 3 * GIB / u64::from(SHARDS) {
        for len in [layout.u64(64..512), layout.u64(MIB..16 * MIB)] {
            call(&mut script, end, len).lap();
            end += len;
        }
    }
    if mode != Mode::Read {
        script.push(Op::Fsync);
    }
    script
}

pub fn checkpoint() -> Plan {
    Plan::new(SHARDS, (0..SHARDS).map(|file| shard(file, Mode::Create)).collect())
}

pub fn restart() -> Plan {
    let mut plan = Plan::new(SHARDS, (0..SHARDS).map(|file| shard(file, Mode::Read)).collect());
    plan.setup.ops = checkpoint().threads.into_iter().flat_map(|script| script.ops).collect();
    plan
}
