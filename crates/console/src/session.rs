//! One user's client of the management cluster, and what was read with it.

use anyhow::Result;
use berth_client::choices::Choices;
use berth_kube::Cluster;
use berth_plan::objects::Kind;
use serde_json::json;

use crate::memo::Memo;
use crate::mirror::Mirrors;

pub struct Session {
    pub cluster: Cluster,
    /// The same user's, for work that outlasts a request.
    pub for_tasks: Cluster,
    pub user: String,
    pub groups: Vec<String>,
    pub mirrors: Mirrors,
    /// By namespace.
    pub choices: Memo<Choices>,
    rights: Memo<bool>,
    identity: Memo<String>,
}

/// A verb on a kind. What is empty stands for all.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    pub verb: &'a str,
    pub kind: &'a Kind,
    pub namespace: &'a str,
    pub name: &'a str,
    pub subresource: &'a str,
}

impl<'a> Right<'a> {
    pub fn to(verb: &'a str, kind: &'a Kind, namespace: &'a str) -> Self {
        Self { verb, kind, namespace, name: "", subresource: "" }
    }

    pub fn named(self, name: &'a str) -> Self {
        Self { name, ..self }
    }
}

impl Session {
    /// Fails unless the API knows the user.
    pub async fn open(cluster: Cluster) -> Result<Self> {
        let (user, groups) = berth_client::access::own_identity(&cluster).await?;
        let (mirrors, choices, rights, identity) = Default::default();
        Ok(Self { for_tasks: cluster.clone(), cluster, user, groups, mirrors, choices, rights, identity })
    }

    /// Fails once the token has expired, although its watches still run.
    pub async fn confirm(&self) -> Result<()> {
        self.identity.get("", berth_client::access::own_name(&self.cluster)).await.map(drop)
    }

    pub async fn may(&self, right: Right<'_>) -> Result<bool> {
        // One answer then serves an admin for every namespace and name.
        Ok(self.review(Right { namespace: "", name: "", ..right }).await? || self.review(right).await?)
    }

    async fn review(&self, Right { verb, kind, namespace, name, subresource }: Right<'_>) -> Result<bool> {
        let attributes = json!({
            "verb": verb, "group": kind.group(), "resource": kind.plural, "subresource": subresource,
            "namespace": namespace, "name": name,
        });
        self.rights.get(&attributes.to_string(), async { Ok(self.cluster.may(&attributes).await?) }).await
    }
}
