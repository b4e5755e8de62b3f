//! A job has no capabilities and can gain none, whatever its uid.

use evalguard_tests::{CommandExt, Lab};

use crate::{ATTEMPT, EMPTY, job_cgroups};

#[test]
fn the_job_is_nobody_or_the_chosen_user_and_has_no_capabilities() {
    let lab = Lab::new();
    lab.node().sh("cp /usr/bin/id setuid-id && chmod u+s setuid-id").success();
    let script = "./setuid-id -u; id -G; grep -E '^(Cap|NoNewPrivs)' /proc/self/status | cut -f2 | sort -u";
    for (options, ids) in
        [(&[][..], "65534\n65534"), (&["--user", "root"], "0\n0"), (&["--user", "4321:99"], "4321\n99")]
    {
        let outcome = lab.run(EMPTY).options(options).sh(script).success();
        assert_eq!(outcome.stdout, format!("{ids}\n0000000000000000\n1\n"));
    }
}

#[test]
fn the_job_sees_only_its_own_processes_and_descriptors() {
    let lab = Lab::new();
    let bystander = lab.node().command("sleep").arg("1000").background();
    let script = format!(
        r#"exec 7<. ; "$0" run --user root -- sh -c 'ls /proc/$$/fd; test -e /proc/{} || echo alone; ls /proc/1/root/'"#,
        bystander.pid()
    );
    let outcome = lab.node().command("sh").args(["-c", &script]).arg(evalguard_tests::binary()).outcome();
    assert_eq!(outcome.stderr_has("Permission denied").stdout, "0\n1\n2\nalone\n");

    let mut command = lab.node().command("sh");
    command.args(["-c", r#""$0" run -- true <."#]).arg(evalguard_tests::binary());
    command.outcome().exits(125).stderr_has("directory");
}

#[test]
fn root_cannot_use_what_it_owns_of_the_kernel() {
    let lab = Lab::new();
    let numbers = [libc::SYS_io_uring_setup, libc::SYS_clone3, libc::SYS_bpf, libc::SYS_keyctl];
    let outcome = lab.run(EMPTY).options(["--user", "root"]).python(&format!(
        "{ATTEMPT}
for name, number in zip(['io_uring', 'clone3', 'bpf', 'keyctl'], {numbers:?}):
    attempt(name, lambda: check(libc.syscall(number, 0, 0, 0)))
attempt('user namespace', lambda: check(libc.unshare(0x10000000)))
attempt('unmount', lambda: check(libc.umount2(b'/tmp', 2)))
attempt('sysctl', lambda: open('/proc/sys/net/ipv4/ip_forward', 'a'))
attempt('cgroup', lambda: open('/sys/fs/cgroup/cgroup.procs', 'a'))
attempt('set-user-ID', lambda: os.open('shell', os.O_CREAT, 0o4755))
attempt('chmod', lambda: (open('plain', 'w'), os.chmod('plain', 0o4755)))
attempt('shadow', lambda: open('/etc/shadow'))
attempt('own name', lambda: open('/proc/self/comm', 'w'))
print([name for name in ['/sys', '/proc/sys', '/proc/cpuinfo'] if not os.statvfs(name).f_flag & os.ST_RDONLY])
print(open('/proc/self/cgroup').read().splitlines()[-1], next(os.walk('/sys/fs/cgroup'))[1])"
    ));
    let expected = "io_uring: ENOSYS\nclone3: ENOSYS\nbpf: EPERM\nkeyctl: EPERM\nuser namespace: EPERM\n\
                    unmount: EPERM\nsysctl: EROFS\ncgroup: EROFS\nset-user-ID: EPERM\nchmod: EPERM\n\
                    shadow: EACCES\nown name: ok\n[]\n0::/ []\n";
    assert_eq!(outcome.success().stdout, expected);
}

#[test]
fn user_namespaces_are_there_only_if_tolerated_and_then_unmask_nothing() {
    let lab = Lab::new();
    lab.run(EMPTY).sh("unshare -U true").failure();
    let run = lab.run("version = 1\n[job]\ntolerate = ['user-namespaces']");
    run.sh("unshare -U true && ! unshare -Urm --propagation unchanged umount -l /run").success();
    run.log().assert_has(evalguard_tests::json!({"event": "start", "tolerated": ["USER_NAMESPACES"]}));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_32_bit_system_calls_are_closed() {
    let lab = Lab::new();
    // mov eax, 20 (getpid); int 0x80; ret
    let script = r"
import ctypes, mmap
page = mmap.mmap(-1, 4096, prot=7)
page.write(b'\xb8\x14\0\0\0\xcd\x80\xc3')
print(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))())";
    let outcome = lab.run(EMPTY).python(script);
    // A kernel built without them kills the caller instead.
    assert!(
        outcome.stdout == format!("-{}\n", libc::ENOSYS) || outcome.code == 128 + libc::SIGSEGV,
        "{outcome:?}"
    );
}

#[test]
fn the_jobs_cgroup_lies_below_the_callers() {
    let lab = Lab::new();
    let job = lab.run(EMPTY).command(["sh", "-c", "echo ready; cat"]).background();
    job.wait_for("ready");
    let processes = std::fs::read_to_string(job_cgroups(&lab)[0].join("cgroup.procs")).unwrap();
    assert!(processes.lines().count() >= 2 && !processes.lines().any(|pid| pid == job.pid().to_string()));
    job.wait().success();
}
