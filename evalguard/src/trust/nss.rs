//! NSS's certificate database, which is where Chromium takes a user's roots from. It is a table of
//! PKCS #11 objects, with a column for each attribute. `certutil` would cost a dependency and 100 ms.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::der;
use super::sqlite::{self, Value};

const CKA_CLASS: u32 = 0;
const CKA_TOKEN: u32 = 1;
const CKA_PRIVATE: u32 = 2;
const CKA_LABEL: u32 = 3;
const CKA_VALUE: u32 = 0x11;
const CKA_CERTIFICATE_TYPE: u32 = 0x80;
const CKA_ISSUER: u32 = 0x81;
const CKA_SERIAL_NUMBER: u32 = 0x82;
const CKA_SUBJECT: u32 = 0x101;
const CKA_ID: u32 = 0x102;
const CKA_MODIFIABLE: u32 = 0x170;
const CKA_TRUST_SERVER_AUTH: u32 = 0xce53_6358;
const CKA_TRUST_CLIENT_AUTH: u32 = 0xce53_6359;
const CKA_TRUST_CODE_SIGNING: u32 = 0xce53_635a;
const CKA_TRUST_EMAIL_PROTECTION: u32 = 0xce53_635b;
const CKA_TRUST_STEP_UP_APPROVED: u32 = 0xce53_6360;
const CKA_CERT_SHA1_HASH: u32 = 0xce53_63b4;

const CKO_CERTIFICATE: [u8; 4] = 1_u32.to_be_bytes();
const CKC_X_509: [u8; 4] = 0_u32.to_be_bytes();
const CKO_NSS_TRUST: [u8; 4] = 0xce53_4353_u32.to_be_bytes();
const CKT_NSS_TRUSTED_DELEGATOR: [u8; 4] = 0xce53_4352_u32.to_be_bytes();
const CKT_NSS_MUST_VERIFY_TRUST: [u8; 4] = 0xce53_4353_u32.to_be_bytes();

/// A `cert9.db` that trusts the certificate in `pem` to vouch for TLS servers.
pub fn nss_database(pem: &str) -> Result<Vec<u8>> {
    let certificate = super::certificates(pem).next().context("the CA's file holds no certificate")?;
    let names = der::names(&certificate).context("the CA's certificate is malformed")?;
    let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, &certificate);
    let common: [(u32, &[u8]); 6] = [
        (CKA_TOKEN, &[1]),
        (CKA_PRIVATE, &[0]),
        (CKA_MODIFIABLE, &[1]),
        (CKA_LABEL, b"evalguard"),
        (CKA_ISSUER, names.issuer),
        (CKA_SERIAL_NUMBER, names.serial),
    ];
    let objects: [&[(u32, &[u8])]; 2] = [
        &[
            (CKA_CLASS, &CKO_CERTIFICATE),
            (CKA_CERTIFICATE_TYPE, &CKC_X_509),
            (CKA_VALUE, &certificate),
            (CKA_SUBJECT, names.subject),
            (CKA_ID, hash.as_ref()),
        ],
        &[
            (CKA_CLASS, &CKO_NSS_TRUST),
            (CKA_CERT_SHA1_HASH, hash.as_ref()),
            (CKA_TRUST_SERVER_AUTH, &CKT_NSS_TRUSTED_DELEGATOR),
            (CKA_TRUST_CLIENT_AUTH, &CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_CODE_SIGNING, &CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_EMAIL_PROTECTION, &CKT_NSS_MUST_VERIFY_TRUST),
            (CKA_TRUST_STEP_UP_APPROVED, &[0]),
        ],
    ];
    let objects = objects.map(|own| own.iter().chain(&common).copied().collect::<BTreeMap<_, _>>());

    let attributes: BTreeSet<u32> = objects.iter().flat_map(BTreeMap::keys).copied().collect();
    let columns =
        attributes.iter().fold("id".to_owned(), |columns, attribute| format!("{columns}, a{attribute:x}"));
    let mut rows = Vec::new();
    for (id, object) in (1..).zip(&objects) {
        let values =
            attributes.iter().map(|name| object.get(name).map_or(Value::Null, |bytes| Value::Blob(bytes)));
        rows.push([Value::Integer(id)].into_iter().chain(values).collect());
    }
    sqlite::database("nssPublic", &columns, &rows).context("the CA's certificate is too large")
}
