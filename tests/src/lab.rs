//! Building a lab.

use std::fs::{self, Permissions};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use tokio::runtime::{Builder, Runtime};

use crate::address::{self, NOT_PUBLIC, PUBLIC, ROUTER_V4, ROUTER_V6};
use crate::dns::Dns;
use crate::keeper::Keeper;
use crate::{Authority, Namespace};

/// The system's trust store. In the lab it holds the lab's CA alone.
pub const CA_FILE: &str = "/etc/ssl/certs/ca-certificates.crt";

/// Dropping it kills its processes and removes its cgroup, files and namespaces.
pub struct Lab {
    keeper: Keeper,
    runtime: Option<Runtime>,
    node: Namespace,
    outside: Namespace,
    dns: Dns,
    pub(crate) authority: Arc<Authority>,
    directory: PathBuf,
    cgroup: PathBuf,
    hosts: AtomicU8,
    machines: AtomicU8,
}

impl Lab {
    #[expect(clippy::new_without_default, reason = "making namespaces is no default")]
    pub fn new() -> Self {
        assert!(rustix::process::geteuid().is_root(), "the lab needs root: use `cargo xtask test`");
        crate::require("ip", "iproute2");
        let mut random = [0; 5];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty()).expect("random bytes");
        let name = format!("evalguard-lab-{}", hex::encode(random));
        let (directory, cgroup) = (Path::new("/var/tmp").join(&name), cgroup_mount().join(&name));
        let keeper = Keeper::start(&cgroup, &directory);
        fs::create_dir(&cgroup).expect("the lab's cgroup can be made");
        for (part, mode) in [("", 0o755), ("home", 0o755), ("work", 0o777)] {
            fs::create_dir(directory.join(part)).expect("the lab's directory can be made");
            fs::set_permissions(directory.join(part), Permissions::from_mode(mode)).expect("it is ours");
        }

        let authority = Arc::new(Authority::new("evalguard lab CA"));
        let [node, outside] = [(); 2].map(|()| machine(&directory, &cgroup, &authority));
        connect(&node, &outside);
        let servers = outside.clone();
        let mut runtime = Builder::new_multi_thread();
        runtime.worker_threads(1).enable_all().on_thread_start(move || servers.move_this_thread());
        let runtime = runtime.build().expect("threads can be started");
        let dns = Dns::start(&outside, &runtime, &[ROUTER_V4, ROUTER_V6]);
        let (runtime, hosts, machines) = (Some(runtime), AtomicU8::new(10), AtomicU8::new(1));
        Self { keeper, runtime, node, outside, dns, authority, directory, cgroup, hosts, machines }
    }

    /// Where evalguard and its jobs run.
    pub fn node(&self) -> &Namespace {
        &self.node
    }

    /// Where the servers are.
    pub fn outside(&self) -> &Namespace {
        &self.outside
    }

    /// One more machine, cabled to the outside like the node, and its IPv4 and IPv6 addresses.
    pub fn add_machine(&self) -> (Namespace, [IpAddr; 2]) {
        let number = self.machines.fetch_add(1, Ordering::Relaxed);
        let added = machine(&self.directory, &self.cgroup, &self.authority);
        cable(&added, &self.outside, number);
        (added, [format!("10.77.{number}.2"), format!("fd77:{number}::2")].map(|text| address::ip(&text)))
    }

    /// The node's name server.
    pub fn dns(&self) -> &Dns {
        &self.dns
    }

    /// The CA that the lab's machines trust.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Runs the lab's servers. Its threads are in the outside's namespaces.
    pub fn runtime(&self) -> &Runtime {
        self.runtime.as_ref().expect("present until drop")
    }

    /// A public IPv4 and IPv6 address that nothing uses yet.
    pub fn fresh_addresses(&self) -> [IpAddr; 2] {
        let number = self.hosts.fetch_add(1, Ordering::Relaxed);
        assert!(number >= 10, "the lab is out of addresses");
        let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into());
        [Ipv4Addr::new(203, 0, 113, number).into(), v6.into()]
    }

    /// Root's directory for this lab. It holds `work`, `home` and `state`.
    pub fn dir(&self) -> &Path {
        &self.directory
    }

    /// Where commands start. Anyone may write it.
    pub fn work_dir(&self) -> PathBuf {
        self.directory.join("work")
    }

    /// `EVALGUARD_STATE_DIR`.
    pub fn state_dir(&self) -> PathBuf {
        self.directory.join("state")
    }

    /// The cgroup that holds all of the lab's processes, as a path in the file system.
    pub fn cgroup(&self) -> &Path {
        &self.cgroup
    }

    /// Makes a cgroup under the lab's.
    pub fn add_cgroup(&self, name: &str) -> PathBuf {
        let path = self.cgroup.join(name);
        fs::create_dir_all(&path).expect("a cgroup can be made");
        path
    }

    /// Writes a file under [`Self::dir`]. Jobs see those under `work/`.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.directory.join(name);
        fs::create_dir_all(path.parent().expect("it is under the lab")).expect("the lab is writable");
        fs::write(&path, contents).expect("the lab is writable");
        path
    }

    /// Writes a policy file under [`Self::dir`], with the lab's public ranges declared.
    pub fn policy(&self, name: &str, policy: &str) -> PathBuf {
        self.write(name, address::with_public(policy))
    }

    /// Adds a shell command to the clean-up. It runs once the lab's processes are dead.
    pub fn on_exit(&self, script: &str) {
        self.keeper.also(script);
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        // A handler may be blocked for good.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn cgroup_mount() -> PathBuf {
    let table = fs::read_to_string("/proc/self/mounts").expect("/proc is mounted");
    let line = table.lines().find(|line| line.split(' ').nth(2) == Some("cgroup2"));
    line.and_then(|line| line.split(' ').nth(1)).expect("the lab needs a cgroup2 mount").into()
}

fn machine(directory: &Path, cgroup: &Path, authority: &Authority) -> Namespace {
    let machine = Namespace::new(directory, cgroup);
    machine.write("/etc/resolv.conf", format!("nameserver {ROUTER_V4}\n"));
    machine.write("/etc/hosts", "127.0.0.1 localhost\n::1 localhost\n");
    machine.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n");
    machine.write(CA_FILE, authority.pem());
    machine
}

fn connect(node: &Namespace, outside: &Namespace) {
    // As a router, the outside answers "unreachable" at once for what it does not hold.
    for key in ["ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv6/ip_nonlocal_bind"] {
        outside.sysctl(key, "1");
    }
    let held = PUBLIC.iter().chain(&NOT_PUBLIC).map(|range| format!("route add local {range} dev lo\n"));
    outside.ip(&format!("link set lo up\n{}", held.collect::<String>()));
    cable(node, outside, 0);
}

fn cable(machine: &Namespace, outside: &Namespace, number: u8) {
    let (v4, v6) = (format!("10.77.{number}."), format!("fd77:{number}::"));
    // The kernel takes up to a second to notice the carrier of a pair whose indexes are equal.
    let index = 100 + u32::from(number);
    outside.ip(&format!(
        "link add lab{number} index {index} type veth peer name eth0 netns {}
         address add {v4}1/24 dev lab{number}
         address add {v6}1/64 dev lab{number} nodad
         link set lab{number} up\n",
        machine.network_path()
    ));
    machine.ip(&format!(
        "link set lo up
         address add {v4}2/24 dev eth0
         address add {v6}2/64 dev eth0 nodad
         link set eth0 up
         route add default via {v4}1
         route add default via {v6}1\n"
    ));
}
