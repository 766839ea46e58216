//! Compiles this crate a second time, as the preload library that `wsb_client::LIBRARY` holds.
//!
//! Stable cargo cannot make one crate depend on another's shared library, and `cargo install`
//! installs only programs.

use std::env::{var, var_os};
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(preload)");
    let from_cargo = |name| var(name).expect("cargo sets this");
    let mut rustc = Command::new(from_cargo("RUSTC"));
    rustc.args(["src/lib.rs", "--crate-name=wsb_client", "--crate-type=cdylib", "--edition=2024"]);
    rustc.args(["--cfg=preload", "--cap-lints=allow", "--target", &from_cargo("TARGET")]);
    rustc.args(["-Copt-level=3", "-Clto", "-Cpanic=abort", "-Cstrip=debuginfo"]);
    // A cancelled thread unwinds through the library's frames.
    rustc.arg("-Cforce-unwind-tables=yes");
    rustc.args(var_os("RUSTC_LINKER").map(|linker| format!("-Clinker={}", linker.display())));
    rustc.arg("-o").arg(Path::new(&from_cargo("OUT_DIR")).join("libwsb_client.so"));
    assert!(rustc.status().is_ok_and(|status| status.success()), "{rustc:?} failed");
}
