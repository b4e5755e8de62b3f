//! Calling the API server from inside a pod.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{Method, Request};
use serde_json::Value;
use ureq::tls::{PemItem, TlsConfig, parse_pem};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct Cluster {
    client: ureq::Agent,
    url: String,
}

impl Cluster {
    /// `None` outside a pod.
    pub fn find() -> Result<Option<Self>> {
        let [Ok(host), Ok(port)] = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"].map(std::env::var)
        else {
            return Ok(None);
        };
        let pem = account("ca.crt")?;
        let roots = parse_pem(pem.as_bytes()).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        });
        let tls = TlsConfig::builder()
            .root_certs(roots.collect::<Vec<_>>().into())
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let config =
            ureq::Agent::config_builder().tls_config(tls.build()).proxy(None).http_status_as_error(false);
        let client = config.timeout_global(Some(Duration::from_secs(10))).build().into();
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        Ok(Some(Self { client, url: format!("https://{host}:{port}") }))
    }

    pub fn namespace(&self) -> Result<String> {
        account("namespace")
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        self.call(Method::GET, path, String::new())
    }

    pub fn send(&self, method: Method, path: &str, object: &Value) -> Result<Value> {
        self.call(method, path, object.to_string())
    }

    fn call(&self, method: Method, path: &str, body: String) -> Result<Value> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url))
            // The kubelet replaces the token every hour.
            .header("authorization", format!("Bearer {}", account("token")?.trim()))
            .header("content-type", "application/json");
        let mut response = self.client.run(request.body(body)?).context("cannot reach the API server")?;
        let answer: Value = serde_json::from_slice(&response.body_mut().read_to_vec()?).unwrap_or_default();
        let (status, message) = (response.status(), answer["message"].as_str().unwrap_or_default());
        ensure!(status.is_success(), "the API server answered {status}: {message}");
        Ok(answer)
    }
}

fn account(file: &str) -> Result<String> {
    fs::read_to_string(Path::new(ACCOUNT).join(file)).with_context(|| format!("cannot read {ACCOUNT}/{file}"))
}
