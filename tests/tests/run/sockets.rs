//! Other processes' Unix sockets, inherited sockets, and kinds of socket that no hook sees.

use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::{fs, io};

use evalguard_tests::{CommandExt, Lab, json};

use crate::{ATTEMPT, EMPTY, MAPS};

/// The values of `EVALGUARD_UNIX_BROKER`: the kernel's own choice, and the way of older kernels.
const WAYS: [&str; 2] = ["0", "1"];

fn listen(lab: &Lab, path: &Path) -> UnixListener {
    let listener = lab.node().enter(|| {
        let listener = match path.to_str().unwrap().strip_prefix('@') {
            Some(name) => {
                return UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
            }
            None => UnixListener::bind(path).unwrap(),
        };
        fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
        listener
    });
    listener.set_nonblocking(true).unwrap();
    listener
}

#[test]
fn only_listed_sockets_of_other_processes_are_in_reach() {
    for way in WAYS {
        let lab = Lab::new();
        let late = lab.work_dir().join("late.sock");
        let mut witnesses =
            Vec::from(["/run/runtime.sock", "/etc/bus.sock", "@bus"].map(|path| listen(&lab, path.as_ref())));
        let listed = listen(&lab, "/run/listed.sock".as_ref());
        let datagrams = UnixDatagram::bind(lab.work_dir().join("log.sock")).unwrap();
        datagrams.set_nonblocking(true).unwrap();

        // The lengths of the last two addresses are those of IPv4 and IPv6 ones.
        let script = format!(
            r"{ATTEMPT}
print('ready'); input()
os.symlink('late.sock', 'link'); os.link('late.sock', 'hard')
def connect(path):
    made = socket.socket(socket.AF_UNIX)
    socket.socket(fileno=os.dup(made.fileno())).connect(path)
for path in ['/run/listed.sock', '/run/runtime.sock', '/etc/bus.sock', '\0bus', 'late.sock', 'link', 'hard',
             '././late.sock', './' * 8 + 'late.sock']:
    attempt(repr(path), lambda: connect(path))
    attempt(repr(path), lambda: socket.socket(socket.AF_UNIX).connect(path))
def send(make):
    try: make().sendto(b'x', 'log.sock')
    except OSError: pass
send(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
send(lambda: socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0])
assert socket.if_indextoname(socket.if_nametoindex('eth0')) == 'eth0'"
        );
        let run = lab.run("version = 1\n[network]\nunix = ['/run/listed.sock']").options(["--user", "root"]);
        let mut job = run.command(["python3", "-uc", &script]).env("EVALGUARD_UNIX_BROKER", way).background();
        job.wait_for("ready");
        witnesses.push(listen(&lab, &late));
        job.send("\n");
        let outcome = job.wait().success();
        let reached: Vec<_> = outcome.stdout.lines().filter(|line| line.ends_with(": ok")).collect();
        assert_eq!(reached, ["'/run/listed.sock': ok"; 2], "{outcome:?}");
        assert!(listed.accept().is_ok());
        assert!(witnesses.iter().all(|witness| witness.accept().is_err()));
        assert!(datagrams.recv(&mut [0]).is_err());
    }
}

#[test]
fn the_jobs_own_unix_sockets_work() {
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    lab.write(
        "work/own.py",
        r"
import multiprocessing, os, socket
if __name__ == '__main__':
    for path in ['own.sock', '/tmp/app.sock', '\0own']:
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind(path); server.listen(); client.connect(path); client.send(b'hi')
        assert server.accept()[0].recv(2) == b'hi' and not os.get_inheritable(client.fileno())
    os.unlink('own.sock')
    one, other = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    one.send(b'hi'); assert other.recv(9) == b'hi'
    context = multiprocessing.get_context('forkserver')
    with context.Manager() as manager, context.Pool(2) as pool:
        print(manager.list(pool.map(abs, [-1, -2])))",
    );
    let node = "const net = require('net'); net.createServer(c => c.end('node\\n')).listen('/tmp/n.sock', \
                () => net.connect('/tmp/n.sock').on('end', process.exit).pipe(process.stdout))";
    for way in WAYS {
        let script = r#"python3 own.py && node -e "$0" && curl -sS https://maps.example.net"#;
        let mut command = lab.run(&format!("{MAPS}\ncheck = 'name'")).command(["sh", "-c", script, node]);
        let outcome = command.env("EVALGUARD_UNIX_BROKER", way).outcome();
        assert_eq!(outcome.success().stdout, "[1, 2]\nnode\nhello from maps.example.net\n");
    }
}

#[test]
fn a_socket_on_standard_input_and_output_is_relayed() {
    let lab = Lab::new();
    let (ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).unwrap();
    let mut command = lab.run(EMPTY).command(["sh", "-c", "cat; stat -Lc %F /dev/stdin /dev/stdout"]);
    command.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stdout(OwnedFd::from(theirs));
    let mut child = command.stderr(std::process::Stdio::null()).spawn().unwrap();
    drop(command);
    io::Write::write_all(&mut &ours, b"through\n").unwrap();
    ours.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(ours).unwrap(), "through\nfifo\nfifo\n");
    assert!(child.wait().unwrap().success());
}

#[test]
fn other_kinds_of_socket_are_refused_and_logged() {
    let lab = Lab::new();
    let run = lab.run(EMPTY).options(["--user", "root"]);
    let outcome = run.python(&format!(
        "{ATTEMPT}
from socket import *
for kind in [(AF_VSOCK, SOCK_STREAM), (AF_PACKET, SOCK_RAW), (AF_INET, SOCK_RAW, 255), (AF_INET, SOCK_DGRAM, 1),
             (AF_INET6, SOCK_RAW, 58), (AF_INET, SOCK_STREAM, 132), (AF_INET6, SOCK_DGRAM), (AF_NETLINK, SOCK_RAW)]:
    attempt('socket', lambda: socket(*kind))"
    ));
    assert_eq!(outcome.success().stdout, "socket: EPERM\n".repeat(6) + &"socket: ok\n".repeat(2));
    for (protocol, count) in [("vsock", 1), ("packet", 1), ("raw", 1), ("icmp", 2), ("sctp", 1)] {
        let denial =
            json!({"event": "deny", "reason": "protocol", "protocol": protocol, "command": "python3"});
        run.log().assert_count(denial, count);
    }
    assert_eq!(run.log().end()["denials"], 6);
}

#[test]
fn names_resolve_though_the_hosts_resolver_is_out_of_reach() {
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    let moved = "mkdir /run/resolve /run/nscd; mv /etc/resolv.conf /run/resolve; ln -s ../run/resolve/resolv.conf /etc";
    lab.node().sh(moved).success();
    lab.node().write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files resolve\n");
    let run = lab.run(&format!("{MAPS}\ncheck = 'name'"));
    run.sh("test ! -e /run/nscd && curl -sS https://maps.example.net").success().stdout_has("hello");
}
