//! A TLS server that swallows uploads, at less cost than any proxy in front of it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection};

/// Serves for ever. `pem` holds a certificate and its key.
pub fn serve(listener: TcpListener, pem: &str) -> Result<()> {
    let cipher_suites = vec![aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256];
    let provider = CryptoProvider { cipher_suites, ..aws_lc_rs::default_provider() };
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![CertificateDer::from_pem_file(pem)?], PrivateKeyDer::from_pem_file(pem)?)?;
    let config = Arc::new(config);
    for socket in listener.incoming().flatten() {
        let tls = ServerConnection::new(config.clone())?;
        // The client reports a failure.
        std::thread::spawn(move || swallow(tls, socket));
    }
    Ok(())
}

fn swallow(tls: ServerConnection, socket: TcpStream) -> Result<()> {
    let mut stream = rustls::StreamOwned::new(tls, ReadAhead(BufReader::with_capacity(256 << 10, socket)));
    let head = (&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let length = head.filter_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut left: usize = length.last().context("no length")?;
    while left > 0 {
        let count = stream.fill_buf()?.len().min(left);
        ensure!(count > 0, "the body is cut short");
        stream.consume(count);
        left -= count;
    }
    stream.write_all(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")?;
    Ok(stream.flush()?)
}

/// rustls by itself asks the kernel for 4 KiB at a time.
struct ReadAhead(BufReader<TcpStream>);

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for ReadAhead {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.get_mut().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
