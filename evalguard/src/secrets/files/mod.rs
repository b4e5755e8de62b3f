//! The environment gate, applied to the files that describe an environment.

mod dotenv;
mod manifest;
pub mod output;
mod yaml;

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;

use super::gate::{self, Cause, Finding};
use crate::policy::Policy;

static SURROGATE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}").expect("a valid pattern"));

/// A finding, and where it is. The process's own environment has no file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Located {
    pub finding: Finding,
    pub place: Option<(String, usize)>,
}

#[derive(Debug, Default)]
pub struct Scan {
    pub findings: Vec<Located>,
    /// The files that Compose services load, as written.
    pub env_files: Vec<String>,
}

/// Why a file cannot be read. It quotes nothing of the file.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Unreadable {
    pub line: usize,
    pub problem: String,
}

impl Unreadable {
    fn at(line: usize, problem: impl Into<String>) -> Self {
        Self { line, problem: problem.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Dotenv,
    /// Compose, Kubernetes and GitHub Actions. JSON is YAML too.
    Yaml,
}

/// A name and a value that a file sets.
struct Setting<'a> {
    name: &'a str,
    /// `None` if it comes from elsewhere.
    value: Option<Cow<'a, str>>,
    line: usize,
    /// It is no variable, so its name says nothing. A key pasted into it is still a key.
    is_incidental: bool,
}

impl Syntax {
    /// By the file's name, or failing that by its first line.
    pub fn of(file: &str, text: &str) -> Self {
        let name = file.rsplit('/').next().unwrap_or(file).to_ascii_lowercase();
        let has = |part: &str| name.split('.').skip(1).any(|found| found == part);
        let mut lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}').trim());
        let first = lines.find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
        let assigns = first.split_once('=').is_some_and(|(name, _)| !name.contains([':', '{', '[']));
        match () {
            () if has("yaml") || has("yml") || has("json") => Self::Yaml,
            () if has("env") || assigns => Self::Dotenv,
            () => Self::Yaml,
        }
    }
}

/// The findings in one file, in the order of its lines.
pub fn scan(policy: &Policy, file: &str, text: &str, syntax: Syntax) -> Result<Scan, Unreadable> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.find('\0') {
        return Err(Unreadable::at(text[..=at].lines().count(), "a zero byte: save the file as UTF-8"));
    }
    let (tree, without_pairs);
    let (settings, env_files) = match syntax {
        Syntax::Dotenv => (dotenv::read(&text)?, Vec::new()),
        Syntax::Yaml => {
            // JSON spells an emoji as two escapes that YAML does not allow. No key holds one.
            without_pairs = SURROGATE.replace_all(&text, r"\ufffd");
            tree = yaml::Tree::parse(&without_pairs)?;
            manifest::read(&tree)?
        }
    };
    let mut findings = Vec::new();
    for setting in settings.iter().filter(|setting| !gate::is_exempt(policy, setting.name)) {
        let value = setting.value.as_deref().map_or("${}", fallback_of);
        let counts = |finding: &Finding| {
            !setting.is_incidental || !matches!(finding.cause, Cause::ProductionName | Cause::SecretName)
        };
        let found = gate::inspect(setting.name, value).filter(counts);
        findings
            .extend(found.map(|finding| Located { finding, place: Some((file.to_owned(), setting.line)) }));
    }
    findings.sort_by_key(|located| located.place.as_ref().map(|(_, line)| *line));
    Ok(Scan { findings, env_files })
}

/// What `${NAME:-fallback}` comes to when nothing else is set. Any other value, as it is.
fn fallback_of(value: &str) -> &str {
    let inner = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}'));
    let operator =
        inner.map(|inner| inner.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_'));
    let fallback = operator.and_then(|rest| rest.trim_start_matches(':').strip_prefix(['-', '=']));
    fallback.filter(|fallback| !fallback.is_empty()).unwrap_or(value)
}
