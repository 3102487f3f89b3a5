//! Keeps `addons.manifests` applied in the tenant.
//!
//! An object is written in the ledger before it is made and struck out after it is deleted, so none is ever forgotten.

use std::collections::BTreeMap;

use berth_api::tenant::TenantClusterSpec;
use berth_plan::inside::manifests::{self, Document, MOST_FAULTS_SHOWN, Manifests};
use berth_plan::objects::{Key, Kind, kind};
use berth_plan::tenant::{Home, Tenant};
use berth_plan::verdict::Cause;
use kube::core::Status;

use crate::Result;
use crate::client::{Cluster, Keeper};

pub fn sources(home: &Home, spec: &TenantClusterSpec) -> Vec<Key> {
    let keys = spec.addons.manifests.iter().flat_map(|source| {
        [(kind::CONFIG_MAP, &source.config_map), (kind::SECRET, &source.secret)]
            .into_iter()
            .filter_map(|(kind, name)| Some(home.key(kind, name.as_deref()?)))
    });
    keys.collect()
}

/// How many objects are applied, or `None` if there are no manifests and nothing is left of earlier ones.
pub async fn keep(management: &Cluster, cluster: &Cluster, tenant: &Tenant<'_>) -> Result<Option<usize>> {
    let sources = sources(&tenant.home, tenant.spec);
    let stored = cluster.get(&manifests::ledger_key()).await?;
    if sources.is_empty() && stored.is_none() {
        return Ok(None);
    }
    let mut read = Manifests::default();
    for source in &sources {
        read.read(source, management.get(source).await?.as_ref());
    }
    let mut round = Round {
        cluster,
        keeper: Keeper::observe(cluster, manifests::set()).await?,
        ledger: stored.as_ref().map(manifests::read_ledger).unwrap_or_default(),
        wanted: Vec::new(),
        is_complete: read.faults.is_empty(),
        faults: read.faults,
    };
    let (foundations, others): (Vec<_>, Vec<_>) = read.documents.iter().partition(|it| it.is_foundation());
    round.apply(&foundations).await?;
    round.apply(&others).await?;
    if round.is_complete {
        round.prune().await?;
        if let Some(stored) = stored.filter(|_| sources.is_empty()) {
            cluster.delete(&manifests::ledger_key(), &stored).await?;
            return Ok(None);
        }
    }
    if round.faults.is_empty() {
        return Ok(Some(round.wanted.len()));
    }
    let hidden = round.faults.len().saturating_sub(MOST_FAULTS_SHOWN);
    round.faults.truncate(MOST_FAULTS_SHOWN);
    round.faults.extend((hidden > 0).then(|| format!("and {hidden} more")));
    Err(Cause::new("BadDocument", round.faults.join("; ")).into())
}

struct Round<'a> {
    cluster: &'a Cluster,
    keeper: Keeper,
    ledger: Vec<Key>,
    wanted: Vec<Key>,
    faults: Vec<String>,
    /// Whether `wanted` is known to name every object of the manifests.
    is_complete: bool,
}

impl Round<'_> {
    async fn apply(&mut self, documents: &[&Document]) -> Result<()> {
        let mut served: BTreeMap<&str, Result<Vec<Kind>>> = BTreeMap::new();
        let (mut objects, mut positions) = (Vec::new(), BTreeMap::new());
        for document in documents {
            let (api_version, position) = (document.api_version(), &document.position);
            if !served.contains_key(api_version) {
                served.insert(api_version, self.cluster.kinds(api_version).await);
            }
            let kinds = served[api_version].as_ref();
            let Some(kind) = kinds.ok().and_then(|kinds| kinds.iter().find(|kind| kind.name == document.kind_name()))
            else {
                let unknown = || format!("the tenant has no kind {} in {api_version}", document.kind_name());
                self.faults.push(format!("{position}: {}", kinds.err().map_or_else(unknown, ToString::to_string)));
                self.is_complete = false;
                continue;
            };
            let object = document.to_object(kind.clone());
            if self.wanted.iter().any(|key| key.is_same_object(&object.key)) {
                self.faults.push(format!("{position}: {} is also in an earlier document", object.key));
                continue;
            }
            self.wanted.push(object.key.clone());
            positions.insert(object.key.clone(), position);
            objects.push(object);
        }
        let mut ledger = self.ledger.clone();
        ledger.extend(self.wanted.iter().filter(|key| !self.ledger.contains(key)).cloned());
        self.write_ledger(ledger).await?;
        for (key, error) in self.keeper.apply_each(objects).await {
            let position = positions[&key];
            self.faults.push(match error.status().filter(|_| position.is_secret) {
                Some(status) => format!("{position}: {}", without_values(&key, status)),
                None => format!("{position}: {error}"),
            });
        }
        Ok(())
    }

    async fn prune(&mut self) -> Result<()> {
        let set = manifests::set();
        for key in self.ledger.iter().rev().filter(|key| !self.wanted.iter().any(|wanted| wanted.is_same_object(key))) {
            if let Some(found) = self.cluster.get(key).await?.filter(|found| set.recognises(found)) {
                self.cluster.delete(key, &found).await?;
            }
        }
        self.write_ledger(self.wanted.clone()).await
    }

    async fn write_ledger(&mut self, ledger: Vec<Key>) -> Result<()> {
        if ledger != self.ledger {
            self.cluster.apply(&manifests::ledger(&ledger)).await?;
            self.ledger = ledger;
        }
        Ok(())
    }
}

/// The API's own message may quote the value that it refuses.
fn without_values(key: &Key, status: &Status) -> String {
    let causes = status.details.iter().flat_map(|details| &details.causes);
    let fields: Vec<_> = causes.map(|cause| cause.field.as_str()).filter(|field| !field.is_empty()).collect();
    let place = if fields.is_empty() { String::new() } else { format!(" at {}", fields.join(", ")) };
    format!("{key} was refused with code {}{place}; `kubectl apply --server-side` shows why", status.code)
}
