//! Whether records come in an order, and with names, that a volume can have.

use anyhow::{Result, bail, ensure};
use berth_api::volume::is_volume_name;

use crate::record::{Data, Hole, Kind, Node, Record};

/// Each level holds a directory open.
pub const DEEPEST: usize = 400;
const LONGEST_NAME: usize = 255;

#[derive(Default)]
pub struct Syntax {
    state: State,
    /// The size of the file that data may follow.
    file: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    BetweenPasses,
    BeforeRoot,
    /// In so many directories.
    Inside(usize),
    AfterRoot,
}

impl Syntax {
    pub fn check(&mut self, record: &Record) -> Result<()> {
        let within = |size: Option<u64>, offset: u64, length: u64| {
            ensure!(offset.checked_add(length).zip(size).is_some_and(|(end, size)| end <= size), "data is in no file");
            Ok(size)
        };
        let file = self.file.take();
        match (self.state, record) {
            (State::BetweenPasses, Record::Begin(name)) if is_volume_name(name) => self.state = State::BeforeRoot,
            (State::BeforeRoot, Record::Node(root)) if root.name.is_empty() && root.kind() == Some(Kind::Directory) => {
                self.state = State::Inside(1);
            }
            (State::Inside(depth), Record::Node(node)) => self.check_node(node, depth)?,
            (_, Record::Data(Data { offset, bytes })) => self.file = within(file, *offset, bytes.len() as u64)?,
            (_, Record::Hole(Hole { offset, length })) => self.file = within(file, *offset, *length)?,
            (State::Inside(_), Record::Remove(name)) => check_name(name)?,
            (State::Inside(1), Record::Leave(())) => self.state = State::AfterRoot,
            (State::Inside(depth), Record::Leave(())) => self.state = State::Inside(depth - 1),
            (State::AfterRoot, Record::End(_)) => self.state = State::BetweenPasses,
            _ => bail!("a record of a volume is out of place"),
        }
        Ok(())
    }

    /// Fails in the middle of a pass.
    pub fn check_end(&self) -> Result<()> {
        ensure!(self.state == State::BetweenPasses, "a volume is cut short");
        Ok(())
    }

    fn check_node(&mut self, node: &Node, depth: usize) -> Result<()> {
        node.link.iter().chain([&node.name]).try_for_each(|name| check_name(name))?;
        match node.kind() {
            None => bail!("an entry has no type"),
            Some(Kind::Directory) => {
                ensure!(depth < DEEPEST, "directories are nested over {DEEPEST} deep");
                self.state = State::Inside(depth + 1);
            }
            Some(Kind::File) => self.file = Some(node.size),
            Some(Kind::HardLink | Kind::Symlink | Kind::Special) => {}
        }
        Ok(())
    }
}

fn check_name(name: &[u8]) -> Result<()> {
    let is_plain = !matches!(name, b"" | b"." | b"..") && !name.iter().any(|byte| matches!(byte, b'/' | 0));
    ensure!(
        is_plain && name.len() <= LONGEST_NAME,
        "no file can be named \"{:.300}\"",
        name.escape_ascii().to_string()
    );
    Ok(())
}
