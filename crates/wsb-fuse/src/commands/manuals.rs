//! `wsb-fuse completions` and the hidden `wsb-fuse manuals`: the help text in other forms.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::{PROGRAM, Verb};

const EXAMPLES: &str = "\
Examples:
  source <(wsb-fuse completions bash)
  wsb-fuse completions fish >~/.config/fish/completions/wsb-fuse.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct CompletionArguments {
    /// The shell that will read the script
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManualArguments {
    directory: PathBuf,
}

pub fn print_completions(arguments: &CompletionArguments) -> Result<ExitCode> {
    // The generator would offer hidden verbs too.
    let verbs = Verb::command();
    let shown = verbs.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    let (mut command, mut script) = (Command::new(PROGRAM).subcommands(shown), Vec::new());
    clap_complete::generate(arguments.shell, &mut command, PROGRAM, &mut script);
    super::print(&[String::from_utf8(script)?])?;
    Ok(ExitCode::SUCCESS)
}

/// Writes a man page for the command, each verb and each helper.
pub fn write_manuals(ManualArguments { directory }: &ManualArguments) -> Result<ExitCode> {
    let mut program = Verb::command().disable_help_subcommand(true);
    program.build();
    let helpers = program.get_subcommands().filter(|verb| super::is_helper(verb.get_name()));
    let helpers = helpers.map(|it| it.clone().display_name(it.get_name()).bin_name(it.get_name()));
    let verbs = program.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    for command in helpers.chain(verbs).chain([program.clone()]) {
        let source = concat!("WSBuffer ", env!("CARGO_PKG_VERSION"));
        let page = clap_mangen::Man::new(command).section("8").source(source);
        page.generate_to(directory).with_context(|| directory.display().to_string())?;
    }
    Ok(ExitCode::SUCCESS)
}
