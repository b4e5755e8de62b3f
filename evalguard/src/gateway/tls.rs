//! TLS settings for both sides: toward the job, and toward servers.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use foldhash::HashMap;
use parking_lot::Mutex;
use rcgen::KeyPair;
use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, aws_lc_rs as crypto};
use rustls::pki_types::PrivateKeyDer;
use rustls::server::{NoServerSessionStorage, ProducesTickets};
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use super::ca::Authority;
use super::limits;
use super::route::Site;
use crate::state::StateDir;

/// A certificate is replaced long before it expires.
const RENEWAL: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Tls {
    state: StateDir,
    issuer: Mutex<Option<Issuer>>,
    upstream: OnceLock<Result<ClientConfig, rustls::Error>>,
}

struct Issuer {
    authority: Authority,
    /// The key of every leaf. It lives in this process alone.
    key: KeyPair,
    tickets: Arc<dyn ProducesTickets>,
    leaves: HashMap<Site, Leaf>,
}

struct Leaf {
    config: Arc<ServerConfig>,
    issued: SystemTime,
}

impl Tls {
    pub fn new(state: &StateDir) -> Self {
        Self { state: state.clone(), issuer: Mutex::new(None), upstream: OnceLock::new() }
    }

    /// The settings with which the gateway answers as `site`.
    pub fn as_server(&self, site: &Site) -> Result<Arc<ServerConfig>> {
        let mut issuer = self.issuer.lock();
        let issuer = match &mut *issuer {
            Some(issuer) => issuer,
            none => none.insert(Issuer {
                authority: Authority::open(&self.state)?,
                key: KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?,
                tickets: crypto::Ticketer::new()?,
                leaves: HashMap::default(),
            }),
        };
        match issuer.leaves.get(site) {
            Some(leaf) if leaf.issued.elapsed().is_ok_and(|age| age < RENEWAL) => Ok(leaf.config.clone()),
            _ => issuer.issue(site),
        }
    }

    /// Settings that verify servers, with a session cache of their own.
    pub fn as_client(&self) -> Result<ClientConfig> {
        let mut config = self.upstream.get_or_init(upstream).clone()?;
        config.resumption = Resumption::in_memory_sessions(128);
        Ok(config)
    }
}

impl Issuer {
    fn issue(&mut self, site: &Site) -> Result<Arc<ServerConfig>> {
        let certificate = self.authority.issue(&site.to_string(), &self.key)?;
        // This hop never leaves the node, so nobody can record it for a quantum computer.
        let kx_groups =
            vec![crypto::kx_group::X25519, crypto::kx_group::SECP256R1, crypto::kx_group::SECP384R1];
        let mut config =
            ServerConfig::builder_with_provider(CryptoProvider { kx_groups, ..provider() }.into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![certificate], PrivateKeyDer::Pkcs8(self.key.serialize_der().into()))?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        config.ignore_client_order = true;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.ticketer = self.tickets.clone();
        config.send_tls13_tickets = 1;
        let config = Arc::new(config);

        if self.leaves.len() >= limits::LEAVES {
            let oldest = self.leaves.values().map(|leaf| leaf.issued).min();
            self.leaves.retain(|_, leaf| Some(leaf.issued) != oldest);
        }
        self.leaves.insert(site.clone(), Leaf { config: config.clone(), issued: SystemTime::now() });
        Ok(config)
    }
}

fn upstream() -> Result<ClientConfig, rustls::Error> {
    let found = rustls_native_certs::load_native_certs();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    if roots.is_empty() {
        let cause = found.errors.first().map(|error| format!(" ({error})")).unwrap_or_default();
        let advice = "install ca-certificates, or set SSL_CERT_FILE for evalguard";
        return Err(rustls::Error::General(format!("the node has no root certificates{cause}: {advice}")));
    }
    let builder =
        ClientConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// rustls's defaults, with the fastest cipher first.
fn provider() -> CryptoProvider {
    let mut provider = crypto::default_provider();
    provider.cipher_suites.sort_by_key(|suite| {
        !matches!(
            suite.suite(),
            CipherSuite::TLS13_AES_128_GCM_SHA256 | CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
        )
    });
    provider
}
