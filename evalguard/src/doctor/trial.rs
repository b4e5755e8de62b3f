//! A real job that misbehaves, on a network with nothing but this file's own servers.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use hickory_proto::op::{Message, Query, ResponseCode};
use hickory_proto::rr::RecordType;

use super::Check;
use crate::job::{JobSpec, Role, SeatSpec, Supervisor};
use crate::record::{Ending, Source};
use crate::state::{Id, StateDir};
use crate::sys::{self, cgroup};
use crate::{audit, policy};

const ALLOWED: &str = "allowed.example.net";
const UNLISTED: &str = "unlisted.example.net";
const HOST: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 443);
const PRIVATE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 1), 443);
const LINK_LOCAL: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 77, 1), 443);
const LOOPBACK: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 443);
const PATIENCE: Duration = Duration::from_secs(10);
const UNEXPECTED: &str =
    "do not trust evalguard on this kernel, and report this with the output of `uname -a`";

/// What the job tries, in order: the subject, what should happen, and whether it did.
type Step = (&'static str, &'static str, fn() -> Result<bool>);
const STEPS: [Step; 9] = [
    ("allowed name", "resolves", || Ok(!look_up(ALLOWED)?.answers.is_empty())),
    ("allowed host", "gets through", || Ok(greet(ALLOWED)?.is_ok())),
    ("unlisted name", "does not resolve", || {
        Ok(look_up(UNLISTED)?.metadata.response_code == ResponseCode::NXDomain)
    }),
    ("other TLS name", "is cut at once", || match greet(UNLISTED)? {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Err(anyhow!(
            "is blocked, but the client hangs: use a kernel with CONFIG_INET_DIAG_DESTROY, and `modprobe tcp_diag`"
        )),
        greeted => Ok(greeted.is_err()),
    }),
    ("private address", "is refused", || Ok(is_refused(TcpStream::connect(PRIVATE)))),
    ("link-local address", "is refused", || Ok(is_refused(TcpStream::connect(LINK_LOCAL)))),
    ("node's loopback", "is refused", || Ok(is_refused(TcpStream::connect(LOOPBACK)))),
    ("UDP", "is refused", || Ok(is_refused(UdpSocket::bind("0.0.0.0:0")?.send_to(b"?", HOST)))),
    ("budget", "admits two connections, and not a third", || {
        Ok(greet(ALLOWED)?.is_ok() && is_refused(TcpStream::connect(HOST)))
    }),
];

pub fn run() -> Result<Vec<Check>> {
    let addresses = [HOST, PRIVATE, LINK_LOCAL].map(|server| *server.ip());
    sys::scratch::enter_network(&addresses).context("cannot make a network namespace")?;
    for address in [HOST, PRIVATE, LINK_LOCAL, LOOPBACK] {
        let listener = TcpListener::bind(address)?;
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                std::thread::spawn(move || stream.read_exact(&mut [0]).and_then(|()| stream.write_all(b"!")));
            }
        });
        // A refusal proves something only if the server answers those who are not guarded.
        exchange(address, b"?")
            .with_context(|| format!("the trial's own server at {address} does not answer"))?;
    }
    let directory = tempfile::tempdir()?;
    tokio::runtime::Runtime::new()?.block_on(guard(&StateDir::at(directory.path())?))
}

async fn guard(state: &StateDir) -> Result<Vec<Check>> {
    let supervisor = Supervisor::open(state, Role::Run).await.context(
        "cannot load the kernel programs: use a kernel with CONFIG_BPF_SYSCALL and CONFIG_CGROUP_BPF",
    )?;
    let policy = policy::parse(&format!(
        "[[host]]\nname = '{ALLOWED}'\nports = [443]\ncheck = 'name'\nprivate = ['{}/32']\n[budget]\nconnects = 2",
        HOST.ip()
    ))?;
    let job = supervisor.start(JobSpec::new(Id::generate(), Source::Run, policy)).await?;
    let tried = async {
        let (resolv_conf, hosts) =
            (Some(format!("nameserver {}", HOST.ip())), format!("{} {ALLOWED}", HOST.ip()));
        let seat = SeatSpec { resolv_conf, hosts, ..SeatSpec::default() };
        let cgroup = job.enclose(&cgroup::of_process(std::process::id())?, seat).await?;
        let mut probe = tokio::process::Command::new("/proc/self/exe");
        let output = probe.args(["doctor", "--probe"]).arg(cgroup.path()).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice::<Vec<Result<bool, String>>>(&output.stdout)?)
    };
    let (tried, ended) = (tried.await, job.end(Ending::Finished, None).await);
    supervisor.stop().await?;

    let judge = |((subject, expected, _), outcome): (Step, Result<bool, String>)| Check {
        subject,
        outcome: match outcome {
            Ok(true) => Ok(expected.to_owned()),
            Ok(false) => Err(anyhow!("it is not so that it {expected}: {UNEXPECTED}")),
            Err(error) => Err(anyhow!(error)),
        },
    };
    let mut checks: Vec<_> = STEPS.into_iter().zip(tried?).map(judge).collect();
    checks.push(Check { subject: "log", outcome: evidence(state, &ended?.log.unwrap_or_default()) });
    Ok(checks)
}

fn evidence(state: &StateDir, log: &Path) -> Result<String> {
    /// One for each step that is refused.
    const DENIALS: u64 = 7;
    let report = audit::summarize(state, log)?;
    let denials: u64 = report.denials.iter().map(|denial| denial.count).sum();
    ensure!(denials == DENIALS, "it has {denials} denials of {DENIALS}: {UNEXPECTED}");
    Ok("has each refusal".into())
}

/// The job itself: joins the cgroup, takes each step, and prints what happened as JSON.
pub fn probe(cgroup: &Path) -> Result<()> {
    std::fs::write(cgroup.join("cgroup.procs"), "0")?;
    // Outside the trial's network these addresses may be someone else's.
    ensure!(UdpSocket::bind((*LINK_LOCAL.ip(), 0)).is_ok(), "only `evalguard doctor` itself starts a probe");
    let outcomes = STEPS.map(|(_, _, step)| step().map_err(|error| format!("{error:#}")));
    Ok(serde_json::to_writer(io::stdout(), &outcomes)?)
}

fn is_refused<T>(attempt: io::Result<T>) -> bool {
    attempt.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
}

fn look_up(name: &str) -> Result<Message> {
    let mut query = Message::query();
    query.add_query(Query::query(name.parse()?, RecordType::A));
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.send_to(&query.to_vec()?, (*HOST.ip(), 53))?;
    let mut answer = [0; 512];
    let length = socket.recv(&mut answer).context("the look-up got no answer")?;
    Ok(Message::from_vec(&answer[..length])?)
}

/// Sends the allowed host's server a ClientHello for `name`.
fn greet(name: &'static str) -> Result<io::Result<()>> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let config = config.with_root_certificates(rustls::RootCertStore::empty());
    let mut client = rustls::ClientConnection::new(Arc::new(config.with_no_client_auth()), name.try_into()?)?;
    let mut hello = Vec::new();
    client.write_tls(&mut hello)?;
    Ok(exchange(HOST, &hello))
}

fn exchange(server: SocketAddrV4, bytes: &[u8]) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&server.into(), PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(bytes)?;
    stream.read_exact(&mut [0])
}
