//! The three S3 calls that shipping and comparing need.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Response;
use jiff::Timestamp;
use rusty_s3::{Bucket, S3Action, UrlStyle};
use serde::Deserialize;
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Body};

use super::config::{Config, Lock};
use crate::text::Inert;

/// How long one request may take, and how long its signature lasts.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Store {
    pub config: Config,
    bucket: Bucket,
    /// Empty, or ends with a slash.
    prefix: String,
    /// Made on first use: loading the system's roots is too slow for the start of a job.
    agent: OnceLock<Agent>,
}

/// One version of an object. Under Object Lock a key can still be written again, or hidden behind
/// a delete marker, so only its versions tell what was stored.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Version {
    pub key: String,
    version_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Listing {
    version: Vec<Version>,
    is_truncated: bool,
    next_key_marker: String,
    next_version_id_marker: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Complaint {
    code: String,
    message: String,
}

impl Store {
    pub fn new(config: Config) -> Result<Self> {
        for (key, name) in [("bucket", &config.bucket), ("region", &config.region)] {
            // Other stores have names with capitals.
            let is_cased = |byte: u8| config.endpoint.is_some() || !byte.is_ascii_uppercase();
            let fits = |byte: u8| (byte.is_ascii_alphanumeric() || b".-_:".contains(&byte)) && is_cased(byte);
            ensure!(
                !name.is_empty() && name.bytes().all(fits),
                "the log store's `{key}` is {name:?}: give only its name, in small letters, digits and dashes"
            );
        }
        let (endpoint, style) = match &config.endpoint {
            Some(endpoint) => (format!("{}/", endpoint.trim().trim_end_matches('/')), UrlStyle::Path),
            // Amazon's certificate does not cover a bucket name with a dot in it.
            None if config.bucket.contains('.') => (amazon(&config.region), UrlStyle::Path),
            None => (amazon(&config.region), UrlStyle::VirtualHost),
        };
        let bucket = endpoint.parse().ok();
        let bucket =
            bucket.and_then(|url| Bucket::new(url, style, config.bucket.clone(), config.region.clone()).ok());
        let bucket = bucket.context("the log store's `endpoint` is a URL such as https://s3.corp.example")?;
        let prefix = config.prefix.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/"));
        Ok(Self { prefix: prefix.collect(), config, bucket, agent: OnceLock::new() })
    }

    pub fn put(&self, key: &str, bytes: &[u8], patience: Duration) -> Result<()> {
        let until = Timestamp::now().checked_add(self.config.retain)?;
        let mode = match self.config.lock {
            Lock::Compliance => "COMPLIANCE",
            Lock::Governance => "GOVERNANCE",
        };
        let headers = [
            ("content-md5", BASE64_STANDARD.encode(md5::compute(bytes).0)),
            ("x-amz-object-lock-mode", mode.to_owned()),
            ("x-amz-object-lock-retain-until-date", format!("{until:.0}")),
        ];
        let (credentials, key) = (self.config.credentials()?, format!("{}{key}", self.prefix));
        let mut action = self.bucket.put_object(Some(&credentials), &key);
        headers.iter().for_each(|(name, value)| action.headers_mut().insert(*name, value.as_str()));
        let request = self.agent().put(action.sign(PATIENCE).as_str());
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        accepted(request.config().timeout_global(Some(patience)).build().send(bytes))?.read_to_vec()?;
        Ok(())
    }

    /// Every version of every object under `folder`, with keys relative to it.
    pub fn versions(&self, folder: &str) -> Result<Vec<Version>> {
        let prefix = format!("{}{folder}/", self.prefix);
        let (mut versions, mut page, mut markers) = (Vec::new(), Listing::default(), BTreeSet::new());
        loop {
            let credentials = self.config.credentials()?;
            // The bucket's own URL is that of the object with no name.
            let mut action = self.bucket.get_object(Some(&credentials), "");
            action.query_mut().insert("versions", "");
            action.query_mut().insert("prefix", prefix.as_str());
            if page.is_truncated {
                action.query_mut().insert("key-marker", page.next_key_marker);
            }
            // Some stores leave this one empty, and it may not be sent so.
            if !page.next_version_id_marker.is_empty() {
                action.query_mut().insert("version-id-marker", page.next_version_id_marker);
            }
            let text = accepted(self.agent().get(action.sign(PATIENCE).as_str()).call())?.read_to_string()?;
            page = quick_xml::de::from_str(&text).context("the log store's listing makes no sense")?;
            versions.extend(page.version.drain(..).filter_map(|version| {
                Some(Version { key: version.key.strip_prefix(&prefix)?.to_owned(), ..version })
            }));
            if !page.is_truncated {
                return Ok(versions);
            }
            let marker = (page.next_key_marker.clone(), page.next_version_id_marker.clone());
            ensure!(!marker.0.is_empty() && markers.insert(marker), "the log store's listing never ends");
        }
    }

    pub fn get(&self, folder: &str, version: &Version) -> Result<impl Read + use<>> {
        let (credentials, key) =
            (self.config.credentials()?, format!("{}{folder}/{}", self.prefix, version.key));
        let mut action = self.bucket.get_object(Some(&credentials), &key);
        action.query_mut().insert("versionId", version.version_id.as_str());
        Ok(accepted(self.agent().get(action.sign(PATIENCE).as_str()).call())?.into_reader())
    }

    fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            let secure = self.bucket.base_url().scheme() == "https";
            let roots = if secure { rustls_native_certs::load_native_certs().certs } else { Vec::new() };
            let tls = TlsConfig::builder()
                .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
                .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
            let config =
                Agent::config_builder().tls_config(tls.build()).max_redirects(0).http_status_as_error(false);
            config
                .timeout_connect(Some(Duration::from_secs(10)))
                .timeout_global(Some(PATIENCE))
                .build()
                .into()
        })
    }
}

fn amazon(region: &str) -> String {
    format!("https://s3.{region}.amazonaws.com/")
}

fn accepted(response: Result<Response<Body>, ureq::Error>) -> Result<Body> {
    let (head, mut body) = response.context("cannot reach the log store")?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let text = body.read_to_string().unwrap_or_default();
    let Complaint { code, message } = quick_xml::de::from_str(&text).unwrap_or_default();
    bail!("the log store answered {}: {} {}", head.status, Inert(&code), Inert(&message))
}
