//! The management cluster's addresses, which few rounds need and which seldom change.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_plan::objects::{Key, kind};
use berth_plan::tenant::Management;
use tokio::sync::Mutex;

use crate::Result;
use crate::client::{Cluster, Query};

const FRESH_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Network(Mutex<Option<(Instant, Arc<Management>)>>);

impl Network {
    pub async fn get(&self, cluster: &Cluster) -> Result<Arc<Management>> {
        let mut known = self.0.lock().await;
        if let Some((_, management)) = known.as_ref().filter(|(read, _)| read.elapsed() < FRESH_FOR) {
            return Ok(management.clone());
        }
        let mut management = Management::default();
        cluster.each(&kind::NODE, Query::default(), |node| management.add_node(&node)).await?;
        match cluster.each(&kind::SERVICE_CIDR, Query::default(), |range| management.add_service_range(&range)).await {
            // Clusters before 1.33 do not tell their service range.
            Err(error) if !error.has_code(404) => return Err(error),
            _ => {}
        }
        let api_servers = cluster.get(&Key::new(kind::ENDPOINT_SLICE, "default", "kubernetes")).await?;
        management.add_api_servers(&api_servers.unwrap_or_default());
        // Some networks leave Nodes without pod ranges, and these two addresses hint at what is in use.
        for variable in [berth_api::roles::POD_IP_VARIABLE, "KUBERNETES_SERVICE_HOST"] {
            management.add_address(&std::env::var(variable).unwrap_or_default());
        }
        Ok(known.insert((Instant::now(), Arc::new(management))).1.clone())
    }
}
