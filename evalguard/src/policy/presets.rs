//! The policies built into the binary, from `policies/presets`.

pub struct Preset {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! presets {
    ($($name:literal)*) => {
        &[$(Preset {
            name: $name,
            text: include_str!(concat!("../../../policies/presets/", $name, ".toml")),
        }),*]
    };
}

pub static PRESETS: &[Preset] = presets! {
    "openai" "anthropic" "gemini" "fireworks" "together" "mistral" "groq" "deepseek" "xai" "openrouter"
    "cerebras" "huggingface" "github" "open-web"
};

impl Preset {
    pub fn named(name: &str) -> Option<&'static Self> {
        PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(name))
    }

    /// The first line of its opening comment.
    pub fn summary(&self) -> &'static str {
        self.text.lines().next().unwrap_or_default().trim_start_matches("# ")
    }
}
