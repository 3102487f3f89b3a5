//! The way into a tenant: a certificate that the operator signs for a key which never leaves this process's user.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_api::access::{Access, Identity, Role};
use berth_api::condition::READY;
use berth_api::gateway::GatewayNames;
use berth_api::names::Name;
use berth_api::roles::port;
use berth_api::span::Span;
use berth_api::{AccessRequest, GROUP, TenantCluster, without_empty_fields};
use berth_kube::{Cluster, Query};
use berth_net::dial::{Dialer, Proxies};
use berth_net::relay::{self, Wrapping};
use berth_net::tls::Trust;
use berth_pki::{KeyPair, Request};
use berth_plan::access::guard::VERB;
use berth_plan::objects::{Object, PodExt, Typed, kind, name};
use berth_plan::tenant::credentials::UserAccess;
use berth_plan::tenant::{CONTROL_PLANE, Home, suspension};
use jiff::SignedDuration;
use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::core::v1::Pod;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::wait::Check;
use crate::{Target, port_forward};

const REACH_DEADLINE: Duration = Duration::from_secs(3);

/// What is unset is the most that the user may have, for a day.
#[derive(Clone, Default)]
pub struct Wish {
    pub role: Option<Role>,
    pub ttl: Option<Duration>,
    pub identity: Option<Identity>,
}

/// A new key, and the name by which the management cluster knows who has it.
pub(crate) struct Applicant {
    pub user: String,
    pub request: String,
    key: String,
}

impl Applicant {
    pub async fn new(cluster: &Cluster) -> Result<Self> {
        let user = own_name(cluster).await?;
        let (request, key) = Request::create(&user, GROUP)?;
        Ok(Self { user, request, key })
    }

    /// `user` is its name in a kubeconfig.
    pub fn granted(&self, home: Home, user: String, access: Access) -> UserAccess {
        let pair = KeyPair { public: access.certificate, private: self.key.clone() };
        UserAccess {
            home,
            user,
            server: access.server,
            server_name: access.server_name,
            bundle: access.ca_bundle,
            pair,
        }
    }
}

/// The name by which the management cluster knows its client's user.
pub async fn own_name(cluster: &Cluster) -> Result<String> {
    own_identity(cluster).await.map(|(name, _)| name)
}

/// The same with the user's groups.
pub async fn own_identity(cluster: &Cluster) -> Result<(String, Vec<String>)> {
    let review = cluster.create(&Object::global(kind::OWN_IDENTITY_REVIEW, "", json!({}))).await?;
    let user: UserInfo = serde_json::from_value(review["status"]["userInfo"].clone()).unwrap_or_default();
    Ok((user.username.context("the management cluster does not say who you are")?, user.groups.unwrap_or_default()))
}

/// It does not wake the tenant.
pub async fn request(target: &Target, tenant: &str, wish: &Wish) -> Result<UserAccess> {
    let role = async {
        match wish.role.or(wish.identity.as_ref().map(|_| Role::Admin)) {
            Some(role) => Ok(role),
            None => highest_role(target, tenant).await,
        }
    };
    let (applicant, role) = tokio::try_join!(Applicant::new(&target.cluster), role)?;
    let ttl = wish.ttl.map(SignedDuration::try_from).transpose()?.map(Span::from);
    let body = json!({
        "metadata": { "generateName": Name::new(tenant).workload("") },
        "spec": { "cluster": tenant, "user": applicant.user, "role": role, "request": applicant.request, "ttl": ttl, "identity": wish.identity },
    });
    let created = match target
        .cluster
        .create(&Object::verbatim(target.key(kind::ACCESS_REQUEST, ""), without_empty_fields(body)))
        .await
    {
        Err(error) if error.has_code(404) => {
            bail!("the Berth in this cluster is older than this command: run `berth install`")
        }
        created => created?,
    };
    let signed: AccessRequest = target.wait_until(&target.key(kind::ACCESS_REQUEST, name(&created)), &[READY]).await?;
    let access = signed.status.and_then(|status| status.access).context("the answer holds no certificate")?;
    let user = wish.identity.as_ref().map_or(role.to_string(), |other| other.user.clone());
    Ok(applicant.granted(Home::named(&target.namespace, tenant), user, access))
}

async fn highest_role(target: &Target, tenant: &str) -> Result<Role> {
    for role in Role::ALL {
        let attributes = json!({
            "group": GROUP, "resource": "tenantclusters", "subresource": role, "verb": VERB,
            "namespace": target.namespace, "name": tenant,
        });
        if target.cluster.may(&attributes).await? {
            return Ok(role);
        }
    }
    bail!(
        "you may not connect to tenant {tenant}: ask for the ClusterRole berth-view or berth-edit in namespace {}",
        target.namespace
    )
}

pub async fn client(access: &UserAccess) -> Result<kube::Client> {
    let kubeconfig = Kubeconfig::from_yaml(&access.to_kubeconfig())?;
    Ok(Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?.try_into()?)
}

pub async fn is_in_reach(access: &UserAccess) -> bool {
    let ask = async { anyhow::Ok(client(access).await?.apiserver_version().await?) };
    matches!(timeout(REACH_DEADLINE, ask).await, Ok(Ok(_)))
}

pub async fn wake_by_dialling(target: &Target, access: &UserAccess) -> Result<()> {
    let tenant = access.home.name.as_str();
    let check = async || {
        let is_woken = is_in_reach(access).await || !target.tenant(tenant).await?.is_asleep();
        Ok(if is_woken { Check::Done(()) } else { Check::NotYet(format!("{} does not answer", access.server)) })
    };
    target.wait_for(&format!("{tenant} to wake"), check).await?;
    target.wait_until::<TenantCluster>(&target.key(kind::TENANT_CLUSTER, tenant), &[READY]).await.map(drop)
}

/// Returns the same access through the gateway, for clients that cannot send a server name of their own. It works until
/// this process ends, and keeps a file in `directory`.
pub async fn relayed(access: &UserAccess, names: &GatewayNames, directory: &Path) -> Result<UserAccess> {
    let trust = Trust { ca: directory.join("ca.crt"), name: names.tunnel() };
    std::fs::write(&trust.ca, &access.bundle)?;
    let gateway = Dialer::new(access.server.trim_start_matches("https://"), &Proxies::from_env())?;
    let (listener, access) = on_loopback(access.clone()).await?;
    tokio::spawn(relay::forward(listener, gateway, Some(Wrapping { trust, server_name: names.users_relay() })));
    Ok(access)
}

async fn on_loopback(access: UserAccess) -> Result<(TcpListener, UserAccess)> {
    let listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).await?;
    let server = format!("https://{}", listener.local_addr()?);
    Ok((listener, UserAccess { server, server_name: None, ..access }))
}

/// Returns the same access through the management cluster's API. It works until this process ends.
pub async fn forwarded(target: &Target, access: UserAccess) -> Result<UserAccess> {
    let servers = ApiServers { selector: access.home.selector(CONTROL_PLANE), port: port::API };
    port_forward::require_right(&target.cluster, &target.namespace).await?;
    let (name, namespace) = (access.home.name.as_str(), &access.home.namespace);
    let hint = || format!("no control-plane pod is ready; `berth describe {name} -n {namespace}` says why");
    ready_pod(target, &servers).await?.with_context(hint)?;
    forwarded_to(target, servers, access).await
}

/// Pods of the target's namespace.
#[derive(Clone)]
pub(crate) struct ApiServers {
    pub selector: String,
    pub port: u16,
}

pub(crate) async fn forwarded_to(target: &Target, servers: ApiServers, access: UserAccess) -> Result<UserAccess> {
    let ((listener, access), target) = (on_loopback(access).await?, target.clone());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (target, servers) = (target.clone(), servers.clone());
            tokio::spawn(async move {
                if let Err(error) = forward(&target, &servers, client).await {
                    target.reporter.note(&format!("berth: {error:#}"));
                }
            });
        }
    });
    Ok(access)
}

/// Chooses a pod for each connection, so that a long session outlasts a rollout.
async fn forward(target: &Target, servers: &ApiServers, mut client: TcpStream) -> Result<()> {
    let pod = ready_pod(target, servers).await?.context("no control-plane pod is ready")?;
    let mut forwarder = port_forward::open(&target.cluster, &target.namespace, &pod, servers.port).await?;
    let mut server = forwarder.take_stream(servers.port).context("the port-forward has no stream")?;
    // Either side may hang up as it likes.
    let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
    forwarder.abort();
    Ok(())
}

async fn ready_pod(target: &Target, servers: &ApiServers) -> Result<Option<String>> {
    let pods = target.cluster.all::<Pod>(Query::within(&target.namespace).labels(&servers.selector)).await?;
    Ok(pods.iter().find(|pod| pod.is_ready() && !suspension::is_asked_of(pod)).map(|pod| pod.name().to_owned()))
}
