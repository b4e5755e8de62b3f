//! The key formats that vendors give their credentials.
//!
//! A format is a prefix and a tail, so the table is constant data and costs nothing to load. Tails
//! are allowed to be somewhat shorter or longer than issued today where the prefix alone is telling.

use super::values::is_random;

#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    /// Who issues it.
    pub provider: &'static str,
    pub prefixes: &'static [&'static str],
    pub tail: Tail,
    pub shortest: usize,
    pub longest: usize,
}

/// What follows a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tail {
    Hex,
    /// Capitals and digits.
    Capitals,
    /// Letters and digits.
    Plain,
    /// Letters, digits, `-` and `_`, and not merely words joined by them.
    Dashed,
    /// As `Dashed`, and dots.
    Dotted,
    /// Dotted parts, of which the second is also JSON.
    Jwt,
}

pub const PRIVATE_KEY: &str = "private key";
const ANY: usize = usize::MAX;

const fn rule(
    provider: &'static str,
    prefixes: &'static [&'static str],
    tail: Tail,
    shortest: usize,
    longest: usize,
) -> Rule {
    Rule { provider, prefixes, tail, shortest, longest }
}

use Tail::{Capitals, Dashed, Dotted, Hex, Jwt, Plain};

/// The first match wins, so a prefix stands before any shorter one that it starts with.
pub static RULES: &[Rule] = &[
    // Models
    rule("Anthropic", &["sk-ant-"], Dashed, 20, ANY),
    rule("OpenRouter", &["sk-or-v1-"], Plain, 32, ANY),
    rule("Langfuse", &["sk-lf-"], Dashed, 32, ANY),
    rule("live secret", &["sk-live-"], Dashed, 8, ANY),
    rule("OpenAI", &["sk-proj-", "sk-svcacct-", "sk-admin-"], Dashed, 20, ANY),
    rule("OpenAI-style", &["sk-"], Dashed, 20, ANY),
    rule("Google", &["AIza"], Dashed, 35, 35),
    rule("Google", &["ya29.", "GOCSPX-"], Dotted, 24, ANY),
    rule("Hugging Face", &["hf_", "api_org_"], Plain, 30, 40),
    rule("Fireworks", &["fw_"], Plain, 20, 48),
    rule("Groq", &["gsk_"], Plain, 40, 64),
    rule("xAI", &["xai-"], Plain, 40, ANY),
    rule("Perplexity", &["pplx-"], Plain, 40, 64),
    rule("Replicate", &["r8_"], Plain, 37, 40),
    rule("Cerebras", &["csk-"], Plain, 40, 64),
    rule("NVIDIA", &["nvapi-"], Dashed, 40, ANY),
    rule("Together AI", &["tgp_v1_"], Dashed, 32, ANY),
    rule("Anyscale", &["esecret_"], Plain, 20, ANY),
    rule("Amazon Bedrock", &["ABSKQmVkcm9ja0FQSUtleS", "bedrock-api-key-"], Dashed, 20, ANY),
    rule("LangSmith", &["lsv2_pt_", "lsv2_sk_"], Dashed, 32, ANY),
    rule("Weights & Biases", &["wandb_v1_"], Dashed, 32, ANY),
    rule("Pinecone", &["pcsk_"], Dashed, 32, ANY),
    rule("Tavily", &["tvly-"], Dashed, 24, ANY),
    rule("Jina AI", &["jina_"], Dashed, 48, ANY),
    rule("E2B", &["e2b_"], Hex, 40, 40),
    rule("RunPod", &["rpa_"], Plain, 40, 64),
    // Clouds
    rule("AWS", &["AKIA", "ASIA", "ABIA", "ACCA"], Capitals, 16, 16),
    rule("Tencent Cloud", &["AKID"], Plain, 32, 32),
    rule("Alibaba Cloud", &["LTAI"], Plain, 12, 26),
    rule("Volcengine", &["AKLT"], Plain, 32, 64),
    rule("Azure", &["AccountKey=", "SharedAccessKey="], Plain, 16, ANY),
    rule("DigitalOcean", &["dop_v1_", "doo_v1_", "dor_v1_"], Hex, 64, 64),
    rule("Heroku", &["HRKU-"], Dashed, 32, ANY),
    rule("Fly.io", &["fo1_"], Dashed, 43, 43),
    rule("Netlify", &["nfp_"], Plain, 36, 40),
    rule("Databricks", &["dapi"], Hex, 32, 32),
    rule("Supabase", &["sbp_", "sb_secret_"], Dashed, 30, 64),
    rule("PlanetScale", &["pscale_tkn_", "pscale_pw_", "pscale_oauth_"], Dotted, 32, ANY),
    rule("Tailscale", &["tskey-"], Dashed, 24, ANY),
    rule("HashiCorp Vault", &["hvs.", "hvb.", "hvr."], Dashed, 24, ANY),
    rule("Terraform Cloud", &["atlasv1."], Dashed, 60, ANY),
    rule("Pulumi", &["pul-"], Hex, 40, 40),
    rule("Doppler", &["dp.pt.", "dp.st.", "dp.sa.", "dp.ct."], Dotted, 40, ANY),
    rule("1Password", &["ops_eyJ"], Dashed, 40, ANY),
    rule("age", &["AGE-SECRET-KEY-1"], Capitals, 58, 58),
    // Code and packages
    rule("GitHub", &["ghp_", "gho_", "ghu_", "ghs_", "ghr_"], Plain, 20, ANY),
    rule("GitHub", &["github_pat_"], Dashed, 22, ANY),
    // An installation's token: the app's number, then a JSON Web Token.
    rule("GitHub", &["ghs_"], Dotted, 36, ANY),
    rule("GitLab", &["glpat-", "gldt-", "glrt-", "glptt-", "glcbt-", "gloas-", "glagent-"], Dotted, 20, ANY),
    rule("Atlassian", &["ATATT3", "ATCTT3"], Dashed, 40, ANY),
    rule("npm", &["npm_"], Plain, 36, 36),
    rule("PyPI", &["pypi-AgE"], Dashed, 40, ANY),
    rule("RubyGems", &["rubygems_"], Hex, 48, 48),
    rule("Docker", &["dckr_pat_", "dckr_oat_"], Dashed, 24, ANY),
    rule("JFrog", &["AKCp"], Plain, 69, 69),
    rule("CircleCI", &["CCIPAT_", "CCIPRJ_"], Dashed, 40, ANY),
    rule("Buildkite", &["bkua_"], Plain, 40, ANY),
    rule("SonarQube", &["squ_", "sqp_", "sqa_"], Hex, 40, 40),
    rule("Postman", &["PMAK-"], Dashed, 40, ANY),
    // Services
    rule("Stripe", &["sk_live_", "rk_live_", "sk_test_", "rk_test_", "whsec_"], Plain, 16, ANY),
    rule("ElevenLabs", &["sk_"], Hex, 48, 48),
    rule("Square", &["sq0atp-", "sq0csp-"], Dashed, 22, 64),
    rule("Shopify", &["shpat_", "shpca_", "shppa_", "shpss_"], Hex, 32, 32),
    rule("Slack", &["xoxb-", "xoxp-", "xoxa-", "xoxr-", "xoxs-", "xoxe-", "xapp-"], Dashed, 20, ANY),
    rule("SendGrid", &["SG."], Dotted, 66, 66),
    rule("Brevo", &["xkeysib-"], Dashed, 64, ANY),
    rule("Notion", &["ntn_"], Plain, 40, 50),
    rule("Linear", &["lin_api_", "lin_oauth_"], Plain, 32, ANY),
    rule("Figma", &["figd_"], Dashed, 32, ANY),
    rule("Grafana", &["glsa_", "glc_"], Dashed, 32, ANY),
    rule("Sentry", &["sntrys_", "sntryu_"], Dashed, 40, ANY),
    rule("New Relic", &["NRAK-"], Capitals, 27, 27),
    rule("Mapbox", &["sk.eyJ"], Dotted, 40, ANY),
    // No vendor's
    rule("JSON Web Token", &["eyJ"], Jwt, 32, ANY),
    rule(PRIVATE_KEY, &["PRIVATE KEY-----", "PRIVATE+KEY-----", "PRIVATE KEY BLOCK-----"], Plain, 0, ANY),
    rule(PRIVATE_KEY, &["PuTTY-User-Key-File-"], Plain, 1, ANY),
];

const SLOTS: usize = 4096;

const fn slot(a: u8, b: u8, c: u8) -> usize {
    (u32::from_le_bytes([a, b, c, 0]).wrapping_mul(0x9e37_79b1) >> 20) as usize
}

/// Whether any prefix starts with three bytes that fall in this slot.
static OPENINGS: [bool; SLOTS] = {
    let mut table = [false; SLOTS];
    let mut r = 0;
    while r < RULES.len() {
        let mut p = 0;
        while p < RULES[r].prefixes.len() {
            let prefix = RULES[r].prefixes[p].as_bytes();
            table[slot(prefix[0], prefix[1], prefix[2])] = true;
            p += 1;
        }
        r += 1;
    }
    table
};

/// How much of a tail decides, so that text made of prefixes takes linear time. More than any `longest`.
const HORIZON: usize = 72;

/// The key that `text` starts with, if any.
#[inline]
pub fn at_start(text: &[u8]) -> Option<(&'static Rule, &[u8])> {
    match *text {
        [a, b, c, ..] if OPENINGS[slot(a, b, c)] => look_up(text),
        _ => None,
    }
}

#[cold]
fn look_up(text: &[u8]) -> Option<(&'static Rule, &[u8])> {
    RULES.iter().find_map(|rule| {
        let opens = |prefix: &&&str| prefix.as_bytes()[0] == text[0] && text.starts_with(prefix.as_bytes());
        let prefix = rule.prefixes.iter().find(opens)?;
        let tail = rule.tail_of(&text[prefix.len()..])?;
        Some((rule, &text[..prefix.len() + tail]))
    })
}

impl Rule {
    /// The length of the tail that `text` starts with, if it fits.
    fn tail_of(&self, text: &[u8]) -> Option<usize> {
        let belongs = |byte: &&u8| match byte {
            b'-' | b'_' => matches!(self.tail, Dashed | Dotted | Jwt),
            b'.' => matches!(self.tail, Dotted | Jwt),
            _ => byte.is_ascii_alphanumeric(),
        };
        let tail = &text[..text.iter().take(HORIZON).take_while(belongs).count()];
        let fits = (self.shortest..=self.longest).contains(&tail.len())
            && match self.tail {
                Hex => tail.iter().all(u8::is_ascii_hexdigit),
                Capitals => !tail.iter().any(u8::is_ascii_lowercase),
                Plain => true,
                Dashed | Dotted => {
                    tail.iter().all(u8::is_ascii_alphanumeric)
                        || tail.split(|byte| !byte.is_ascii_alphanumeric()).any(is_random)
                }
                // Its header can be long, with a certificate in it.
                Jwt => memchr::memchr(b'.', &text[..text.len().min(4096)])
                    .is_some_and(|dot| dot.min(HORIZON) <= tail.len() && text[dot..].starts_with(b".eyJ")),
            };
        fits.then(|| tail.len() + text[tail.len()..].iter().take_while(belongs).count())
    }

    /// Such as "GitHub key".
    pub fn noun(&self) -> String {
        match (self.tail, self.provider) {
            (Jwt, _) | (_, PRIVATE_KEY) => self.provider.to_owned(),
            _ => format!("{} key", self.provider),
        }
    }
}
