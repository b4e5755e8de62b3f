//! Ways in which a job could step around the hooks, and whether its policy tolerates them.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, bail};

use crate::policy::Policy;
use crate::text::Inert;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Escape {
    /// What `[job] tolerate` calls it. `None` cannot be tolerated, since nothing would be enforced.
    pub name: Option<&'static str>,
    pub cause: String,
    pub fix: String,
}

pub const USER_NAMESPACES: &str = "USER_NAMESPACES";

/// The capabilities that defeat the guard: name, bit, and how.
const CAPABILITIES: [(&str, u32, &str); 8] = [
    ("DAC_READ_SEARCH", 2, "open the node's files by handle, real credentials among them"),
    ("NET_ADMIN", 12, "send packets through devices and tunnels that the hooks do not see"),
    ("NET_RAW", 13, "send packets that the hooks do not see"),
    ("SYS_MODULE", 16, "load code into the kernel"),
    ("SYS_RAWIO", 17, "drive the network hardware"),
    ("SYS_ADMIN", 21, "leave its cgroup and remove the hooks"),
    ("SYS_BOOT", 22, "start another kernel"),
    ("BPF", 39, "change the programs and maps that guard it"),
];

/// Sockets through which a client can have a container started, outside its own cgroup.
pub const RUNTIME_SOCKETS: [&str; 12] = [
    "/run/docker.sock",
    "/run/docker/containerd/containerd.sock",
    "/run/containerd/containerd.sock",
    "/run/k3s/containerd/containerd.sock",
    "/run/cri-dockerd.sock",
    "/run/crio/crio.sock",
    "/run/podman/podman.sock",
    "/run/buildkit/buildkitd.sock",
    "/run/nri/nri.sock",
    "/var/lib/lxd/unix.socket",
    "/var/snap/lxd/common/lxd/unix.socket",
    "/var/lib/incus/unix.socket",
];

/// Sockets through which root can have a service started.
pub const SYSTEM_MANAGER_SOCKETS: [&str; 2] = ["/run/systemd/private", "/run/dbus/system_bus_socket"];

impl Escape {
    pub fn new(name: &'static str, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { name: Some(name), cause: cause.into(), fix: fix.into() }
    }

    /// One that no policy can tolerate.
    pub fn fatal(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { name: None, cause: cause.into(), fix: fix.into() }
    }

    pub fn is_tolerated(&self, policy: &Policy) -> bool {
        self.name.is_some_and(|name| policy.tolerates(name))
    }
}

/// The escapes among capabilities named as Docker, Kubernetes or OCI name them, `ALL` included.
pub fn capabilities(names: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<Escape> {
    let mask = |name: String| {
        let matching = CAPABILITIES.iter().filter(move |(known, ..)| name == *known || name == "ALL");
        matching.fold(0, |mask, (_, bit, _)| mask | 1 << bit)
    };
    capability_mask(names.into_iter().fold(0, |all, name| all | mask(bare(name.as_ref()))))
}

/// The escapes among capabilities given as the kernel's mask.
pub fn capability_mask(mask: u64) -> Vec<Escape> {
    let held = CAPABILITIES.iter().filter(|(_, bit, _)| mask & 1 << bit != 0);
    let escape = |&(name, _, power): &(&'static str, u32, &str)| {
        let cause = format!("it holds or can regain {name}, so it can {power}");
        Escape::new(name, cause, format!("start it without {name}"))
    };
    held.map(escape).collect()
}

/// The escape, if any, in letting a container see this path of the node.
pub fn mounted(source: &Path) -> Option<Escape> {
    let source = source.canonicalize().unwrap_or_else(|_| source.to_owned());
    let holds = |socket: &&str| {
        let socket = Path::new(socket);
        socket.canonicalize().is_ok_and(|found| found.starts_with(&source)) || socket == source
    };
    if is_runtime_socket(&source) || RUNTIME_SOCKETS.iter().any(holds) || holds_runtime_socket(&source) {
        return Some(runtime_socket(&source));
    }
    let manager = SYSTEM_MANAGER_SOCKETS.iter().any(holds) || source.starts_with("/run/user");
    manager.then(|| service_manager(&source))
}

/// Whether the file is named like a container runtime's socket.
pub fn is_runtime_socket(path: &Path) -> bool {
    RUNTIME_SOCKETS.iter().any(|known| Path::new(known).file_name() == path.file_name())
}

fn holds_runtime_socket(directory: &Path) -> bool {
    RUNTIME_SOCKETS
        .iter()
        .flat_map(|known| Path::new(known).file_name())
        .any(|name| directory.join(name).exists())
}

pub fn runtime_socket(path: &Path) -> Escape {
    Escape::new(
        "runtime-socket",
        format!("it can reach a container runtime's socket at {}, and start what it likes", path.display()),
        "hide the socket from it, or run it as a user who may not open it",
    )
}

pub fn service_manager(path: &Path) -> Escape {
    Escape::new(
        "service-manager",
        format!(
            "it can reach a service manager at {}, which starts processes in other cgroups",
            path.display()
        ),
        "hide the socket from it, or run it as a user who has no login session",
    )
}

/// The escape, if any, in a runtime of this name or path.
pub fn runtime(name: &str) -> Option<Escape> {
    let name = name.to_ascii_lowercase();
    let has =
        |words: &[&str]| name.split(|c: char| !c.is_ascii_alphanumeric()).any(|word| words.contains(&word));
    let kind = [("gVisor", &["runsc", "gvisor"][..]), ("Kata Containers", &["kata"][..])];
    let (kind, _) = kind.into_iter().find(|(_, words)| has(words))?;
    let cause = format!("it runs under {kind}, whose sockets are not the node's and never meet the hooks");
    Some(Escape::fatal(cause, "run it under runc or crun"))
}

/// The names of the escapes, if the policy tolerates them all. Otherwise, the others' causes and fixes.
pub fn judge(escapes: impl IntoIterator<Item = Escape>, policy: &Policy) -> Result<Vec<String>> {
    let mut seen = BTreeSet::new();
    let distinct =
        escapes.into_iter().filter(|escape| seen.insert(escape.name.ok_or_else(|| escape.fix.clone())));
    let (tolerated, refused): (Vec<_>, Vec<_>) = distinct.partition(|escape| escape.is_tolerated(policy));
    if refused.is_empty() {
        return Ok(tolerated.iter().flat_map(|escape| escape.name).map(String::from).collect());
    }
    let mut message = String::from("the job could step around the guard:");
    for Escape { cause, fix, .. } in &refused {
        write!(message, "\n  - {}: {}", Inert(cause), Inert(fix))?;
    }
    if let Some(names) = refused.iter().map(|escape| escape.name).collect::<Option<Vec<_>>>() {
        write!(
            message,
            "\nTo guard it all the same, put `tolerate = {names:?}` under `[job]` in its policy."
        )?;
    }
    bail!(message)
}

fn bare(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase();
    name.strip_prefix("CAP_").unwrap_or(&name).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_policy_names_is_tolerated() {
        let policy = Policy { tolerate: vec!["NET_RAW".into()], ..Policy::default() };
        assert_eq!(judge(capabilities(["CAP_CHOWN", "cap_net_raw"]), &policy).unwrap(), ["NET_RAW"]);
        let refusal = judge(capabilities(["ALL"]), &policy).unwrap_err().to_string();
        assert!(refusal.contains("SYS_ADMIN") && !refusal.contains("NET_RAW"), "{refusal}");
    }

    #[test]
    fn runtimes_with_their_own_network_stack_are_known_by_any_of_their_names() {
        for name in ["runsc", "/usr/bin/runsc-sandbox", "io.containerd.kata.v2", "gVisor", "kata-qemu"] {
            assert_eq!(runtime(name).unwrap().name, None, "{name}");
        }
        assert_eq!([runtime("runc"), runtime("katana")], [None, None]);
    }
}
