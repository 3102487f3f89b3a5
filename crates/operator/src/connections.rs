//! One client for each tenant's API, built from its CA and never from a kubeconfig.
//!
//! A tenant is not trusted: its answers have a size limit and a deadline, and it can cause only so many reconciles.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use berth_api::Reason;
use berth_api::address::HostPort;
use berth_api::roles::port;
use berth_kube::cache::Tag;
use berth_kube::watch::{self, Config, Event, Metadata};
use berth_kube::{Cluster, transport};
use berth_pki::{Leaf, der_blocks};
use berth_plan::inside::admission::OPERATOR_USER;
use berth_plan::inside::serving_requests::SIGNER;
use berth_plan::objects::{Filter, Key, Kind, Selection, kind};
use berth_plan::render::secret::encode;
use berth_plan::tenant::authorities::Signer;
use berth_plan::verdict::Cause;
use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::runtime::triggers::{Extent, Triggers};

const LONGEST_ANSWER: usize = 8 << 20;
const CERTIFICATE_LIFETIME: SignedDuration = SignedDuration::from_hours(24);
/// A watch may cause a reconcile this often, and catch up on what it did not use for [`BURST`].
const RECONCILE_INTERVAL: Duration = Duration::from_secs(1);
const BURST: Duration = Duration::from_secs(30);

/// Until a new one has its exemption, it can cost the tenant's controller manager its lease.
pub const ADMISSION_RULES: [Kind; 3] = [kind::ADMISSION_POLICY, kind::MUTATING_WEBHOOKS, kind::VALIDATING_WEBHOOKS];

pub struct Connections {
    open: Mutex<HashMap<Key, Arc<Connection>>>,
    triggers: Arc<Triggers>,
}

pub struct Connection {
    pub cluster: Cluster,
    /// What it was built from. When any of it changes, so must the client.
    origin: [String; 3],
    renew_at: Timestamp,
    watches: OnceLock<JoinSet<()>>,
}

/// Stands for the watched objects of a kind in a tenant.
pub fn inside(tenant: &Key, kind: Kind) -> Selection {
    Selection { kind, namespace: tenant.namespace.clone(), filter: Filter::Inside(tenant.name.clone()) }
}

/// Stands for one of its Nodes.
pub fn node_of(tenant: &Key, node: &str) -> Selection {
    Selection { filter: Filter::Inside(format!("{}/{node}", tenant.name)), ..inside(tenant, kind::NODE) }
}

impl Connections {
    pub fn new(triggers: Arc<Triggers>) -> Self {
        Self { open: Mutex::default(), triggers }
    }

    /// `host` is the address of the tenant's Service.
    pub fn open(&self, tenant: &Key, signer: &Signer, host: &str) -> Result<Arc<Connection>, Cause> {
        let now = Timestamp::now();
        let origin = [host.to_owned(), signer.authority.pair().public.clone(), signer.bundle.clone()];
        let mut open = self.lock();
        if let Some(connection) = open.get(tenant).filter(|it| it.origin == origin && now < it.renew_at) {
            return Ok(connection.clone());
        }
        let client = client(host, signer, now)
            .map_err(|why| Cause::new(Reason::NoClient, format!("cannot make a client: {why}")))?;
        let renew_at = now + CERTIFICATE_LIFETIME / 2;
        let connection =
            Arc::new(Connection { cluster: Cluster::untrusted(client), origin, renew_at, watches: OnceLock::new() });
        if open.insert(tenant.clone(), connection.clone()).is_some() {
            // The watches end with the old one, and the controller that follows this starts them again.
            self.triggers.changed(&[Tag::of(&inside(tenant, kind::CONFIG_MAP))], &kind::CONFIG_MAP, &Extent::Whole);
        }
        Ok(connection)
    }

    /// Call it once the API answers, so that the watches do not begin with a long pause.
    pub fn watch(&self, tenant: &Key, connection: &Connection) {
        connection.watches.get_or_init(|| {
            let watches = [
                (kind::SIGNING_REQUEST, Config::default().fields(&format!("spec.signerName={SIGNER}"))),
                (kind::CONFIG_MAP, watch::made_by_berth()),
                (kind::DAEMON_SET, watch::made_by_berth()),
                (kind::DEPLOYMENT, watch::made_by_berth()),
                (kind::SERVICE, Config::default()),
                (kind::INGRESS, Config::default()),
                (kind::HTTP_ROUTE, Config::default()),
                (kind::NODE, Config::default()),
                (kind::CLAIM, Config::default()),
                (kind::VOLUME, Config::default()),
            ];
            let tasks = watches.into_iter().chain(ADMISSION_RULES.map(|kind| (kind, Config::default()))).map(
                |(kind, config)| {
                    follow(connection.cluster.client.clone(), kind, config, tenant.clone(), self.triggers.clone())
                },
            );
            tasks.collect()
        });
    }

    pub fn close(&self, tenant: &Key) {
        self.lock().remove(tenant);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Arc<Connection>>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn follow(client: kube::Client, kind: Kind, config: Config, tenant: Key, triggers: Arc<Triggers>) {
    let mut events = watch::events::<Metadata>(&client, &kind, config).ready_chunks(1000);
    let mut paid_until = Instant::now();
    while let Some(batch) = events.next().await {
        // `Init` comes before every try, also one that fails.
        let has_news = batch.iter().flatten().any(|event| !matches!(event, Event::Init));
        let mut tags = Vec::from_iter(has_news.then(|| Tag::of(&inside(&tenant, kind.clone()))));
        for event in batch.iter().flatten().filter(|_| kind == kind::NODE) {
            if let Event::Apply(node) | Event::InitApply(node) | Event::Delete(node) = event {
                tags.push(Tag::of(&node_of(&tenant, &node.name_any())));
            }
        }
        triggers.changed(&tags, &kind, &Extent::Whole);
        if batch.iter().any(|event| event.as_ref().is_err_and(watch::is_unserved)) {
            watch::until_defined(&client, &kind).await;
        }
        paid_until = paid_until.max(Instant::now()) + RECONCILE_INTERVAL;
        sleep_until(paid_until.checked_sub(BURST).unwrap_or(paid_until)).await;
    }
}

fn client(host: &str, signer: &Signer, now: Timestamp) -> anyhow::Result<kube::Client> {
    let pair =
        signer.authority.issue(&Leaf::client(OPERATOR_USER, Some("system:masters")), CERTIFICATE_LIFETIME, now)?;
    let mut config = kube::Config::new(HostPort::from_ip(host.parse()?, port::API).https_url().parse()?);
    config.tls_server_name = Some("kubernetes".into());
    config.root_cert = Some(der_blocks(&signer.bundle));
    config.auth_info.client_certificate_data = Some(encode(&pair.public));
    config.auth_info.client_key_data = Some(encode(&pair.private).into());
    config.connect_timeout = Some(Duration::from_secs(3));
    // A refused eviction is an answer, and the next reconcile is the retry.
    config.default_retry = false;
    transport::connect(&config, LONGEST_ANSWER)
}
