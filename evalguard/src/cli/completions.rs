//! `evalguard completions`, and the hidden `man`: what packages take from the command line's definition.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::Cli;
use super::log_files::output;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn main(Args { shell }: Args) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public(), "evalguard", &mut script);
    output(|out| Ok(out.write_all(&script)?))?;
    Ok(ExitCode::SUCCESS)
}

/// Writes a man page for each command.
pub fn man(directory: &Path) -> Result<ExitCode> {
    clap_mangen::generate_to(public(), directory)
        .with_context(|| format!("cannot write man pages in {}", directory.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// The command line without its hidden commands, which clap would offer as completions.
fn public() -> clap::Command {
    let all = Cli::command();
    clap::Command::new("evalguard")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .after_help(all.get_after_help().cloned().unwrap_or_default())
        .subcommand_required(true)
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned())
}
