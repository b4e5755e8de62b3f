//! A policy file as it is written. The JSON schema comes from these types and their comments.

use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_json::json;
use toml::{Spanned, Value};

pub(super) type Text = Spanned<String>;
pub(super) type List<T> = Spanned<Vec<Spanned<T>>>;

/// What a job guarded by evalguard may do. An empty policy allows nothing.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "evalguard policy")]
pub(super) struct File {
    /// The version of this format.
    #[schemars(with = "Option<u8>", extend("const" = 1, "examples" = [1]))]
    pub version: Option<Spanned<i64>>,
    /// Presets or other policy files. Hosts add up, and this file's settings win.
    #[serde(rename = "use")]
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["openai"]]))]
    pub uses: Option<List<String>>,
    /// Exact hosts, as NAME or NAME:PORT. Ports 80 and 443 if none is given.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["maps.example.net"]]))]
    pub allow: Option<List<String>>,
    /// What is verified for every host that sets no check of its own.
    #[schemars(with = "Option<String>", extend("enum" = CHECKS))]
    pub check: Option<Text>,
    /// A host with rules. Entries may share a name, and any match allows.
    #[serde(default)]
    pub host: Vec<Host>,
    /// Addresses, for things with no name.
    #[serde(default)]
    pub range: Vec<Range>,
    /// A real credential, for which the job gets a minted token.
    #[serde(default)]
    pub credential: Vec<Credential>,
    /// The job's limits.
    #[serde(default)]
    pub budget: Budget,
    /// Limits shared by a node's jobs that have one run id. Unlimited by default.
    #[serde(default)]
    pub run_budget: Budget,
    /// Variables that the job gets, beside the basics.
    #[serde(default)]
    pub env: Env,
    /// Files that the job sees under `evalguard run`.
    #[serde(default)]
    pub files: Files,
    /// Which jobs may be guarded.
    #[serde(default)]
    pub job: Job,
    /// The site's network.
    #[serde(default)]
    pub network: Network,
}

const CHECKS: [&str; 3] = ["request", "name", "address"];

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Host {
    /// One exact host name.
    #[schemars(with = "String", extend("examples" = ["models.corp.example"]))]
    pub name: Text,
    /// TCP ports. The default is 80 and 443.
    #[schemars(with = "Option<Vec<std::num::NonZeroU16>>", length(min = 1), extend("examples" = [[443]]))]
    pub ports: Option<List<i64>>,
    /// What is verified for this host.
    #[schemars(with = "Option<String>", extend("enum" = CHECKS))]
    pub check: Option<Text>,
    /// HTTP methods. The default is any.
    #[schemars(with = "Option<Vec<String>>", length(min = 1), extend("examples" = [["GET", "POST"]]))]
    pub methods: Option<List<String>>,
    /// Prefixes by whole segments, where * is one segment. A final $ admits nothing below. The default is any.
    #[schemars(with = "Option<Vec<String>>", length(min = 1), extend("examples" = [["/v1/"]]))]
    pub paths: Option<List<String>>,
    /// Ranges into which this name, and no other, may resolve.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["10.0.5.0/24"]]))]
    pub private: Option<List<String>>,
    /// "any" is for hosts that hand out tokens in response bodies.
    #[schemars(with = "Option<String>", extend("enum" = ["minted", "any"]))]
    pub credentials: Option<Text>,
    /// Whether requests may use a model provider's own search, fetch and MCP tools.
    #[schemars(with = "Option<bool>", extend("examples" = [true]))]
    pub hosted_tools: Option<Spanned<bool>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Range {
    /// An address, or a range of them.
    #[schemars(with = "String", extend("examples" = ["10.0.7.4/32"]))]
    pub cidr: Text,
    /// The ports to open.
    #[schemars(with = "Vec<std::num::NonZeroU16>", length(min = 1), extend("examples" = [[5432]]))]
    pub ports: List<i64>,
    /// The default is "tcp".
    #[schemars(with = "Option<String>", extend("enum" = ["tcp", "udp"]))]
    pub protocol: Option<Text>,
    /// A range has no name, so only its address can be checked.
    #[schemars(with = "Option<String>", extend("enum" = ["address"]))]
    pub check: Option<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Credential {
    /// The variable in which the job finds its token.
    #[schemars(with = "String", extend("examples" = ["MAPS_KEY"]))]
    pub env: Text,
    /// The file that holds the real value.
    #[schemars(with = "Option<String>", extend("examples" = ["/etc/evalguard/maps.key"]))]
    pub from_file: Option<Text>,
    /// The variable of evalguard's own environment that holds the real value.
    #[schemars(with = "Option<String>", extend("examples" = ["MAPS_KEY"]))]
    pub from_env: Option<Text>,
    /// The hosts toward which the token is swapped for the real value.
    #[schemars(with = "Vec<String>", length(min = 1), extend("examples" = [["maps.example.net"]]))]
    pub hosts: List<String>,
    /// The header that carries it. The default is Authorization.
    #[schemars(with = "Option<String>", extend("examples" = ["Authorization"]))]
    pub header: Option<Text>,
    /// The query parameter that carries it, instead of a header.
    #[schemars(with = "Option<String>", extend("examples" = ["key"]))]
    pub parameter: Option<Text>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Budget {
    /// Connections. A job's default is 100,000.
    #[schemars(with = "Option<u64>", transform = count)]
    pub connects: Option<Spanned<Value>>,
    /// HTTP requests through the gateway. A job's default is 100,000.
    #[schemars(with = "Option<u64>", transform = count)]
    pub requests: Option<Spanned<Value>>,
    /// Bytes sent. A job's default is "10GB".
    #[schemars(with = "Option<u64>", transform = size)]
    pub sent: Option<Spanned<Value>>,
    /// Bytes received. The default is "unlimited".
    #[schemars(with = "Option<u64>", transform = size)]
    pub received: Option<Spanned<Value>>,
    /// Refused attempts. A job's default is 1,000.
    #[schemars(with = "Option<u64>", transform = count)]
    pub denials: Option<Spanned<Value>>,
    /// Time since the start. A job's default is "72h".
    #[schemars(with = "Option<String>", extend("examples" = ["2h"]))]
    pub duration: Option<Spanned<Value>>,
    /// What happens when a limit is passed. The default is "block".
    #[schemars(with = "Option<String>", extend("enum" = ["block", "freeze", "kill"]))]
    pub on_trip: Option<Text>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Env {
    /// Variables that `evalguard run` hands on.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["TASK_ID"]]))]
    pub pass: Option<List<String>>,
    /// Variables handed on although they are secrets. The gateway lets their values through.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["HF_TOKEN"]]))]
    pub accept: Option<List<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Files {
    /// Paths that the job may read. ~ is the caller's home.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["~/.cache/huggingface"]]))]
    pub read: Option<List<String>>,
    /// Paths that the job may write. ~ is the caller's home.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["/data/results"]]))]
    pub write: Option<List<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Job {
    /// Ways of escape in spite of which the job is guarded. Status and report say so.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["SYS_ADMIN"]]))]
    pub tolerate: Option<List<String>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Network {
    /// Reserved ranges that this site uses as ordinary internet.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["198.18.0.0/15"]]))]
    pub public: Option<List<String>>,
    /// Allows any public host on ports 80 and 443. Needs `connects` and `requests` in [budget].
    #[schemars(with = "Option<bool>", extend("examples" = [true]))]
    pub open_web: Option<Spanned<bool>>,
    /// Other processes' Unix sockets that the job may use.
    #[schemars(with = "Option<Vec<String>>", extend("examples" = [["/run/postgresql/.s.PGSQL.5432"]]))]
    pub unix: Option<List<String>>,
    /// TCP ports on which the job may accept connections from outside.
    #[schemars(with = "Option<Vec<std::num::NonZeroU16>>", extend("examples" = [[8080]]))]
    pub listen: Option<List<i64>>,
    /// The site's HTTP proxy, through which the gateway reaches hosts.
    #[schemars(with = "Option<String>", extend("examples" = ["http://proxy.corp.example:3128"]))]
    pub proxy: Option<Text>,
}

fn count(schema: &mut Schema) {
    number_or(schema, json!({ "const": "unlimited" }));
}

fn size(schema: &mut Schema) {
    number_or(schema, json!({ "type": "string", "examples": ["50MB", "unlimited"] }));
}

fn number_or(schema: &mut Schema, text: serde_json::Value) {
    schema.ensure_object().retain(|key, _| key == "description");
    schema.insert("anyOf".into(), json!([{ "type": "integer", "minimum": 0 }, text]));
}

/// The JSON schema of a policy file.
pub fn schema() -> serde_json::Value {
    let settings = schemars::generate::SchemaSettings::draft07().with(|it| it.inline_subschemas = true);
    let settings = settings.with_transform(schemars::transform::RecursiveTransform(without_null));
    settings.into_generator().into_root_schema_for::<File>().to_value()
}

/// TOML has no null, and validators know none of the formats that name Rust's integers.
fn without_null(schema: &mut Schema) {
    schema.remove("format");
    if let Some(kind) = schema.get_mut("type").filter(|kind| kind[1] == "null") {
        *kind = kind[0].take();
    }
}
