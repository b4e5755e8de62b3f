//! Whether a user has a way to root through a setuid program.
//!
//! Nearly every system has `su`, `passwd` and `mount`, and they give an ordinary user nothing. What
//! counts is a rule for the user in sudo or doas, or a shell that is itself setuid.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use super::tasks::Standing;
use super::view::View;

const DIRECTORIES: [&str; 3] = ["/usr/bin", "/bin", "/usr/local/bin"];
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "env", "perl", "python3", "node"];

/// The program that would make this user root.
pub fn way_up(view: &View, standing: &Standing) -> Option<String> {
    let setuid_root = |name: &str| {
        let mut paths = DIRECTORIES.iter().map(|directory| format!("{directory}/{name}"));
        paths.find(|path| {
            view.metadata(path).is_some_and(|found| found.uid() == 0 && found.mode() & 0o4000 != 0)
        })
    };
    let names = |mark| {
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| view.read(path).unwrap_or_default());
        spellings(&passwd, &group, &standing.uids, &standing.gids, mark)
    };
    let sudoers = || {
        let more = view.names_in("/etc/sudoers.d").into_iter().map(|name| format!("/etc/sudoers.d/{name}"));
        let mut files = more.chain(["/etc/sudoers".into()]).filter_map(|path| view.read(path));
        let names = names('%');
        files.any(|text| {
            sudoers_subjects(&text).iter().any(|subject| subject == "ALL" || names.contains(subject))
        })
    };
    let doas = || {
        let (text, names) = (view.read("/etc/doas.conf").unwrap_or_default(), names(':'));
        doas_subjects(&text).any(|subject| names.contains(subject))
    };
    let shell = SHELLS.into_iter().find_map(setuid_root);
    shell
        .or_else(|| setuid_root("sudo").filter(|_| sudoers()))
        .or_else(|| setuid_root("doas").filter(|_| doas()))
}

/// Each way to write the user, and its groups with `mark` before them.
pub fn spellings(
    passwd: &str,
    group: &str,
    uids: &BTreeSet<u32>,
    gids: &BTreeSet<u32>,
    mark: char,
) -> BTreeSet<String> {
    let has = |ids: &BTreeSet<u32>, entry: &[&str]| {
        entry.get(2).and_then(|id| id.parse().ok()).is_some_and(|id| ids.contains(&id))
    };
    let users =
        passwd.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|entry| has(uids, entry));
    let mut names: BTreeSet<_> = users.map(|entry| entry[0].to_owned()).collect();
    // sudo also counts the groups that the database gives a user, whatever the process has.
    for entry in group.lines().map(|line| line.split(':').collect::<Vec<_>>()) {
        if has(gids, &entry)
            || entry.get(3).is_some_and(|list| list.split(',').any(|user| names.contains(user)))
        {
            names.insert(format!("{mark}{}", entry[0]));
        }
    }
    names.extend(uids.iter().flat_map(|uid| [format!("#{uid}"), uid.to_string()]));
    names.extend(gids.iter().flat_map(|gid| [format!("{mark}#{gid}"), format!("{mark}{gid}")]));
    names
}

/// Every word that may be the user or group of a `permit` rule.
pub fn doas_subjects(text: &str) -> impl Iterator<Item = &str> {
    let permits = text.lines().filter(|line| line.trim_start().starts_with("permit"));
    permits.flat_map(|line| line.split_whitespace().take_while(|word| *word != "as"))
}

/// The users and groups that rules and aliases name. A backslash in a comment continues nothing, so
/// each line counts both by itself and as part of the one before.
pub fn sudoers_subjects(text: &str) -> BTreeSet<String> {
    let is_comment =
        |line: &&str| line.starts_with('#') && !line[1..].starts_with(|c: char| c.is_ascii_digit());
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !is_comment(line)).collect();
    let joined = lines.join("\n").replace("\\\n", " ");
    let lists = lines.iter().copied().chain(joined.lines()).map(|line| match line.split_once('=') {
        _ if line.starts_with("Defaults") => "",
        Some((name, members)) if name.starts_with("User_Alias") => members,
        // The last word before the equals sign is the host.
        Some((subjects, _)) => subjects.trim_end().rsplit_once([' ', '\t']).map_or("", |(users, _)| users),
        None => "",
    });
    let words = lists.flat_map(|list| list.split([',', ' ', '\t', ':', '=']));
    words.map(|word| word.replace(['"', '\\'], "")).filter(|subject| !subject.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_names_its_users_and_not_its_hosts() {
        let text = "# bob ALL=ALL\nDefaults env_keep = eve\nroot\tALL=(ALL:ALL) ALL\r\n\
                    %sudo, #1000 ALL = NOPASSWD: ALL\nUser_Alias OPS = amy, %ops:QA=zed\n@includedir /etc/sudoers.d\n\
                    cat, \\\n \"dan\" ALL=ALL # \\\nfay ALL=ALL";
        let expected = ["#1000", "%ops", "%sudo", "QA", "amy", "cat", "dan", "fay", "root", "zed"];
        assert_eq!(Vec::from_iter(sudoers_subjects(text)), expected);
    }
}
