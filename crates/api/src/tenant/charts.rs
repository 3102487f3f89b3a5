use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Label;
use crate::pod::ObjectName;

checked_string! {
    /// A repository of charts.
    Repository, 512,
    "self.matches('^(https?|oci)://[-a-zA-Z0-9.:]+(/[a-zA-Z0-9_~][-a-zA-Z0-9._~]*)*/?$')"
        => "must be an https://, http:// or oci:// URL with no user or query"
}

checked_string! {
    /// A chart's name in its repository.
    ChartName, 128,
    "self.matches('^[a-zA-Z0-9][-a-zA-Z0-9._]*$')" => "must be the chart's name alone: the rest belongs in repository"
}

checked_string! {
    /// A chart's version.
    ChartVersion, 64,
    "self.matches('^v?[0-9]+[.][0-9]+[.][0-9]+([-+][-+0-9a-zA-Z.]+)?$')" => "must be a whole version, such as 1.2.3"
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "!has(self.plainHTTP) || !self.plainHTTP || self.repository.startsWith('oci://')"
        => "is only for an oci:// repository", at ".plainHTTP";
]))]
pub struct Chart {
    /// The release's name.
    pub name: Label,
    /// The tenant's namespace for the release. It is made if need be.
    #[serde(default = "default_namespace")]
    pub namespace: Label,
    /// Where the chart is, such as `oci://registry.example.com/charts` or `https://charts.example.com`.
    pub repository: Repository,
    /// The chart's name there, if not that of the release.
    pub chart: Option<ChartName>,
    /// Its version.
    pub version: ChartVersion,
    /// Its values, as the text of a YAML file.
    #[schemars(length(max = 131_072))]
    pub values: Option<String>,
    /// A Secret of this namespace whose key values.yaml holds more values, which win.
    pub values_secret: Option<ObjectName>,
    /// A Secret of this namespace with the repository's username and password, its ca.crt, or all three.
    pub repository_secret: Option<ObjectName>,
    /// Dials an oci:// repository without TLS.
    #[serde(default, rename = "plainHTTP")]
    pub plain_http: bool,
}

fn default_namespace() -> Label {
    "default".into()
}
