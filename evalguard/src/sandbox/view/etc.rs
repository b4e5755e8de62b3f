//! The files that the job sees in place of the host's: how names resolve, and whom TLS clients trust.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::toolchains::entries;
use super::{BUNDLE, CA, HOME, Layer, Layers, Wishes};
use crate::sys::account::Account;
use crate::trust;

/// Many times a distribution's whole set of roots.
const LARGEST_BUNDLE: u64 = 8 << 20;

pub fn replace(layers: &mut Layers, wishes: &Wishes, user: &Account, prefixes: &BTreeSet<PathBuf>) {
    // resolv.conf often links into /run, and the daemons that nsswitch.conf names are out of reach.
    // Whichever server it names, the kernel sends the job's queries to evalguard.
    edit(layers, "/etc/resolv.conf", |text| text.to_owned());
    edit(layers, "/etc/nsswitch.conf", |text| {
        without(text, |line| line.trim_start().starts_with("hosts")) + "hosts: files dns\n"
    });
    // Java and ssh take the home from here. A user from a directory service has no line at all.
    edit(layers, "/etc/passwd", |text| {
        let Account { name, uid, gid, .. } = user;
        without(text, |line| line.split(':').nth(2) == Some(&uid.to_string()))
            + &format!("{name}:x:{uid}:{gid}::{HOME}:/bin/sh\n")
    });
    if !wishes.user_namespaces {
        // Chromium's own sandbox needs a user namespace or a set-user-ID helper, and would not start.
        edit(layers, "/etc/chromium.d/default-flags", |text| {
            format!("{text}\nexport CHROMIUM_FLAGS=\"$CHROMIUM_FLAGS --no-sandbox\"\n")
        });
    }

    let roots = trust::BUNDLES.iter().find_map(|path| fs::read_to_string(path).ok()).unwrap_or_default();
    let added =
        wishes.ca.clone() + &wishes.roots.iter().filter_map(|file| certificates(file)).collect::<String>();
    let bundle = format!("{roots}\n{added}");
    let certifi = prefixes.iter().flat_map(|prefix| certifi(prefix));
    substitute(layers, trust::BUNDLES.iter().map(PathBuf::from).chain(certifi), || bundle.clone().into());
    substitute(layers, java_keystores(wishes, prefixes), || trust::java_keystore(&bundle));
    layers.put(CA, Layer::File(added.into()));
    layers.put(BUNDLE, Layer::File(bundle.into()));
}

/// The certificates of a PEM file, without any key that lies beside them.
fn certificates(file: &Path) -> Option<String> {
    fs::metadata(file).ok().filter(|found| found.is_file() && found.len() <= LARGEST_BUNDLE)?;
    Some(trust::only_certificates(&String::from_utf8_lossy(&fs::read(file).ok()?)))
}

/// Puts a changed copy in place of a file, or of a symlink to it.
fn edit(layers: &mut Layers, path: &str, change: impl Fn(&str) -> String) {
    let path = Path::new(path);
    let place = path.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(path.file_name()?)));
    if let (Some(place), Ok(bytes)) = (place.filter(|place| layers.shows(place)), fs::read(path)) {
        layers.put(place, Layer::File(change(&String::from_utf8_lossy(&bytes)).into()));
    }
}

fn without(text: &str, unwanted: impl Fn(&str) -> bool) -> String {
    text.lines().filter(|line| !unwanted(line)).flat_map(|line| [line, "\n"]).collect()
}

/// Puts `contents` in place of those of the files that the job would see.
fn substitute(layers: &mut Layers, files: impl Iterator<Item = PathBuf>, contents: impl FnOnce() -> Vec<u8>) {
    let contents = std::cell::LazyCell::new(contents);
    for file in files.flat_map(fs::canonicalize) {
        // An earlier job may have left a link to any file at all.
        let is_store = file.file_name().is_some_and(|name| name.to_string_lossy().contains("ca"));
        if (is_store || file.ends_with("cert.pem")) && file.is_file() && layers.shows(&file) {
            layers.put(file, Layer::File(contents.clone()));
        }
    }
}

/// The bundles of certifi, which some programs load by path whatever the environment says.
fn certifi(prefix: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_python =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3"));
    let pythons = entries(&prefix.join("lib")).filter(is_python);
    pythons.flat_map(|python| {
        ["site-packages", "dist-packages"].map(|name| python.join(name).join("certifi/cacert.pem"))
    })
}

/// Java reads no variable for its roots without announcing so on standard error.
fn java_keystores(wishes: &Wishes, prefixes: &BTreeSet<PathBuf>) -> impl Iterator<Item = PathBuf> {
    let programs = wishes.programs.iter().flat_map(|directory| directory.join("java").canonicalize());
    let runtimes = programs.filter_map(|java| Some(java.parent()?.parent()?.to_owned()));
    let runtimes = runtimes.chain(prefixes.iter().cloned()).chain(entries(Path::new("/usr/lib/jvm")));
    runtimes.flat_map(|runtime| ["lib", "jre/lib"].map(|lib| runtime.join(lib).join("security/cacerts")))
}
