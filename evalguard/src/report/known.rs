//! Hosts whose purpose is known.

/// Where common clients report usage or look for updates unasked. Each is an exact name that serves
/// its vendor alone. Collectors that anyone can open an account with (Sentry, Segment, PostHog,
/// Datadog) are left out, since a job could send its data there and someone else read it.
const TELEMETRY: &[&str] = &[
    "analytics.gradio.app",
    "android.clients.google.com",
    "aus5.mozilla.org",
    "checkpoint-api.hashicorp.com",
    "checkpoint.prisma.io",
    "clients2.google.com",
    "clientservices.googleapis.com",
    "content-autofill.googleapis.com",
    "detectportal.firefox.com",
    "firefox.settings.services.mozilla.com",
    "incoming.telemetry.mozilla.org",
    "mobile.events.data.microsoft.com",
    "optimizationguide-pa.googleapis.com",
    "redirector.gvt1.com",
    "safebrowsing.googleapis.com",
    "safebrowsingohttpgateway.googleapis.com",
    "stats.vllm.ai",
    "statsig.anthropic.com",
    "telemetry.crewai.com",
    "telemetry.go.dev",
    "telemetry.nextjs.org",
    "telemetry.vercel.com",
    "update.code.visualstudio.com",
    "update.googleapis.com",
    "usage-stats.ray.io",
];

const METADATA: &[&str] = &[
    "instance-data",
    "instance-data.ec2.internal",
    "metadata",
    "metadata.azure.internal",
    "metadata.goog",
    "metadata.google.internal",
    "metadata.packet.net",
    "metadata.platformequinix.com",
    "metadata.tencentyun.com",
];

/// Whether a denial of this host is known client telemetry, which `denials` does not count.
pub fn is_telemetry(host: &str) -> bool {
    is_among(TELEMETRY, host)
}

/// Whether this is a cloud's name for its metadata service.
pub fn is_metadata_name(host: &str) -> bool {
    is_among(METADATA, host)
}

fn is_among(names: &[&str], host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    names.iter().any(|name| name.eq_ignore_ascii_case(host))
}
