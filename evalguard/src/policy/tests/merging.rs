use evalguard_common::Reason;

use super::*;

fn check_of(policy: &Policy, host: &str) -> Check {
    policy.check_for(&name(host), 443).unwrap()
}

#[test]
fn lists_add_up_and_the_using_file_wins() {
    let Loaded { policy, files, .. } = loaded(&[
        ("a.toml", "use = ['b', 'more/c.toml']\nallow = ['a']\nbudget.connects = 900\nenv.pass = ['A']"),
        ("b.toml", "allow = ['b']\nbudget = {connects = 1, requests = 'unlimited', on_trip = 'kill'}"),
        (
            "more/c.toml",
            "use = ['d.toml']\nbudget = {requests = 7, on_trip = 'block'}\nenv.pass = ['A', 'C']",
        ),
        ("more/d.toml", "allow = ['d']\nbudget = {requests = 2, denials = 'unlimited'}"),
    ]);
    assert_eq!(Vec::from_iter(policy.hosts.keys().map(HostName::as_str)), ["a", "b", "d"]);
    assert_eq!(policy.env.pass, ["A", "C"]);
    let (connects, requests) = (Some(900), Some(7));
    assert_eq!(
        policy.budget,
        Budget { connects, requests, denials: None, on_trip: OnTrip::Kill, ..Budget::JOB }
    );
    assert_eq!(files, ["/p/a.toml", "/p/b.toml", "/p/more/c.toml", "/p/more/d.toml"].map(Path::new));
}

#[test]
fn a_top_level_check_passes_down_and_never_up_or_across() {
    let weak = ("weak.toml", "check = 'address'\nallow = ['weak']");
    let other = ("other.toml", "allow = ['other']\nhost = [{name = 'own', check = 'request'}]");
    let files = [("a.toml", "use = ['weak', 'other']\nallow = ['mine']"), weak, other];
    let checks = |policy: &Policy| ["mine", "weak", "other", "own"].map(|host| check_of(policy, host));
    assert_eq!(
        checks(&loaded(&files).policy),
        [Check::Request, Check::Address, Check::Request, Check::Request]
    );

    let chosen = [Check::Name, Check::Name, Check::Name, Check::Request];
    let overrides = Overrides { check: Some(Check::Name), ..Overrides::default() };
    assert_eq!(checks(&load_files(&files, &overrides).unwrap().policy), chosen);
    let top = ("a.toml", "check = 'name'\nuse = ['weak', 'other']\nallow = ['mine']");
    assert_eq!(checks(&loaded(&[top, weak, other]).policy), chosen);
}

#[test]
fn a_hosts_own_check_overrules_a_used_file_on_its_ports_unless_rules_would_be_lost() {
    let top = ("a.toml", "use = ['b']\nhost = [{name = 'h', ports = [443], check = 'name'}]");
    let policy = loaded(&[top, ("b.toml", "allow = ['h']")]).policy;
    assert_eq!(
        [80, 443].map(|port| policy.check_for(&name("h"), port)),
        [Ok(Check::Request), Ok(Check::Name)]
    );
    assert_invalid(
        &[top, ("b.toml", "host = [{name = 'h', paths = ['/v1']}]")],
        &["`paths` cannot take effect"],
    );
}

#[test]
fn files_side_by_side_must_agree() {
    let both = ("a.toml", "use = ['b', 'c']");
    let checks = [both, ("b.toml", "allow = ['h']"), ("c.toml", "check = 'name'\nallow = ['h']")];
    assert_invalid(&checks, &["two checks", "b.toml", "c.toml"]);
    assert_invalid(
        &[both, ("b.toml", "network.proxy = 'x:1'"), ("c.toml", "network.proxy = 'y:1'")],
        &["proxies"],
    );
    let twice = [both, ("b.toml", "use = ['openai']"), ("c.toml", "use = ['openai']")];
    assert_eq!(loaded(&twice).policy, valid("use = ['openai']"));
}

#[test]
fn a_preset_keeps_its_rules_when_its_host_is_named_again() {
    let host = name("api.openai.com");
    let options = Overrides { allow: vec![host.to_string()], check: Some(Check::Address), observe: false };
    let again = [
        load(Wanted::FileOrPreset(Path::new("openai")), &options, &Memory(&[])).unwrap(),
        loaded(&[("a.toml", "use = ['openai']\ncheck = 'name'\nallow = ['api.openai.com']")]),
        loaded(&[("a.toml", "use = ['b', 'openai']"), ("b.toml", "allow = ['api.openai.com']")]),
    ];
    for Loaded { policy, warnings, .. } in again {
        for port in [80, 443] {
            assert_eq!(policy.check_for(&host, port), Ok(Check::Request));
            assert_eq!(policy.judge_request(&host, port, "POST", "/v1/files"), Err(Reason::Path));
            assert!(policy.judge_request(&host, port, "POST", "/v1/responses").unwrap().refuse_hosted_tools);
        }
        assert!(warnings[0].contains("keeps the preset's methods and paths"));
    }
    let weakened = "use = ['openai']\nhost = [{name = 'api.openai.com', check = 'name'}]";
    assert_invalid(&[("a.toml", weakened)], &["cannot take effect", "preset openai"]);
    assert_invalid(&[("a.toml", "use = ['open-web']\ncheck = 'name'")], &["refuses credentials"]);
}

#[test]
fn a_preset_changes_only_in_what_is_asked_for() {
    let host = name("api.openai.com");
    let with = |keys: &str| {
        let loaded = loaded(&[("a.toml", &format!("use = ['openai']\n[[host]]\nname = '{host}'\n{keys}"))]);
        assert_eq!(loaded.warnings, [""; 0]);
        let refuses_tools =
            |path| loaded.policy.judge_request(&host, 443, "POST", path).map(|it| it.refuse_hosted_tools);
        [refuses_tools("/v1/responses"), refuses_tools("/v1/files")]
    };
    assert_eq!(with("hosted_tools = true"), [Ok(false), Err(Reason::Path)]);
    assert_eq!(with("private = ['10.0.0.0/8']"), [Ok(true), Err(Reason::Path)]);
    assert_eq!(with("paths = ['/v1/']"), [Ok(true), Ok(true)]);

    let ssh = valid("use = ['github']\nhost = [{name = 'github.com', ports = [22], check = 'address'}]");
    assert_eq!(ssh.check_for(&name("github.com"), 22), Ok(Check::Address));
    let key = "credential = [{env = 'GEMINI_API_KEY', from_file = '/k', hosts = ['generativelanguage.googleapis.com']}]";
    let sources = valid(&format!("use = ['gemini']\n{key}")).credentials.into_iter().map(|it| it.source);
    assert_eq!(Vec::from_iter(sources), [CredentialSource::File("/k".into())]);
}

#[test]
fn rules_that_a_wider_entry_undoes_get_a_warning() {
    let Loaded { policy, warnings, .. } =
        loaded(&[("a.toml", "allow = ['h']\nhost = [{name = 'h', methods = ['GET']}]")]);
    assert!(policy.judge_request(&name("h"), 443, "POST", "/").is_ok());
    assert!(warnings[0].contains("do not limit `h`"));
}

#[test]
fn a_check_left_to_the_default_is_known() {
    let refusal = |text| loaded(&[("a.toml", text)]).require_chosen_check().err().map(|it| it.to_string());
    assert!(refusal("allow = ['h']").is_some_and(|it| it.contains("`h`") && it.contains("--check")));
    assert!(refusal("use = ['github']\nallow = ['h']").is_some());
    assert!(refusal("network.open_web = true\nbudget = {connects = 1, requests = 1}").is_some());
    for chosen in [
        "",
        "check = 'request'\nallow = ['h']",
        "host = [{name = 'h', check = 'name'}]",
        "use = ['open-web']",
    ] {
        assert_eq!(refusal(chosen), None, "{chosen}");
    }
}

#[test]
fn the_command_line_adds_hosts() {
    let options =
        |allow: &str| Overrides { allow: vec![allow.to_owned()], check: Some(Check::Name), observe: true };
    let policy = load(Wanted::Empty, &options("a, B:8443"), &Memory(&[])).unwrap().policy;
    assert_eq!(policy, Policy { observe: true, ..valid("check = 'name'\nallow = ['a', 'b:8443']") });
    let invalid = load(Wanted::Empty, &options("*.example.net"), &Memory(&[])).unwrap_err();
    assert!(invalid.to_string().contains("--allow *.example.net"));
}

#[test]
fn a_name_reaches_only_the_policy_directory() {
    let files = Memory(&[("dir/ok.toml", "allow = ['h']"), ("outside.toml", "")]);
    let named =
        |name| load(Wanted::Named { directory: Path::new("/p/dir"), name }, &Overrides::default(), &files);
    assert_eq!(named("ok").unwrap().policy.hosts.len(), 1);
    for name in ["../outside", "/p/outside", "", ".ok"] {
        assert!(named(name).unwrap_err().to_string().contains("not a policy's name"), "{name}");
    }
    assert!(named("open-web").unwrap_err().to_string().contains("use = [\"open-web\"]"));
}

#[test]
fn use_has_limits() {
    assert_invalid(
        &[("a.toml", "use = ['b']"), ("b.toml", "use = ['a']")],
        &["/p/a.toml uses /p/b.toml uses /p/a.toml"],
    );
    assert_invalid(&[("a.toml", "use = ['antropic']")], &["did you mean `anthropic`"]);
    assert_invalid(&[("a.toml", &" ".repeat((32 << 20) + 1))], &["32 MiB"]);
    for (levels, uses, expected) in [(20, 1, "16 files deep"), (12, 10, "256 files")] {
        let file = |n: usize| {
            let next = format!("'{}',", n + 1).repeat(if n < levels { uses } else { 0 });
            (format!("{n}.toml"), format!("use = [{next}]"))
        };
        let files: Vec<_> = (0..=levels).map(file).collect();
        assert_invalid(&Vec::from_iter(files.iter().map(|(name, text)| (&**name, &**text))), &[expected]);
    }
}
