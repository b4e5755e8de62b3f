//! Every bound on what one job may ask of the gateway. docs/gateway.md lists them.

use std::time::Duration;

/// Open connections from one job.
pub const CONNECTIONS: usize = 2048;
/// One job's requests in progress.
pub const REQUESTS: usize = 2048;
/// A request body up to this size is screened whole before any of the request is sent.
pub const SMALL_BODY: u64 = 64 << 10;
/// A request's or a response's head.
pub const HEAD_BYTES: usize = 64 << 10;
/// Of a request that has its answer already, this much is read and thrown away.
pub const DISCARDED_BYTES: usize = 64 << 20;

/// The most that is read from a socket, or queued for one, at a time.
pub const BUFFER: usize = 256 << 10;
/// Streams on one HTTP/2 connection from the job.
pub const STREAMS: u32 = 256;
/// Streams on one HTTP/2 connection to a server.
pub const UPSTREAM_STREAMS: u32 = 100;
/// What an HTTP/2 peer may send on one stream before the other side has taken it.
pub const STREAM_WINDOW: u32 = 1 << 20;

/// After this many small answers in a row, and with this many connections of the job on one thread,
/// an HTTP/1 connection's GETs share an HTTP/2 connection to the server.
pub const CHATTY_ANSWERS: u8 = 16;
pub const CHATTY_CALLS: usize = 4;

/// Idle connections to servers, for each job and thread.
pub const IDLE_LINKS: usize = 128;
/// Cached certificates.
pub const LEAVES: usize = 1024;
pub const THREADS: usize = 16;

/// For the job to say which host it wants, and to finish the TLS handshake.
pub const GREETING_TIME: Duration = Duration::from_secs(30);
/// For a connection from the job that has no request in progress.
pub const IDLE_TIME: Duration = Duration::from_secs(120);
/// For a silent response to a job that has closed its side of the connection.
pub const HALF_CLOSED_TIME: Duration = Duration::from_secs(10);
/// To reach a server: look-up, proxy, TCP and TLS together.
pub const DIAL_TIME: Duration = Duration::from_secs(30);
/// For an idle connection to a server.
pub const IDLE_LINK_TIME: Duration = Duration::from_secs(30);
/// How often the limits on idle time are looked at.
pub const SWEEP: Duration = Duration::from_secs(2);
