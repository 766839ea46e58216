//! Times real programs on contenders that have a directory.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::contender::{Contender, Mounted};
use crate::figures::number;
use crate::plan::{BLOCK_BYTES, GIB};
use crate::process::{check_interrupt, run};
use crate::scratch::{self, Scratch};
use crate::{machine, report};

const MEMORY_BYTES: u64 = 4 * GIB;

#[derive(clap::Args)]
pub struct Options {
    /// The programs, separated by commas [default: all]
    #[arg(value_delimiter = ',', value_parser = PROGRAMS.map(|program| program.name))]
    programs: Vec<String>,
    /// The contenders, separated by commas; ratios are to the first
    #[arg(
        long,
        value_name = "CONTENDER",
        value_delimiter = ',',
        default_value = "xfs,mount,client"
    )]
    on: Vec<Contender>,
    /// How many times each contender runs; the best counts
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The source tree for tar and git
    #[arg(long, value_name = "DIR", default_value = "/usr/include")]
    tree: PathBuf,
    /// Write programs.json into this directory
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    scratch: scratch::Options,
}

/// Shell scripts that run in the contender's directory. They find this program in `$BENCH`, the
/// source tree in `$TREE`, and a directory on another file system in `$ASIDE`.
struct Program {
    name: &'static str,
    /// Runs first, and is followed by a remount.
    setup: &'static str,
    /// Those with a name are timed. The others prepare, or check the outcome.
    steps: &'static [(Option<&'static str>, &'static str)],
    /// Runs even after a failure.
    clean_up: &'static str,
    /// The memory that a step can fill.
    memory_bytes: u64,
}

const PLAIN: Program = Program { name: "", setup: "", steps: &[], clean_up: "", memory_bytes: GIB };

/// Starts every script. PostgreSQL refuses to run as root.
const PRELUDE: &str = r#"
    export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 PGHOST=$ASIDE PGDATA=$PWD/data
    pg() {
        tool=$(pg_config --bindir)/$1; shift
        if [ "$(id -u)" = 0 ]; then setpriv --reuid=65534 --regid=65534 --clear-groups "$tool" "$@"
        else "$tool" "$@"; fi
    }
    commits() {
        { echo "pragma journal_mode=$1; pragma synchronous=full; create table t(k, v);"
          seq 2000 | sed 's/.*/insert into t values(&, randomblob(200));/'; } | sqlite3 -bail "$1.db"
    }
    redis() { redis-cli -s "$ASIDE/socket" "$@"; }
    sets() { redis-benchmark -s "$ASIDE/socket" -q -t set -r 100000 -d 100 "$@"; }
    rocks() { db_bench --db=db --compression_type=none --seed=1 --num=500000 "$@"; }
"#;

const PROGRAMS: [Program; 7] = [
    Program {
        name: "mmap",
        setup: "yes | dd of=file bs=1M count=2048 iflag=fullblock",
        steps: &[(Some("load 2 GiB, cold"), r#""$BENCH" touch-mapped file"#)],
        memory_bytes: 3 * GIB,
        ..PLAIN
    },
    Program {
        name: "tar",
        setup: r#"tar -cf "$ASIDE/tree.tar" -C "$TREE" . && mkdir tree"#,
        steps: &[
            (Some("unpack and sync"), r#"tar -xf "$ASIDE/tree.tar" -C tree && sync -f ."#),
            (None, r#"tar -df "$ASIDE/tree.tar" -C tree"#),
            (Some("delete and sync"), "rm -r tree && sync -f ."),
        ],
        ..PLAIN
    },
    Program {
        name: "git",
        setup: r#"cp -a "$TREE" tree && cd tree && git init -q && git -c core.compression=0 add -A
            git -c gc.auto=0 -c user.name=wsb-bench -c user.email= commit -qm tree"#,
        steps: &[
            (Some("status, cold"), r#"test -z "$(git -C tree status --porcelain)""#),
            (Some("status, 20 times"), "for _ in $(seq 20); do git -C tree status; done"),
        ],
        ..PLAIN
    },
    Program {
        name: "sqlite",
        steps: &[
            (Some("2,000 commits, journal"), "commits delete"),
            (Some("2,000 commits, WAL"), "commits wal"),
            (
                None,
                r#"for db in *.db; do [ "$(sqlite3 $db 'select count(*) from t')" = 2000 ]; done"#,
            ),
        ],
        ..PLAIN
    },
    Program {
        name: "pgbench",
        setup: r#"mkdir data && { [ "$(id -u)" != 0 ] || chown 65534 data; }
            pg initdb --no-sync --no-locale"#,
        steps: &[
            (None, r#"pg pg_ctl start -l "$ASIDE/log" -o "-h '' -k '$ASIDE'""#),
            (Some("load at scale 10"), "pg pgbench -iq -s 10 postgres"),
            (Some("4,000 transactions, 1 client"), "pg pgbench -n -t 4000 postgres"),
            (Some("8,000 transactions, 8 clients"), "pg pgbench -n -c 8 -t 1000 postgres"),
        ],
        clean_up: "[ ! -e data/postmaster.pid ] || pg pg_ctl stop",
        ..PLAIN
    },
    Program {
        name: "db_bench",
        steps: &[
            (Some("fillseq, 500,000"), "rocks --benchmarks=fillseq"),
            (
                Some("readrandom, 200,000"),
                "rocks --benchmarks=readrandom --use_existing_db --reads=200000",
            ),
            (Some("fillrandom, 500,000"), "rocks --benchmarks=fillrandom"),
            (Some("synced fillrandom, 4,000"), "rocks --benchmarks=fillrandom --sync --num=4000"),
        ],
        ..PLAIN
    },
    Program {
        name: "redis",
        steps: &[
            (
                None,
                r#"redis-server --daemonize yes --port 0 --unixsocket "$ASIDE/socket" --save '' \
                    --pidfile "$ASIDE/pid" --dir . --appendonly yes --appendfsync always
                timeout 10 sh -c 'until redis-cli -s "$ASIDE/socket" ping; do sleep 0.1; done'"#,
            ),
            (Some("4,000 synced sets, 1 client"), "sets -c 1 -n 4000"),
            (Some("80,000 synced sets, 50 clients"), "sets -c 50 -n 80000"),
            (None, r#"[ "$(redis dbsize)" -gt 50000 ]"#),
        ],
        clean_up: r#"[ ! -e "$ASIDE/pid" ] || { pid=$(cat "$ASIDE/pid"); redis shutdown
            while [ -e "/proc/$pid/cwd" ]; do sleep 0.1; done; }"#,
        ..PLAIN
    },
];

#[derive(Serialize)]
struct Row {
    program: &'static str,
    step: &'static str,
    /// The best time of each contender, in order.
    seconds: Vec<f64>,
}

/// Runs the programs and prints one table.
pub fn compare(options: &Options) -> Result<()> {
    for contender in &options.on {
        ensure!(contender.suits_programs(), "{contender} has no directory for programs to use");
        contender.check_installed()?;
    }
    let tree = options.tree.canonicalize().ok().filter(|tree| tree.is_dir());
    let tree = tree.with_context(|| format!("{} is not a directory", options.tree.display()))?;
    options.output.as_deref().map(report::make_directory).transpose()?;
    let scratch = Contender::scratch_for(&options.on, &options.scratch)?;

    let is_chosen = |program: &&Program| {
        options.programs.is_empty() || options.programs.iter().any(|name| name == program.name)
    };
    let runs = PROGRAMS.iter().filter(is_chosen).count() * options.on.len();
    let progress = report::progress(runs as u64 * u64::from(options.rounds));
    let mut rows = Vec::new();
    for program in PROGRAMS.iter().filter(is_chosen) {
        let first_row = rows.len();
        rows.extend(program.steps.iter().filter_map(|(name, _)| *name).map(|step| Row {
            program: program.name,
            step,
            seconds: vec![f64::INFINITY; options.on.len()],
        }));
        for _ in 0..options.rounds {
            for (column, contender) in options.on.iter().enumerate() {
                let what = format!("{} on {contender}", program.name);
                progress.set_message(what.clone());
                let times = program.time(contender, scratch.as_ref(), &tree).context(what)?;
                for (row, seconds) in rows[first_row..].iter_mut().zip(times) {
                    row.seconds[column] = row.seconds[column].min(seconds);
                }
                progress.inc(1);
            }
        }
    }
    drop(progress);

    let names: Vec<String> = options.on.iter().map(Contender::to_string).collect();
    report::say(table(&names, &rows))?;
    let Some(directory) = &options.output else { return Ok(()) };
    let machine = machine::describe()?;
    let results = serde_json::json!({ "machine": machine, "contenders": names, "rows": rows });
    report::save(&directory.join("programs.json"), &results)
}

fn table(contenders: &[String], rows: &[Row]) -> comfy_table::Table {
    let mut header = vec!["program".to_owned(), "step".to_owned()];
    header.extend(contenders.iter().map(|name| format!("{name}, s")));
    header.extend(contenders[1..].iter().map(|name| format!("{name}, speed")));
    let cells = rows.iter().map(|Row { program, step, seconds }| {
        let speeds = seconds[1..].iter().map(|own| number(seconds[0] / own) + "x");
        let times = seconds.iter().copied().map(number);
        [program, step].map(|text| text.to_string()).into_iter().chain(times).chain(speeds)
    });
    report::table(&header.iter().map(String::as_str).collect::<Vec<_>>(), 2, cells)
}

impl Program {
    /// Runs once on a new file system, and returns the seconds of each timed step.
    fn time(
        &self,
        contender: &Contender,
        scratch: Option<&Scratch>,
        tree: &Path,
    ) -> Result<Vec<f64>> {
        let place = contender.prepare(scratch)?;
        let aside = tempfile::TempDir::with_prefix("wsb-bench-")?;
        fs::set_permissions(&aside, Permissions::from_mode(0o1777))?;
        let shell = |mounted: &Mounted, script: &str| {
            let mut shell = mounted.access.launch("sh")?;
            shell.args(["-ec", &format!("{PRELUDE}{script}")]).current_dir(&mounted.root);
            shell
                .env("BENCH", std::env::current_exe()?)
                .env("TREE", tree)
                .env("ASIDE", aside.path());
            run(&mut shell).with_context(|| format!("`{script}`"))
        };

        let mounted = contender.mount(place.path(), MEMORY_BYTES)?;
        fs::set_permissions(&mounted.root, Permissions::from_mode(0o755))?;
        shell(&mounted, self.setup)?;
        mounted.unmount()?;

        let mounted = contender.mount(place.path(), MEMORY_BYTES)?;
        let mut times = Vec::new();
        let outcome = self.steps.iter().try_for_each(|(name, script)| {
            check_interrupt()?;
            if name.is_some() {
                machine::warm_memory(self.memory_bytes)?;
            }
            let start = Instant::now();
            shell(&mounted, script)?;
            times.extend(name.map(|_| start.elapsed().as_secs_f64()));
            anyhow::Ok(())
        });
        outcome.and(shell(&mounted, self.clean_up))?;
        mounted.unmount()?;
        Ok(times)
    }
}

/// Reads every block of a file that `yes` wrote, through a mapping and with no advice.
pub fn touch_mapped(path: &Path) -> Result<()> {
    // SAFETY: nothing changes the benchmark's own file meanwhile.
    let mapping = unsafe { memmap2::Mmap::map(&File::open(path)?) }?;
    let is_intact = mapping.iter().step_by(BLOCK_BYTES as usize).all(|byte| *byte == b'y');
    ensure!(is_intact, "{} reads back wrong", path.display());
    Ok(())
}
