//! A job that floods, stalls or resets.

use evalguard_tests::{CommandExt, Lab, json, wait_until};

use crate::{ALLOW_MAPS, MAPS, command, python, start, status_of};

fn gateway_threads(pid: u32) -> usize {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    tasks
        .filter(|task| std::fs::read(task.path().join("comm")).is_ok_and(|name| name == b"gateway\n"))
        .count()
}

#[test]
fn several_threads_share_one_exact_budget() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run(&format!("{ALLOW_MAPS}\n[budget]\nrequests = 20"));
    let script = r#"
        streams = [connect() for _ in range(40)]
        print("connected")
        input()
        for stream in streams:
            stream.sendall(get().encode())
        print("admitted", sum(stream.recv(12).endswith(b"200") for stream in streams))
    "#;
    let mut job = command(&lab, &run, script).env("EVALGUARD_GATEWAY_THREADS", "4").background();
    job.wait_for("connected");
    assert_eq!(gateway_threads(job.pid()), 4);
    job.send("\n");
    job.wait().exits(124).stdout_has("admitted 20");
    assert_eq!(maps.requests().len(), 20);

    let mut refused = lab.run(ALLOW_MAPS).command(["true"]);
    refused.env("EVALGUARD_GATEWAY_THREADS", "0").outcome().failure().stderr_has("a number from 1 to 16");
}

#[test]
fn no_thread_starts_before_a_connection_and_no_socket_outlasts_one() {
    let lab = Lab::new();
    lab.host(MAPS);
    let script = r#"
        print("ready")
        input()
        expect("200", get())
        print("warm")
        input()
        for _ in range(50):
            stream = connect()
            stream.sendall(get(method="POST", body="x" * 100)[:-50].encode())
            stream.close()
        print("done")
        input()
    "#;
    let mut job = start(&lab, &lab.run(ALLOW_MAPS), script);
    let pid = job.pid();
    let descriptors = || std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let is_socket = |link: std::path::PathBuf| link.to_string_lossy().starts_with("socket");
    let sockets = || descriptors().filter(|fd| std::fs::read_link(fd.path()).is_ok_and(is_socket)).count();
    job.wait_for("ready");
    assert_eq!(gateway_threads(pid), 0);
    job.send("\n");
    job.wait_for("warm");
    assert_eq!(gateway_threads(pid), 1);
    let before = sockets();
    job.send("\n");
    job.wait_for("done");
    // Each further thread has a socket of its own.
    wait_until("the sockets are closed", || sockets() < before + gateway_threads(pid));
    job.send("\n");
    job.wait().success();
}

#[test]
fn stalled_connections_hold_up_nobody_and_are_limited() {
    let lab = Lab::new();
    lab.host(MAPS);
    let run = lab.run(ALLOW_MAPS);
    let script = r#"
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (4000, 4000))
        address = socket.gethostbyname(MAPS)
        working = connect()
        stalled = []
        for n in range(2047):
            stalled.append(socket.create_connection((address, 443)))
            stalled[-1].sendall([b"", b"\x16\3\1\x10\0", b"GET /", b"GET / HTTP/1.1\r\nHost: a"][n % 4])
        try:
            connect()
            sys.exit("a connection past the limit was served")
        except OSError:
            pass
        assert ask(working, get()) == "200"
        print("full")
        input()
        # The first never spoke, and the second never finished its hello.
        assert read_all(stalled[0]) == read_all(stalled[1]) == b""
        expect("200", get())
    "#;
    let mut job = start(&lab, &run, script);
    job.wait_for("full");
    assert!(status_of(job.pid(), "VmHWM") < 200_000);
    job.send("\n");
    job.wait().success();
    run.log().assert_count(json!({"event": "deny", "reason": "budget"}), 1);
}

#[test]
fn requests_in_progress_are_limited() {
    let lab = Lab::new();
    let maps = lab.server(&[MAPS]).handler(|_| std::future::pending()).start();
    let script = r#"
        clients = [Http2() for _ in range(8)]
        for h in clients:
            h.stream.sendall(b"".join(h.request() for _ in range(256)))
        input()
        expect("403 budget", get())
    "#;
    let mut job = start(&lab, &lab.run(ALLOW_MAPS), script);
    wait_until("the server has them all", || maps.requests().len() == 2048);
    job.send("\n");
    job.wait().success();
    assert_eq!(maps.requests().len(), 2048);
}

#[test]
fn a_head_past_the_limit_is_refused() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let script = r#"
        expect("200", get(fields="X-Long: " + "a " * 30_000 + "\r\n"))
        expect("431", get(fields="X-Long: " + "a " * 33_000 + "\r\n"))
        expect("431", get(fields="X-Many: a\r\n" * 200))
    "#;
    python(&lab, &lab.run(ALLOW_MAPS), script);
    assert_eq!(maps.requests().len(), 1);
}

#[test]
fn a_client_may_give_up_all_of_its_streams_at_once() {
    let lab = Lab::new();
    lab.host(MAPS);
    let run = lab.run(ALLOW_MAPS);
    let script = r#"
        h = Http2()
        pairs = (h.request() + h.frame(RST_STREAM, 0, h.last, bytes([0, 0, 0, 8])) for _ in range(200))
        h.stream.sendall(b"".join(pairs))
        assert "hello" in h.answers(h.request())[-1]
    "#;
    python(&lab, &run, script);
    run.log().assert_lacks(json!({"event": "deny"}));
}

#[test]
fn streams_that_are_reset_at_once_get_no_request_past_the_budget() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let run = lab.run(&format!("{ALLOW_MAPS}\n[budget]\nrequests = 100\ndenials = 'unlimited'"));
    let script = r#"
        for burst in (1, 10, 1000):
            h = Http2()
            assert h.answers(h.request())
            try:
                for _ in range(2000 // burst):
                    pairs = (h.request() + h.frame(RST_STREAM, 0, h.last, bytes([0, 0, 0, 8])) for _ in range(burst))
                    h.stream.sendall(b"".join(pairs))
            except OSError:
                pass
            print("flooded")
    "#;
    start(&lab, &run, script).wait().stdout_has("flooded");
    let log = run.log();
    let allowed = log.count(json!({"event": "allow", "method": "GET"}));
    assert!((1..=allowed).contains(&(maps.requests().len() as u64)) && allowed <= 100, "{log:?}");
    assert_eq!(log.end()["requests"], allowed);
}
