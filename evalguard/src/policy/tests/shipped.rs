//! The presets, the examples, the schema and the manual.

use std::fs;
use std::path::PathBuf;

use super::*;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn stems(directory: &str) -> Vec<String> {
    let files = fs::read_dir(in_repository(directory)).unwrap().map(|entry| entry.unwrap().path());
    let mut stems: Vec<_> =
        files.map(|path| path.file_stem().unwrap().to_str().unwrap().to_owned()).collect();
    stems.sort();
    stems
}

/// Each line of `cases` is a policy, `allows` or `denies`, a method or `-`, and a target. Every
/// policy in the directory must have both kinds of line.
fn assert_cases(directory: &str, cases: &str, wanted: impl Fn(&str) -> PathBuf) {
    let cases: Vec<Vec<_>> = cases.trim().lines().map(|line| line.split_whitespace().collect()).collect();
    for stem in stems(directory) {
        let loaded = load(Wanted::FileOrPreset(&wanted(&stem)), &Overrides::default(), &Disk).unwrap();
        assert_eq!(loaded.warnings, [""; 0], "{stem}");
        for verdict in ["allows", "denies"] {
            let lines: Vec<_> = cases.iter().filter(|case| case[..2] == [&*stem, verdict]).collect();
            assert!(!lines.is_empty(), "no case of what {stem} {verdict}");
            for case in lines {
                let mut target: Target = case[3].parse().unwrap();
                target.method = (case[2] != "-").then(|| case[2].to_owned());
                let explanation = loaded.policy.explain(&target);
                assert_eq!(explanation.verdict.is_ok(), verdict == "allows", "{stem}: {explanation}");
            }
        }
    }
}

#[test]
fn presets_allow_their_work_and_no_more() {
    assert_cases("policies/presets", include_str!("presets.txt"), |name| name.into());
}

#[test]
fn examples_do_what_they_say() {
    let cases = "
        minimal allows GET https://docs.example.net:8443/
        minimal denies GET https://staging.maps.example.net/
        model-and-tool allows POST https://api.anthropic.com/v1/messages
        model-and-tool allows GET https://maps.example.net/v1/routes/7/summary
        model-and-tool denies POST https://maps.example.net/v1/geocode
        package-mirror allows GET https://mirror.corp.example/pypi/simple/requests/
        package-mirror allows GET https://mirror.corp.example/npm/@scope%2fname
        package-mirror denies PUT https://mirror.corp.example/npm/@scope%2fname
        package-mirror denies GET https://mirror.corp.example/npm/..%2fadmin
        local-model allows POST http://localhost:8000/v1/chat/completions
        local-model denies POST http://localhost:8000/v1/load_lora_adapter
        local-model denies - localhost:22
        no-ca allows - git.corp.example:22
        no-ca allows - 10.0.7.4:5432
        no-ca denies - 10.0.7.5:5432";
    assert_cases("policies/examples", cases, |name| in_repository(&format!("policies/examples/{name}.toml")));
}

#[test]
fn every_preset_pins_the_request_check_and_model_presets_mint_a_token() {
    let weakest = Overrides { check: Some(Check::Address), ..Overrides::default() };
    for preset in PRESETS.iter().filter(|preset| preset.name != "open-web") {
        let policy = load(Wanted::FileOrPreset(Path::new(preset.name)), &weakest, &Disk).unwrap().policy;
        let is_model = !["github", "huggingface"].contains(&preset.name);
        for entry in policy.hosts.values().flatten() {
            assert!(entry.check == Check::Request && entry.ports == [443] && !entry.methods.is_empty());
            assert_eq!(entry.refuse_hosted_tools, is_model, "{}", preset.name);
        }
        assert_eq!(!policy.credentials.is_empty(), is_model, "{}", preset.name);
        for credential in policy.credentials {
            let variable = format!("{}_API_KEY", preset.name.to_uppercase());
            assert_eq!(
                (&credential.env, &credential.source),
                (&variable, &CredentialSource::Env(variable.clone()))
            );
            assert!(policy.hosts.keys().eq(&credential.hosts));
        }
    }
}

#[test]
fn the_shipped_schema_is_current() {
    let shipped = fs::read(in_repository("policies/schema.json")).unwrap();
    let shipped: serde_json::Value = serde_json::from_slice(&shipped).unwrap();
    assert!(shipped == schema(), "run: evalguard policy schema > policies/schema.json");
}

#[test]
fn the_manual_has_valid_examples_and_names_every_key_and_preset() {
    let manual = fs::read_to_string(in_repository("docs/policy.md")).unwrap();
    let examples: Vec<_> =
        manual.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(examples.len() > 3);
    for example in examples {
        assert_eq!(loaded(&[("a.toml", example)]).warnings, [""; 0]);
    }
    let schema = schema();
    let keys = schema["properties"].as_object().unwrap().iter().flat_map(|(key, value)| {
        match value.get("items").unwrap_or(value)["properties"].as_object() {
            Some(inner) => inner.keys().map(String::as_str).collect(),
            None => vec![key.as_str()],
        }
    });
    for word in keys.chain(PRESETS.iter().map(|preset| preset.name)) {
        assert!(manual.contains(&format!("`{word}`")), "docs/policy.md does not name `{word}`");
    }
}
