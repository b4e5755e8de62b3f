//! The job's system-call filter. Calls that it does not name are allowed from the kernel's cache,
//! without running it.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

use super::broker;

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;
/// The x32 ABI numbers its calls from here.
const X32: u32 = 0x4000_0000;
const SYS_FCHMODAT2: libc::c_long = 452;

/// Calls that reach past the job's namespaces without any capability, at least for uid 0.
const FORBIDDEN: &[libc::c_long] = &[
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_syslog,
    libc::SYS_open_by_handle_at,
    // A user's keyring is shared by all of that user's processes, and request_key starts a helper.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
];

/// Calls whose arguments a filter cannot see. Programs take them as missing, and use older ones.
const MISSING: &[libc::c_long] =
    &[libc::SYS_clone3, libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

pub struct Rules {
    pub user_namespaces: bool,
    /// Unix sockets go through the broker.
    pub brokered: bool,
    /// The job's uid is 0, so a set-user-ID file that it left behind would be a root shell.
    pub root: bool,
}

type Code = Vec<sock_filter>;

pub fn program(rules: &Rules) -> Code {
    let mut calls: Vec<(libc::c_long, Code)> = vec![(libc::SYS_socket, socket(rules.brokered))];
    calls.extend(FORBIDDEN.iter().map(|&call| (call, fail(libc::EPERM))));
    calls.extend(MISSING.iter().map(|&call| (call, fail(libc::ENOSYS))));
    let typing = [libc::TIOCSTI as i32, libc::TIOCLINUX as i32];
    calls.push((libc::SYS_ioctl, [argument(1), when_any(&typing, fail(libc::EPERM)), allow()].concat()));
    if !rules.user_namespaces {
        let refusal =
            [argument(0), when(BPF_JSET, libc::CLONE_NEWUSER as u32, fail(libc::EPERM)), allow()].concat();
        calls.extend([(libc::SYS_clone, refusal.clone()), (libc::SYS_unshare, refusal)]);
        calls.push((libc::SYS_setns, fail(libc::EPERM)));
    }
    if rules.brokered {
        calls.extend([(libc::SYS_bind, notify()), (libc::SYS_connect, connect())]);
        let connected = when_any(&[libc::SOCK_STREAM, libc::SOCK_SEQPACKET], allow());
        calls.push((libc::SYS_socketpair, [socket_type(), connected, notify()].concat()));
    }
    if rules.root {
        calls.extend(set_user_id());
    }

    let mut code = [
        load(4),
        unless(BPF_JEQ, ARCHITECTURE, fail(libc::ENOSYS)),
        load(0),
        when(BPF_JGE, X32, fail(libc::ENOSYS)),
    ]
    .concat();
    code.extend(calls.into_iter().flat_map(|(call, verdict)| when(BPF_JEQ, call as u32, verdict)));
    [code, allow()].concat()
}

/// TCP and UDP pass, for the cgroup's hooks to judge. The listener refuses and logs the rest.
fn socket(brokered: bool) -> Code {
    let protocols = |allowed: &[i32]| [argument(2), when_any(allowed, allow()), notify()].concat();
    let internet = [
        socket_type(),
        when_any(&[libc::SOCK_STREAM], protocols(&[0, libc::IPPROTO_TCP, libc::IPPROTO_MPTCP])),
        when_any(&[libc::SOCK_DGRAM], protocols(&[0, libc::IPPROTO_UDP])),
        notify(),
    ];
    // These families of netlink carry messages to the kernel alone.
    let queries = [libc::NETLINK_ROUTE, libc::NETLINK_SOCK_DIAG, libc::NETLINK_KOBJECT_UEVENT];
    [
        argument(0),
        when_any(&[libc::AF_INET, libc::AF_INET6], internet.concat()),
        when_any(&[libc::AF_UNIX], if brokered { notify() } else { allow() }),
        when_any(
            &[libc::AF_NETLINK],
            [argument(2), when_any(&queries, allow()), fail(libc::EPROTONOSUPPORT)].concat(),
        ),
        // Libraries probe for the kernel's ciphers, which is no attempt on the network.
        when_any(&[libc::AF_ALG], fail(libc::EAFNOSUPPORT)),
        notify(),
    ]
    .concat()
}

/// An address as long as an IP one passes untouched, unless the descriptor is where the broker puts its own.
fn connect() -> Code {
    let lengths = [size_of::<libc::sockaddr_in>() as i32, size_of::<libc::sockaddr_in6>() as i32];
    let brokers =
        unless(BPF_JGE, broker::PLACES.end as u32, when(BPF_JGE, broker::PLACES.start as u32, notify()));
    [argument(0), brokers, argument(2), when_any(&lengths, allow()), notify()].concat()
}

fn set_user_id() -> Vec<(libc::c_long, Code)> {
    let mode = |index| [argument(index), when(BPF_JSET, libc::S_ISUID, fail(libc::EPERM)), allow()].concat();
    let creating = (libc::O_CREAT | (libc::O_TMPFILE & !libc::O_DIRECTORY)) as u32;
    let open = |flags| [argument(flags), when(BPF_JSET, creating, mode(flags + 1)), allow()].concat();
    vec![
        (libc::SYS_fchmod, mode(1)),
        (libc::SYS_fchmodat, mode(2)),
        (SYS_FCHMODAT2, mode(2)),
        (libc::SYS_mknodat, mode(2)),
        (libc::SYS_openat, open(2)),
        (libc::SYS_openat2, fail(libc::ENOSYS)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chmod, mode(1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_creat, mode(1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mknod, mode(1)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, open(1)),
    ]
}

fn instruction(code: u32, k: u32) -> Code {
    vec![sock_filter { code: code as u16, jt: 0, jf: 0, k }]
}

/// Loads a word of `seccomp_data`.
fn load(offset: u32) -> Code {
    instruction(BPF_LD | BPF_W | BPF_ABS, offset)
}

/// Loads an argument's low half, which is all that the kernel reads of those judged here.
fn argument(index: u32) -> Code {
    load(16 + 8 * index)
}

fn socket_type() -> Code {
    [argument(1), instruction(BPF_ALU | BPF_AND, 0xf)].concat()
}

fn when(test: u32, k: u32, body: Code) -> Code {
    let jf = body.len().try_into().expect("a rule is short");
    [vec![sock_filter { code: (BPF_JMP | test) as u16, jt: 0, jf, k }], body].concat()
}

fn unless(test: u32, k: u32, body: Code) -> Code {
    let mut code = when(test, k, body);
    (code[0].jt, code[0].jf) = (code[0].jf, 0);
    code
}

fn when_any(values: &[i32], body: Code) -> Code {
    values.iter().flat_map(|&value| when(BPF_JEQ, value as u32, body.clone())).collect()
}

fn allow() -> Code {
    instruction(BPF_RET, libc::SECCOMP_RET_ALLOW)
}

fn notify() -> Code {
    instruction(BPF_RET, libc::SECCOMP_RET_USER_NOTIF)
}

fn fail(errno: i32) -> Code {
    instruction(BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32)
}
