//! Reading the manual's Markdown.

use std::fs;
use std::path::{Path, PathBuf};

use crate::machine::checkout;

pub struct Page {
    /// Its path in the repository.
    pub name: String,
    /// Its lines outside fenced blocks.
    pub prose: Vec<String>,
    pub blocks: Vec<Block>,
}

pub struct Block {
    /// The page and line, for messages.
    pub place: String,
    pub language: String,
    pub text: String,
}

impl Page {
    pub fn read(name: &str) -> Self {
        let text =
            fs::read_to_string(checkout().join(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        let (mut prose, mut blocks, mut open) = (Vec::new(), Vec::new(), None);
        for (index, line) in text.lines().enumerate() {
            match (line.trim_start().strip_prefix("```"), &mut open) {
                (Some(language), None) => {
                    let place = format!("{name}:{}", index + 1);
                    open = Some(Block { place, language: language.into(), text: String::new() });
                }
                (Some(_), Some(_)) => blocks.extend(open.take()),
                (None, Some(block)) => block.text += &format!("{line}\n"),
                (None, None) => prose.push(line.to_owned()),
            }
        }
        assert!(open.is_none(), "{name} leaves a block open");
        Self { name: name.into(), prose, blocks }
    }

    /// The pages in a directory of the repository.
    pub fn all_in(directory: &str) -> Vec<Self> {
        let files = files(&checkout().join(directory), "md", 1);
        files
            .iter()
            .map(|path| Self::read(path.strip_prefix(checkout()).unwrap().to_str().unwrap()))
            .collect()
    }

    /// Each heading, with the prose up to the next.
    pub fn sections(&self) -> impl Iterator<Item = (&str, &[String])> {
        let sections = self.prose.chunk_by(|_, next| !next.starts_with('#'));
        sections.map(|lines| (lines[0].trim_start_matches('#').trim(), &lines[1..]))
    }
}

/// The spans of code in a line.
pub fn code(line: &str) -> impl Iterator<Item = &str> {
    line.split('`').skip(1).step_by(2)
}

/// The spans of code in the first column of the tables among these lines.
pub fn first_column(lines: &[String]) -> impl Iterator<Item = &str> {
    lines.iter().filter_map(|line| line.strip_prefix("| ")?.split(" | ").next()).flat_map(code)
}

/// The files with this extension, at most `depth` levels down.
pub fn files(directory: &Path, extension: &str, depth: usize) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(directory).max_depth(depth).sort_by_file_name().into_iter();
    let paths = entries.map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.extension().is_some_and(|end| end == extension)).collect()
}

/// All of the Rust source under a directory of the repository.
pub fn source(directory: &str) -> String {
    files(&checkout().join(directory), "rs", 9).iter().map(|path| fs::read_to_string(path).unwrap()).collect()
}
