//! `evalguard scan-env`

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::policy::{self, Disk, Overrides, Policy, Wanted};
use crate::secrets::files::{self, Located, Syntax, output};
use crate::secrets::{self, Findings};
use crate::text::Inert;

const LARGEST_FILE: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// .env, Compose, Kubernetes or GitHub Actions files; - is standard input [default: evalguard's
    /// own environment]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How to print the findings
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// Pass the variables that this policy accepts or mints
    #[arg(long, value_name = "FILE|PRESET")]
    policy: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Sarif,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let wanted = args.policy.as_deref().map_or(Wanted::Empty, Wanted::FileOrPreset);
    let policy = policy::load(wanted, &Overrides::default(), &Disk)?.policy;
    let mut scanner = Scanner { policy, ..Scanner::default() };
    if args.files.is_empty() {
        scanner.environment();
    }
    for file in &args.files {
        scanner.file(file, None);
    }
    let Scanner { findings, errors, .. } = scanner;
    errors.iter().for_each(|error| eprintln!("evalguard: {error}"));
    let render = match args.format {
        Format::Text => output::text,
        Format::Json => output::json,
        Format::Sarif => output::sarif,
    };
    match io::stdout().write_all(render(&findings, &errors).as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the findings")
        }
        _ if !errors.is_empty() => Ok(ExitCode::from(2)),
        _ => Ok(ExitCode::from(u8::from(!findings.is_empty()))),
    }
}

#[derive(Default)]
struct Scanner {
    policy: Policy,
    scanned: HashSet<PathBuf>,
    findings: Vec<Located>,
    errors: Vec<String>,
}

impl Scanner {
    fn environment(&mut self) {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        if let Err(Findings(findings)) = secrets::gate(&self.policy, variables) {
            self.findings.extend(findings.into_iter().map(|finding| Located { finding, place: None }));
        }
    }

    /// One file that cannot be read does not hide the findings in the others.
    fn file(&mut self, path: &Path, syntax: Option<Syntax>) {
        let name = path.to_string_lossy();
        if self.scanned.insert(path.canonicalize().unwrap_or_else(|_| path.to_owned()))
            && let Err(error) = self.try_file(path, &name, syntax)
        {
            self.errors.push(format!("{}: {}", Inert(&name), Inert(&format!("{error:#}"))));
        }
    }

    fn try_file(&mut self, path: &Path, name: &str, syntax: Option<Syntax>) -> Result<()> {
        let source: Box<dyn Read> =
            if name == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LARGEST_FILE, "larger than {} MiB", LARGEST_FILE >> 20);
        if bytes.is_empty() {
            eprintln!("evalguard: warning: {} is empty", Inert(name));
        }
        let text = String::from_utf8(bytes).context("not UTF-8")?;
        let scan = files::scan(&self.policy, name, &text, syntax.unwrap_or_else(|| Syntax::of(name, &text)))?;
        self.findings.extend(scan.findings);
        for loaded in scan.env_files {
            let loaded = path.with_file_name("").join(loaded.trim_start_matches("./"));
            // Such files are rarely committed, so CI seldom has them.
            if loaded.is_file() && loaded != Path::new("-") {
                self.file(&loaded, Some(Syntax::Dotenv));
            } else {
                let loaded = loaded.to_string_lossy();
                eprintln!("evalguard: {} loads {}, which is not here to scan", Inert(name), Inert(&loaded));
            }
        }
        Ok(())
    }
}
