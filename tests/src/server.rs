//! Web servers: HTTP/1.1 and HTTP/2, plain and over TLS, with a record of all that they saw.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

pub use bytes::Bytes;
use futures_util::future::BoxFuture;
pub use http::{HeaderMap, Request, Response, Version};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
pub use hyper::body::Frame;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_rustls::LazyConfigAcceptor;

use crate::witness::bind_tcp;
use crate::{Authority, Lab, Namespace};

pub type Body = UnsyncBoxBody<Bytes, io::Error>;
type Handler = Box<dyn Fn(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send + Sync>;

/// How much of each request's body is remembered.
const BODY_KEPT: usize = 4 << 20;

/// A whole body.
pub fn body(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body that streams the data and trailers sent to it, and ends when the sender is dropped.
pub fn streamed() -> (mpsc::Sender<Frame<Bytes>>, Body) {
    let (sender, mut receiver) = mpsc::channel(1);
    let frames = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx).map(|frame| frame.map(Ok)));
    (sender, StreamBody::new(frames).boxed_unsync())
}

impl Lab {
    /// A web server on ports 80 and 443 of fresh addresses, in DNS as `name`. To any request it
    /// answers `hello from HOST` and a newline, with the host that the request named.
    pub fn host(&self, name: &str) -> Server {
        self.server(&[name]).start()
    }

    /// Like [`Self::host`], with several names and with choices.
    pub fn server(&self, names: &[&str]) -> ServerBuilder<'_> {
        ServerBuilder {
            lab: self,
            namespace: self.outside().clone(),
            addresses: None,
            plain_ports: vec![80],
            tls_ports: vec![443],
            site: Site {
                names: names.iter().map(|&name| name.to_owned()).collect(),
                authority: self.authority.clone(),
                certificate: Certificate::Valid,
                alpn: vec![b"h2".to_vec(), b"http/1.1".to_vec()],
                handler: buffered(|request| Response::new(format!("hello from {}\n", host_of(request)))),
                record: Arc::default(),
            },
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certificate {
    /// From the lab's CA, for whatever name the client asks.
    Valid,
    Untrusted,
    WrongName,
    Expired,
}

#[must_use]
pub struct ServerBuilder<'a> {
    lab: &'a Lab,
    namespace: Namespace,
    addresses: Option<Vec<IpAddr>>,
    plain_ports: Vec<u16>,
    tls_ports: Vec<u16>,
    site: Site,
}

impl ServerBuilder<'_> {
    pub fn at(mut self, addresses: &[IpAddr]) -> Self {
        self.addresses = Some(addresses.to_vec());
        self
    }

    /// Listens in another namespace than the outside.
    pub fn inside(mut self, namespace: &Namespace) -> Self {
        self.namespace = namespace.clone();
        self
    }

    pub fn ports(mut self, plain: &[u16], tls: &[u16]) -> Self {
        (self.plain_ports, self.tls_ports) = (plain.to_vec(), tls.to_vec());
        self
    }

    pub fn certificate(mut self, certificate: Certificate) -> Self {
        self.site.certificate = certificate;
        self
    }

    /// The protocols that it accepts over TLS. The default is `h2` and `http/1.1`.
    pub fn alpn(mut self, protocols: &[&str]) -> Self {
        self.site.alpn = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        self
    }

    /// Answers each request once its whole body has come.
    pub fn respond<B: Into<Bytes>>(
        mut self,
        respond: impl Fn(&Request<Bytes>) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        self.site.handler = buffered(respond);
        self
    }

    /// Answers each request as it streams in. `hyper::upgrade::on` works.
    pub fn handler<F: Future<Output = Response<Body>> + Send + 'static>(
        mut self,
        handler: impl Fn(Request<Body>) -> F + Send + Sync + 'static,
    ) -> Self {
        self.site.handler = Box::new(move |request| Box::pin(handler(request)));
        self
    }

    /// Listens until the lab ends.
    pub fn start(self) -> Server {
        let addresses = self.addresses.unwrap_or_else(|| self.lab.fresh_addresses().to_vec());
        let site = Arc::new(self.site);
        for name in &site.names {
            self.lab.dns().set(name, &addresses);
        }
        let plain = self.plain_ports.iter().map(|&port| (port, false));
        for (port, tls) in plain.chain(self.tls_ports.iter().map(|&port| (port, true))) {
            for &address in &addresses {
                let local = SocketAddr::new(address, port);
                let (listener, site) = (bind_tcp(&self.namespace, self.lab.runtime(), local), site.clone());
                self.lab.runtime().spawn(async move {
                    while let Ok((stream, peer)) = listener.accept().await {
                        tokio::spawn(site.clone().serve(stream, Connection { peer, local, tls }));
                    }
                });
            }
        }
        Server { addresses, record: site.record.clone() }
    }
}

#[derive(Clone)]
pub struct Server {
    pub addresses: Vec<IpAddr>,
    record: Arc<Mutex<Record>>,
}

#[derive(Debug, Default)]
struct Record {
    connections: Vec<Connection>,
    hellos: Vec<Option<String>>,
    requests: Vec<Seen>,
}

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub peer: SocketAddr,
    pub local: SocketAddr,
    pub tls: bool,
}

/// A request, as the server saw it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub connection: Connection,
    pub version: Version,
    pub method: String,
    /// From the request's target, or else its `Host` header.
    pub host: String,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    /// The start of what the handler has read.
    pub body: Vec<u8>,
    pub body_length: u64,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

impl Server {
    pub fn v4(&self) -> IpAddr {
        *self.addresses.iter().find(|address| address.is_ipv4()).expect("it has an IPv4 address")
    }

    pub fn v6(&self) -> IpAddr {
        *self.addresses.iter().find(|address| address.is_ipv6()).expect("it has an IPv6 address")
    }

    pub fn connections(&self) -> Vec<Connection> {
        self.record.lock().connections.clone()
    }

    /// The server name of each whole ClientHello.
    pub fn hellos(&self) -> Vec<Option<String>> {
        self.record.lock().hellos.clone()
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.record.lock().requests.clone()
    }

    /// Asserts that nothing even connected.
    #[track_caller]
    pub fn assert_untouched(&self) {
        let record = self.record.lock();
        assert!(record.connections.is_empty(), "the server was reached: {record:#?}");
    }
}

struct Site {
    names: Vec<String>,
    authority: Arc<Authority>,
    certificate: Certificate,
    alpn: Vec<Vec<u8>>,
    handler: Handler,
    record: Arc<Mutex<Record>>,
}

impl Site {
    async fn serve(self: Arc<Self>, stream: TcpStream, connection: Connection) -> io::Result<()> {
        self.record.lock().connections.push(connection);
        if !connection.tls {
            return self.serve_http(stream, connection).await;
        }
        let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), stream).await?;
        let name = start.client_hello().server_name().map(str::to_owned);
        self.record.lock().hellos.push(name.clone());
        let config = self.tls(&name.unwrap_or_else(|| connection.local.ip().to_string()));
        self.serve_http(start.into_stream(config).await?, connection).await
    }

    fn tls(&self, name: &str) -> Arc<ServerConfig> {
        let (certificate, key) = match self.certificate {
            Certificate::Valid => self.authority.issue(&[name]),
            Certificate::Untrusted => Authority::new("a stranger").issue(&[name]),
            Certificate::WrongName => self.authority.issue(&["wrong.example.org"]),
            Certificate::Expired => self
                .authority
                .issue_with(&[name], |params| params.not_after = rcgen::date_time_ymd(2001, 1, 1)),
        };
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let config =
            ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions().expect("supported").with_no_client_auth();
        let mut config = config.with_single_cert(vec![certificate.into()], key).expect("the key fits");
        config.alpn_protocols = self.alpn.clone();
        Arc::new(config)
    }

    async fn serve_http(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        connection: Connection,
    ) -> io::Result<()> {
        let service = hyper::service::service_fn(move |request| {
            let response = (self.handler)(self.witness(request, connection));
            async { io::Result::Ok(response.await) }
        });
        let builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await.map_err(io::Error::other)
    }

    /// Records the request's head now, and its body as it is read.
    fn witness(&self, request: Request<Incoming>, connection: Connection) -> Request<Body> {
        let mut record = self.record.lock();
        let index = record.requests.len();
        record.requests.push(Seen {
            connection,
            version: request.version(),
            method: request.method().to_string(),
            host: host_of(&request),
            target: request.uri().path_and_query().map(ToString::to_string).unwrap_or_default(),
            headers: request.headers().clone(),
            body: Vec::new(),
            body_length: 0,
        });
        let record = self.record.clone();
        let keep = move |frame: Frame<Bytes>| {
            if let Some(data) = frame.data_ref() {
                let seen = &mut record.lock().requests[index];
                seen.body_length += data.len() as u64;
                seen.body.extend_from_slice(&data[..data.len().min(BODY_KEPT - seen.body.len())]);
            }
            frame
        };
        request.map(|body| body.map_frame(keep).map_err(io::Error::other).boxed_unsync())
    }
}

fn host_of<B>(request: &Request<B>) -> String {
    let header = || request.headers().get("host")?.to_str().ok();
    request.uri().authority().map(|authority| authority.as_str()).or_else(header).unwrap_or("").to_owned()
}

fn buffered<B: Into<Bytes>>(
    respond: impl Fn(&Request<Bytes>) -> Response<B> + Send + Sync + 'static,
) -> Handler {
    let respond = Arc::new(respond);
    Box::new(move |request| {
        let respond = respond.clone();
        Box::pin(async move {
            let (head, rest) = request.into_parts();
            let whole = rest.collect().await.map(|all| all.to_bytes()).unwrap_or_default();
            respond(&Request::from_parts(head, whole)).map(body)
        })
    })
}
