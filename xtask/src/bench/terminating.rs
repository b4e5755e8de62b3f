//! The servers of the `request` rows, and the peers set up to do the gateway's work: end TLS, check
//! the host, method and path, and send the request on over verified TLS.
//!
//! All of them use P-256 certificates and AES-128-GCM, and keep their connections to the servers.

use std::net::{IpAddr, TcpListener};

use evalguard_tests::{Background, CA_FILE, CommandExt, Lab, wait_until};

use super::peers::{PORT, Peer};
use super::sink;

/// nginx, for small answers and a large file.
pub const FILES: &str = "files.example.net";
/// `streams.py`, for timed events.
pub const STREAMS: &str = "streams.example.net";
/// [`sink`], for uploads. nginx would answer before it has read them.
pub const SINK: &str = "sink.example.net";

const CIPHER: &str = "TLS_AES_128_GCM_SHA256";

pub struct Origins {
    files: IpAddr,
    streams: IpAddr,
    sink: IpAddr,
    /// A certificate for all the names, and its key.
    pem: String,
    _processes: [Background; 2],
}

fn nginx_tls(pem: &str) -> String {
    format!(
        "access_log off;
         keepalive_requests 100000000;
         client_max_body_size 0;
         client_body_temp_path /run/body;
         ssl_protocols TLSv1.3;
         ssl_conf_command Ciphersuites {CIPHER};
         ssl_certificate {pem};
         ssl_certificate_key {pem};"
    )
}

pub fn origins(lab: &Lab) -> Origins {
    let [files, streams, sink] = [FILES, STREAMS, SINK].map(|name| {
        let [address, _] = lab.fresh_addresses();
        lab.dns().set(name, &[address]);
        address
    });
    let (certificate, key) = lab.authority().issue(&[FILES, STREAMS, SINK]);
    let pem = lab.write("work/site.pem", certificate.pem() + &key.serialize_pem()).display().to_string();
    lab.write("work/streams.py", include_str!("streams.py"));
    let config = format!(
        "daemon off;
         pid /run/nginx.pid;
         events {{ worker_connections 8192; }}
         http {{
           {}
           output_buffers 2 256k;
           server {{
             listen {files}:443 ssl http2 backlog=4096;
             location = /v1/small {{ return 200 'a small answer'; }}
             location = /v1/large {{ alias {}/large; }}
           }}
         }}",
        nginx_tls(&pem),
        lab.work_dir().display(),
    );
    let outside = lab.outside();
    outside.write("/run/origin.conf", config);
    let listener = outside.enter(|| TcpListener::bind((sink, 443))).expect("a fresh address is free");
    let site = pem.clone();
    std::thread::spawn(move || sink::serve(listener, &site).expect("the certificate is sound"));
    let mut processes = [
        outside.command("nginx").args(["-e", "stderr", "-c", "/run/origin.conf"]).background(),
        outside.command("python3").args(["streams.py", "serve", &streams.to_string(), &pem]).background(),
    ];
    wait_until("the servers listen", || {
        processes.iter_mut().for_each(|process| assert!(process.is_running(), "{}", process.stderr()));
        outside.sh("ss -Hltn sport = 443").stdout.lines().count() == 3
    });
    Origins { files, streams, sink, pem, _processes: processes }
}

pub fn peers(lab: &Lab, origins: &Origins) -> [Peer; 3] {
    [Peer::nginx(lab, &nginx(origins)), Peer::haproxy(lab, &haproxy(origins)), squid(lab)]
}

fn nginx(Origins { files, streams, sink, pem, .. }: &Origins) -> String {
    let site = |name: &str, address: &IpAddr, listen: &str, buffering: &str| {
        format!(
            "upstream {name} {{ server {address}:443; keepalive 128; keepalive_requests 100000000; }}
             server {{
               listen 127.0.0.1:{PORT} ssl http2 {listen};
               server_name {name};
               location /v1/ {{
                 limit_except GET POST PUT {{ deny all; }}
                 proxy_buffering {buffering};
                 proxy_pass https://{name};
               }}
             }}"
        )
    };
    format!(
        "http {{
           {}
           proxy_http_version 1.1;
           proxy_set_header Connection '';
           proxy_ssl_protocols TLSv1.3;
           proxy_ssl_conf_command Ciphersuites {CIPHER};
           proxy_ssl_server_name on;
           proxy_ssl_verify on;
           proxy_ssl_trusted_certificate {CA_FILE};
           proxy_request_buffering off;
           client_body_buffer_size 256k;
           proxy_buffers 8 64k;
           proxy_max_temp_file_size 0;
           http2_chunk_size 16k;
           {}
           {}
           {}
         }}",
        nginx_tls(pem),
        site(FILES, files, "reuseport backlog=4096", "on"),
        site(STREAMS, streams, "", "off"),
        site(SINK, sink, "", "off"),
    )
}

fn haproxy(Origins { files, streams, sink, pem, .. }: &Origins) -> String {
    let backend = |label: &str, name: &str, address: &IpAddr, protocol: &str| {
        format!(
            "backend {label}
               http-reuse always
               server only {address}:443 ssl verify required ca-file {CA_FILE} verifyhost {name} \
                 sni str({name}) ciphersuites {CIPHER} alpn {protocol}"
        )
    };
    format!(
        "  mode http
         frontend jobs
           bind 127.0.0.1:{PORT} ssl crt {pem} ciphersuites {CIPHER} alpn h2,http/1.1
           http-request deny unless {{ method GET POST PUT }} {{ path_beg /v1/ }}
           use_backend files2 if {{ hdr(host) {FILES} }} {{ fc_http_major 2 }}
           use_backend files2 if {{ hdr(host) {FILES} }} {{ path /v1/small }} {{ method GET }}
           use_backend files if {{ hdr(host) {FILES} }}
           use_backend streams if {{ hdr(host) {STREAMS} }}
           use_backend sink if {{ hdr(host) {SINK} }}
         {}
         {}
         {}
         {}
           option http-no-delay",
        backend("files2", FILES, files, "h2"),
        backend("files", FILES, files, "http/1.1"),
        backend("sink", SINK, sink, "http/1.1"),
        backend("streams", STREAMS, streams, "http/1.1"),
    )
}

/// Bumping at the first step lets Squid share its connections to the servers.
fn squid(lab: &Lab) -> Peer {
    let config = format!(
        "ssl_bump bump all
         tls_outgoing_options cafile={CA_FILE}
         client_request_buffer_max_size 1 MB
         acl hosts dstdomain -n {FILES} {STREAMS} {SINK}
         acl methods method GET POST PUT
         acl paths urlpath_regex ^/v1/
         http_access allow CONNECT
         http_access allow hosts methods paths
         http_access deny all"
    );
    Peer::squid(lab, "dynamic_cert_mem_cache_size=16MB", &config)
}
