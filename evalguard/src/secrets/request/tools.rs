//! Where model APIs take a request to reach the web on the caller's behalf.
//!
//! Only the request's own structure counts. A prompt, a function's schema and a function call's
//! arguments may use any of these words.

use evalguard_common::Reason;

use crate::secrets::Refusal;
use crate::secrets::shape::names::Folded;

/// What a JSON value is to a model API. The elements of an array are what the array is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// A request, or something that wraps requests: a batch, a realtime session.
    Request,
    Tool,
    ToolType,
    Model,
    /// A message, or a piece of one.
    Content,
    /// Where the provider gets an image or a file.
    Link,
    Prompt,
    /// Settings that the provider keeps, which may name any tool.
    Stored,
    /// Turns on a hosted tool, unless it is null, false or an empty list.
    Switch,
}

const WEB_WORDS: &[&str] = &["search", "fetch", "mcp", "brows", "urlcontext", "googlemaps", "allowlist"];
/// These search the account's own files, and the request's own tools.
const LOCAL_SEARCHES: &[&str] = &["filesearch", "toolsearch"];

/// OpenRouter's other tools run models or shells of their own, which may reach the web.
const OPENROUTER_LOCAL: &[&str] = &["applypatch", "datetime", "filesearch", "texteditor", "toolsearch"];

fn reaches_web(name: &Folded) -> bool {
    name.contains(WEB_WORDS)
        && !LOCAL_SEARCHES.iter().any(|local| name.as_bytes().starts_with(local.as_bytes()))
}

impl Part {
    /// What this object's member is, if it matters.
    pub fn member(self, name: &[u8]) -> Option<Self> {
        let name = Folded::new(name);
        Some(match (self, name.as_bytes()) {
            (Self::Request | Self::Content | Self::Tool, b"tools") => Self::Tool,
            // A message can add a tool in the middle of a conversation.
            (Self::Content, b"tool") | (Self::Tool, b"definition") => Self::Tool,
            (Self::Request | Self::Tool, b"model" | b"models") => Self::Model,
            (
                Self::Request,
                b"messages" | b"input" | b"contents" | b"item" | b"system" | b"systeminstruction"
                | b"instructions",
            ) => Self::Content,
            (
                Self::Request,
                b"requests"
                | b"request"
                | b"params"
                | b"body"
                | b"batch"
                | b"inputconfig"
                | b"session"
                | b"response"
                | b"setup"
                | b"generatecontentrequest",
            ) => Self::Request,
            (
                Self::Request,
                b"mcpservers" | b"websearchoptions" | b"searchparameters" | b"searchsettings"
                | b"enablesearch" | b"websearch" | b"connectors" | b"compoundcustom",
            ) => Self::Switch,
            (Self::Request, b"prompt") => Self::Prompt,
            (Self::Request, b"cachedcontent" | b"preset") | (Self::Prompt, b"id") => Self::Stored,
            (Self::Request, b"plugins") => Self::Tool,
            (Self::Tool, b"type" | b"id") => Self::ToolType,
            (Self::Tool, b"environment" | b"container" | b"networkpolicy") => Self::Tool,
            (Self::Tool, b"serverurl" | b"connectorid") => Self::Switch,
            (Self::Tool, _) if reaches_web(&name) => Self::Switch,
            (
                Self::Content,
                b"content" | b"parts" | b"output" | b"source" | b"file" | b"filedata" | b"functionresponse",
            ) => Self::Content,
            (
                Self::Content | Self::Link,
                b"url" | b"imageurl" | b"fileurl" | b"fileuri" | b"documenturl" | b"videourl" | b"audiourl",
            ) => Self::Link,
            _ => return None,
        })
    }

    pub fn reads_text(self) -> bool {
        matches!(self, Self::ToolType | Self::Model | Self::Link | Self::Stored)
    }

    pub fn judge_text(self, text: &[u8]) -> Result<(), Refusal> {
        match self {
            Self::ToolType => {
                let kind = Folded::new(text);
                let is_hosted = match kind.as_bytes().strip_prefix(b"openrouter") {
                    Some(tool) => !Folded::new(tool).is(OPENROUTER_LOCAL),
                    None => reaches_web(&kind) || kind.is(&["web", "fusion"]),
                };
                if is_hosted {
                    return Err(hosted_tool());
                }
            }
            Self::Model => {
                let model = String::from_utf8_lossy(text).to_ascii_lowercase();
                if model.contains("@preset/") {
                    return Err(stored());
                }
                let searches =
                    ["-search-preview", "-search-api", "deep-research", ":online", "groq/compound"];
                let is_family = |family: &str| model.starts_with(family);
                if searches.iter().any(|word| model.contains(word))
                    || ["compound-", "sonar", "perplexity/", "openrouter/fusion"].into_iter().any(is_family)
                {
                    return Err(refusal("a model that searches the web"));
                }
            }
            Self::Stored if !text.is_empty() => return Err(stored()),
            Self::Link
                if text.contains(&b':')
                    && !text.starts_with(b"https://generativelanguage.googleapis.com/") =>
            {
                return Err(refusal("the provider to fetch an image or a file by its URL"));
            }
            _ => {}
        }
        Ok(())
    }
}

pub fn hosted_tool() -> Refusal {
    refusal("a search, fetch or MCP tool that the provider hosts")
}

fn stored() -> Refusal {
    refusal("a prompt or a preset that the provider stores, and so perhaps for a hosted tool")
}

fn refusal(what: &str) -> Refusal {
    Refusal {
        reason: Reason::Path,
        detail: format!(
            "the request asks for {what}, which is a relay to the whole web; \
             `hosted_tools = true` on this host allows it"
        ),
    }
}

/// The request may ask for a hosted tool in a way that is not understood here.
pub fn unreadable(why: &str) -> Refusal {
    Refusal { reason: Reason::Path, detail: format!("the body cannot be checked for hosted tools: {why}") }
}
