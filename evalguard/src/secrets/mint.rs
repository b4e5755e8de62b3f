//! The tokens that stand in for real credentials.
//!
//! A token is a vendor's prefix, the word `evalguard` and 128 bits in hex. It depends only on the
//! job's seed and the variable's name, so it outlives a restart and a rotation of the real key.

use aws_lc_rs::hmac;

const MARK: &str = "evalguard";
const RANDOM_BYTES: usize = 16;

/// Some clients check a key's prefix before they send it. By a word of the variable's name.
const PREFIXES: &[(&str, &str)] = &[
    ("ANTHROPIC", "sk-ant-api03-"),
    ("OPENROUTER", "sk-or-v1-"),
    ("OPENAI", "sk-"),
    ("DEEPSEEK", "sk-"),
    ("GEMINI", "AIza"),
    ("GOOGLE", "AIza"),
    ("HF", "hf_"),
    ("HUGGING", "hf_"),
    ("HUGGINGFACE", "hf_"),
    ("GITHUB", "ghp_"),
    ("GH", "ghp_"),
    ("GITLAB", "glpat-"),
    ("GROQ", "gsk_"),
    ("XAI", "xai-"),
    ("FIREWORKS", "fw_"),
    ("REPLICATE", "r8_"),
    ("PERPLEXITY", "pplx-"),
];

pub fn token(seed: &[u8; 32], variable: &str) -> String {
    let is_named = |vendor: &str| variable.split('_').any(|word| word.eq_ignore_ascii_case(vendor));
    let prefix = PREFIXES.iter().find(|(vendor, _)| is_named(vendor)).map_or("", |(_, prefix)| prefix);
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, seed), variable.as_bytes());
    format!("{prefix}{MARK}{}", hex::encode(&tag.as_ref()[..RANDOM_BYTES]))
}

/// Whether `value` has the form of a token, this job's or any other's, and nothing else in it.
pub fn is_token(value: &[u8]) -> bool {
    let Some((front, random)) = value.split_last_chunk::<{ 2 * RANDOM_BYTES }>() else { return false };
    front.strip_suffix(MARK.as_bytes()).is_some_and(|prefix| {
        random.iter().all(u8::is_ascii_hexdigit)
            && (prefix.is_empty() || PREFIXES.iter().any(|(_, known)| known.as_bytes() == prefix))
    })
}
