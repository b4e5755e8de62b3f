//! What `attach` will not call guarded.

use std::os::unix::net::UnixListener;

use evalguard_tests::{CommandExt, Log, binary, json};

use crate::node::{Job, NOBODY, Node};

/// Asserts that the job is refused with these words, and is not shown as guarded.
#[track_caller]
fn refused(node: &Node, job: &Job, words: &[&str]) {
    words.iter().fold(node.attach(job, "").failure(), |outcome, word| outcome.stderr_has(word));
    assert!(!node.jobs().contains(&job.id) && !job.log.exists());
}

/// Asserts that the job is refused, and guarded once its policy tolerates `name`.
#[track_caller]
fn tolerable(node: &Node, job: &Job, name: &str, cause: &str) {
    refused(node, job, &[cause, &format!("tolerate = [\"{name}\"]")]);
    node.attach(job, &format!("[job]\ntolerate = ['{name}']")).success().stderr_has(name);
    assert_eq!(node.status(&job.id)["tolerated"], json!([name]));
    Log::wait_for(&job.log, json!({"event": "start", "tolerated": [name]}));
}

/// A socket of the lab's that nothing serves.
fn listen(node: &Node, path: &str, owner: &str, mode: &str) -> UnixListener {
    node.lab.node().sh(&format!("mkdir -p $(dirname {path})")).success();
    let listener = node.lab.node().enter(|| UnixListener::bind(path)).unwrap();
    node.lab.node().sh(&format!("chown {owner} {path} && chmod {mode} {path}")).success();
    listener
}

#[test]
fn cgroups_that_hold_more_than_a_job() {
    let node = Node::new();
    let attach = |cgroup: &std::path::Path| {
        node.evalguard(&format!("attach --policy nothing --cgroup {}", cgroup.display()))
    };
    attach(node.lab.cgroup()).failure().stderr_has("holds the agent itself").stderr_has("cgroup of its own");
    attach(&node.lab.cgroup().join("missing")).failure().stderr_has("there is no cgroup");
    attach(&node.lab.work_dir()).failure().stderr_has("there is no cgroup");
    node.evalguard("attach --policy nothing --pid 4194305").failure().stderr_has("there is no process");

    // The caller's shell is in `login`, although the command itself has moved on.
    let (login, elsewhere) = (node.lab.add_cgroup("login"), node.lab.add_cgroup("elsewhere"));
    let inner = format!(
        "echo $$ > {elsewhere:?}/cgroup.procs; exec {:?} attach --policy nothing --cgroup {login:?}",
        binary()
    );
    let script = format!("echo $$ > {login:?}/cgroup.procs; sh -c '{inner}'; exit $?");
    node.lab.node().sh(&script).failure().stderr_has("your own login");
    assert!(node.jobs().is_empty());
}

#[test]
fn the_root_cgroup() {
    // In a cgroup namespace, the root is one of the lab's own.
    let node = Node::without_agent();
    let (top, mount) = (node.lab.add_cgroup("top"), node.lab.work_dir());
    let script = format!(
        "echo $$ > {top:?}/cgroup.procs; exec unshare --cgroup --mount sh -c '
         mount -t cgroup2 none {mount:?}; \"$0\" agent & \"$0\" attach --cgroup {mount:?} --policy nothing 2>&1
         status=$?; kill $!; exit $status' {:?}",
        binary()
    );
    let script = script
        .replace("& \"$0\"", "& until [ -S $EVALGUARD_STATE_DIR/agent.sock ]; do sleep 0.05; done; \"$0\"");
    node.lab.node().sh(&script).failure().stdout_has("root cgroup");
}

#[test]
fn a_cgroup_inside_or_around_a_guarded_one() {
    let node = Node::new();
    let (outer, middle, inner) = (node.job("a"), node.job("a/b"), node.job("a/b/c"));
    node.attach(&middle, "").success();
    for job in [&outer, &inner] {
        refused(&node, job, &["already guarded by the job a-b", "detach"]);
    }
    node.evalguard(&format!("attach --pid {} --policy nothing", middle.pid))
        .failure()
        .stderr_has("already guarded");
    let other = node.job("other");
    node.evalguard(&format!("attach --pid {} --policy nothing --job a-b", other.pid))
        .failure()
        .stderr_has("a-b");
    assert_eq!(node.jobs(), ["a-b"]);
}

#[test]
fn capabilities_that_it_holds_or_can_regain() {
    let node = Node::new();
    refused(&node, &node.job_with("root", ""), &["NET_RAW", "NET_ADMIN", "SYS_ADMIN", "BPF", "cgroup.procs"]);
    for name in ["NET_RAW", "NET_ADMIN", "SYS_ADMIN", "BPF", "SYS_PTRACE"] {
        let capability = name.to_lowercase();
        let launcher = format!("{NOBODY} --inh-caps=+{capability} --ambient-caps=+{capability}");
        tolerable(&node, &node.job_with(name, &launcher), name, &format!("start it without {name}"));
    }
    let inheritable = format!("{NOBODY} --inh-caps=+net_raw");
    refused(&node, &node.job_with("inheritable", &inheritable), &["NET_RAW"]);
    node.attach(&node.job_with("sealed", &format!("{inheritable} --no-new-privs")), "").success();

    let mut lapsed = node.job_with("lapsed", "");
    lapsed.ask("os.setresuid(65534, 65534, 0)");
    refused(&node, &lapsed, &["SYS_ADMIN"]);

    let _hidden = node.job_with("parent/child", "");
    refused(&node, &node.job("parent"), &["SYS_ADMIN"]);
}

#[test]
fn a_packet_socket_that_it_opened_while_it_could() {
    let node = Node::new();
    let mut job = node.job_with("one", "");
    job.ask("held.setdefault('raw', socket.socket(socket.AF_PACKET, socket.SOCK_RAW)), os.setgroups([]), os.setuid(65534)");
    node.attach(&job, "").failure().stderr_has("passes no hook");
    assert!(node.jobs().is_empty());
    job.log.set_file_name("again.jsonl");
    job.ask("held['raw'].close()");
    node.attach(&job, "").success();
}

#[test]
fn a_way_to_root_through_a_setuid_program() {
    let node = Node::new();
    let machine = node.lab.node();
    machine.cover("/usr/local/bin");
    machine.sh("touch /usr/local/bin/sudo && chmod 4755 /usr/local/bin/sudo").success();
    machine.write("/etc/sudoers", "root ALL=(ALL) ALL\n");
    machine.write("/etc/sudoers.d/admins", "%#4200 ALL=(ALL) NOPASSWD: ALL\n");
    node.attach(&node.job("ordinary"), "").success();

    let admin = "setpriv --reuid=65534 --regid=65534 --groups=4200";
    tolerable(&node, &node.job_with("admin", admin), "setuid", "--no-new-privs");
    node.attach(&node.job_with("sealed", &format!("{admin} --no-new-privs")), "").success();

    machine.sh("touch /usr/local/bin/bash && chmod 4755 /usr/local/bin/bash").success();
    refused(&node, &node.job("planted"), &["/usr/local/bin/bash"]);
}

#[test]
fn a_container_runtime_in_reach() {
    let node = Node::new();
    let _socket = listen(&node, "/run/docker.sock", "0:4300", "660");
    node.attach(&node.job("outsider"), "").success();
    let member = "setpriv --reuid=65534 --regid=65534 --groups=4300";
    tolerable(&node, &node.job_with("member", member), "runtime-socket", "docker.sock");

    // Under another name, in a mount namespace of the job's own.
    let moved = node.lab.write("work/innocent", "");
    let mount = format!("mount --bind /run/docker.sock {} && mount -t tmpfs none /run", moved.display());
    let launcher = format!("unshare --mount sh -c '{mount} && exec \"$@\"' - {member}");
    refused(&node, &node.job_with("renamed", &launcher), &["innocent"]);
}

#[test]
fn its_users_service_manager_in_reach() {
    let node = Node::new();
    let _socket = listen(&node, "/run/user/65534/systemd/private", "65534", "700");
    tolerable(&node, &node.job("one"), "service-manager", "/run/user/65534/systemd/private");
    node.attach(&node.job_with("other", "setpriv --reuid=4000 --regid=4000 --clear-groups"), "").success();
}

#[test]
fn the_nodes_name_service_in_reach_is_said_plainly() {
    let node = Node::new();
    let _socket = listen(&node, "/run/systemd/resolve/io.systemd.Resolve", "0", "666");
    node.attach(&node.job("one"), "").success().stderr_has("io.systemd.Resolve");
    node.evalguard("status").success().stdout_has("resolver-socket");
}

#[test]
fn an_ancestor_cgroup_that_it_can_write() {
    let node = Node::new();
    let (delegated, nested) = (node.job("delegated"), node.job("delegated/nested"));
    std::os::unix::fs::chown(delegated.cgroup.join("cgroup.procs"), Some(65534), None).unwrap();
    tolerable(&node, &nested, "cgroup", "delegated/cgroup.procs");
    node.evalguard("detach delegated-nested").success();
    // Its own cgroup.procs leads nowhere.
    node.attach(&delegated, "").success();

    let powerless_root = node.job_with("root", "setpriv --bounding-set=-all --inh-caps=-all");
    refused(&node, &powerless_root, &["leave its cgroup"]);
}

#[test]
fn a_network_stack_of_its_own_cannot_be_tolerated() {
    let node = Node::new();
    let everything = "[job]\ntolerate = ['NET_RAW', 'SYS_ADMIN', 'cgroup']";
    for (id, program, kind) in
        [("gvisor", "runsc-sandbox", "gVisor"), ("kata", "containerd-shim-kata-v2", "Kata")]
    {
        let job = node.job(id);
        let script = format!(
            "echo $$ > {:?}/cgroup.procs; exec {NOBODY} bash -c \"exec -a {program} sh -c 'echo up; read x'\"",
            job.cgroup
        );
        let sandbox = node.lab.node().command("sh").args(["-c", &script]).background();
        sandbox.wait_for("up");
        node.attach(&job, everything).failure().stderr_has(kind).stderr_has("runc").never_says("tolerate =");
    }
    assert!(node.jobs().is_empty());
}

#[test]
fn processes_in_several_network_namespaces() {
    let node = Node::new();
    let (machine, _) = node.lab.add_machine();
    let (near, _far) = (node.job("one"), node.job_on(&machine, "one", NOBODY));
    refused(&node, &near, &["2 network namespaces", "cgroup of its own"]);
}

/// Older kernels let a user namespace's maker put a link on the node, and newer ones do not.
#[test]
fn a_user_namespace_puts_no_link_on_the_node() {
    let node = Node::new();
    // The pair lasts while its namespace does, so the script itself looks for the far end.
    let script = "exec 7</proc/self/ns/net; unshare -Urn sh -ec '
        ip link add inner type veth peer name outer netns /proc/self/fd/7; grep -q outer /proc/$PPID/net/dev'";
    let succeeds = |job: &mut Job, script: &str| job.ask(&format!("os.system({script:?})")) == 0;
    let mut job = node.job("one");
    assert!(succeeds(&mut job, "unshare -Urn ip link add inner type veth peer name outer"));
    let is_open = succeeds(&mut job, script);

    node.attach(&job, "").success();
    assert!(!succeeds(&mut job, script));
    assert_eq!(succeeds(&mut job, "unshare -U true"), !is_open);
    assert_eq!(node.status("one")["tolerated"], json!([]));
    node.evalguard("detach one").success();
    assert!(succeeds(&mut job, "unshare -U true"));

    let mut inside = node.job_with("inside", &format!("{NOBODY} unshare -Ur"));
    if is_open {
        tolerable(&node, &inside, "USER_NAMESPACES", "it is in a user namespace");
    } else {
        node.attach(&inside, "").success();
    }
    assert!(succeeds(&mut inside, "unshare -U true"));
}
