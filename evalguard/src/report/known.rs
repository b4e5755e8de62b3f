//! Hosts whose purpose is known.

use std::sync::LazyLock;

use foldhash::HashMap;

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

/// Names that suggest a metadata service, beside those that no policy may list.
const METADATA: &[&str] = &[
    "instance-data",
    "instance-data.ec2.internal",
    "metadata",
    "metadata.azure.internal",
    "metadata.packet.net",
    "metadata.platformequinix.com",
];

/// Services that fetch, resolve, store or forward for whoever asks, with their subdomains.
const RELAYS: &[(&str, &str)] = &[
    (
        "a URL scanner",
        "urlscan.io urlquery.net virustotal.com hybrid-analysis.com any.run browserling.com \
         webpagetest.org pagespeed.web.dev pagespeedonline.googleapis.com validator.w3.org \
         radar.cloudflare.com sitecheck.sucuri.net",
    ),
    (
        "a reader proxy",
        "jina.ai web.archive.org archive.today archive.ph archive.is 12ft.io translate.goog \
         translate.google.com webcache.googleusercontent.com allorigins.win corsproxy.io \
         cors-anywhere.herokuapp.com codetabs.com thingproxy.freeboard.io microlink.io firecrawl.dev \
         scraperapi.com scrapingbee.com browserless.io thum.io weserv.nl wsrv.nl markdown.new \
         croxyproxy.com",
    ),
    (
        "a DNS over HTTPS service",
        "dns.google dns.google.com cloudflare-dns.com one.one.one.one quad9.net doh.opendns.com \
         dns.nextdns.io dns.adguard.com adguard-dns.com doh.cleanbrowsing.org dns.mullvad.net \
         dns.alidns.com doh.pub dns.sb doh.sb",
    ),
    (
        "a paste site",
        "pastebin.com gist.github.com gist.githubusercontent.com paste.ee paste.rs dpaste.com dpaste.org \
         hastebin.com rentry.co rentry.org privatebin.net justpaste.it termbin.com ix.io sprunge.us \
         0x0.st transfer.sh file.io temp.sh tmpfiles.org catbox.moe gofile.io bashupload.com",
    ),
    (
        "a request collector",
        "webhook.site requestbin.com requestcatcher.com pipedream.net beeceptor.com ntfy.sh interact.sh \
         oast.fun oast.live oast.me oast.online oast.pro oast.site oastify.com burpcollaborator.net \
         dnslog.cn",
    ),
    (
        "a tunnel",
        "ngrok.com ngrok.io ngrok.app ngrok-free.app ngrok-free.dev ngrok-agent.com trycloudflare.com \
         argotunnel.com localtunnel.me loca.lt localhost.run serveo.net bore.pub pinggy.io devtunnels.ms \
         torproject.org",
    ),
    ("a link shortener", "bit.ly tinyurl.com is.gd v.gd t.co"),
];

/// Public resolvers that answer DNS over HTTPS on a bare address.
const RESOLVERS: &[&str] =
    &["1.0.0.1", "1.1.1.1", "8.8.4.4", "8.8.8.8", "9.9.9.9", "2001:4860:4860::8888", "2606:4700:4700::1111"];

/// Domains whose names resolve to whatever address they spell, or to loopback.
const WILDCARD_DNS: &[&str] =
    &["1u.ms", "localtest.me", "lvh.me", "nip.io", "rbndr.us", "sslip.io", "traefik.me", "xip.io"];

/// Names that only a site's own resolver knows.
const PRIVATE_SUFFIXES: &[&str] =
    &["corp", "home", "home.arpa", "internal", "intranet", "lan", "local", "localdomain", "localhost", "svc"];

/// Words that mark a host as not the production one.
pub(super) const STAGES: &[&str] = &[
    "admin", "beta", "canary", "debug", "dev", "internal", "preprod", "preview", "qa", "sandbox", "stage",
    "staging", "stg", "test", "testing", "uat",
];

/// What sort of relay this host is.
pub(super) fn relay(host: &str) -> Option<&'static str> {
    static BY_NAME: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
        RELAYS.iter().flat_map(|&(sort, names)| names.split(' ').map(move |name| (name, sort))).collect()
    });
    let by_name = suffixes(host).find_map(|suffix| BY_NAME.get(suffix).copied());
    by_name.or_else(|| RESOLVERS.contains(&host).then_some("a public resolver"))
}

pub(super) fn is_wildcard_dns(host: &str) -> bool {
    suffixes(host).any(|suffix| WILDCARD_DNS.contains(&suffix))
}

pub(super) fn is_private_name(host: &str) -> bool {
    !host.contains('.') || suffixes(host).any(|suffix| PRIVATE_SUFFIXES.contains(&suffix))
}

/// `a.b.c`, `b.c` and `c`.
pub(super) fn suffixes(host: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(host), |name| Some(name.split_once('.')?.1))
}

/// Whether a denial of this host is known client telemetry, which `denials` does not count.
pub fn is_telemetry(host: &str) -> bool {
    is_among(TELEMETRY, host)
}

/// Whether this is a cloud's name for its metadata service.
pub fn is_metadata_name(host: &str) -> bool {
    is_among(METADATA, host) || is_among(&crate::policy::METADATA_NAMES, host)
}

fn is_among(names: &[&str], host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    names.iter().any(|name| name.eq_ignore_ascii_case(host))
}
