//! What the kernel, a container runtime and a job's own files say.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use evalguard::agent::attach::setuid::{doas_subjects, spellings, sudoers_subjects};
use evalguard::agent::attach::tasks::field;
use evalguard::docker::invocation::Invocation;
use evalguard::kubernetes::nri::wire::{Channel, Decoder, Envelope};
use evalguard::sys::account::Account;
use evalguard::sys::{diag, mounts, unix};

use crate::{Seeds, piece_sizes, seeds};

pub fn frames() -> Seeds {
    let frame = |channel| Envelope { channel, stream: 3, body: "body".into() }.encode();
    vec![[frame(Channel::Plugin), frame(Channel::Runtime), frame(Channel::Plugin)].concat()]
}

/// Each channel's messages are the same however reads split them, and any body comes back whole.
pub fn nri_frames(input: &[u8]) -> Option<()> {
    let decode = |bytes: &[u8], size| {
        let (mut decoder, mut found) = (Decoder::default(), Vec::new());
        for chunk in bytes.chunks(size) {
            decoder.input.extend_from_slice(chunk);
            while let Some(envelope) = decoder.take().ok()? {
                found.push(envelope);
            }
        }
        found.sort_by_key(|envelope: &Envelope| envelope.channel as u8);
        Some(found)
    };
    let sent = Envelope { channel: Channel::Plugin, stream: 1, body: input.to_vec().into() };
    assert_eq!(decode(&sent.encode(), 7), Some(vec![sent]));
    let whole = decode(input, usize::MAX);
    piece_sizes(input).into_iter().for_each(|size| assert_eq!(decode(input, size), whole));
    whole.map(drop)
}

pub fn arguments() -> Seeds {
    seeds(&[
        "--root /r --log-format json --systemd-cgroup create --bundle=/b id",
        "--evalguard-runtime=crun --evalguard-runtime-arg=--debug --log=/l exec --process p id",
        "features",
    ])
}

/// The runtime gets every argument that is not the shim's, in order, and the verb is no option.
pub fn runc_arguments(input: &[u8]) -> Option<()> {
    let given: Vec<_> =
        input.split(|&byte| byte == b' ').map(|word| OsStr::from_bytes(word).to_owned()).collect();
    let call = Invocation::parse(given.clone())?;
    assert!(given.ends_with(&call.command) && call.verb().is_none_or(|verb| !verb.starts_with('-')));
    if let Some(bundle) = call.path("--bundle") {
        assert!(given.iter().any(|word| word.as_bytes().ends_with(bundle.as_os_str().as_bytes())));
    }
    (!crate::holds(input, "--evalguard-")).then(|| assert_eq!([call.globals, call.command].concat(), given))
}

pub fn mount_points() -> Seeds {
    seeds(&["a b\t\\040\n - c", "9 1 0:7 /a\\040b /c rw - cgroup2 none rw"])
}

/// Any path comes back as it was from the kernel's tables of mounts and of sockets.
pub fn mountinfo(path: &[u8]) -> Option<()> {
    mounts::parse(path);
    let escape = |&byte: &u8| {
        if b" \t\n\\".contains(&byte) { format!("\\{byte:03o}").into_bytes() } else { vec![byte] }
    };
    let escaped: Vec<u8> = path.iter().flat_map(escape).collect();
    let line = [b"9 1 0:7 /", &escaped[..], b" /", &escaped, b" ro shared:1 - tmpfs none rw\n"].concat();
    let [mount] = &mounts::parse(&line)[..] else { panic!("one line is one mount") };
    let path = [b"/", path].concat();
    assert!([&mount.root, &mount.point].iter().all(|read| read.as_os_str().as_bytes() == path));
    assert_eq!((&*mount.kind, mount.writable), ("tmpfs", false));
    let sockets = [b"0: 2 0 10000 1 01 7 ", &path[..]].concat();
    let first = path.split(|&byte| byte == b'\n').next();
    assert_eq!(unix::bound_paths(&sockets).next().map(|read| read.as_os_str().as_bytes()), first);
    Some(())
}

fn attribute(kind: u16, contents: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + contents.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), contents].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// A socket's storage and cgroup, as sock_diag gives them.
fn attributes(stored: u32, cgroup: u64) -> Vec<u8> {
    let storage = attribute(0x8014, &attribute(0x8001, &attribute(3, &stored.to_ne_bytes())));
    [storage, attribute(21, &cgroup.to_ne_bytes())].concat()
}

pub fn messages() -> Seeds {
    vec![attributes(1, 2)]
}

/// What another attribute holds is never taken for a socket's storage or cgroup.
pub fn netlink(input: &[u8]) -> Option<()> {
    let parse = |list: &[u8]| diag::parse::<u32>(&[&[0; 72], list].concat()).map(|it| (it.stored, it.cgroup));
    let other = attribute(8, input.get(..60_000).unwrap_or(input));
    assert_eq!(parse(&[other, attributes(7, 9)].concat()), Some((Some(7), 9)));
    let (_, cgroup) = parse(input)?;
    assert!(input.windows(8).any(|bytes| bytes == cgroup.to_ne_bytes()));
    Some(())
}

pub fn rules() -> Seeds {
    seeds(&[
        "# a ALL=ALL\nDefaults b = c\n%sudo, #1000 ALL = NOPASSWD: ALL\nUser_Alias OPS = d, \\\n %e",
        "permit nopass :wheel as root\ndeny a",
    ])
}

/// Nothing in a sudoers file hides a later rule's user.
pub fn sudoers(input: &[u8]) -> Option<()> {
    let text = format!("{}\nlast ALL=(ALL) ALL\n", str::from_utf8(input).ok()?);
    assert!(sudoers_subjects(&text).contains("last"));
    Some(())
}

/// The same of a doas.conf.
pub fn doas(input: &[u8]) -> Option<()> {
    let text = format!("{}\n permit persist last as root\n", str::from_utf8(input).ok()?);
    assert!(doas_subjects(&text).any(|subject| subject == "last"));
    Some(())
}

pub fn entries() -> Seeds {
    seeds(&["amy:x:1000:100:Amy,,,:/home/amy:/bin/sh", "ops:x:9:amy,last\n+::7\n"])
}

/// Nothing in passwd or group hides a later line, and an account has the ids of its own fields.
pub fn accounts(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let (passwd, group) =
        (format!("{text}\nlast:x:7:8::/:\n"), format!("{text}\nown:x:8:\nmore:x:9:a,last\n"));
    let names = spellings(&passwd, &group, &[7].into(), &[8].into(), '%');
    assert!(["last", "#7", "%own", "%#8", "%more"].iter().all(|&name| names.contains(name)), "{names:?}");

    let account = Account::parse(text, |name| Some(format!("{name} 4 5")))?;
    let id = |index| text.split(':').nth(index).and_then(|id| id.parse().ok());
    assert_eq!((id(2), id(3)), (Some(account.uid), Some(account.gid)));
    assert!(account.groups.iter().all(|gid| [account.gid, 4, 5].contains(gid)));
    Some(())
}

pub fn process_names() -> Seeds {
    seeds(&["a\nUid:\t0\rCapPrm:\t0"])
}

/// A process cannot forge a field of its status through its name.
pub fn process_status(name: &[u8]) -> Option<()> {
    let name = String::from_utf8_lossy(name).replace('\\', "\\\\").replace('\n', "\\n");
    let status = format!("Name:\t{name}\nUid:\t7\t7\nCapPrm:\tff\n");
    assert_eq!(
        ["Uid", "CapPrm", "Gid"].map(|name| field(&status, name).ok()),
        [Some("7\t7"), Some("ff"), None]
    );
    Some(())
}

/// A pattern, a newline and a label.
pub fn patterns() -> Seeds {
    seeds(&["Eval-*-a*a\n eval-7-aba", "a*a\na", "*\n"])
}

/// A Docker rule's pattern matches as the textbook table says.
pub fn label_pattern(input: &[u8]) -> Option<()> {
    let (pattern, label) = str::from_utf8(input).ok()?.split_once('\n')?;
    let text = label.trim().to_lowercase().into_bytes();
    // Whether the pattern so far matches each start of the text.
    let mut fits: Vec<_> = (0..=text.len()).map(|length| length == 0).collect();
    for wanted in pattern.trim().to_lowercase().bytes() {
        let before = fits.clone();
        for end in 0..=text.len() {
            fits[end] = match wanted {
                b'*' => before[end] || (end > 0 && fits[end - 1]),
                _ => end > 0 && before[end - 1] && text[end - 1] == wanted,
            };
        }
    }
    assert_eq!(evalguard::docker::rules::matches(pattern, label), fits[text.len()]);
    Some(())
}
