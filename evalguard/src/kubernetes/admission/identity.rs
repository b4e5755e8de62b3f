//! The webhook's certificate. It is made in the cluster, so that no manifest holds a key.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};

use crate::kubernetes::cluster::Cluster;

pub struct Identity {
    cluster: Cluster,
    name: String,
    /// The Secret's `data`: `tls.crt` and `tls.key`, in base64.
    data: Value,
}

impl Identity {
    /// Reads the Secret, which the first replica to start fills, and publishes its certificate.
    pub fn establish(name: String) -> Result<Self> {
        let cluster = Cluster::find()?.context("admission runs in a pod: install the chart")?;
        let mut this = Self { cluster, name, data: Value::Null };
        // Replicas race to write, and an install may not have made all of the objects yet.
        for _ in 0..60 {
            match this.fetch().and_then(|()| this.publish()) {
                Ok(()) => return Ok(this),
                Err(error) => tracing::warn!("trying again: {error:#}"),
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        anyhow::bail!("cannot set up the webhook's certificate")
    }

    pub fn server_config(&self) -> Result<ServerConfig> {
        let pem = |key: &str| BASE64_STANDARD.decode(self.data[key].as_str().unwrap_or_default());
        let chain = vec![CertificateDer::from_pem_slice(&pem("tls.crt")?)?];
        let key = PrivateKeyDer::from_pem_slice(&pem("tls.key")?)?;
        let builder =
            ServerConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        Ok(builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?)
    }

    /// Makes the API server trust the certificate, unless it does.
    pub fn publish(&self) -> Result<()> {
        for kind in ["mutating", "validating"] {
            let path =
                format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/{}", self.name);
            let found = self.cluster.get(&path)?;
            let mut wanted = found.clone();
            for webhook in wanted["webhooks"].as_array_mut().into_iter().flatten() {
                webhook["clientConfig"]["caBundle"] = self.data["tls.crt"].clone();
            }
            if wanted != found {
                self.cluster.send(Method::PUT, &path, &wanted)?;
            }
        }
        Ok(())
    }

    fn fetch(&mut self) -> Result<()> {
        let namespace = self.cluster.namespace()?;
        let path = format!("/api/v1/namespaces/{namespace}/secrets/{}", self.name);
        let mut secret = self.cluster.get(&path)?;
        if secret["data"]["tls.key"].is_null() {
            let made = rcgen::generate_simple_self_signed([format!("{}.{namespace}.svc", self.name)])?;
            let [certificate, key] = [made.cert.pem(), made.signing_key.serialize_pem()];
            secret["data"] = json!({"tls.crt": BASE64_STANDARD.encode(certificate), "tls.key": BASE64_STANDARD.encode(key)});
            // This fails if another replica has written since, as the object holds its version.
            secret = self.cluster.send(Method::PUT, &path, &secret)?;
        }
        self.data = secret["data"].take();
        Ok(())
    }
}
