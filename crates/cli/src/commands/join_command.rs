//! `berth join-command`.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::JoinToken;
use berth_api::condition::READY;
use berth_api::gateway::UNRESOLVED_DOMAIN;
use berth_api::join_token::key;
use berth_api::names::Name;
use berth_api::span::Span;
use berth_plan::join_token::secret_key;
use berth_plan::objects::{Object, kind, name};
use berth_plan::render::secret;
use jiff::SignedDuration;
use serde_json::json;

use crate::output::{self, Data};
use crate::target::{Global, parse_duration};

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// How long machines can join with it
    #[arg(long, default_value = "24h", value_parser = parse_duration, value_name = "DURATION")]
    ttl: Duration,
    /// Print the command's parts as data
    #[arg(short, long)]
    output: Option<Data>,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        target.tenant(&self.name).await?;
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
        let found = target.cluster.get(&secret_key(&token)).await?.context("the token's Secret is gone")?;
        let part = |file| secret::read(&found, file);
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
            let line = shlex::try_quote(&line)?;
            output::print(&format!("grep -qxF {line} /etc/hosts || printf '\\n%s\\n' {line} >>/etc/hosts"))?;
        }
        output::print(&part(key::COMMAND).context("the token's Secret holds no command")?)
    }
}
