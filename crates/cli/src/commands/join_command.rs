//! `berth join-command`.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::address::HostPort;
use berth_api::condition::{ENDPOINT_READY, READY, UP_TO_DATE};
use berth_api::gateway::UNRESOLVED_DOMAIN;
use berth_api::join_token::key;
use berth_api::names::Name;
use berth_api::span::Span;
use berth_api::{JoinToken, TenantCluster};
use berth_plan::join_token::hosts_command;
use berth_plan::join_token::secret_key;
use berth_plan::objects::{HasFiles, Object, kind, name};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::output::{self, Data};
use crate::target::{Global, Target, parse_duration};

const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// How long machines can join with it
    #[arg(long, default_value = "24h", value_parser = parse_duration, value_name = "DURATION")]
    ttl: Duration,
    /// Print the command's parts as data
    #[arg(short, long)]
    output: Option<Data>,
    /// Print what moves a machine that has already joined to the tenant's present address
    #[arg(long, conflicts_with_all = ["ttl", "output"])]
    r#move: bool,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        target.awake_tenant(&self.name).await?;
        if self.r#move {
            return print_move(&target, &self.name).await;
        }
        let request = json!({
            "metadata": { "generateName": Name::new(&self.name).workload("") },
            "spec": { "cluster": self.name, "ttl": Span::from(SignedDuration::try_from(self.ttl)?), "deleteWhenExpired": true },
        });
        let created = target.cluster.create(&Object::verbatim(target.key(kind::JOIN_TOKEN, ""), request)).await?;
        let token_key = target.key(kind::JOIN_TOKEN, name(&created));
        let token: JoinToken = match target.wait_until(&token_key, &[READY]).await {
            Ok(token) => token,
            Err(error) => return target.cluster.delete(&token_key, &created).await.map_err(Into::into).and(Err(error)),
        };
        let found = target.cluster.find::<Secret>(&secret_key(&token)).await?.context("the token's Secret is gone")?;
        let part = |file: &str| found.file(file);
        let expires = token.status.and_then(|status| status.expires_at).unwrap_or_default();

        if part(key::HOSTS_LINE).is_none() && part(key::ADDRESS).is_some_and(|it| it.contains(UNRESOLVED_DOMAIN)) {
            eprintln!("warning: the gateway has neither a domain nor a known IP address, so no machine can find it.");
            eprintln!("Run `berth install` with --gateway-domain or --gateway-node-address.");
        }
        if let Some(format) = self.output {
            let mut parts = json!({ "joinToken": token_key.name, "expiresAt": expires });
            for file in [key::COMMAND, key::TOKEN, key::CA_HASH, key::ADDRESS, key::HOSTS_LINE] {
                parts[file] = json!(part(file));
            }
            return format.print(&berth_api::without_empty_fields(parts));
        }
        eprintln!(
            "Run this as root on each machine before {expires}. Deleting JoinToken {} revokes it.\n",
            token_key.name
        );
        if let Some(line) = part(key::HOSTS_LINE) {
            output::print(&hosts_command(&line).map_err(anyhow::Error::msg)?)?;
        }
        output::print(&part(key::COMMAND).context("the token's Secret holds no command")?)
    }
}

/// The kubelet's address is the only one on a machine that is not in a pod's spec, so the pods follow it.
async fn print_move(target: &Target, name: &str) -> Result<()> {
    let key = target.key(kind::TENANT_CLUSTER, name);
    let tenant: TenantCluster = target.wait_until(&key, &[ENDPOINT_READY, UP_TO_DATE]).await?;
    let nodes = tenant.status.and_then(|status| status.nodes).context("the tenant has no address yet")?;
    let server = nodes.address.parse::<HostPort>()?.https_url();
    eprintln!("Run this as root on each machine that has joined. Its pods keep running.\n");
    if let Some(line) = &nodes.hosts_line {
        output::print(&hosts_command(line).map_err(anyhow::Error::msg)?)?;
    }
    let edit = format!(r"s|^\( *server:\).*|\1 {server}|");
    output::print(&format!("sed -i {} {KUBELET_KUBECONFIG} && systemctl restart kubelet", shlex::try_quote(&edit)?))
}
