//! Copies the ConfigMaps and Secrets that pods use, and no others.

use anyhow::Result;
use berth_plan::objects::{kind, text};
use serde_json::{Value, json};

use crate::cache::lock;
use crate::item::uid;
use crate::translate::{self, service};
use crate::{Item, Syncer, What};

/// They are always kept, since a backup needs Berth's image also while the tenant sleeps.
pub fn pull_secrets(syncer: &Syncer) -> impl Iterator<Item = Item> {
    syncer.config.pull_secrets.iter().map(|name| What::Secret.at("kube-system", name))
}

fn is_used(syncer: &Syncer, item: &Item) -> bool {
    let first = (item.clone(), What::Setup.at("", ""));
    lock(&syncer.uses).range(first..).next().is_some_and(|(used, _)| used == item)
        || pull_secrets(syncer).any(|it| it == *item)
}

pub async fn keep(syncer: &Syncer, item: &Item) -> Result<()> {
    let Some(key) = item.key() else {
        let links = is_used(syncer, item).then(|| links(syncer, &item.namespace));
        return syncer.mirror(item, kind::CONFIG_MAP, links).await.map(drop);
    };
    // Not a digest of the data, which could be guessed from it.
    let version = |it: &Value| format!("{}/{}", uid(it), text(&it["metadata"]["resourceVersion"]));
    let Some(outline) = syncer.source(item).filter(|_| is_used(syncer, item)) else {
        return syncer.remove(item, key.kind).await;
    };
    if syncer.current(item, &key.kind, &version(&outline)).is_some() {
        return Ok(());
    }
    let Some(source) = syncer.tenant.get(&key).await? else { return Ok(()) };
    let written = syncer.write(item, key.kind.clone(), &version(&source), translate::files::copy(&source)).await;
    // A Secret that was made again may be of another type, which cannot be changed.
    if written.as_ref().is_err_and(|it| it.downcast_ref().is_some_and(|it: &berth_kube::Error| it.has_code(422))) {
        syncer.remove(item, key.kind).await?;
    }
    written.map(drop)
}

/// With the management cluster's addresses, which the tenant's Services may not have yet.
fn links(syncer: &Syncer, namespace: &str) -> Value {
    let services = syncer.items(What::Service, Some(namespace)).into_iter();
    let found: Vec<_> =
        services.filter_map(|it| Some((syncer.find(&kind::SERVICE, &it.management_name())?, it.name))).collect();
    let parts = found.iter().map(|(it, name)| (&**name, text(&it["spec"]["clusterIP"]), &it["spec"]["ports"]));
    json!({ "data": service::links(parts) })
}
