//! nginx, HAProxy and Squid as transparent proxies, each on a machine of its own.
//!
//! They run on every core with logging off, and know the server's address in advance.

use std::net::IpAddr;

use evalguard_tests::{Background, CommandExt, Lab, Namespace, wait_until};

pub const PACKAGES: &[&str] = &["haproxy", "libnginx-mod-stream", "nftables", "nginx", "squid-openssl"];

/// Connections of this user to port 443 go to the proxy.
pub const CLIENT_UID: u32 = 60_000;
/// Where the proxy must listen, on 127.0.0.1.
pub const PORT: u16 = 3129;

pub const CONGESTION: &str = "ipv4/tcp_congestion_control";

/// A running proxy. Run its clients with `machine.command_as(CLIENT_UID, …)`.
pub struct Peer {
    pub name: &'static str,
    pub machine: Namespace,
    _process: Background,
}

impl Peer {
    /// `config` follows the settings of the processes, and so starts with `http` or `stream`.
    pub fn nginx(lab: &Lab, config: &str) -> Self {
        let config = format!(
            "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
             daemon off;
             pid /run/nginx.pid;
             worker_processes auto;
             worker_rlimit_nofile 16384;
             events {{ worker_connections 8192; }}
             {config}"
        );
        Self::start(lab, "nginx", &config, "nginx -e stderr -c /run/proxy.conf")
    }

    /// `config` continues the `defaults` section. HAProxy starts a thread for each core by itself.
    pub fn haproxy(lab: &Lab, config: &str) -> Self {
        let config = format!(
            "global
               maxconn 1000
               tune.bufsize 65536
               tune.pipesize 1048576
             defaults
               timeout connect 10s
               timeout client 60s
               timeout server 60s
             {config}\n"
        );
        Self::start(lab, "HAProxy", &config, "haproxy -db -f /run/proxy.conf")
    }

    /// `config` has the `ssl_bump` and access rules. Its CA is /run/squid.pem on its machine.
    pub fn squid(lab: &Lab, port_options: &str, config: &str) -> Self {
        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        let config = format!(
            "workers {workers}
             visible_hostname lab
             pid_filename none
             access_log none
             cache_log /dev/null
             cache deny all
             cache_mem 0
             pinger_enable off
             max_filedescriptors 16384
             read_ahead_gap 1 MB
             sslcrtd_program /usr/lib/squid/security_file_certgen
             http_port 127.0.0.1:3128
             https_port 127.0.0.1:{PORT} intercept ssl-bump tls-cert=/run/squid.pem {port_options}
             {config}\n"
        );
        let start = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=squid \
                       -keyout - -out - >/run/squid.pem
                     install -d -o proxy /run/squid
                     squid --foreground -d 1 -f /run/proxy.conf";
        Self::start(lab, "Squid", &config, start)
    }

    fn start(lab: &Lab, name: &'static str, config: &str, script: &str) -> Self {
        // With a machine each, the others do not pay for this one's connection tracking.
        let (machine, _) = lab.add_machine();
        machine
            .sysctl(CONGESTION, &lab.node().sh(&format!("cat /proc/sys/net/{CONGESTION}")).success().stdout);
        machine.cover("/dev/shm");
        machine.write("/run/proxy.conf", config);
        let redirect = format!(
            "table ip proxy {{
               chain output {{
                 type nat hook output priority -100
                 meta skuid {CLIENT_UID} tcp dport 443 redirect to :{PORT}
               }}
             }}\n"
        );
        machine.command("nft").args(["-f", "-"]).outcome_with_input(redirect).success();
        let mut process = machine.command("sh").args(["-ec", script]).background();
        wait_until(&format!("{name} listens"), || {
            assert!(process.is_running(), "{name} did not start:\n{}", process.stderr());
            !machine.sh(&format!("ss -Hltn sport = {PORT}")).stdout.is_empty()
        });
        Self { name, machine, _process: process }
    }
}

/// The three, passing on TLS connections whose hello names `host`, and no others.
pub fn checking_names(lab: &Lab, host: &str, address: IpAddr) -> [Peer; 3] {
    let nginx = format!(
        "stream {{
           map $ssl_preread_server_name $target {{ {host} allowed; }}
           upstream allowed {{ server {address}:443; }}
           server {{
             listen 127.0.0.1:{PORT} reuseport;
             ssl_preread on;
             proxy_buffer_size 256k;
             proxy_pass $target;
           }}
         }}"
    );
    let haproxy = format!(
        "  mode tcp
           option splice-auto
           option tcp-smart-connect
         listen names
           bind 127.0.0.1:{PORT}
           tcp-request inspect-delay 5s
           tcp-request content accept if {{ req.ssl_sni -i {host} }}
           tcp-request content reject
           server allowed {address}:443"
    );
    let squid = format!(
        "acl hello at_step SslBump1
         acl allowed ssl::server_name {host}
         ssl_bump peek hello
         ssl_bump splice allowed
         ssl_bump terminate all
         http_access allow all"
    );
    [Peer::nginx(lab, &nginx), Peer::haproxy(lab, &haproxy), Peer::squid(lab, "", &squid)]
}
