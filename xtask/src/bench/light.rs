//! HTTPS clients that do as little as TLS allows, and so are not the slowest part of a row.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme, StreamOwned};

/// rustls allocates each record. With 128 KiB of them at once, glibc would return their pages to the
/// kernel after every write, and the page faults would take half of the client's time.
const CHUNK: usize = 96 << 10;

struct Client {
    address: SocketAddr,
    name: ServerName<'static>,
    config: Arc<ClientConfig>,
}

impl Client {
    fn new(host: &str) -> Result<Self> {
        let address = (host, 443).to_socket_addrs()?.find(SocketAddr::is_ipv4).context("no address")?;
        let provider = CryptoProvider {
            kx_groups: vec![aws_lc_rs::kx_group::X25519],
            cipher_suites: vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256],
            ..aws_lc_rs::default_provider()
        };
        let builder =
            ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
        let mut config =
            builder.dangerous().with_custom_certificate_verifier(Arc::new(Anyone)).with_no_client_auth();
        config.resumption = Resumption::disabled();
        Ok(Self { address, name: ServerName::try_from(host)?.to_owned(), config: Arc::new(config) })
    }

    /// Makes a connection for one request, whose answer must start with `wanted`.
    fn ask<'a>(&self, head: &str, mut body: impl Iterator<Item = &'a [u8]>, wanted: &[u8; 12]) -> Result<()> {
        let socket = TcpStream::connect(self.address)?;
        socket.set_nodelay(true)?;
        let mut stream =
            StreamOwned::new(ClientConnection::new(self.config.clone(), self.name.clone())?, socket);
        stream.conn.set_buffer_limit(Some(CHUNK));
        stream.conn.writer().write_all(head.as_bytes())?;
        body.try_for_each(|chunk| stream.write_all(chunk))?;
        let mut status = [0; 12];
        stream.read_exact(&mut status)?;
        ensure!(&status == wanted, "{}", status.escape_ascii());
        // Up to the end, which some servers do not announce.
        let _ = stream.read_to_end(&mut Vec::new());
        Ok(())
    }
}

/// Returns the bytes per second.
pub fn upload(host: &str, path: &str, bytes: usize) -> Result<f64> {
    let (client, chunk) = (Client::new(host)?, vec![0; CHUNK]);
    let head = format!(
        "PUT {path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {bytes}\r\nConnection: close\r\n\r\n"
    );
    let start = Instant::now();
    let body = (0..bytes).step_by(CHUNK).map(|sent| &chunk[..CHUNK.min(bytes - sent)]);
    client.ask(&head, body, b"HTTP/1.1 204")?;
    Ok(bytes as f64 / start.elapsed().as_secs_f64())
}

/// Makes a new connection for each request, and returns the requests per second.
pub fn handshakes(host: &str, path: &str, threads: u32, each: u32) -> Result<f64> {
    let client = Client::new(host)?;
    let head = format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
    let fetch = |_| client.ask(&head, std::iter::empty(), b"HTTP/1.1 200");
    let start = Instant::now();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(|| (0..each).try_for_each(fetch))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker does not panic"))
    })?;
    Ok(f64::from(threads * each) / start.elapsed().as_secs_f64())
}

/// Verifying would cost the client more than signing costs the server.
#[derive(Debug)]
struct Anyone;

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        aws_lc_rs::default_provider().signature_verification_algorithms.supported_schemes()
    }
}
