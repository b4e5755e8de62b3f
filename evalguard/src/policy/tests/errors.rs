use proptest::prelude::*;

use super::*;

#[track_caller]
fn assert_each_invalid(before: &str, cases: &[(&str, &[&str])]) {
    for (text, expected) in cases {
        assert_invalid(&[("a.toml", &format!("{before}{text}"))], expected);
    }
}

#[test]
fn an_error_has_file_line_cause_and_fix() {
    let text = "\u{feff}version = 1\r\ncheck = \"nmae\"\r\n";
    let expected = "\
error: `nmae` is not a check
 --> /p/a.toml:2:9
  |
2 | check = \"nmae\"
  |         ^^^^^^
  |
help: did you mean `name`?
  |
2 - check = \"nmae\"
2 + check = \"name\"
  |";
    assert_eq!(load_files(&[("a.toml", text)], &Overrides::default()).unwrap_err().to_string(), expected);
}

#[test]
fn a_file_of_the_wrong_shape() {
    assert_each_invalid(
        "",
        &[
            ("alow = []", &["unknown key `alow`", "did you mean `allow`"]),
            ("[budget]\nallow = []", &["a.toml:2", "above the first [table]"]),
            ("sent = 1", &["belongs under [budget]"]),
            ("[[host]]\nname = 'a'\nPorts = [1]\nzzz = 1", &["did you mean `ports`", "`zzz` in [[host]]"]),
            ("allow = 'a'", &["needs a list", "allow = [\"maps.example.net\"]"]),
            ("[host]\nname = 'a'", &["write it as [[host]]"]),
            ("[[host]]\nname = 'a'\nports = ['443']", &["whole number", "ports = [443]"]),
            ("[[range]]\ncidr = '10.0.0.1'", &["has no `ports`"]),
            ("version = 2\nnew_key = 1", &["version 1, not 2"]),
            ("version = 2", &["version 1, not 2"]),
            ("```toml\nversion = 1\n```", &["code fence"]),
            ("check = “name”", &["typographic quotes"]),
            ("version = 1\rallow = []\r", &["carriage return"]),
            ("allow = []\nallow = []", &["a.toml:2", "once"]),
            ("a\0l\0l\0", &["not UTF-8"]),
        ],
    );
}

#[test]
fn things_that_are_not_one_exact_host() {
    assert_each_invalid(
        "allow = ",
        &[
            ("['*.example.net']", &["wildcard", "staging.example.net"]),
            ("['https://*.example.net']", &["wildcard"]),
            ("['.example.net']", &["wildcard"]),
            ("['*']", &["wildcard"]),
            ("['https://a.example/v1/x?k=v']", &["allow = [\"a.example\"]", "paths = [\"/v1/x\"]"]),
            ("['https://me:pw@a.example']", &["password"]),
            ("['ssh://a.example']", &["a.example:PORT"]),
            ("['a.example, b.example']", &["[\"a.example\", \"b.example\"]"]),
            ("['10.0.7.4:5432']", &["[[range]]", "cidr = \"10.0.7.4/32\"", "ports = [5432]"]),
            ("['10.0.0.0/8']", &["cidr = \"10.0.0.0/8\""]),
            ("['[2001:db8::1]:22']", &["cidr = \"2001:db8::1/128\"", "ports = [22]"]),
            ("['2001:db8::1']", &["cidr = \"2001:db8::1/128\""]),
            ("['127.0.0.1:8000']", &["localhost:8000"]),
            ("['0x7f.1']", &["not a host name"]),
            ("['a..example']", &["not a host name"]),
            ("['']", &["not a host name"]),
            ("['a.example:0']", &["not a port"]),
            ("['a.example:80-90']", &["not a port"]),
        ],
    );
}

#[test]
fn rules_that_cannot_take_effect() {
    assert_each_invalid(
        "",
        &[
            ("allow = ['a:53']", &["port 53"]),
            ("allow = ['169.254.169.254']", &["metadata"]),
            ("allow = ['metadata.google.internal']", &["metadata"]),
            ("range = [{cidr = '10.0.0.1', ports = [53], protocol = 'udp'}]", &["port 53"]),
            ("range = [{cidr = '10.0.0.1', ports = []}]", &["`ports` is empty"]),
            ("range = [{cidr = '::ffff:169.254.169.254', ports = [80]}]", &["metadata"]),
            ("range = [{cidr = 'fd00:ec2::254/128', ports = [80]}]", &["metadata"]),
            ("range = [{cidr = '10.0.0.1', ports = [1], check = 'name'}]", &["has no name"]),
            ("check = 'name'\nhost = [{name = 'a', methods = ['GET']}]", &["`methods` cannot", "a.toml:1"]),
            (
                "allow = ['a']\nhost = [{name = 'a', ports = [443], check = 'name'}]",
                &["two checks", "port 443"],
            ),
            ("network.public = ['169.254.0.0/16']", &["never public"]),
            ("network.open_web = true\nbudget.connects = 5", &["explicit `connects` and `requests`"]),
        ],
    );
    assert_each_invalid(
        "[[host]]\nname = 'a'\n",
        &[
            ("check = 'address'\npaths = ['/']", &["`paths` cannot take effect"]),
            ("check = 'name'\nhosted_tools = false", &["`hosted_tools` cannot take effect"]),
            ("check = 'name'\ncredentials = 'minted'", &["`credentials` cannot take effect"]),
            ("methods = []", &["`methods` is empty"]),
            ("paths = []", &["`paths` is empty"]),
            ("ports = []", &["`ports` is empty"]),
            ("methods = ['connect']", &["always refused"]),
            ("methods = ['*']", &["not an HTTP method"]),
            ("paths = ['v1']", &["\"/v1\""]),
            ("paths = ['/v1*']", &["whole segment"]),
            ("paths = ['/v1/**']", &["whole segment"]),
            ("paths = ['/v1/{id}']", &["placeholders"]),
            ("paths = ['/v1?x=1']", &["query"]),
            ("paths = ['/v1/../x']", &["no request can match"]),
            ("private = ['169.254.169.254']", &["metadata"]),
        ],
    );
}

#[test]
fn credentials_that_cannot_work() {
    let credential = "[[credential]]\nenv = 'K'\nhosts = ['a']\n";
    for (before, after, expected) in [
        ("", "from_env = 'R'", "is not allowed"),
        ("check = 'name'\nallow = ['a']", "from_env = 'R'", "is checked by `name`"),
        ("allow = ['a:80']", "from_env = 'R'", "only over TLS"),
        ("allow = ['a']", "", "exactly one source"),
        ("allow = ['a']", "from_env = 'R'\nfrom_file = '/k'", "exactly one source"),
        ("allow = ['a']", "from_file = '~/k'", "not an absolute path"),
        ("allow = ['a']", "from_env = 'R'\nheader = 'X'\nparameter = 'k'", "not both"),
        ("allow = ['a']", "from_env = 'R'\nheader = 'Authorization: Bearer'", "not a header's name"),
        ("allow = ['a']\nenv.accept = ['R']", "from_env = 'R'", "`R` is a credential"),
        ("allow = ['a']\nenv.pass = ['K']", "from_env = 'R'", "`K` is a credential"),
        ("allow = ['a']", &format!("from_env = 'R'\n{credential}from_env = 'S'"), "two sources"),
    ] {
        assert_invalid(&[("a.toml", &format!("{before}\n{credential}{after}"))], &[expected]);
    }
}

#[test]
fn values_that_are_ambiguous_or_wrong() {
    assert_each_invalid(
        "",
        &[
            ("range = [{cidr = '10.0.7.4/24', ports = [1]}]", &["\"10.0.7.4/32\"", "\"10.0.7.0/24\""]),
            ("range = [{cidr = '010.0.0.1/32', ports = [1]}]", &["not an address"]),
            ("range = [{cidr = '10.0.0.1', ports = [65536]}]", &["not a port"]),
            ("host = [{name = 'a:1', ports = [2]}]", &["says otherwise"]),
            ("budget.duration = 90", &["not a duration"]),
            ("budget.duration = '1:30'", &["not a duration"]),
            ("budget.duration = '-1h'", &["not a duration"]),
            ("budget.duration = '0s'", &["not a duration"]),
            ("budget.duration = '1 month'", &["not a duration"]),
            ("budget.sent = '1,5GB'", &["not a size"]),
            ("budget.sent = 1.5", &["not a size"]),
            ("budget.sent = '99999999PB'", &["not a size"]),
            ("budget.connects = -1", &["not a count"]),
            ("env.pass = ['TASK_*']", &["not a variable's name"]),
            ("files.read = ['data']", &["not an absolute path"]),
            ("files.write = ['~/../root']", &["no `..`"]),
            ("network.proxy = 'socks5://p:1'", &["http://"]),
            ("network.proxy = 'http://me:pw@p:1'", &["password"]),
        ],
    );
}

#[test]
fn many_errors_and_long_lines_are_cut_short() {
    let text = format!("allow = [{}]", "'*.example.net', ".repeat(5000));
    let message = parse(&text).unwrap_err().to_string();
    assert!(message.ends_with("4990 more not shown") && message.len() < 10_000, "{message}");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_gives_a_policy_or_an_inert_message(
        start in prop::sample::select(vec!["", "allow = [", "use = [", "[[host]]\nname = ", "[budget]\nsent = "]),
        value in r#"["']?([a:/*.@\[\]=,é漢\t\r\n\x1b\u{9b}\u{202e}]|\\u001b){0,8}["']?\]?"#,
    ) {
        if let Err(invalid) = parse(&format!("{start}{value}")) {
            let message = invalid.to_string();
            prop_assert!(message.starts_with("error: "));
            let is_live = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
            prop_assert!(!message.contains(is_live));
        }
    }
}
