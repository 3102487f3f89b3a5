use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::pod::ObjectName;
use crate::span::Span;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Monitoring {
    /// Serves the metrics of all the control plane's parts on port 9090 of each of its pods.
    pub enabled: bool,
    /// Serves them only for a token of the management cluster that may get tenantclusters/metrics of this tenant.
    pub needs_token: bool,
    /// Makes a PodMonitor for the Prometheus Operator, in place of prometheus.io annotations. {} turns it on.
    pub pod_monitor: Option<PodMonitor>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodMonitor {
    /// Its labels, by which a Prometheus selects it.
    pub labels: BTreeMap<String, String>,
    /// How often to scrape, such as 30s.
    pub interval: Option<Span>,
    /// A Secret of this namespace whose key token is sent with each scrape.
    pub token_secret: Option<ObjectName>,
}
