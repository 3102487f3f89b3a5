//! `berth cluster-api`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_plan::cluster_api::providers::{self, Provider};
use berth_plan::render::kubeconfig::yaml;
use serde_json::{Value, json};

use crate::output::{self, Data};

const TEMPLATES: [(&str, &str); 3] = [
    ("cluster-template.yaml", include_str!("cluster-template.yaml")),
    ("cluster-template-topology.yaml", include_str!("cluster-template-topology.yaml")),
    ("clusterclass-berth.yaml", include_str!("clusterclass-berth.yaml")),
];

#[derive(clap::Args)]
pub struct Options {
    /// Where to write the repositories
    directory: PathBuf,
}

impl Options {
    pub fn run(self) -> Result<()> {
        let entries = providers::ALL.iter().map(|provider| self.write(provider)).collect::<Result<Vec<_>>>()?;
        Data::Yaml.print(&json!({ "providers": entries }))
    }

    /// Returns its entry in clusterctl's configuration.
    fn write(&self, provider: &Provider) -> Result<Value> {
        let place = self.directory.join(provider.label()).join(concat!("v", env!("CARGO_PKG_VERSION")));
        let (place, components) = (std::path::absolute(place)?, format!("{}-components.yaml", provider.role));
        let mut files = vec![
            (&*components, output::documents(&provider.components())),
            ("metadata.yaml", yaml(&providers::metadata())),
        ];
        if provider.role == "infrastructure" {
            files.extend(TEMPLATES.map(|(name, text)| (name, text.to_owned())));
        }
        std::fs::create_dir_all(&place).with_context(|| format!("cannot make {}", place.display()))?;
        for (name, text) in files {
            std::fs::write(place.join(name), text).with_context(|| format!("cannot write in {}", place.display()))?;
        }
        Ok(json!({ "name": "berth", "type": provider.kind, "url": place.join(components) }))
    }
}
