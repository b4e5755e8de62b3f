//! Shows the job, read-only, the toolchains that its PATH points into where they would be hidden.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::protect::Trail;
use super::{Layer, Layers, Wishes};
use crate::sys::mounts::locate;

/// Directories that hold a version manager's installations, and are shown whole.
const MANAGERS: &[&str] = &[
    ".asdf",
    ".bun",
    ".deno",
    ".elan",
    ".ghcup",
    ".goenv",
    ".jenv",
    ".juliaup",
    ".linuxbrew",
    ".nodenv",
    ".nvm",
    ".opam",
    ".pyenv",
    ".rbenv",
    ".rustup",
    ".rvm",
    ".sdkman",
    ".volta",
    "fnm",
    "mise",
    "node_modules",
    "nvm",
];
/// What marks a directory as one environment, which is shown whole.
const MARKS: &[&str] = &["pyvenv.cfg", "conda-meta", "lib/modules", "pkg/tool"];
/// What is shown beside any other `bin`. Its parent may be a project, with files of any kind.
const COMPANIONS: &[&str] = &["lib", "lib64", "libexec", "include", "ssl"];
const PROGRAM_DIRECTORIES: &[&str] = &["bin", "sbin", ".bin", "shims", "condabin"];
const CREDENTIALS: &[&str] = &[
    ".condarc",
    ".env",
    ".git/config",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".yarnrc",
    ".yarnrc.yml",
    "auth.json",
    "condarc",
    "conda-meta/state",
    "conf/settings.xml",
    "credentials",
    "credentials.toml",
    "etc/npmrc",
    "etc/pip.conf",
    "lib/node_modules/npm/npmrc",
    "pip.conf",
    "pip.ini",
    "uv.toml",
];
/// Where a toolchain keeps installations, each with credential files of its own.
const INSTALLATIONS: &[&str] =
    &["versions", "versions/node", "envs", "node-versions", "installs/node", "installs/python"];
/// What programs look for under `$HOME`, whatever PATH says.
pub const FOUND_BY_HOME: &[&str] = &[".asdf", ".local/lib", ".local/share/mise", ".nvm", ".pyenv", ".rustup"];
const MOST_DIRECTORIES: usize = 512;

/// Returns the root of each installation that PATH leads to, hidden until now or not.
pub fn reveal(layers: &mut Layers, wishes: &Wishes, homes: &[PathBuf]) -> BTreeSet<PathBuf> {
    let commands = wishes
        .program
        .as_deref()
        .and_then(Path::parent)
        .filter(|parent| is_named(parent, PROGRAM_DIRECTORIES));
    let mut waiting: Vec<_> = wishes.programs.iter().cloned().chain(commands.map(Path::to_owned)).collect();
    let mut seen = BTreeSet::new();
    let mut prefixes = BTreeSet::new();
    let mut revealed = BTreeSet::new();
    while let Some(entry) = waiting.pop().filter(|_| seen.len() < MOST_DIRECTORIES) {
        let trail = Trail::of(&entry);
        let Some(directory) = trail.end.clone().filter(|directory| seen.insert(directory.clone())) else {
            continue;
        };
        let Some(prefix) = directory.parent().filter(|_| directory.is_dir()) else { continue };
        // An earlier job may have bent a link in the working directory toward the caller's keys.
        let bent = trail.links().any(|(link, _)| layers.writes(link));
        if bent && !is_named(&directory, PROGRAM_DIRECTORIES) {
            continue;
        }
        waiting.extend(base_interpreter(prefix));
        let manager =
            directory.ancestors().filter(|place| is_named(place, MANAGERS) && !holds(homes, place)).last();
        prefixes.extend(installations(manager.unwrap_or(prefix)).chain([prefix.to_owned()]));
        if layers.shows(&directory) {
            continue;
        }

        let mut roots = match manager {
            Some(manager) => vec![manager.to_owned()],
            None if MARKS.iter().any(|mark| prefix.join(mark).exists()) && !holds(homes, prefix) => {
                vec![prefix.into()]
            }
            None if is_named(&directory, PROGRAM_DIRECTORIES) => {
                waiting.extend(linked_programs(&directory));
                COMPANIONS.iter().map(|name| prefix.join(name)).chain([directory.clone()]).collect()
            }
            None => vec![directory.clone()],
        };
        if is_named(prefix, &[".cargo"]) {
            roots.push(prefix.with_file_name(".rustup"));
        }
        for root in roots {
            let own = layers.0.get(&root).is_some_and(|layer| !matches!(layer, Layer::Empty))
                || layers.0.contains_key(&root) && !is_named(&root, MANAGERS)
                || ["/proc", "/sys", "/run/evalguard"].iter().any(|kernels| root.starts_with(kernels));
            if !own
                && !holds(homes, &root)
                && !layers.shows(&root)
                && let Some(source) = locate(&root).ok().filter(|_| !root.is_symlink())
            {
                layers.put(&root, Layer::Share { source, write: false });
                revealed.insert(root);
            }
        }
        restore_links(layers, &trail);
    }
    if let Some(program) = &wishes.program {
        reveal_program(layers, program);
    }

    let is_revealed = |path: &Path| revealed.iter().any(|root| path.starts_with(root));
    for root in revealed.iter().chain(&prefixes).filter(|root| is_revealed(root)) {
        let files = CREDENTIALS.iter().map(|name| root.join(name)).filter(|file| file.is_file());
        // Programs fail on a configuration file that they cannot open, but not on an empty one.
        for file in files.flat_map(fs::canonicalize).filter(|file| is_revealed(file)) {
            layers.put(file, Layer::File(Vec::new()));
        }
    }
    prefixes
}

/// The caller named this one file, so the job sees it wherever it lies.
fn reveal_program(layers: &mut Layers, program: &Path) {
    let trail = Trail::of(program);
    let Some(file) = trail.end.as_deref().filter(|file| !layers.shows(file) && !file.starts_with("/proc"))
    else {
        return;
    };
    if fs::metadata(file).is_ok_and(|found| found.is_file() && found.mode() & 0o111 != 0)
        && !trail.links().any(|(link, _)| layers.writes(link))
        && let Ok(source) = locate(file)
    {
        layers.put(file, Layer::Share { source, write: false });
        restore_links(layers, &trail);
    }
}

fn restore_links(layers: &mut Layers, trail: &Trail) {
    for (link, target) in trail.links() {
        if !layers.shows(link) && !layers.0.contains_key(link) {
            layers.put(link, Layer::Link(target.into()));
        }
    }
}

fn is_named(path: &Path, names: &[&str]) -> bool {
    path.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
}

/// Whether `path` is a home, or has one below it.
fn holds(homes: &[PathBuf], path: &Path) -> bool {
    homes.iter().any(|home| home.starts_with(path))
}

pub fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn installations(root: &Path) -> impl Iterator<Item = PathBuf> {
    INSTALLATIONS.iter().flat_map(|name| entries(&root.join(name))).chain([root.to_owned()])
}

/// Where the Python that a virtualenv was made from lies. An earlier job may have written the answer.
fn base_interpreter(environment: &Path) -> Option<PathBuf> {
    let file = environment.join("pyvenv.cfg");
    fs::metadata(&file).ok().filter(|found| found.is_file() && found.len() < 64 << 10)?;
    let settings = fs::read_to_string(file).ok()?;
    let (_, home) =
        settings.lines().filter_map(|line| line.split_once('=')).find(|(key, _)| key.trim() == "home")?;
    let home = PathBuf::from(home.trim());
    let real = home.canonicalize().ok()?;
    let has_python = real.join("python3").canonicalize().is_ok_and(|python| python.starts_with(&real));
    (home.is_absolute() && is_named(&real, &["bin"]) && has_python).then_some(home)
}

/// The `bin` directories that the links in `directory` lead to, as those of pipx and uv do.
fn linked_programs(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let parents =
        entries(directory).filter_map(|entry| Some(directory.join(fs::read_link(entry).ok()?.parent()?)));
    parents.filter(|parent| parent.canonicalize().is_ok_and(|real| is_named(&real, &["bin"])))
}
