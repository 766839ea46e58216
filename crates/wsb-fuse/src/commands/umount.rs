//! `wsb-fuse umount`: unmounts, and waits for the daemon's last word.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::control::{Connection, Request};
use crate::mounting::Mount;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  wsb-fuse umount /data")]
pub struct Arguments {
    /// The mount point
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let name = arguments.directory.display();
    let mount = Mount::require(&arguments.directory)?;
    ensure!(mount.is_mount_point, "{name} is inside a WSBuffer mount but is not its mount point");
    if let Some(watch) = Connection::open(&mount, &Request::Watch)? {
        mount.unmount()?;
        watch.wait_for_end().with_context(|| format!("after unmounting {name}"))?;
    } else {
        mount.detach()?;
        super::complain(&format!("cleared {name}, whose daemon had died"));
    }
    Ok(ExitCode::SUCCESS)
}
