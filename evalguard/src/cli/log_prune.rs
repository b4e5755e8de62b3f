//! `evalguard log prune`

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

use super::log_files::{self, Keys, output, shown};
use crate::audit::{self, Reader, TrustedKeys};
use crate::report::Integrity;
use crate::state::StateDir;
use crate::text::Inert;

#[derive(clap::Args)]
pub struct Args {
    /// Logs, or folders of them [default: the state directory's]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// Remove logs last written this long ago
    #[arg(long, value_name = "AGE", default_value = "90d", value_parser = audit::parse_duration)]
    older_than: Duration,
    /// Only say what would be removed
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Also remove logs that are altered or not closed, unless they are being written
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    keys: Keys,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let own = StateDir::from_env()?.logs();
    let logs = match &args.logs[..] {
        [] if !own.exists() => Ok(Vec::new()),
        [] => log_files::find(&[own]),
        given => log_files::find(given),
    };
    let logs =
        logs.or_else(|error| if error.is::<log_files::NoLogs>() { Ok(Vec::new()) } else { Err(error) })?;
    let keys = args.keys.load()?.unwrap_or_default();
    let verb = if args.dry_run { "would remove" } else { "removed" };
    let (mut removed, mut bytes) = (0, 0);
    output(|out| {
        for log in &logs {
            match args.prune(log, &keys).with_context(|| format!("cannot prune {}", shown(log)))? {
                Fate::Young => {}
                Fate::Kept(why) => writeln!(out, "kept {}: {}", shown(log), Inert(&why))?,
                Fate::Removed(size) => {
                    (removed, bytes) = (removed + 1, bytes + size);
                    writeln!(out, "{verb} {}", shown(log))?;
                }
            }
        }
        Ok(writeln!(out, "{verb} {removed} of {} logs, {}", logs.len(), ByteSize(bytes).display().si())?)
    })?;
    Ok(ExitCode::SUCCESS)
}

enum Fate {
    Young,
    Kept(String),
    Removed(u64),
}

impl Args {
    fn prune(&self, log: &Path, keys: &TrustedKeys) -> Result<Fate> {
        let file = File::open(log)?;
        let found = file.metadata()?;
        if found.modified()?.elapsed().unwrap_or_default() < self.older_than {
            return Ok(Fate::Young);
        } else if !found.is_file() {
            return Ok(Fate::Kept("it is a shipped copy, or not a file".into()));
        } else if file.try_lock_shared().is_err() {
            return Ok(Fate::Kept("it is being written".into()));
        }
        let mut reader = Reader::new(&file, keys);
        if reader.next_record()?.is_none() && found.len() > 0 {
            return Ok(Fate::Kept("it is not a log".into()));
        }
        let proof = reader.finish()?;
        if proof.integrity != Integrity::Whole && !self.force {
            return Ok(Fate::Kept(format!("it is {proof} (--force removes it)")));
        }
        if !self.dry_run {
            // An administrator may have made it append-only with chattr.
            if let Some(flags) = ioctl_getflags(&file).ok().filter(|flags| flags.contains(IFlags::APPEND)) {
                ioctl_setflags(&file, flags - IFlags::APPEND)?;
            }
            fs::remove_file(log)?;
        }
        Ok(Fate::Removed(found.len()))
    }
}
