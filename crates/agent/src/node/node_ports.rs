//! Closes, on machines, the node ports that Berth has added for Ingresses and load balancers.
//!
//! Berth reaches those only on virtual workers. On a machine, they would let strangers get around the ingress
//! controller's checks and a load balancer's allowed sources.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use berth_api::names::digest;
use berth_api::shared::{VIRTUAL, WORKERS_LABEL};
use k8s_openapi::api::core::v1::{Node, Service};
use kube::runtime::watcher::Config;
use kube::{Client, ResourceExt};
use tokio::time::sleep;

use super::REPAIR_INTERVAL;
use super::nftables::{self as nft, Table, Verdict};
use super::watch::{follow_selected, unlisted};
use crate::repeated_errors::RepeatedErrors;

const TABLE: &str = "berth-node-ports";

/// Each with its protocol first.
type Ports = BTreeSet<(u8, u16)>;

/// `selector` finds the Services. Does not return.
pub async fn keep_closed(client: Client, selector: &str, own_name: &str) {
    let ((nodes, mut new_nodes), (services, mut new_services)) = (unlisted::<bool>(), unlisted::<Ports>());
    let repair = async {
        let mut repeated_errors = RepeatedErrors::default();
        loop {
            let is_virtual = new_nodes.borrow_and_update().as_ref().map(|own| own.values().any(|it| *it));
            let ports = new_services.borrow_and_update().clone().map(|all| all.into_values().flatten().collect());
            if let Some((is_virtual, ports)) = is_virtual.zip(ports) {
                close(&if is_virtual { Ports::new() } else { ports })
                    .unwrap_or_else(|error| repeated_errors.note("close Berth's node ports", &error));
            }
            tokio::select! {
                _ = new_nodes.changed() => {}
                _ = new_services.changed() => {}
                () = sleep(REPAIR_INTERVAL) => {}
            }
        }
    };
    let is_virtual = |node: Node| Some(node.labels().get(WORKERS_LABEL).is_some_and(|it| it == VIRTUAL));
    let own = Config::default().fields(&format!("metadata.name={own_name}"));
    tokio::join!(
        follow_selected(client.clone(), own, &nodes, is_virtual),
        follow_selected(client, Config::default().labels(selector), &services, ports_of),
        repair,
    );
}

fn ports_of(service: Service) -> Option<Ports> {
    let ports = service.spec?.ports?.into_iter();
    Some(
        ports
            .filter_map(|it| Some((nft::protocol_number(it.protocol.as_deref()), it.node_port?.try_into().ok()?)))
            .collect(),
    )
}

fn close(ports: &Ports) -> Result<()> {
    let chain = format!("closed-{}", digest(&format!("{ports:?}"), 12));
    if ports.is_empty() {
        return remove();
    } else if Table::has_rules(TABLE, &chain) {
        return Ok(());
    }
    let mut table = Table::new(TABLE);
    table.chain_before_nat(&chain);
    // NAT may give an outgoing connection such a port, and its answers must get in.
    table.rule(&chain, [nft::of_known_connection(), Verdict::Accept.step()]);
    for &(protocol, port) in ports {
        table.rule(
            &chain,
            [nft::of_protocol(protocol), nft::to_ports(port, port), nft::to_this_node(), Verdict::Drop.step()],
        );
    }
    table.commit().context("cannot write the table; does the kernel have nftables, with conntrack and fib?")
}

pub fn remove() -> Result<()> {
    Table::remove(TABLE)
}
