//! Errors and warnings in rustc's style: file, line, cause and fix.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Level, Patch, Renderer, Snippet};

use crate::text::Inert;

/// Showing a problem costs a pass over its file, so only so many are shown.
const MAX_SHOWN: usize = 10;
/// How much of a long line is shown on each side of a problem.
const MARGIN: usize = 200;

/// A policy that cannot be used. Displays every problem found.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// A text that problems point into: a file, a preset, or the command line.
pub(super) struct Source {
    pub name: String,
    pub text: String,
}

/// Some bytes of a [`Source`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub source: usize,
    start: usize,
    end: usize,
}

impl Place {
    pub fn new(source: usize, span: Range<usize>) -> Self {
        Self { source, start: span.start, end: span.end }
    }
}

/// A checked value, and where it was written.
#[derive(Clone, Debug)]
pub(super) struct Placed<T> {
    pub value: T,
    pub place: Place,
}

#[derive(Debug)]
pub(super) struct Problem(Box<Details>);

#[derive(Debug, Default)]
struct Details {
    cause: String,
    place: Option<Place>,
    related: Option<(Place, String)>,
    help: Option<String>,
    replacement: Option<String>,
}

impl Problem {
    pub fn new(cause: impl Into<String>) -> Self {
        Self(Box::new(Details { cause: Inert(&cause.into()).to_string(), ..Details::default() }))
    }

    pub fn at(mut self, place: Place) -> Self {
        self.0.place = Some(place);
        self
    }

    /// A second place that has a part in the problem.
    pub fn related(mut self, place: Place, label: impl Into<String>) -> Self {
        self.0.related = Some((place, label.into()));
        self
    }

    pub fn help(mut self, fix: impl Into<String>) -> Self {
        self.0.help = Some(fix.into());
        self
    }

    /// A fix that is shown as the corrected line.
    pub fn replace(mut self, fix: impl Into<String>, replacement: impl Into<String>) -> Self {
        self.0.replacement = Some(replacement.into());
        self.help(fix)
    }

    /// Suggests the string among `choices` that `typed` was probably meant to be, or lists them.
    pub fn choose_from(self, typed: &str, choices: &[&str]) -> Self {
        match closest(typed, choices) {
            Some(choice) => self.replace(format!("did you mean `{choice}`?"), format!("{choice:?}")),
            None => self.help(format!("choose from: {}", choices.join(", "))),
        }
    }

    fn render(&self, level: Level<'static>, sources: &[Source]) -> String {
        let Details { cause, place, related, help, replacement } = &*self.0;
        let excerpt = place.map(|place| Excerpt::new(sources, place));
        let other = related.as_ref().map(|(place, label)| (Excerpt::new(sources, *place), label));
        let mut first = annotate_snippets::Group::with_title(level.primary_title(cause));
        if let Some(excerpt) = &excerpt {
            first = first.element(excerpt.snippet().annotation(AnnotationKind::Primary.span(excerpt.span())));
        }
        if let Some((excerpt, label)) = &other {
            let annotation = AnnotationKind::Context.span(excerpt.span()).label(*label);
            first = first.element(excerpt.snippet().annotation(annotation));
        }
        let groups = match (help, replacement, &excerpt) {
            (Some(help), Some(replacement), Some(excerpt)) => {
                let patched = excerpt.snippet().patch(Patch::new(excerpt.span(), replacement));
                vec![first, Level::HELP.secondary_title(help).element(patched)]
            }
            (Some(help), ..) => vec![first.element(Level::HELP.message(help))],
            _ => vec![first],
        };
        let rendered = Renderer::plain().render(&groups);
        rendered.split('\n').map(|line| Inert(line).to_string()).collect::<Vec<_>>().join("\n")
    }
}

pub(super) fn closest<'a>(typed: &str, choices: &[&'a str]) -> Option<&'a str> {
    let typed: String = typed.trim().chars().take(64).flat_map(char::to_lowercase).collect();
    let scored = choices.iter().map(|choice| (strsim::jaro_winkler(&typed, &choice.to_lowercase()), *choice));
    scored.filter(|(score, _)| *score > 0.85).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}

/// The line on which a place starts.
struct Excerpt<'a> {
    name: &'a str,
    text: &'a str,
    line: usize,
    start: usize,
    end: usize,
}

impl<'a> Excerpt<'a> {
    fn new(sources: &'a [Source], place: Place) -> Self {
        let Source { name, text } = &sources[place.source];
        let start = text.floor_char_boundary(place.start);
        let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let line_end = text[start..].find(['\r', '\n']).map_or(text.len(), |length| start + length);
        let end = text.ceil_char_boundary(place.end.min(start + MARGIN)).clamp(start, line_end);
        let from = text.floor_char_boundary(start.saturating_sub(MARGIN)).max(line_start);
        let to = text.ceil_char_boundary(end + MARGIN).min(line_end);
        let line = 1 + memchr::memchr_iter(b'\n', &text.as_bytes()[..start]).count();
        Self { name, text: &text[from..to], line, start: start - from, end: end - from }
    }

    fn span(&self) -> Range<usize> {
        self.start..self.end
    }

    fn snippet<T: Clone>(&self) -> Snippet<'a, T> {
        Snippet::source(self.text).path(self.name).line_start(self.line)
    }
}

/// What has been found so far.
#[derive(Default)]
pub(super) struct Findings {
    pub sources: Vec<Source>,
    errors: Vec<Problem>,
    warnings: Vec<Problem>,
}

impl Findings {
    pub fn error(&mut self, problem: Problem) {
        self.errors.push(problem);
    }

    pub fn warning(&mut self, problem: Problem) {
        self.warnings.push(problem);
    }

    pub fn stop_on_errors(&mut self) -> Result<(), Invalid> {
        if self.errors.is_empty() {
            return Ok(());
        }
        self.errors.sort_by_key(|problem| problem.0.place.map(|place| (place.source, place.start)));
        self.errors.dedup_by(|a, b| a.0.place == b.0.place && a.0.cause == b.0.cause);
        Err(Invalid(self.render(&self.errors, &Level::ERROR, "error").join("\n\n")))
    }

    /// An error that only some callers raise.
    pub fn deferred(&self, problem: &Problem) -> String {
        problem.render(Level::ERROR, &self.sources)
    }

    pub fn warnings(&self) -> Vec<String> {
        self.render(&self.warnings, &Level::WARNING, "warning")
    }

    fn render(&self, problems: &[Problem], level: &Level<'static>, noun: &str) -> Vec<String> {
        let shown =
            problems.iter().take(MAX_SHOWN).map(|problem| problem.render(level.clone(), &self.sources));
        let hidden = problems.len().saturating_sub(MAX_SHOWN);
        shown.chain((hidden > 0).then(|| format!("{noun}: {hidden} more not shown"))).collect()
    }
}

impl Invalid {
    pub(super) fn rendered(text: String) -> Self {
        Self(text)
    }
}
