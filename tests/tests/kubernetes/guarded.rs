//! What a guarded pod can and cannot do.

use std::net::IpAddr;

use evalguard_tests::address::{LINK_LOCAL, NODE_V4};
use evalguard_tests::containers::seal::Driver;
use evalguard_tests::{CommandExt, binary, json, wait_until};

use crate::site::{REAL_KEY, Site, container, example, pod, policy};

const HELLO: &str = "hello from maps.example.net";

pub fn a_pod_is_guarded_from_its_first_instruction(site: &Site) {
    let mut first = pod("first", Some("maps"), &site.tell("main"));
    let init = format!("{}; curl -sS https://maps.example.net/init", site.tell("init"));
    first["spec"]["initContainers"] = json!([container("init", &init)]);
    first["spec"]["containers"][0]["securityContext"] = json!({"readOnlyRootFilesystem": true});
    site.start(&first);
    site.sh("kubectl logs first --container init 2>&1")
        .stdout_has(HELLO)
        .stdout_has("Operation not permitted");
    site.exec("first", "curl -sS https://maps.example.net").success().stdout_has(HELLO);
    // A client that reads no variable finds the CA in the image's own bundle.
    site.exec("first", "env -i /usr/bin/curl -sS https://maps.example.net").success().stdout_has(HELLO);
    site.exec("first", "curl -sS https://docs.example.net/first").exits(6);
    site.exec("first", "probe 40 1 socketcall").stdout_has("Function not implemented");
    // Packet sockets, vsock, and vsock with bits that the runtime's own profile trips over.
    for socket in ["17 3", "40 1", "0x100000028 1"] {
        site.exec("first", &format!("probe {socket}")).stdout_has("Operation not permitted");
    }

    let debug = format!("{}; curl -sS https://maps.example.net; probe 17 3; echo done", site.tell("debug"));
    let mut kubectl = site.command("kubectl");
    kubectl.args([
        "debug",
        "first",
        "--image=lab:1",
        "--container=debug",
        "--profile=general",
        "--",
        "sh",
        "-c",
    ]);
    kubectl.arg(debug).outcome().success();
    let said = site.until("kubectl logs first --container debug", "done");
    assert!(said.contains(HELLO) && !said.contains("opened"), "{said}");
    assert!(["init", "main", "debug"].iter().all(|word| !site.witness.saw(word)));

    let job = site.job("first");
    assert_eq!((&job["state"], &job["labels"]["namespace"]), (&json!("enforcing"), &json!("evals")));
    let log = site.log(&job, json!({"event": "deny", "host": "docs.example.net"}));
    // With `ndots:5`, each look-up came first with every search domain.
    log.assert_lacks(json!({"event": "deny", "host": "maps.example.net.evals.svc.cluster.local"}));
    site.evalguard("status").success().stdout_has("NAMESPACE").stdout_has(" first ");
    site.described("first", "first denial: 203.0.113.");
}

pub fn each_class_of_service_is_guarded(site: &Site) {
    let size = json!({"cpu": "200m", "memory": "64Mi"});
    let classes = [
        ("guaranteed", json!({"limits": size}), ["/kubepods/pod", "/kubepods.slice/kubepods-pod"]),
        ("burstable", json!({"requests": size}), ["/burstable/pod", "/kubepods-burstable-pod"]),
        ("besteffort", json!({}), ["/besteffort/pod", "/kubepods-besteffort-pod"]),
    ];
    for (name, resources, _) in &classes {
        let mut pod = pod(name, Some("maps"), &site.tell(name));
        pod["spec"]["containers"][0]["resources"] = resources.clone();
        site.create(&pod).success();
    }
    for (name, _, [cgroupfs, systemd]) in classes {
        site.ready(name);
        let job = site.job(name);
        let place = if site.seal.driver() == Driver::Systemd { systemd } else { cgroupfs };
        assert!(job["cgroup"].as_str().unwrap().contains(place), "{job}");
        site.log(&job, json!({"event": "deny", "port": 7000}));
        assert!(!site.witness.saw(name));
        // Its job ends with its cgroup.
        site.sh(&format!("kubectl delete pod {name} --wait=false")).success();
        site.log(&job, json!({"event": "end"}));
    }
}

pub fn a_link_local_resolver_hears_only_listed_names(site: &Site) {
    site.start(&pod("link-local", Some("maps"), ""));
    let resolver = site.exec("link-local", "cat /etc/resolv.conf");
    resolver.stdout_has(&format!("nameserver {LINK_LOCAL}")).stdout_has("ndots:5");
    site.exec("link-local", "curl -sS https://maps.example.net").success().stdout_has(HELLO);
    site.exec("link-local", "curl -sS https://secret.example.org").exits(6);
    let log = site.log(&site.job("link-local"), json!({"event": "deny", "host": "secret.example.org"}));
    log.assert_count(json!({"event": "deny"}), 1);
    let asked = site.local_dns.names_asked();
    let is_listed = |name: &String| name.trim_end_matches('.') == "maps.example.net";
    assert!(!asked.is_empty() && asked.iter().all(is_listed), "{asked:?}");
}

pub fn a_pod_reaches_an_allowed_service_and_nothing_else_in_the_cluster(site: &Site) {
    let serve = "httpd -p 8080 -h /www; httpd -p 8081 -h /www";
    let mut web = pod("web", None, serve);
    web["metadata"]["labels"]["app"] = "web".into();
    site.create(&web).success();
    let spec = json!({"clusterIP": "10.202.0.11", "selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]});
    site.create(&json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec}))
        .success();

    // Its own name server and hosts entry would send the allowed name to another server.
    let steered: IpAddr = site.docs.v4();
    let own_address = site.lab.fresh_addresses()[0];
    let own_dns = site.lab.add_dns(site.lab.outside(), &[own_address]);
    own_dns.set("maps.example.net", &[steered]);
    let mut client = pod("client", Some("maps"), serve);
    client["spec"]["dnsPolicy"] = "None".into();
    client["spec"]["dnsConfig"] = json!({
        "nameservers": [own_address],
        "searches": ["evals.svc.cluster.local", "corp.example"],
        "options": [{"name": "ndots", "value": "5"}],
    });
    client["spec"]["hostAliases"] = json!([{"ip": steered, "hostnames": ["maps.example.net"]}]);
    let main = &mut client["spec"]["containers"][0];
    main["readinessProbe"] = json!({"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 10});
    site.start(&client);
    site.ready("web");

    site.until(
        "kubectl exec client -- curl -sS http://web.evals.svc.cluster.local",
        "hello from the container",
    );
    site.exec("client", "curl -sS https://maps.example.net/steered").exits(7);
    site.exec("client", "echo >/etc/hosts; curl -sS https://maps.example.net").success().stdout_has(HELLO);
    assert!(own_dns.queries().is_empty());
    assert!(site.docs.hellos().iter().all(|name| name.as_deref() != Some("maps.example.net")));

    let [web, client] = ["web", "client"].map(|pod| site.field(pod, ".status.podIP"));
    for target in
        ["https://10.202.0.1".into(), format!("https://{NODE_V4}:10250"), format!("http://{web}:8080")]
    {
        site.exec("web", &format!("curl -ksS {target}")).success();
        site.exec("client", &format!("curl -ksS {target}")).exits(7);
    }
    site.exec("client", &format!("curl -sS http://localhost:8081 http://{client}:8081")).success();
    site.exec("web", &format!("curl -sS --max-time 1 http://{client}:8081")).failure();
    let job = site.job("client");
    let log = site.log(&job, json!({"event": "deny", "address": "10.202.0.1", "reason": "private"}));
    log.assert_lacks(json!({"event": "deny", "protocol": "dns"}));
}

pub fn a_pod_has_tokens_and_never_a_real_credential(site: &Site) {
    site.sh(&format!("kubectl create secret generic maps --from-literal=key={REAL_KEY}")).success();
    let from_secret =
        |name| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": "maps", "key": "key"}}});
    let mut keyed = pod("keyed", Some("maps"), "");
    keyed["spec"]["containers"][0]["env"] = json!([from_secret("MAPS_KEY")]);

    let mut leaky = pod("leaky", Some("maps"), "");
    let mut containers =
        ["renamed", "mounted", "foreign", "doubled"].map(|name| container(name, "echo started"));
    containers[0]["env"] = json!([from_secret("OTHER")]);
    containers[1]["volumeMounts"] = json!([{"name": "key", "mountPath": "/key"}]);
    containers[2]["env"] =
        json!([{"name": "GITHUB_TOKEN", "value": format!("ghp_{}", "aB3xK9mQ7zR2".repeat(3))}]);
    // The image sets this one too.
    containers[3]["env"] = json!([from_secret("DECLARED_KEY")]);
    leaky["spec"]["containers"] = json!(containers);
    leaky["spec"]["volumes"] = json!([{"name": "key", "secret": {"secretName": "maps"}}]);
    site.create(&leaky).success();

    site.start(&keyed);
    site.exec("keyed", "env; cat /proc/1/environ").success().stdout_has("MAPS_KEY=").never_says(REAL_KEY);
    site.exec("keyed", "curl -fsS -H \"Authorization: Bearer $MAPS_KEY\" https://maps.example.net/keyed")
        .success();
    let seen = site.maps.requests().into_iter().find(|request| request.target == "/keyed").unwrap();
    assert_eq!(seen.header("authorization").unwrap(), format!("Bearer {REAL_KEY}"));

    let doubled = "both its image and its pod set DECLARED_KEY";
    for cause in ["OTHER holds the real credential", "its volume at /key holds", "GITHUB_TOKEN", doubled] {
        let said = site.until("kubectl get pod leaky --output jsonpath={.status}", cause);
        assert!(!said.contains(REAL_KEY) && !said.contains("containerID"), "{said}");
    }
    site.sh("kubectl delete pod leaky keyed --wait=false").success();
}

pub fn a_rule_selects_whatever_the_label_says(site: &Site) {
    let mut ruled = pod("ruled", Some("maps"), "");
    ruled["metadata"]["namespace"] = "ruled".into();
    ruled["metadata"]["labels"]["app"] = "sandbox".into();
    site.create(&ruled).success();
    site.ready("ruled --namespace ruled");
    site.exec("ruled --namespace ruled", "curl -sS https://maps.example.net").exits(6);
    for edit in [
        "label pod ruled app-",
        "label pod ruled evalguard.run=another",
        "annotate pod ruled evalguard.admitted-",
        r#"patch pod ruled --subresource status --patch '{"metadata": {"labels": {"app": "other"}}}'"#,
    ] {
        site.sh(&format!("kubectl --namespace ruled {edit}")).failure().stderr_has("cannot change");
    }
    site.sh("kubectl --namespace ruled label pod ruled note=fine").success();
}

pub fn restarts_keep_the_budget_and_a_trip_is_an_event(site: &Site) {
    let mut restarts = pod("restarts", Some("tight"), "");
    restarts["spec"]["containers"] =
        json!([container("main", "curl -sS https://maps.example.net/again; exit 1")]);
    site.create(&restarts).success();
    site.described("restarts", "tripped its `requests` budget of 2");
    assert_eq!(site.job("restarts")["state"], "tripped");
    site.sh("kubectl delete pod restarts").success();
    assert_eq!(site.maps.requests().iter().filter(|request| request.target == "/again").count(), 2);
}

pub fn a_runs_logs_from_two_nodes_give_one_report(site: &Site) {
    let spec = json!({"restartPolicy": "Never", "containers": [container("main", "curl -fsS https://maps.example.net")]});
    let template = json!({"metadata": {"labels": {"evalguard.policy": "maps"}}, "spec": spec});
    let spec = json!({"completions": 2, "parallelism": 2, "template": template});
    site.create(
        &json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "sweep"}, "spec": spec}),
    )
    .success();
    site.sh("kubectl wait --for=condition=Complete --timeout=100s job/sweep").success();

    // A second node, with a state directory of its own and the same Secrets.
    let mut other = site.lab.add_machine().0.command(binary());
    let secrets = site.seal.directory();
    other.env("EVALGUARD_LOG_KEY", secrets.join("log.key"));
    other.env("EVALGUARD_SHIP_CONFIG", secrets.join("ship.toml"));
    other.args(["run", "--job=evals.sweep-elsewhere", "--run=sweep", "--", "true"]).outcome().success();

    let shipped = || {
        let mut segments = site.store.requests();
        segments.retain(|put| put.method == "PUT" && put.target.contains("evals.sweep-"));
        segments
            .iter()
            .map(|put| (put.target.split('?').next().unwrap().to_owned(), put.body.clone()))
            .collect()
    };
    let ends = |segments: &std::collections::BTreeMap<String, Vec<u8>>| {
        segments.values().filter(|body| String::from_utf8_lossy(body).contains(r#""event":"end""#)).count()
    };
    wait_until("all the logs are shipped", || ends(&shipped()) == 3);
    for (key, body) in shipped() {
        site.seal.write(key.trim_start_matches('/'), body).unwrap();
    }
    // The files above stand for the download.
    let script = example("aws s3 sync").replace("evalguard", &binary().display().to_string());
    let report = site.sh(&format!("aws() {{ :; }}\n{} --json", script.trim_end())).success().json();
    let jobs = report["jobs"].as_array().unwrap();
    assert_eq!(jobs.len(), 3, "{report:#}");
    assert!(jobs.iter().all(|job| job["run"] == "sweep" && job["verdict"] == "clean"), "{report:#}");
}

pub fn a_policy_reloads_and_a_bad_one_changes_nothing(site: &Site) {
    let set = |text: &str| {
        let patch = json!({"data": {"live.toml": policy(text)}}).to_string();
        let mut kubectl = site.command("kubectl");
        kubectl.args([
            "patch",
            "--namespace=evalguard",
            "configmap/evalguard-policies",
            "--field-manager=helm",
        ]);
        kubectl.args(["--patch", &patch]).outcome().success();
    };
    site.start(&pod("live", Some("live"), ""));
    site.exec("live", "curl -sS https://docs.example.net").exits(6);
    set("allow = ['docs.example.net']");
    site.until("kubectl exec live -- curl -sS https://docs.example.net", "hello from docs");
    site.exec("live", "curl -sS https://maps.example.net").exits(6);
    set("alow = ['maps.example.net']");
    site.until(
        "kubectl get events --namespace evalguard",
        "the policy live is invalid, so the old one stays",
    );
    site.start(&pod("later", Some("live"), ""));
    for pod in ["live", "later"] {
        site.exec(pod, "curl -sS https://docs.example.net").success();
    }
    site.sh("kubectl delete pod live later --wait=false").success();
}

pub fn a_frozen_or_killed_pod_stays_so_and_can_be_deleted(site: &Site) {
    let script = |name| format!("curl -sS https://maps.example.net/{name}/[1-2]");
    for name in ["freeze", "kill"] {
        site.create(&pod(name, Some(name), &script(name))).success();
    }
    site.described("freeze", "on_trip is \"freeze\"");
    let events = format!("cat {}/cgroup.events", site.job("freeze")["cgroup"].as_str().unwrap());
    site.until(&events, "frozen 1");
    site.described("kill", "evalguard refuses this: its `requests` budget has tripped");
    let jobs = ["freeze", "kill"].map(|name| site.job(name));
    site.sh("kubectl delete pod freeze kill").success();
    for job in jobs {
        site.log(&job, json!({"event": "end", "requests": 1}));
    }
}
