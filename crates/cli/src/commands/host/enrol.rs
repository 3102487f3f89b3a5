//! `berth host enroll-command`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::host::protocol::{AGENT_PATH, INVITATION_VARIABLE, Invitation};
use berth_api::settings::Settings;
use berth_client::enrolment::contact;
use berth_client::wait::Check;
use berth_kube::Query;
use berth_pki::BootstrapToken;
use berth_plan::host::endpoint::{EnrolmentInfo, info_key};
use berth_plan::host::enrolment::{self, SECRET_TYPE, Terms};
use berth_plan::objects::{Object, Typed};
use berth_plan::render::kubeconfig::yaml;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::output;
use crate::target::{Target, parse_duration};

#[derive(clap::Args)]
pub struct Options {
    /// How long the line works
    #[arg(long, default_value = "24h", value_parser = parse_duration, value_name = "DURATION")]
    ttl: Duration,
    /// How many machines may enrol with it
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    uses: u16,
    /// Approve the machines as they enrol
    #[arg(long)]
    approve: bool,
    /// A namespace whose pools may take them; can be repeated, or empty for none [default: the current one]
    #[arg(long, value_name = "NAMESPACE")]
    grant: Option<Vec<String>>,
    /// A label for their Hosts; can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Print it as cloud-init's user data
    #[arg(long)]
    cloud_init: bool,
}

impl Options {
    pub async fn run(self, target: &Target) -> Result<()> {
        let (cluster, settings) = (&target.cluster, target.settings().await?.context("Berth's settings are gone")?);
        let current = async || {
            let notice = cluster.find(&info_key(&settings)).await?.as_ref().and_then(EnrolmentInfo::read);
            let late = || Check::NotYet("it does not serve hosts yet; its log says why".into());
            Ok(notice.filter(|notice| notice.image == settings.image).map_or_else(late, Check::Done))
        };
        let notice = target.wait_for("the operator", current).await?;
        let contact = contact(target, &settings, &notice).await?;

        let (token, labels) = (BootstrapToken::generate()?, self.label.iter().map(|it| it.split_once('=')));
        let terms = Terms {
            digest: enrolment::digest_of(&token),
            expires_at: Timestamp::from_second((Timestamp::now() + self.ttl).as_second())?,
            uses: self.uses,
            approves: self.approve,
            granted_to: self
                .grant
                .unwrap_or(vec![target.namespace.clone()])
                .into_iter()
                .filter(|it| !it.is_empty())
                .collect(),
            labels: labels
                .map(|it| it.map(|(key, value)| (key.into(), value.into())))
                .collect::<Option<_>>()
                .context("--label must be KEY=VALUE")?,
            ..Terms::default()
        };
        // So that a bad label or namespace is refused here, and not on the machine.
        cluster.try_out(&terms.host("berth-trial", "none")).await?;
        remove_expired(target, &settings).await?;
        let key = enrolment::key(&settings, &token);
        cluster.create(&Object::verbatim(key.clone(), terms.body())).await?;

        let line = line(&Invitation { contact, token: token.reveal(), agent: notice.agent })?;
        eprintln!(
            "Run this as root on {} before {}. Deleting {key} revokes it.\n",
            if self.uses == 1 { "one machine" } else { "each machine" },
            terms.expires_at
        );
        if self.cloud_init {
            return output::print(&format!("#cloud-config\n{}", yaml(&json!({ "runcmd": [line] }))));
        }
        output::print(&line)
    }
}

async fn remove_expired(target: &Target, settings: &Settings) -> Result<()> {
    let of_type = format!("type={SECRET_TYPE}");
    for found in target.cluster.all::<Secret>(Query::within(&settings.namespace).fields(&of_type)).await? {
        // Kept for a day, so that a late machine is told that its token has expired.
        if Terms::read(&found).is_some_and(|terms| terms.expires_at + Duration::from_hours(24) < Timestamp::now()) {
            target.cluster.delete(&found.key(), &json!(found)).await?;
        }
    }
    Ok(())
}

/// curl checks no certificate, since the hash pins what it fetches and nothing secret is sent.
fn line(invitation: &Invitation) -> Result<String> {
    let Invitation { contact, agent, .. } = invitation;
    ensure!(agent.sha256.bytes().all(|byte| byte.is_ascii_hexdigit()), "the operator's notice is damaged");
    let (route, url) = (format!("::{}", contact.address), format!("https://{}{AGENT_PATH}", contact.server_name));
    let fetch = shlex::try_join(["curl", "-fsSk", "--retry", "6", "--retry-all-errors", "--connect-to", &route, &url])?;
    let word = |word: &String| {
        Ok(format!("{}{}", if word.starts_with('/') { r#""$d""# } else { "" }, shlex::try_quote(word)?))
    };
    let agent_words = agent.command.iter().map(word).collect::<Result<Vec<_>>>()?.join(" ");
    let steps = [
        // Not under /tmp, where programs may not run.
        r#"mkdir -p /opt && d=$(mktemp -d /opt/berth.XXXXXX) && trap 'rm -r "$d"' EXIT"#.to_owned(),
        format!(r#"{fetch} -o "$d/agent""#),
        format!(r#"echo "{}  $d/agent" | sha256sum -c --quiet"#, agent.sha256),
        r#"tar -xf "$d/agent" -C "$d""#.to_owned(),
        format!(
            "{INVITATION_VARIABLE}={} {agent_words} serve enrol",
            shlex::try_quote(&json!(invitation).to_string())?
        ),
    ];
    Ok(format!("({})", steps.join(" && ")))
}
