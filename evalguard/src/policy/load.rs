//! Finds a policy's files, follows `use`, and applies the command line.

use std::fmt::Write;
use std::io;
use std::path::{Path, PathBuf};

use super::diagnostic::{Findings, Invalid, Place, Placed, Problem, Source};
use super::layer::{Checker, Entry, Layer, Stack};
use super::reader::MAX_BYTES;
use super::{Check, Contents, PRESETS, Policy, Preset, Reader, merge, misfit, target};

const MAX_DEPTH: usize = 16;
/// A file counts each time that it is used.
const MAX_FILES: usize = 256;

/// Which policy to load.
#[derive(Clone, Copy, Debug)]
pub enum Wanted<'a> {
    Empty,
    /// A preset's name always means the preset, so that a file left by a job cannot stand in for it.
    FileOrPreset(&'a Path),
    /// `NAME.toml` in a policy directory. Never a preset: the directory is all that may be chosen from.
    Named {
        directory: &'a Path,
        name: &'a str,
    },
}

/// What the command line adds.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub allow: Vec<String>,
    pub check: Option<Check>,
    pub observe: bool,
}

#[derive(Debug)]
pub struct Loaded {
    pub policy: Policy,
    /// Every file that was read, with links resolved.
    pub files: Vec<PathBuf>,
    /// Ready to print.
    pub warnings: Vec<String>,
    defaulted_check: Option<String>,
}

impl Loaded {
    /// Refuses a policy that leaves some host's check to the default. For callers that cannot give
    /// the job evalguard's CA, which the default needs.
    pub fn require_chosen_check(&self) -> Result<(), Invalid> {
        self.defaulted_check.clone().map_or(Ok(()), |text| Err(Invalid::rendered(text)))
    }
}

pub fn load(wanted: Wanted<'_>, overrides: &Overrides, reader: &dyn Reader) -> Result<Loaded, Invalid> {
    let mut loader = Loader::new(reader);
    let found = match wanted {
        Wanted::Empty => Ok(Found::text("")),
        Wanted::FileOrPreset(path) => match path.to_str().and_then(Preset::named) {
            Some(preset) => Ok(Found::preset(preset)),
            None => loader.file(path).map_err(|error| unreadable(path, &error, path.to_str())),
        },
        Wanted::Named { directory, name } => loader.named(directory, name),
    };
    match found {
        Ok(found) => loader.add(found, None),
        Err(problem) => loader.findings.error(problem),
    }
    loader.finish(overrides)
}

/// A policy from text, which may use presets but no files.
pub fn parse(text: &str) -> Result<Policy, Invalid> {
    struct NoFiles;
    impl Reader for NoFiles {
        fn read(&self, _: &Path) -> io::Result<Contents> {
            Err(io::ErrorKind::NotFound.into())
        }
    }
    let mut loader = Loader::new(&NoFiles);
    loader.add(Found::text(text), None);
    loader.finish(&Overrides::default()).map(|loaded| loaded.policy)
}

/// A file or preset, read and not yet parsed.
struct Found {
    name: String,
    is_preset: bool,
    /// What its relative paths start from.
    directory: PathBuf,
    contents: Contents,
}

impl Found {
    fn text(text: &str) -> Self {
        let contents = Contents { path: None, bytes: text.into() };
        Self { name: "policy".to_owned(), is_preset: false, directory: PathBuf::new(), contents }
    }

    fn preset(preset: &Preset) -> Self {
        Self { name: format!("preset {}", preset.name), is_preset: true, ..Self::text(preset.text) }
    }
}

struct Loader<'a> {
    reader: &'a dyn Reader,
    findings: Findings,
    /// Layer N is source N, and was read from path N.
    layers: Vec<Layer>,
    paths: Vec<Option<PathBuf>>,
    bytes: usize,
}

impl<'a> Loader<'a> {
    fn new(reader: &'a dyn Reader) -> Self {
        Self { reader, findings: Findings::default(), layers: Vec::new(), paths: Vec::new(), bytes: 0 }
    }

    fn file(&self, path: &Path) -> io::Result<Found> {
        let contents = self.reader.read(path)?;
        let directory = path.parent().unwrap_or(path).to_owned();
        Ok(Found { name: path.display().to_string(), is_preset: false, directory, contents })
    }

    fn named(&self, directory: &Path, name: &str) -> Result<Found, Problem> {
        let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
        if !plain || name.len() > 128 || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            return Err(Problem::new(format!("`{name}` is not a policy's name"))
                .help("a name is letters, digits, `.`, `_` and `-`, and stands for NAME.toml"));
        }
        let path = directory.join(format!("{name}.toml"));
        self.file(&path).map_err(|error| match Preset::named(name) {
            Some(_) if error.kind() == io::ErrorKind::NotFound => unreadable(&path, &error, None)
                .help(format!("to offer the preset, create that file with: use = [\"{name}\"]")),
            _ => unreadable(&path, &error, None),
        })
    }

    fn add(&mut self, found: Found, parent: Option<usize>) {
        let Found { name, is_preset, directory, contents: Contents { path, bytes } } = found;
        self.bytes += bytes.len();
        let text = match String::from_utf8(bytes) {
            _ if self.bytes > MAX_BYTES => {
                let cause = format!("{name} takes the policy past {} MiB", MAX_BYTES >> 20);
                return self.findings.error(Problem::new(cause));
            }
            Ok(text) if !text.contains('\0') => text.trim_start_matches('\u{feff}').to_owned(),
            _ => {
                let problem = Problem::new(format!("{name} is not UTF-8 text"));
                return self.findings.error(problem.help("save it with the UTF-8 encoding"));
            }
        };
        let source = self.layers.len();
        let mut layer = match toml::from_str(&text) {
            Ok(file) => {
                let directory = path.as_ref().and_then(|_| std::path::absolute(directory.join(".")).ok());
                Checker { source, directory: directory.as_deref(), findings: &mut self.findings }.layer(&file)
            }
            Err(error) => {
                misfit::explain(source, &text, &error).into_iter().for_each(|it| self.findings.error(it));
                Layer::default()
            }
        };
        let uses = std::mem::take(&mut layer.uses);
        self.findings.sources.push(Source { name, text });
        self.layers.push(Layer { parent, is_preset, ..layer });
        self.paths.push(path);
        for used in uses {
            if self.layers.len() >= MAX_FILES || self.bytes > MAX_BYTES {
                let cause = format!("a policy may use {MAX_FILES} files and {} MiB in all", MAX_BYTES >> 20);
                return self.findings.error(Problem::new(cause).at(used.place));
            }
            match self.used(&used.value, &directory, source) {
                Ok(found) => self.add(found, Some(source)),
                Err(problem) => self.findings.error(problem.at(used.place)),
            }
        }
    }

    fn used(&self, name: &str, directory: &Path, user: usize) -> Result<Found, Problem> {
        if let Some(preset) = Preset::named(name) {
            return Ok(Found::preset(preset));
        }
        let bare = !name.contains('/') && !name.ends_with(".toml");
        let path = directory.join(if bare { format!("{name}.toml") } else { name.to_owned() });
        let found = self.file(&path).map_err(|error| unreadable(&path, &error, Some(name)))?;
        let chain: Vec<_> = std::iter::successors(Some(user), |layer| self.layers[*layer].parent).collect();
        let is_same =
            |layer: &usize| self.paths[*layer].is_some() && self.paths[*layer] == found.contents.path;
        if let Some(again) = chain.iter().position(is_same) {
            let names: Vec<_> =
                chain[..=again].iter().rev().map(|it| &*self.findings.sources[*it].name).collect();
            let cause = format!("`use` goes in a cycle: {} uses {}", names.join(" uses "), names[0]);
            return Err(Problem::new(cause).help("move what the files share into one that uses neither"));
        }
        if chain.len() >= MAX_DEPTH {
            let problem = Problem::new(format!("`use` is nested more than {MAX_DEPTH} files deep"));
            return Err(problem.help("list the files side by side in one `use`"));
        }
        Ok(found)
    }

    fn finish(mut self, overrides: &Overrides) -> Result<Loaded, Invalid> {
        let (hosts, check) = self.command_line(overrides);
        self.findings.stop_on_errors()?;
        let Self { mut findings, mut layers, paths, .. } = self;
        if layers[0].is_preset && !hosts.is_empty() {
            // The preset goes under a layer of its own for the command line, as if that had used it.
            layers.iter_mut().for_each(|layer| layer.parent = Some(layer.parent.map_or(0, |user| user + 1)));
            layers.insert(0, Layer::default());
        }
        layers[0].hosts.extend(hosts);
        let (policy, defaulted) = merge::merge(&Stack { layers, check }, &mut findings);
        findings.stop_on_errors()?;
        let how = "the default is `request`, which needs the job to trust evalguard's CA. Choose with \
            --check, or `check` in the policy:\n\
            `name` needs nothing of the job; `request` needs the certificate that `evalguard ca` prints";
        let mut files: Vec<_> = paths.into_iter().flatten().collect();
        let mut seen = foldhash::HashSet::default();
        files.retain(|file| seen.insert(file.clone()));
        Ok(Loaded {
            policy: Policy { observe: overrides.observe, ..policy },
            files,
            warnings: findings.warnings(),
            defaulted_check: defaulted.map(|problem| findings.deferred(&problem.help(how))),
        })
    }

    /// The options are written out as a source, so that problems can point at them.
    fn command_line(&mut self, overrides: &Overrides) -> (Vec<Entry>, Option<Placed<Check>>) {
        let source = self.findings.sources.len();
        let mut text = String::new();
        let mut option = |name: &str, value: &str| {
            let start = text.len() + name.len() + 1;
            let _ = writeln!(text, "{name} {value}");
            Place::new(source, start..start + value.len())
        };
        let check = overrides.check.map(|value| Placed { value, place: option("--check", value.as_str()) });
        let mut hosts = Vec::new();
        for typed in &overrides.allow {
            let place = option("--allow", typed);
            for typed in typed.split(',') {
                match target::host_and_port(typed) {
                    Ok((name, port)) => hosts.push(Entry::bare(name, port, place)),
                    Err(problem) => self.findings.error(problem.at(place)),
                }
            }
        }
        self.findings.sources.push(Source { name: "command line".to_owned(), text });
        (hosts, check)
    }
}

/// `typed` is what the user wrote, if it could have been a preset's name.
fn unreadable(path: &Path, error: &io::Error, typed: Option<&str>) -> Problem {
    match typed {
        Some(name) if error.kind() == io::ErrorKind::NotFound && !name.contains(['/', '.']) => {
            let presets: Vec<_> = PRESETS.iter().map(|preset| preset.name).collect();
            Problem::new(format!("there is no preset `{name}` and no file {}", path.display()))
                .choose_from(name, &presets)
        }
        _ => Problem::new(format!("cannot read {}: {error}", path.display())),
    }
}
