//! git's own HTTP server, behind a lab host.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::PATH;
use crate::server::{Bytes, Request, Response};

/// Answers for the repositories under `root`, and lets anyone push.
pub fn backend(root: &Path, request: &Request<Bytes>) -> Response<Bytes> {
    let header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap());
    let mut backend = Command::new("git");
    backend.arg("http-backend").env_clear().env("GIT_PROJECT_ROOT", root).envs([
        ("PATH", PATH),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "ci"),
        ("REQUEST_METHOD", request.method().as_str()),
        ("PATH_INFO", request.uri().path()),
        ("QUERY_STRING", request.uri().query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ("GIT_PROTOCOL", header("git-protocol")),
    ]);
    let mut child = backend.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(request.body()).unwrap();
    let output = Bytes::from(child.wait_with_output().unwrap().stdout);
    let end = output.windows(4).position(|four| four == b"\r\n\r\n").unwrap();
    let fields = str::from_utf8(&output[..end]).unwrap().lines().filter_map(|line| line.split_once(": "));
    let head = fields.fold(Response::builder(), |head, (name, value)| head.header(name, value));
    head.body(output.slice(end + 4..)).unwrap()
}
