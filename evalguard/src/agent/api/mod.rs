//! The JSON API: HTTP/1.1 on a Unix socket. docs/api.md describes its routes.

mod client;
mod peer;
mod server;

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use client::{Client, Unreachable};
pub use peer::Peer;
pub(super) use server::{Socket, respond};

/// The name of the protocol that a stream route upgrades to.
const STREAM: &str = "evalguard";

/// Who may use a route. No guarded process may use any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Root,
    /// Root, and the members of the agent's group.
    Member,
}

/// One request, from a caller who has been admitted.
pub struct Call {
    pub peer: Arc<Peer>,
    params: Vec<String>,
    body: Bytes,
}

/// An error with a status of its own. Any other is a 400.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
}

/// The body of every response that is an error.
#[derive(Serialize, Deserialize)]
struct Failure {
    error: String,
}

/// A table of routes.
#[derive(Default)]
pub struct Api {
    routes: Vec<Route>,
}

struct Route {
    method: Method,
    pattern: &'static str,
    access: Access,
    handler: Handler,
}

enum Handler {
    Json(Box<dyn Fn(Call) -> BoxFuture<'static, Result<Vec<u8>>> + Send + Sync>),
    Stream(Arc<dyn Fn(Call, UnixStream) -> BoxFuture<'static, Result<()>> + Send + Sync>),
}

impl Api {
    /// Adds a route. A segment in braces matches any one segment. The handler runs to its end even
    /// if the caller hangs up, so a change is never left half made.
    pub fn route<T, F>(
        &mut self,
        method: Method,
        pattern: &'static str,
        access: Access,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) where
        T: Serialize,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let handler = Handler::Json(Box::new(move |call| {
            let answer = handler(call);
            Box::pin(async { Ok(serde_json::to_vec(&answer.await?)?) })
        }));
        self.routes.push(Route { method, pattern, access, handler });
    }

    /// Adds a route for [`Client::stream`]. The handler gets the bare socket, in non-blocking mode.
    pub fn stream<F>(
        &mut self,
        pattern: &'static str,
        access: Access,
        handler: impl Fn(Call, UnixStream) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let handler = Handler::Stream(Arc::new(move |call, socket| Box::pin(handler(call, socket))));
        self.routes.push(Route { method: Method::POST, pattern, access, handler });
    }

    fn find(&self, method: &Method, path: &str) -> Result<(&Route, Vec<String>)> {
        let mut matching =
            self.routes.iter().filter_map(|route| Some((route, route.params(path)?))).peekable();
        if matching.peek().is_none() {
            return Err(Refusal::not_found("there is no such route; this agent speaks version 1 of the API"));
        }
        let found = matching.find(|(route, _)| route.method == method);
        found.ok_or_else(|| Refusal::with(StatusCode::METHOD_NOT_ALLOWED, "the route has no such method"))
    }
}

impl Route {
    fn params(&self, path: &str) -> Option<Vec<String>> {
        let (mut given, mut params) = (path.split('/'), Vec::new());
        for wanted in self.pattern.split('/') {
            match given.next()? {
                segment if wanted.starts_with('{') => params.push(segment.to_owned()),
                segment if segment == wanted => {}
                _ => return None,
            }
        }
        given.next().is_none().then_some(params)
    }
}

impl Call {
    /// What the route's `index`th pair of braces matched.
    pub fn param(&self, index: usize) -> &str {
        &self.params[index]
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.body).context("the request's body is not what this route takes")
    }
}

impl Refusal {
    pub fn with(status: StatusCode, message: impl Into<String>) -> anyhow::Error {
        Self { status, message: message.into() }.into()
    }

    pub fn forbidden(message: impl Into<String>) -> anyhow::Error {
        Self::with(StatusCode::FORBIDDEN, message)
    }

    pub fn not_found(message: impl Into<String>) -> anyhow::Error {
        Self::with(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Into<String>) -> anyhow::Error {
        Self::with(StatusCode::CONFLICT, message)
    }
}
