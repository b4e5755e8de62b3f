//! YAML as a flat list of nodes with their lines. An alias is a second reference to its node and is
//! never expanded, so the tree is no larger than the text.

use std::borrow::Cow;

use foldhash::HashMap;
use saphyr_parser::{Event, Parser, ScalarStyle};

use super::Unreadable;

const DEEPEST: usize = 100;
/// How many times its own size a file's text may come to, through aliases.
const GREATEST_GROWTH: usize = 16;

pub type Id = usize;

pub struct Tree<'a> {
    pub nodes: Vec<Node<'a>>,
    /// One for each document.
    pub roots: Vec<Id>,
}

pub struct Node<'a> {
    pub line: usize,
    pub kind: Kind<'a>,
}

pub enum Kind<'a> {
    Null,
    Text(Cow<'a, str>),
    List(Vec<Id>),
    /// Keys and values by turns.
    Map(Vec<Id>),
}

impl<'a> Tree<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Unreadable> {
        let mut tree = Self { nodes: Vec::new(), roots: Vec::new() };
        let mut anchors = HashMap::default();
        let mut open: Vec<Id> = Vec::new();
        let mut room = (GREATEST_GROWTH * text.len()).max(1 << 20);
        for event in Parser::new_from_str(text) {
            let (event, span) = event.map_err(|error| {
                Unreadable::at(error.marker().line(), format!("not YAML: {}", error.info()))
            })?;
            let line = span.start.line();
            let (kind, anchor) = match event {
                Event::Scalar(text, ScalarStyle::Plain, anchor, _) if matches!(&*text, "" | "~" | "null") => {
                    (Kind::Null, anchor)
                }
                Event::Scalar(text, _, anchor, _) => (Kind::Text(text), anchor),
                Event::SequenceStart(anchor, _) => (Kind::List(Vec::new()), anchor),
                Event::MappingStart(anchor, _) => (Kind::Map(Vec::new()), anchor),
                Event::SequenceEnd | Event::MappingEnd => {
                    open.pop();
                    continue;
                }
                Event::Alias(anchor) => {
                    let &id =
                        anchors.get(&anchor).ok_or_else(|| Unreadable::at(line, "an alias has no anchor"))?;
                    room = room.checked_sub(tree.text(id).map_or(0, str::len)).ok_or_else(|| {
                        Unreadable::at(
                            line,
                            format!("aliases repeat over {GREATEST_GROWTH} times the file's size"),
                        )
                    })?;
                    tree.attach(open.last(), id);
                    continue;
                }
                _ => continue,
            };
            let id = tree.nodes.len();
            let is_container = matches!(kind, Kind::List(_) | Kind::Map(_));
            tree.nodes.push(Node { line, kind });
            tree.attach(open.last(), id);
            if anchor != 0 {
                anchors.insert(anchor, id);
            }
            if is_container {
                if open.len() == DEEPEST {
                    return Err(Unreadable::at(line, format!("nested more than {DEEPEST} deep")));
                }
                open.push(id);
            }
        }
        Ok(tree)
    }

    fn attach(&mut self, parent: Option<&Id>, child: Id) {
        match parent.map(|&parent| &mut self.nodes[parent].kind) {
            Some(Kind::List(children) | Kind::Map(children)) => children.push(child),
            _ => self.roots.push(child),
        }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        match &self.nodes[id].kind {
            Kind::Text(text) => Some(text),
            _ => None,
        }
    }

    /// A list's items. Anything else has none.
    pub fn items(&self, id: Id) -> &[Id] {
        match &self.nodes[id].kind {
            Kind::List(items) => items,
            _ => &[],
        }
    }

    /// A map's entries: the key, its line and the value. Anything else has none.
    pub fn entries(&self, id: Id) -> impl Iterator<Item = (&str, usize, Id)> {
        let children = match &self.nodes[id].kind {
            Kind::Map(children) => &children[..],
            _ => &[],
        };
        let (pairs, _) = children.as_chunks();
        pairs
            .iter()
            .map(|&[key, value]| (self.text(key).unwrap_or_default().trim(), self.nodes[key].line, value))
    }

    pub fn get(&self, id: Id, wanted: &str) -> Option<Id> {
        self.entries(id).find(|(key, ..)| key.eq_ignore_ascii_case(wanted)).map(|(.., value)| value)
    }
}
