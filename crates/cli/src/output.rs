//! What goes to stdout.

use std::io::Write;

use anyhow::{Context, Result};
use berth_api::without_empty_fields;
pub use berth_client::harmless;
pub use berth_client::time::{age, time_between};
use berth_plan::render::kubeconfig::yaml;
use comfy_table::Table;
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Data {
    Json,
    #[default]
    Yaml,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Listing {
    Json,
    Yaml,
    Wide,
}

impl Listing {
    pub fn data(self) -> Option<Data> {
        match self {
            Self::Json => Some(Data::Json),
            Self::Yaml => Some(Data::Yaml),
            Self::Wide => None,
        }
    }
}

impl Data {
    pub fn print_list(self, mut items: Vec<Value>) -> Result<()> {
        items
            .iter_mut()
            .filter_map(|it| it["metadata"].as_object_mut())
            .for_each(|it| drop(it.remove("managedFields")));
        self.print(&list(items))
    }

    pub fn print(self, value: &Value) -> Result<()> {
        print(&if self == Self::Json { format!("{value:#}") } else { yaml(value) })
    }

    pub fn print_resource(self, resource: &impl Serialize) -> Result<()> {
        let mut resource = json!(resource);
        resource["metadata"]["managedFields"].take();
        self.print(&without_empty_fields(resource))
    }

    /// As `kubectl apply` takes them.
    pub fn print_documents(self, documents: Vec<Value>) -> Result<()> {
        match self {
            Self::Json => print(&format!("{:#}", list(documents))),
            Self::Yaml => print(&self::documents(&documents)),
        }
    }
}

pub fn documents(objects: &[Value]) -> String {
    objects.iter().map(yaml).collect::<Vec<_>>().join("---\n")
}

pub fn list(items: Vec<Value>) -> Value {
    json!({ "apiVersion": "v1", "kind": "List", "items": Value::Array(items) })
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to stdout"),
    }
}

/// Asks on the terminal, and fails unless the answer is yes.
pub fn confirm(question: &str) -> Result<()> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    anyhow::ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was changed");
    Ok(())
}

/// Columns as kubectl prints them.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(comfy_table::presets::NOTHING)
        .add_rows(rows.into_iter().map(|row| row.into_iter().map(|it| harmless(&it))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// `None` if there are no rows.
pub fn section(header: &[&str], rows: Vec<Vec<String>>) -> Option<String> {
    (!rows.is_empty()).then(|| table([row(header)].into_iter().chain(rows)))
}

pub fn row(cells: &[&str]) -> Vec<String> {
    cells.iter().map(|&cell| cell.to_owned()).collect()
}

/// What the user typed to run this, so that hints can be pasted.
pub fn program_name() -> String {
    let path = std::env::args_os().next().unwrap_or_else(|| "berth".into());
    let path = path.to_string_lossy();
    if path.ends_with("kubectl-berth") { "kubectl berth".to_owned() } else { path.into_owned() }
}
