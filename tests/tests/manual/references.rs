//! What the manual refers to exists, and what exists is in the manual.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use evalguard_tests::{CommandExt, binary};

use crate::machine::checkout;
use crate::page::{Page, code, first_column, source};

fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|&c| c.is_alphanumeric() || " -_".contains(c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

/// The targets of a page's links.
fn links(page: &Page) -> Vec<&str> {
    let targets = page.prose.iter().flat_map(|line| line.split("](").skip(1));
    targets.filter_map(|rest| rest.split(')').next()).filter(|target| !target.contains("://")).collect()
}

#[test]
fn links_and_anchors_resolve() {
    let (mut count, mut broken) = (0, Vec::new());
    for page in Page::all_in("").iter().chain(&Page::all_in("docs")) {
        let here = checkout().join(&page.name);
        for link in links(page) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() { here.clone() } else { here.with_file_name(file) };
            let has_anchor =
                || Page::read(path.to_str().unwrap()).sections().any(|(it, _)| anchor(it) == wanted);
            if !(path.exists() && (wanted.is_empty() || has_anchor())) {
                broken.push(format!("{}: {link}", page.name));
            }
            count += 1;
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(count > 100, "only {count} links were found");
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read("README.md");
    for page in Page::all_in("docs") {
        assert!(links(&readme).contains(&&*page.name), "README.md has no link to {}", page.name);
    }
}

/// Whether there is a test with a name such as `network::budgets::NAME`.
pub fn is_test(name: &str) -> bool {
    let Some((module, function)) = name.rsplit_once("::") else { return false };
    let module = checkout().join("tests/tests").join(module.replace("::", "/"));
    let text = fs::read_to_string(module.with_extension("rs")).or(fs::read_to_string(module.join("main.rs")));
    text.is_ok_and(|text| text.contains(&format!("#[test]\nfn {function}()")))
}

#[test]
fn every_test_that_security_md_names_exists() {
    let page = Page::read("SECURITY.md");
    let cells = page.prose.iter().filter_map(|line| line.strip_suffix(" |")?.rsplit(" | ").next());
    let named: Vec<_> = cells.flat_map(code).filter(|span| span.contains("::")).collect();
    assert!(named.len() > 50, "only {} tests were found", named.len());
    let missing: Vec<_> = named.into_iter().filter(|name| !is_test(name)).collect();
    assert!(missing.is_empty(), "{missing:#?}");
}

fn long_options<'a>(words: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    words
        .filter(|word| word.starts_with("--") && !["--help", "--version"].contains(word))
        .map(Into::into)
        .collect()
}

/// Each command at or below `words` that has no commands of its own, with its options.
fn commands(words: &str) -> Vec<(String, BTreeSet<String>)> {
    let help = Command::new(binary()).args(words.split_whitespace()).arg("-h").outcome().success().stdout;
    let part =
        |heading| help.split("\n\n").find_map(|part| part.strip_prefix(heading)).unwrap_or_default().lines();
    // Further in, a line goes on with the description above it.
    let entries = |heading| part(heading).filter(|line| !line.starts_with("       "));
    let below = entries("Commands:\n").filter_map(|line| line.split_whitespace().next());
    let below = below.filter(|name| *name != "help").flat_map(|name| commands(&format!("{words} {name}")));
    let below: Vec<_> = below.collect();
    if !below.is_empty() {
        return below;
    }
    let options =
        entries("Options:\n").filter_map(|line| line.split_whitespace().find(|it| it.starts_with("--")));
    vec![(words.trim().into(), long_options(options))]
}

#[test]
fn commands_md_has_every_command_option_and_variable_and_no_other() {
    let page = Page::read("docs/commands.md");
    let (mut documented, mut variables) = (Vec::new(), Vec::new());
    for (heading, lines) in page.sections().skip(1) {
        match heading {
            "Environment" => {
                variables.extend(first_column(lines).filter(|name| name.starts_with("EVALGUARD_")))
            }
            _ => documented
                .push((heading.to_owned(), long_options(first_column(lines).flat_map(|it| it.split(' '))))),
        }
    }
    let (documented, real) = (BTreeSet::from_iter(documented), BTreeSet::from_iter(commands("")));
    let differences: Vec<_> = documented.symmetric_difference(&real).collect();
    assert!(differences.is_empty(), "docs/commands.md and --help differ: {differences:#?}");

    let source = source("evalguard/src");
    let read = source.split('"').filter(|text| text.starts_with("EVALGUARD_"));
    let read = read.filter(|text| text.chars().all(|c| c.is_ascii_uppercase() || c == '_'));
    assert_eq!(BTreeSet::from_iter(variables), read.collect());
}
