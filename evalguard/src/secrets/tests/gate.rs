use super::*;
use crate::policy::Policy;
use crate::secrets::{gate, mint};

fn causes(name: &str, value: &str) -> Vec<&'static str> {
    let findings = gate(&Policy::default(), [(name, value)]).err().map_or(Vec::new(), |findings| findings.0);
    findings.iter().map(|finding| finding.cause.id()).collect()
}

#[test]
fn four_variables_give_three_findings_on_two() {
    let live = format!("sk-live-{}", random(1, PLAIN, 24));
    let variables =
        [("TASK_ID", "42"), ("PROD_API_KEY", &live), ("GITHUB_TOKEN", &github_key()), ("MODEL", "gpt-5")];
    let message = gate(&Policy::default(), variables).unwrap_err().to_string();
    assert!(
        message.starts_with("the job's environment is refused: 3 findings on 2 variables\n"),
        "{message}"
    );
    assert!(message.contains("PROD_API_KEY is named for production") && message.contains("[env] accept"));
    assert!(!message.contains(&live[8..16]) && !message.contains(&github_key()[4..12]));
}

#[test]
fn each_kind_of_secret_has_its_cause() {
    let pem = format!("-----BEGIN OPENSSH PRIVATE {}-----\n{}", "KEY", random(1, PLAIN, 64));
    for (name, value, cause) in [
        ("PROD_DB_HOST", "db.internal", "production-name"),
        ("prod_debug", "1", "production-name"),
        ("DB_PRODUCTION_URL", "https://db.example.net", "production-name"),
        ("NOTE", &format!("use {} here", github_key()), "key-format"),
        ("BLOB", &base64(format!("me:{}", github_key())), "key-format"),
        ("DEPLOY", &pem, "private-key"),
        ("DEPLOY", &base64(&pem), "private-key"),
        ("DATABASE_URL", "postgres://app:pw@db:5432/main", "url-password"),
        ("REDIS", "redis://:p@ss@cache", "url-password"),
        ("AWS_SECRET_ACCESS_KEY", &format!("/{}", random(2, &format!("{PLAIN}/+"), 39)), "secret-name"),
        ("SERVICE_TOKEN", &random(3, HEX, 32), "secret-name"),
        ("SECRET_KEY_BASE", &random(3, HEX, 64), "secret-name"),
        ("PGPASSWORD", "Tr0ub4dor&3", "secret-name"),
        ("apiKey", "0b9f2c1e-77aa-4c1d-9e0f-3a5b6c7d8e9f", "secret-name"),
        ("DSN", "Server=db;User=sa;Password=Tr0ub4dor3x", "secret-name"),
    ] {
        assert_eq!(causes(name, value), [cause], "{name}");
    }
}

#[test]
fn ordinary_environments_are_clean() {
    let variables = "\
        PATH=/usr/local/bin:/usr/bin PWD=/home/me/a1b2c3d4e5f6 OLDPWD=/tmp/tmp.Xk29dLq0Za
        SSH_AUTH_SOCK=/tmp/ssh-XXXXa8Kq2L/agent.4711 XAUTHORITY=/run/user/1000/.mutter-Xwaylandauth.8K2QF3
        DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/1000/bus,guid=HEX32 INVOCATION_ID=HEX32
        LS_COLORS=rs=0:di=01;34:*.key=01;31 STARSHIP_SESSION_KEY=1234567890123456 KITTY_PUBLIC_KEY=1:HEX32
        GNOME_KEYRING_CONTROL=/run/user/1000/keyring XDG_SESSION_ID=c2 TERM_SESSION_ID=w0t0p0:HEX32
        GIT_ASKPASS=/usr/share/code/askpass.sh GIT_AUTHOR_EMAIL=me1234567@example.net GIT_CONFIG_KEY_0=safe.directory
        GPG_KEY=HEX40 PYTHON_SHA256=HEX40 NODE_ENV=production npm_config_production=true PRODUCT_ID=HEX32
        TOKENIZERS_PARALLELISM=false MAX_TOKENS=4096 TIKTOKEN_CACHE_DIR=/tmp/HEX32 EOS_TOKEN=<|endoftext|>
        GITHUB_SHA=HEX40 GITHUB_WORKFLOW_SHA=HEX40 GITHUB_RUN_ID=12345678901 RUNNER_TRACKING_ID=github_HEX32
        GITHUB_ENV=/home/runner/work/_temp/_runner_file_commands/set_env_HEX32 CACHE_KEY=linux-HEX40
        ACTIONS_ID_TOKEN_REQUEST_URL=https://run.example.net/HEX32/idtoken?api-version=2.0
        KUBERNETES_PORT_443_TCP=tcp://10.96.0.1:443 HOSTNAME=eval-7d9f8b6c5d-x2k4q PROD_API_SERVICE_HOST=10.96.0.7
        PROD_API_PORT=tcp://10.96.0.7:80 PROD_API_PORT_80_TCP_ADDR=10.96.0.7 AUTH_SERVICE_PORT=8080
        TOKEN_STORE_PORT_80_TCP_ADDR=10.96.100.17 AWS_WEB_IDENTITY_TOKEN_FILE=/var/run/secrets/token
        GOOGLE_APPLICATION_CREDENTIALS=/etc/keys/sa-HEX32.json SECRET_NAME=db-creds-7d9f8b6c5d
        OPENAI_API_KEY=EMPTY ANTHROPIC_API_KEY=your-api-key-goes-here POSTGRES_PASSWORD=postgres HF_TOKEN=
        REPO=ssh://git@example.net:22/a/b.git DB=postgres://app:${DB_PASSWORD}@db/main PROD_URL=
        SITE=https://example.net:8443/@me";
    for variable in variables.split_whitespace() {
        let variable = variable.replace("HEX32", &random(1, HEX, 32)).replace("HEX40", &random(2, HEX, 40));
        let (name, value) = variable.split_once('=').unwrap();
        assert_eq!(causes(name, value), [""; 0], "{variable}");
    }
}

#[test]
fn accepted_and_minted_variables_pass() {
    let policy = policy::parse(&format!("{POLICY}\n[env]\naccept = ['HF_TOKEN']")).unwrap();
    assert_eq!(gate(&policy, [("HF_TOKEN", github_key()), ("MAPS_KEY", github_key())]), Ok(()));
    assert!(gate(&policy, [("MAPS", github_key())]).is_err());
    for (name, prefix) in [("OPENAI_API_KEY", "sk-"), ("ANTHROPIC_API_KEY", "sk-ant-"), ("HF_TOKEN", "hf_")] {
        let token = mint::token(&[1; 32], name);
        assert!(token.starts_with(prefix) && token != mint::token(&[2; 32], name));
        assert_eq!(causes("PROD_KEY", &token), [""; 0]);
        assert_eq!(causes("URL", &format!("https://me:{token}@example.net/?api_key={token}")), [""; 0]);
        assert_eq!(causes("KEY", &format!("{}{token}", github_key())), ["key-format"]);
    }
}

#[test]
fn an_unusable_source_says_what_to_do_and_not_what_it_holds() {
    let error = |text: Option<&str>| {
        let read = |_: &CredentialSource| Ok(text.map(str::to_owned));
        let sources = Sources { seed: &[0; 32], read: &read, accepted: &[] };
        format!("{:#}", Vault::new(&policy::parse(POLICY).unwrap(), &sources).err().unwrap())
    };
    assert!(error(None).contains("sudo --preserve-env=MAPS"));
    assert!(error(Some(" \n")).contains("MAPS is empty"));
    let two_lines = error(Some("first\nsecond"));
    assert!(two_lines.contains("one line") && !two_lines.contains("first"));
}
