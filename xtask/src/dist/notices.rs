//! The licences of what is linked into the binary, which ask to be handed on with it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::Result;
use evalguard_tests::Value;
use walkdir::WalkDir;

use crate::cargo;

const PREAMBLE: &str = "\
The evalguard binary is built with the crates below, and with Rust's standard library (MIT or
Apache-2.0). The static binary also holds parts of the GNU C Library (LGPL-2.1 or later);
`cargo xtask dist` links it anew from source, against the C library of the machine that it runs on.
";

/// `messages` are cargo's, from the binary's build. A text that several crates share is given once.
pub fn gather(messages: &[Value]) -> Result<String> {
    let manifests = messages.iter().filter_map(|message| message["manifest_path"].as_str());
    let crates: BTreeSet<_> = manifests.filter_map(|manifest| Path::new(manifest).parent()).collect();
    let mut users = BTreeMap::<String, BTreeSet<_>>::new();
    for directory in crates.into_iter().filter(|directory| !is_ours(directory)) {
        for text in licences(directory)? {
            users
                .entry(text)
                .or_default()
                .insert(directory.file_name().unwrap_or_default().to_string_lossy());
        }
    }
    let rule = "=".repeat(79);
    let sections = users.into_iter().map(|(text, users)| {
        format!("\n{rule}\n{}\n{rule}\n\n{}\n", Vec::from_iter(users).join("\n"), text.trim_end())
    });
    Ok(PREAMBLE.to_owned() + &sections.collect::<String>())
}

fn is_ours(directory: &Path) -> bool {
    directory.parent() == Some(cargo::workspace())
}

/// A crate's licence files, also those of C code that it bundles. With none, what its manifest declares.
fn licences(directory: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in WalkDir::new(directory).max_depth(2) {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        let is_licence =
            ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start));
        if is_licence && entry.file_type().is_file() {
            texts.push(String::from_utf8_lossy(&fs::read(entry.path())?).into_owned());
        }
    }
    if texts.is_empty() {
        let manifest = fs::read_to_string(directory.join("Cargo.toml"))?;
        texts.extend(manifest.lines().filter(|line| line.starts_with("license = ")).map(str::to_owned));
    }
    Ok(texts)
}
