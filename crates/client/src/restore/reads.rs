//! The reads that a decision needs. Those that it does not need are left out, since a user may lack the right.

use std::collections::BTreeSet;

use berth_api::TenantCluster;
use berth_api::backup_job::Manifest;
use berth_api::tenant::{FORK_MARK, RESTORE_ANNOTATION};
use berth_kube::{Cluster, Query, Result};
use berth_plan::objects::{Inventory, Key, Typed, kind, name};
use berth_plan::restore::{Request, Surroundings, key_secrets, original_key, shares_keys};
use berth_plan::tenant::{Home, record};
use k8s_openapi::api::core::v1::Secret;

pub async fn surroundings(cluster: &Cluster, request: &Request<'_>) -> Result<Surroundings> {
    let (namespace, manifest) = (request.namespace, &request.summary.manifest);
    let home = Home::named(namespace, request.name);
    let tenant = cluster.find::<TenantCluster>(&home.key(kind::TENANT_CLUSTER, request.name)).await?;
    let mut around = Surroundings::default();
    let (has_data, mut is_fork) = if let Some(tenant) = &tenant {
        let earlier = tenant.annotation(RESTORE_ANNOTATION);
        let awaits_data = tenant.record().map_or(earlier.is_some(), |record| record.awaits_data);
        (!awaits_data, earlier.is_some_and(|id| id.starts_with(FORK_MARK)))
    } else {
        around.inventory = inventory(cluster, &home).await?;
        let key = record::key(&home);
        let retained = around.inventory.get(&key).and_then(|found| record::read(&key, &found).ok());
        (retained.is_some_and(|record| !record.awaits_data), false)
    };
    is_fork |= request.is_fork;
    if has_data {
        around.has_its_keys = has_its_keys(cluster, manifest, namespace, request.name).await? == Some(true);
    } else if tenant.is_none() && !is_fork {
        around.twin = Box::pin(living_twin(cluster, request)).await?;
    }
    if tenant.is_none() || !has_data {
        around.pools = cluster.all(Query::within(namespace)).await?;
        // A fork neither gets the backup's keys nor names those that a user has brought.
        let wanted = if is_fork || around.twin.is_some() { BTreeSet::new() } else { request.secrets() };
        for key in wanted {
            around.secrets.extend(cluster.find::<Secret>(&key).await?);
        }
    }
    Ok(Surroundings { tenant, ..around })
}

async fn inventory(cluster: &Cluster, home: &Home) -> Result<Inventory> {
    match cluster.inventory(&home.set).await {
        // Then it takes the operator to notice data that has no record.
        Err(error) if error.has_code(403) => {}
        listed => return listed,
    }
    let key = record::key(home);
    let found = cluster.get(&key).await?;
    Ok(Inventory(found.map(|found| (key, found)).into_iter().collect()))
}

/// The original, or another tenant of the namespace that has its identity.
async fn living_twin(cluster: &Cluster, request: &Request<'_>) -> Result<Option<Key>> {
    let manifest = &request.summary.manifest;
    let original = original_key(manifest);
    let lives = match cluster.find::<TenantCluster>(&original).await {
        // What cannot be seen may be there.
        Err(error) if error.has_code(403) => true,
        found => match found? {
            Some(found) if found.metadata.uid == manifest.tenant_uid => true,
            Some(_) => has_its_keys(cluster, manifest, &manifest.namespace, &manifest.name).await? != Some(false),
            None => false,
        },
    };
    if lives {
        return Ok(Some(original));
    }
    let query = Query { only_metadata: true, ..Query::within(request.namespace) };
    for other in cluster.list(&kind::TENANT_CLUSTER, query).await? {
        let other = name(&other);
        if other != request.name && has_its_keys(cluster, manifest, request.namespace, other).await? == Some(true) {
            return Ok(Some(Key::new(kind::TENANT_CLUSTER, request.namespace, other)));
        }
    }
    Ok(None)
}

/// `None` if they may not be read.
async fn has_its_keys(cluster: &Cluster, manifest: &Manifest, namespace: &str, tenant: &str) -> Result<Option<bool>> {
    let [one, other] = key_secrets(namespace, tenant);
    match futures::future::try_join(cluster.find::<Secret>(&one), cluster.find::<Secret>(&other)).await {
        Err(error) if error.has_code(403) => Ok(None),
        found => Ok(Some(shares_keys(manifest, &found?.into()))),
    }
}
