//! `evalguard policy draft`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::log_files::{self, Keys, Progress, output, shown};
use crate::audit::Reader;
use crate::report::{Draft, Integrity};
use crate::text::Inert;

#[derive(clap::Args)]
pub struct Args {
    /// A log, a folder of logs, or a job's id
    #[arg(value_name = "LOG", required = true)]
    logs: Vec<PathBuf>,
    /// Also hold each new host to the methods and paths that were seen
    #[arg(long)]
    tight: bool,
    #[command(flatten)]
    keys: Keys,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let (logs, keys) = (log_files::find(&args.logs)?, args.keys.require()?);
    let (mut draft, mut warnings, progress) = (Draft::default(), Vec::new(), Progress::over(&logs));
    for log in &logs {
        let mut reader = Reader::new(progress.watch(log_files::open(log)?), &keys);
        while let Some((record, _)) =
            reader.next_record().with_context(|| format!("cannot read {}", shown(log)))?
        {
            draft.add(record);
        }
        let proof = reader.judge();
        let state = format!("{} is {}", shown(log), Inert(&proof.to_string()));
        // Whoever altered it would be writing the policy.
        ensure!(!matches!(proof.integrity, Integrity::Altered { .. }), "{state}");
        warnings.extend((proof.integrity != Integrity::Whole).then_some(state));
    }
    drop(progress);

    let text = draft.write(args.tight);
    output(|out| Ok(out.write_all(text.as_bytes())?))?;
    warnings.extend(draft.warnings());
    if let Err(invalid) = crate::policy::parse(&text) {
        warnings.push(format!("the logs' policies disagree, so the draft needs an edit:\n{invalid}"));
    }
    warnings.iter().for_each(|warning| eprintln!("evalguard: warning: {warning}"));
    Ok(ExitCode::SUCCESS)
}
