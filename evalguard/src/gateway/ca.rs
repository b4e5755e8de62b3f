//! The installation's certificate authority, which signs the gateway's certificates.
//!
//! `keys/ca-v1.pem` holds its key and certificate, so that one rename makes both. `ca.pem` is a
//! copy of the certificate that anyone may read.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use tempfile::NamedTempFile;

use crate::state::StateDir;

const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_DAYS: u32 = 30 * 365;
const LEAF_DAYS: u32 = 30;

/// The CA's certificate as PEM. Makes the CA on first use, which takes root.
pub fn certificate(state: &StateDir) -> Result<String> {
    if rustix::process::geteuid().is_root() {
        return Ok(Authority::open(state)?.certificate);
    }
    let path = certificate_path(state);
    fs::read_to_string(&path)
        .with_context(|| format!("cannot read {}; `sudo evalguard ca` makes it", path.display()))
}

/// Where [`certificate`] leaves a copy that anyone may read.
pub fn certificate_path(state: &StateDir) -> PathBuf {
    state.path().join("ca.pem")
}

pub(super) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

impl Authority {
    pub(super) fn open(state: &StateDir) -> Result<Self> {
        state.create()?;
        let path = state.keys().join("ca-v1.pem");
        if !path.try_exists()? {
            create(&path).with_context(|| format!("cannot make {}", path.display()))?;
        }
        let authority =
            Self::read(&path).with_context(|| format!("cannot read the CA in {}", path.display()))?;

        let copy = certificate_path(state);
        if fs::read(&copy).ok().as_deref() != Some(authority.certificate.as_bytes()) {
            let written =
                stage(&copy, &authority.certificate, 0o644).and_then(|file| Ok(file.persist(&copy)?));
            written.with_context(|| format!("cannot write {}", copy.display()))?;
        }
        Ok(authority)
    }

    fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path)?;
        let start = text.find("-----BEGIN CERTIFICATE-----").context("it holds no certificate")?;
        let (key, certificate) = text.split_at(start);
        let key = KeyPair::from_pem(key)?;
        Ok(Self { issuer: Issuer::new(identity(&key), key), certificate: certificate.to_owned() })
    }

    /// A server certificate for a host name or an address.
    pub(super) fn issue(&self, name: &str, key: &KeyPair) -> Result<CertificateDer<'static>> {
        let mut params = CertificateParams::new([name.to_owned()])?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "evalguard");
        // RFC 5280 bounds a common name at 64 characters. Verifiers go by the alternative name.
        if name.len() <= 64 {
            params.distinguished_name.push(DnType::CommonName, name);
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(dated(params, LEAF_DAYS).signed_by(key, &self.issuer)?.into())
    }
}

/// Of processes that race to make the CA, one wins and the others read its file.
fn create(path: &Path) -> Result<()> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = dated(identity(&key), CA_DAYS).self_signed(&key)?;
    match stage(path, &(key.serialize_pem() + &certificate.pem()), 0o600)?.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error.into()),
        _ => Ok(()),
    }
}

/// What leaves say of their issuer. Stored certificates were made from this, so it must not change.
fn identity(key: &KeyPair) -> CertificateParams {
    // Two installations' CAs can sit in one trust store only if their names differ.
    let fingerprint = hex::encode(&digest(&SHA256, key.public_key_raw()).as_ref()[..6]);
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "evalguard");
    params.distinguished_name.push(DnType::CommonName, format!("evalguard CA {fingerprint}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// Adds a serial number, and a validity that starts yesterday for the sake of slow clocks.
fn dated(mut params: CertificateParams, days: u32) -> CertificateParams {
    params.serial_number = Some(crate::sys::random::<16>().to_vec().into());
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    params
}

/// A finished file beside `path`, ready to be renamed to it.
fn stage(path: &Path, text: &str, mode: u32) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(path.parent().context("no directory")?)?;
    file.write_all(text.as_bytes())?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    Ok(file)
}
