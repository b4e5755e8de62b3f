mod errors;
mod explain;
mod format;
mod merging;
mod requests;
mod shipped;

use std::io;
use std::path::Path;

use super::*;

/// Files under /p, by name. The first is the one that is loaded.
struct Memory<'a>(&'a [(&'a str, &'a str)]);

impl Reader for Memory<'_> {
    fn read(&self, path: &Path) -> io::Result<Contents> {
        let found = self.0.iter().find(|(name, _)| Path::new("/p").join(name) == path);
        let (_, text) = found.ok_or(io::ErrorKind::NotFound)?;
        Ok(Contents { path: Some(path.to_owned()), bytes: text.as_bytes().to_vec() })
    }
}

fn load_files(files: &[(&str, &str)], overrides: &Overrides) -> Result<Loaded, Invalid> {
    load(Wanted::FileOrPreset(&Path::new("/p").join(files[0].0)), overrides, &Memory(files))
}

#[track_caller]
fn loaded(files: &[(&str, &str)]) -> Loaded {
    load_files(files, &Overrides::default()).unwrap_or_else(|invalid| panic!("{invalid}"))
}

#[track_caller]
fn valid(text: &str) -> Policy {
    loaded(&[("a.toml", text)]).policy
}

/// The files are refused with a message that holds every one of `expected`.
#[track_caller]
fn assert_invalid(files: &[(&str, &str)], expected: &[&str]) {
    let Err(invalid) = load_files(files, &Overrides::default()) else { panic!("accepted: {files:?}") };
    let message = invalid.to_string();
    expected.iter().for_each(|part| assert!(message.contains(part), "no {part:?} in:\n{message}"));
}

fn name(text: &str) -> HostName {
    text.parse().unwrap()
}

fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, cases: 1000, failure_persistence: None, ..Default::default() }
}
