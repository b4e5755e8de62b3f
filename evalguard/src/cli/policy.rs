//! `evalguard policy`

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use evalguard_common::Protocol;

use crate::policy::{self, Check, Disk, Overrides, PRESETS, Policy, Preset, Target, Wanted};
use crate::text::Inert;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check policies (exit status: 0 valid, 1 invalid)
    Check(CheckArgs),
    /// Say whether a policy allows a URL, host or address, and why (0 allowed, 1 denied, 2 error)
    Explain(ExplainArgs),
    /// Write the smallest policy that covers what jobs were seen to do
    Draft(super::policy_draft::Args),
    /// Swap a running job's policy in one step; its counters carry on
    Apply(super::policy_apply::Args),
    /// List the built-in policies, or print one
    Presets {
        /// The preset to print
        name: Option<String>,
    },
    /// Print the JSON schema of a policy file
    Schema,
}

pub fn main(args: Args) -> Result<ExitCode> {
    match args.command {
        Command::Check(args) => check(&args),
        Command::Explain(args) => explain(args),
        Command::Draft(args) => super::policy_draft::main(args),
        Command::Apply(args) => super::policy_apply::main(args),
        Command::Presets { name } => presets(name.as_deref()),
        Command::Schema => print(format_args!("{:#}", policy::schema())),
    }
}

#[derive(clap::Args)]
struct CheckArgs {
    /// A policy file, or a preset's name
    #[arg(value_name = "FILE|PRESET", required = true)]
    policies: Vec<PathBuf>,
    /// Print each policy as it would be enforced, with `use` merged and defaults filled in
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct ExplainArgs {
    /// A policy file, or a preset's name
    #[arg(value_name = "FILE|PRESET")]
    policy: PathBuf,
    /// A URL, HOST[:PORT] or ADDRESS[:PORT]. Nothing is looked up or dialled
    target: Target,
    /// The HTTP method [default: any that the policy allows]
    #[arg(long, short = 'X')]
    method: Option<http::Method>,
    /// Ask about UDP
    #[arg(long, conflicts_with = "method")]
    udp: bool,
    #[command(flatten)]
    options: Options,
}

/// The options with which `run` changes a policy.
#[derive(clap::Args)]
struct Options {
    /// Allow this host too, as `run --allow` does
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Replace the top-level check, as `run --check` does
    #[arg(long, value_name = "LEVEL", ignore_case = true)]
    check: Option<Check>,
}

impl Options {
    /// Writes errors and warnings to standard error.
    fn load(&self, path: &Path) -> Option<Policy> {
        let overrides = Overrides { allow: self.allow.clone(), check: self.check, observe: false };
        let loaded = policy::load(Wanted::FileOrPreset(path), &overrides, &Disk);
        let loaded = loaded.inspect_err(|invalid| eprintln!("{invalid}")).ok()?;
        loaded.warnings.iter().for_each(|warning| eprintln!("{warning}\n"));
        Some(loaded.policy)
    }
}

fn check(args: &CheckArgs) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for path in &args.policies {
        match args.options.load(path) {
            Some(policy) if args.json => _ = print(serde_json::to_string_pretty(&policy)?)?,
            Some(policy) => {
                _ = print(format_args!("{}: valid; {}", Inert(&path.to_string_lossy()), summary(&policy)))?
            }
            None => status = ExitCode::FAILURE,
        }
    }
    Ok(status)
}

fn summary(policy: &Policy) -> String {
    let counts = [
        (policy.hosts.len(), "host"),
        (policy.ranges.len(), "range"),
        (policy.network.unix.len(), "Unix socket"),
    ];
    let counted = counts.into_iter().filter(|(count, _)| *count > 0);
    let counted = counted.map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }));
    let parts: Vec<_> = counted.chain(policy.network.open_web.then(|| "the open web".to_owned())).collect();
    format!("allows {}", if parts.is_empty() { "nothing".to_owned() } else { parts.join(", ") })
}

fn explain(args: ExplainArgs) -> Result<ExitCode> {
    let Some(policy) = args.options.load(&args.policy) else { return Ok(ExitCode::from(2)) };
    let mut target = args.target;
    target.method = args.method.map(|method| method.as_str().to_ascii_uppercase());
    if args.udp {
        target.protocol = Protocol::Udp;
    }
    let explanation = policy.explain(&target);
    print(&explanation)?;
    Ok(ExitCode::from(u8::from(explanation.verdict.is_err())))
}

fn presets(name: Option<&str>) -> Result<ExitCode> {
    let Some(name) = name else {
        let lines: Vec<_> =
            PRESETS.iter().map(|preset| format!("{:<13}{}", preset.name, preset.summary())).collect();
        return print(lines.join("\n"));
    };
    let missing = || format!("there is no preset `{}`; `evalguard policy presets` lists them", Inert(name));
    print(Preset::named(name).with_context(missing)?.text.trim_end())
}

/// A reader that has seen enough, such as `head`, is not a failure.
fn print(text: impl std::fmt::Display) -> Result<ExitCode> {
    match writeln!(stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
