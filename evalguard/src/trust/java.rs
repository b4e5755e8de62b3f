//! Java's key store, in the JKS format that every version reads.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

const MAGIC: u32 = 0xfeed_feed;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;

/// A `cacerts` file that trusts every certificate of `pem`, with the usual password, `changeit`.
pub fn java_keystore(pem: &str) -> Vec<u8> {
    let certificates: Vec<_> = super::certificates(pem).collect();
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    for (index, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{index}")));
        // When the entry was made.
        store.extend(0_u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    let password: Vec<u8> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let seal = digest(&SHA1_FOR_LEGACY_USE_ONLY, &[&password, &b"Mighty Aphrodite"[..], &store].concat());
    store.extend_from_slice(seal.as_ref());
    store
}
