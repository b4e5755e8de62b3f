//! Where Compose, Kubernetes and GitHub Actions files set variables.

use std::borrow::Cow;

use foldhash::HashSet;

use super::yaml::{Id, Kind, Tree};
use super::{Setting, Unreadable};
use crate::secrets::shape;

/// What a node holds. No node is read twice as the same thing, however many aliases lead to it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Block {
    /// A map of variables, or a list of `NAME=VALUE` or of `name` and `value` maps.
    Variables,
    /// One item of such a list.
    Variable,
    /// A Secret's `data`.
    Base64,
    /// Compose's `build`, whose `args` are variables.
    Build,
    EnvFiles,
}

struct Reader<'a> {
    tree: &'a Tree<'a>,
    queue: Vec<(Id, Block)>,
    settings: Vec<Setting<'a>>,
    /// The nodes that are in `settings`.
    taken: HashSet<Id>,
    env_files: Vec<String>,
}

/// The file's settings, and the files that it loads more from.
pub fn read<'a>(tree: &'a Tree<'a>) -> Result<(Vec<Setting<'a>>, Vec<String>), Unreadable> {
    if let Some(&root) = tree.roots.iter().find(|&&root| tree.text(root).is_some()) {
        return Err(Unreadable::at(tree.nodes[root].line, "neither NAME=VALUE lines nor a YAML map"));
    }
    let mut reader = Reader {
        tree,
        queue: Vec::new(),
        settings: Vec::new(),
        taken: HashSet::default(),
        env_files: Vec::new(),
    };
    (0..tree.nodes.len()).for_each(|id| reader.find_blocks(id));
    let mut visited = HashSet::default();
    while let Some((id, block)) = reader.queue.pop() {
        if visited.insert((id, block)) {
            reader.read_block(id, block);
        }
    }
    reader.take_the_rest();
    reader.env_files.reverse();
    Ok((reader.settings, reader.env_files))
}

impl<'a> Reader<'a> {
    fn find_blocks(&mut self, id: Id) {
        let tree = self.tree;
        let kind = tree.get(id, "kind").and_then(|kind| tree.text(kind)).unwrap_or_default().trim();
        let is_secret = kind.eq_ignore_ascii_case("Secret");
        for (key, _, value) in tree.entries(id) {
            let block = match key.to_ascii_lowercase().as_str() {
                "env" | "environment" | "extraenv" | "extraenvvars" => Block::Variables,
                "stringdata" if is_secret => Block::Variables,
                "data" if is_secret => Block::Base64,
                "data" if kind.eq_ignore_ascii_case("ConfigMap") => Block::Variables,
                "build" => Block::Build,
                "env_file" => Block::EnvFiles,
                _ => continue,
            };
            self.queue.push((value, block));
        }
    }

    fn read_block(&mut self, id: Id, block: Block) {
        let tree = self.tree;
        let line = tree.nodes[id].line;
        let item = if block == Block::Variables { Block::Variable } else { block };
        self.queue.extend(tree.items(id).iter().map(|&id| (id, item)));
        match (block, tree.text(id)) {
            (Block::EnvFiles, Some(path)) => return self.env_files.push(path.to_owned()),
            (Block::Variable, Some(text)) => {
                let (name, value) = text.split_once('=').unzip();
                return self.take(id, name.unwrap_or(text).trim(), value.map(Cow::from), line);
            }
            (Block::Variable, None) => {
                let name = tree.entries(id).find(|(key, ..)| key.eq_ignore_ascii_case("name"));
                let Some((_, line, name)) = name else { return self.queue.push((id, Block::Variables)) };
                let value = tree.get(id, "value");
                let line = value.map_or(line, |value| line.max(tree.nodes[value].line));
                let text = value.and_then(|value| tree.text(value)).map(Cow::from);
                let holder = value.filter(|_| text.is_some()).unwrap_or(id);
                return self.take(holder, tree.text(name).unwrap_or_default(), text, line);
            }
            _ => {}
        }
        for (key, line, value) in tree.entries(id) {
            match (block, key, &tree.nodes[value].kind) {
                (_, "<<", _) | (Block::EnvFiles, "path", _) => self.queue.push((value, block)),
                (Block::Build, "args", _) => self.queue.push((value, Block::Variables)),
                (Block::Variables, _, Kind::Null) => self.take(value, key, None, line),
                (Block::Variables, _, Kind::Text(text)) => {
                    self.take(value, key, Some(Cow::from(&**text)), line)
                }
                (Block::Base64, _, Kind::Text(text)) => {
                    let decoded =
                        shape::decode_base64(text.split_whitespace().collect::<String>().as_bytes());
                    let plain = decoded.and_then(|bytes| String::from_utf8(bytes.into_vec()).ok());
                    self.take(value, key, Some(plain.map_or(Cow::from(&**text), Cow::from)), line);
                }
                _ => {}
            }
        }
    }

    fn take(&mut self, id: Id, name: &'a str, value: Option<Cow<'a, str>>, line: usize) {
        self.taken.insert(id);
        self.settings.push(Setting { name, value, line, is_incidental: false });
    }

    /// All other text, such as commands and inputs, under the name of its key.
    fn take_the_rest(&mut self) {
        let tree = self.tree;
        for (name, _, value) in (0..tree.nodes.len()).flat_map(|id| tree.entries(id)) {
            if !self.taken.insert(value) {
                continue;
            }
            let items = tree.items(value).iter().copied().filter(|&item| tree.text(item).is_some());
            for id in items.filter(|&item| self.taken.insert(item)).chain([value]) {
                if let Some(text) = tree.text(id) {
                    let line = tree.nodes[id].line;
                    self.settings.push(Setting { name, value: Some(text.into()), line, is_incidental: true });
                }
            }
        }
        // Keys, and the items of lists that no key leads to.
        for id in (0..tree.nodes.len()).filter(|id| !self.taken.contains(id)) {
            let line = tree.nodes[id].line;
            let setting =
                |text: &'a str| Setting { name: "text", value: Some(text.into()), line, is_incidental: true };
            self.settings.extend(tree.text(id).map(setting));
        }
    }
}
