//! The forms in which TLS clients take their roots, so that a job can be made to trust the CA.

pub mod der;
mod java;
mod nss;
mod sqlite;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub use java::java_keystore;
pub use nss::nss_database;

/// Where distributions keep their bundle of roots.
pub const BUNDLES: &[&str] = &[
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Where, in a home, Chromium looks for [`nss_database`]. Its directory must be writable.
pub const NSS_DATABASE: &str = ".pki/nssdb/cert9.db";

/// Variables that name a client's whole set of roots.
const ROOTS: &[&str] = &[
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

/// The variables that point clients to `bundle`, the system's roots with the CA, or to the `ca` alone.
pub fn variables(bundle: &str, ca: &str) -> Vec<(String, String)> {
    let pairs =
        ROOTS.iter().map(|&name| (name, bundle)).chain([("NODE_EXTRA_CA_CERTS", ca), ("DENO_CERT", ca)]);
    pairs.map(|(name, path)| (name.into(), path.into())).collect()
}

/// The certificates of `pem`, and nothing else that it holds.
pub fn only_certificates(pem: &str) -> String {
    let block = |certificate: CertificateDer<'_>| {
        let lines: String = certificate.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    certificates(pem.trim_start_matches('\u{feff}')).map(block).collect()
}

fn certificates(pem: &str) -> impl Iterator<Item = CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()
}
