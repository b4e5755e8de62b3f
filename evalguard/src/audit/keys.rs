//! The Ed25519 key that signs logs, and the public keys that a reader trusts.

use std::fs::{self, OpenOptions, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer};

use super::line::{Hash, sha256};
use crate::state::StateDir;

/// What stands before the 32 bytes of an Ed25519 key in its DER forms (RFC 8410, sections 4 and 7).
const PUBLIC_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
const PRIVATE_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Keeps a log's signature from meaning anything elsewhere.
const CONTEXT: &[u8] = b"evalguard log 1\n";

const MAX_KEY_FILE: u64 = 16 << 20;

pub struct SigningKey {
    pair: Ed25519KeyPair,
    pub id: String,
}

impl SigningKey {
    /// The key in `EVALGUARD_LOG_KEY`, or else the installation's own. Its public half is added to
    /// the installation's trusted keys, where earlier ones stay.
    pub fn of(state: &StateDir) -> Result<Self> {
        let supplied = std::env::var_os("EVALGUARD_LOG_KEY").filter(|path| !path.is_empty());
        let path = supplied.clone().map_or_else(|| state.keys().join("log.key"), PathBuf::from);
        let shown = path.display();
        if supplied.is_none() && !path.exists() {
            generate(&path).with_context(|| format!("cannot make the signing key {shown}"))?;
        }
        let der = PrivatePkcs8KeyDer::from_pem_slice(&read_pem(&path)?).ok();
        let pair = der.and_then(|der| Ed25519KeyPair::from_pkcs8(der.secret_pkcs8_der()).ok());
        let pair = pair.ok_or_else(|| {
            anyhow!("{shown} is not an Ed25519 private key: `openssl genpkey -algorithm ed25519` makes one")
        })?;
        let private = fs::metadata(&path)?.permissions().mode() & 0o007 == 0;
        ensure!(private, "anyone can read the signing key {shown}: run `chmod 600 {shown}`");

        let public = pair.public_key().as_ref();
        let published = TrustedKeys::path(state);
        publish(public, &published).with_context(|| format!("cannot write {}", published.display()))?;
        Ok(Self { id: key_id(public), pair })
    }

    pub fn sign(&self, digest: &Hash) -> String {
        hex::encode(self.pair.sign(&[CONTEXT, digest].concat()))
    }
}

/// Of two processes that race to make the key, both end up with the first one's.
fn generate(path: &Path) -> Result<()> {
    let directory = path.parent().context("it has no directory")?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(pem("PRIVATE KEY", PRIVATE_PREFIX, &crate::sys::random::<32>()).as_bytes())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(error) if error.error.kind() != ErrorKind::AlreadyExists => Err(error.error.into()),
        _ => Ok(fs::File::open(directory)?.sync_all()?),
    }
}

fn publish(public: &[u8], path: &Path) -> Result<()> {
    let pem = pem("PUBLIC KEY", PUBLIC_PREFIX, public);
    let mut file = OpenOptions::new().read(true).append(true).create(true).mode(0o644).open(path)?;
    // No lock: anyone could hold one on a public file. A race only lists the key twice.
    let mut known = String::new();
    file.read_to_string(&mut known)?;
    if !known.contains(&pem) {
        file.write_all(pem.as_bytes())?;
        file.set_permissions(Permissions::from_mode(0o644))?;
    }
    Ok(())
}

fn pem(label: &str, prefix: &[u8], key: &[u8]) -> String {
    let body = BASE64_STANDARD.encode([prefix, key].concat());
    format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n")
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let mut text = String::new();
    let read = fs::File::open(path).and_then(|file| file.take(MAX_KEY_FILE).read_to_string(&mut text));
    read.with_context(|| format!("cannot read the key {}", path.display()))?;
    let lines = text.trim_start_matches('\u{feff}').lines();
    Ok(lines.flat_map(|line| line.trim().bytes().chain([b'\n'])).collect())
}

fn key_id(public: &[u8]) -> String {
    hex::encode(&sha256(public)[..8])
}

/// Public keys that come from outside the log. A record names its key only to choose among these.
#[derive(Clone, Debug, Default)]
pub struct TrustedKeys(foldhash::HashMap<String, Vec<u8>>);

impl TrustedKeys {
    /// Where an installation publishes the keys that it has signed with.
    pub fn path(state: &StateDir) -> PathBuf {
        state.path().join("log.pub")
    }

    pub fn of(state: &StateDir) -> Result<Self> {
        Self::read(&[Self::path(state)])
    }

    /// Each file holds one or more keys in PEM form.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut keys = Self::default();
        for path in paths {
            let wrong =
                || anyhow!("{} is not an Ed25519 public key, such as a node's log.pub", path.display());
            let text = read_pem(path)?;
            let mut found = SubjectPublicKeyInfoDer::pem_slice_iter(&text).peekable();
            found.peek().ok_or_else(wrong)?;
            for der in found {
                let der = der.map_err(|_| wrong())?;
                let key = der.strip_prefix(PUBLIC_PREFIX).ok_or_else(wrong)?;
                keys.0.insert(key_id(key), key.to_vec());
            }
        }
        Ok(keys)
    }

    pub(super) fn has(&self, id: &str) -> bool {
        self.0.contains_key(id)
    }

    pub(super) fn verify(&self, id: &str, digest: &Hash, signature: &[u8]) -> bool {
        let message = [CONTEXT, digest].concat();
        let key = self.0.get(id).map(|key| UnparsedPublicKey::new(&ED25519, key));
        key.is_some_and(|key| key.verify(&message, signature).is_ok())
    }
}
