//! `berth import --from-kamaji`. Its state is in the TenantControlPlane's annotations, and in the admission policy that
//! keeps Kamaji's pods from starting.
//!
//! Nothing changes on the workers, since Kamaji's Service goes on answering, and leads to the tenant.

use anyhow::{Context, Result, bail, ensure};
use berth_api::TenantCluster;
use berth_api::condition::CONTROL_PLANE_READY;
use berth_api::tenant::HANDED_OVER_ANNOTATION;
use berth_kube::{Cluster, Query};
use berth_plan::diagnosis::Evidence;
use berth_plan::kamaji::{ControlPlane, FENCE_MESSAGE, Sources};
use berth_plan::objects::{Key, PodExt, Typed, count, items, kind, name, text};
use berth_plan::reconcile::Deletion;
use berth_plan::render::ids::PodIds;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::{Destination, Entrance, Plan, kubelets};
use crate::access::{self, ApiServers, Wish};
use crate::file_stream::{self, Line};
use crate::handover::arrival::Arrival;
use crate::handover::{Handover, Source, copy, create_if_missing, refuse, remove};
use crate::wait::Check;
use crate::{Target, port_forward};

pub struct FromKamaji<'a> {
    to: Destination<'a>,
    /// With the namespace of the TenantControlPlane.
    from: Target,
    key: Key,
}

/// One try.
struct Stop<'a> {
    import: &'a FromKamaji<'a>,
    found: &'a ControlPlane,
}

impl<'a> FromKamaji<'a> {
    /// `which` is NAME or NAMESPACE/NAME, in the cluster `from`.
    pub async fn new(to: Destination<'a>, from: &Target, which: &str) -> Result<Self> {
        let (kind, (namespace, wanted)) = (
            kind::KAMAJI_CONTROL_PLANE,
            which.split_once('/').map_or((None, which), |(left, right)| (Some(left), right)),
        );
        let has_kamaji = !from.cluster.kinds(&kind.api_version).await?.is_empty();
        ensure!(has_kamaji, "Kamaji is not installed in this cluster: name its cluster with --from-context");
        let query = Query { only_metadata: true, ..namespace.map(Query::within).unwrap_or_default() };
        let all = from.cluster.list(&kind, query).await?;
        let places: Vec<_> =
            all.iter().filter(|it| name(it) == wanted).map(|it| text(&it["metadata"]["namespace"])).collect();
        match places[..] {
            [namespace] => {
                let from = Target { namespace: namespace.into(), ..from.clone() };
                Ok(Self { to, key: from.key(kind, wanted), from })
            }
            [] => bail!("there is no TenantControlPlane {which}: name it with --control-plane NAMESPACE/NAME"),
            _ => bail!(
                "{} each have a TenantControlPlane {which}: add --control-plane NAMESPACE/NAME",
                places.join(" and ")
            ),
        }
    }

    /// The name of the admission policy that keeps Kamaji's pods from starting again.
    pub async fn fence(&self) -> Result<String> {
        Ok(self.read().await?.fence()[0].key.name.clone())
    }

    async fn read(&self) -> Result<ControlPlane> {
        let (cluster, deployment) = (&self.from.cluster, self.from.key(kind::DEPLOYMENT, &self.key.name));
        let (resource, deployment) = tokio::try_join!(cluster.get(&self.key), cluster.get(&deployment))?;
        let resource = resource.with_context(|| format!("{} was deleted", self.key))?;
        Ok(ControlPlane { resource, deployment: deployment.unwrap_or_default() })
    }

    /// Tries again if the resource has changed meanwhile, as Kamaji's writes of its status do to it.
    async fn change(&self, patch: impl Fn(&ControlPlane) -> Result<Option<Value>>) -> Result<ControlPlane> {
        let write = async || {
            let found = self.read().await?;
            let Some(patch) = patch(&found)? else { return Ok(Check::Done(found)) };
            match self.from.cluster.patch(&self.key, &patch).await {
                Err(error) if error.has_code(409) => Ok(Check::NotYet(error.to_string())),
                written => Ok(Check::Done(ControlPlane { resource: written?, ..found })),
            }
        };
        self.from.wait_for(&self.key.to_string(), write).await
    }

    async fn sources(&self, found: &ControlPlane) -> Result<Sources> {
        let read = async |key: Key| self.from.cluster.get(&key).await.map(|found| Some((key, found?)));
        Ok(try_join_all(found.sources().into_iter().map(read)).await?.into_iter().flatten().collect())
    }

    async fn pods(&self, selector: &str) -> Result<Vec<Pod>> {
        Ok(self.from.cluster.all(Query::within(&self.from.namespace).labels(selector)).await?)
    }

    /// Returns once Kamaji has no pod that runs, and can get none.
    async fn fence_off(&self, found: &ControlPlane) -> Result<()> {
        let (from, what) = (&self.from, "the admission policy against Kamaji's pods");
        try_join_all(found.fence().iter().map(|object| create_if_missing(from, object))).await?;
        let holds = async || {
            let refusal = from.cluster.try_out(&found.trial_pod()).await.err().map(|error| error.to_string());
            let why = refusal.unwrap_or_else(|| "it is not in effect yet".into());
            Ok(if why.contains(FENCE_MESSAGE) { Check::Done(()) } else { Check::NotYet(why) })
        };
        let gone = async || {
            let mut pods = self.pods(&found.selector()).await?;
            pods.retain(|pod| !pod.has_ended());
            // An API server would wait for its watches. With a second of grace, a pod stays until it has ended.
            for pod in pods.iter().filter(|pod| pod.metadata.deletion_grace_period_seconds > Some(1)) {
                let deletion =
                    Deletion { uid: pod.metadata.uid.clone(), grace_seconds: Some(1), ..Deletion::default() };
                from.cluster.delete_as(&pod.key(), &deletion).await?;
            }
            Ok(pods.first().map_or(Check::Done(()), |pod| Check::NotYet(format!("pod {} still runs", pod.name()))))
        };
        let until_gone = || from.wait_for("Kamaji's control plane to stop", gone);
        tokio::try_join!(from.wait_for(what, holds), until_gone())?;
        // One may have come just before the policy.
        until_gone().await
    }

    async fn remove_reader(&self, found: &ControlPlane) -> Result<()> {
        for kind in [kind::SECRET, kind::POD] {
            remove(&self.from, &found.reader_key(kind), |it| is_owned(it, found)).await?;
        }
        Ok(())
    }

    /// Returns once all pods of a Deployment are of its newest template, and are ready.
    async fn wait_for_rollout(&self, key: &Key, why: &str) -> Result<()> {
        let check = async || {
            let found = self.from.cluster.get(key).await?.with_context(|| format!("{key} was deleted"))?;
            if is_rolled_out(&found) {
                return Ok(Check::Done(()));
            }
            let labels = found["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
            let selector: Vec<_> = labels.map(|(label, value)| format!("{label}={}", text(value))).collect();
            let pods = self.pods(&selector.join(",")).await?;
            let fault = Evidence::of_pod("its pod", pods.iter().find(|pod| !pod.is_ready()), &[]).fault();
            Ok(Check::NotYet(fault.map_or(why.into(), |cause| cause.message)))
        };
        self.from.wait_for(&key.to_string(), check).await
    }
}

fn is_owned(object: &Value, owner: &ControlPlane) -> bool {
    items(&object["metadata"]["ownerReferences"]).iter().any(|it| it["uid"] == owner.uid())
}

fn is_rolled_out(deployment: &Value) -> bool {
    let (status, wanted) = (&deployment["status"], count(&deployment["spec"]["replicas"]));
    wanted > 0
        && status["observedGeneration"] == deployment["metadata"]["generation"]
        && ["replicas", "updatedReplicas", "readyReplicas"].iter().all(|field| count(&status[field]) == wanted)
}

impl Source for Stop<'_> {
    async fn line(&self) -> Result<Line> {
        let (from, pod) = (&self.import.from, self.found.reader_key(kind::POD));
        from.wait_for("Kamaji's storage", async || file_stream::call(from, &pod.name).await).await
    }

    async fn stop(&self) -> Result<()> {
        let (import, cluster) = (self.import, &self.import.from.cluster);
        import.change(|found| Ok(Some(found.stop()))).await?;
        let scaled = async || {
            let found = import.read().await?;
            let why = "Kamaji has not scaled it down; is Kamaji running?";
            Ok(if found.is_scaled_down() { Check::Done(found) } else { Check::NotYet(why.into()) })
        };
        let found = import.from.wait_for("the control plane to stop", scaled).await?;
        cluster.patch(&found.forwarder_key(), &found.take_the_address()).await?;
        import.fence_off(&found).await
    }
}

impl Handover for FromKamaji<'_> {
    type Plan = (Plan, ControlPlane, Sources);
    type Outcome = TenantCluster;

    fn failure(&self) -> String {
        "the import failed, and Kamaji runs the cluster as before".into()
    }

    async fn is_handed_over(&self) -> Result<bool> {
        Ok(self.read().await?.receiver().is_some())
    }

    async fn turn_back(&self) -> Result<bool> {
        let was_stopped = self.read().await?.resume().is_some();
        let found = self.change(|found| Ok(found.resume().filter(|_| found.receiver().is_none()))).await?;
        if found.receiver().is_some() {
            return Ok(false);
        }
        for object in found.fence().iter().rev() {
            remove(&self.from, &object.key, |_| true).await?;
        }
        remove(&self.from, &found.forwarder_key(), |it| is_owned(it, &found)).await?;
        self.remove_reader(&found).await?;
        Arrival::discard_earlier(self.to.target, self.to.name, found.uid()).await?;
        if was_stopped {
            self.wait_for_rollout(&found.key(kind::DEPLOYMENT), "Kamaji is starting it").await?;
        }
        Ok(true)
    }

    async fn prepare(&self) -> Result<Self::Plan> {
        let (found, (namespace, name)) = (self.read().await?, (&self.to.target.namespace, self.to.name));
        let sources = self.sources(&found).await?;
        let mut keys = found.translate(&sources, &Value::Null, namespace, name);
        let is_steady = is_rolled_out(&found.deployment);
        keys.obstacles
            .extend((!is_steady).then(|| "not all of its pods are ready and up to date: wait for that".into()));
        let admin = keys.admin(jiff::Timestamp::now());
        let forbidden = port_forward::require_right(&self.from.cluster, &self.from.namespace).await.err();
        if admin.is_none() || !is_steady || forbidden.is_some() {
            keys.obstacles.extend(forbidden.map(|error| error.to_string()));
            refuse("the cluster cannot be imported", &keys.obstacles)?;
        }
        let servers = ApiServers { selector: found.selector(), port: found.port() };
        let admin =
            access::forwarded_to(&self.from, servers, admin.context("its CA cannot issue a certificate")?).await?;
        let cluster = Cluster::new(access::client(&admin).await?);
        let import = found.translate(&sources, &kubelets(&cluster).await?, namespace, name);
        let mut obstacles = Vec::new();
        for object in found.fence() {
            let refusal = self.from.cluster.try_out(&object).await.err().filter(|error| !error.has_code(409));
            obstacles.extend(refusal.map(|error| format!("Berth could not keep it from starting again: {error}")));
        }
        Ok((self.to.plan(import, found.uid(), &cluster, obstacles).await?, found, sources))
    }

    async fn hand_over(&self, (Plan { import, blueprint }, found, sources): Self::Plan) -> Result<()> {
        let (from, settings) = (&self.from, self.to.target.settings().await?.context("Berth's settings are gone")?);
        let namespace = from.cluster.find(&from.key(kind::NAMESPACE, &from.namespace)).await?;
        let (ids, arrival) = (PodIds::of(&namespace.unwrap_or_default()), blueprint.create(self.to.target).await?);
        let Entrance { gateway, names, hosts_line } = self.to.entrance(&arrival).await?;
        let forwarder = found.forwarder((gateway.clone(), names, hosts_line.as_deref()), &settings, ids);
        for object in found.reader(&import, &settings, ids).iter().chain([&forwarder]) {
            from.cluster.create(object).await?;
        }
        let why = format!("it is starting, or cannot reach the gateway at {gateway}");
        self.wait_for_rollout(&forwarder.key, &why).await?;

        copy(&Stop { import: self, found: &found }, &arrival).await?;
        ensure!(self.sources(&found).await? == sources, "its certificates or its files have changed meanwhile");
        let hand_over = |now: &ControlPlane| {
            ensure!(now.has_only_stopped_since(&found), "something else has changed it: does GitOps keep it?");
            Ok(Some(now.hand_over(&arrival.uid)))
        };
        self.change(hand_over).await.map(drop)
    }

    async fn finish(&self) -> Result<TenantCluster> {
        let (found, Destination { target, name, .. }) = (self.read().await?, &self.to);
        let arrival = self.to.receiver(found.receiver().unwrap_or_default()).await?;
        self.fence_off(&found).await?;
        self.from.cluster.patch_status(&self.key, &ControlPlane::not_ready()).await?;
        arrival.tell(HANDED_OVER_ANNOTATION).await?;
        self.to.wait_until(&arrival, CONTROL_PLANE_READY).await?;
        self.remove_reader(&found).await?;
        let admin = access::forwarded(target, access::request(target, name, &Wish::default()).await?).await?;
        let tenant = self.to.settle(&arrival, &Cluster::new(access::client(&admin).await?)).await?;
        self.wait_for_rollout(&found.forwarder_key(), "it is starting").await.map(|()| tenant)
    }
}
