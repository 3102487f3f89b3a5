//! A small program that waits for the sidecar's word, and then becomes one of upstream's.

use berth_api::pod::Container;
use berth_api::roles::{LAUNCHER, TUNNEL_HOSTS_FILE, port};
use serde_json::{Value, json};

use super::Tenant;
use super::components::SOCKET_DIRECTORY;
use crate::objects::merged;
use crate::render::pod;

/// Pages of the sidecar.
pub const DATASTORE_ANSWERS: &str = "/neighbour/datastore";
pub const API_SERVER_SERVES: &str = "/neighbour/startupz";
const NAME: &str = "launcher";

/// In memory, since some nodes run no programs from their disk's pod directories. It has room for two copies.
pub fn volume() -> Value {
    json!({ "name": NAME, "emptyDir": { "medium": "Memory", "sizeLimit": "8Mi" } })
}

pub fn mount() -> Value {
    pod::read_only_mount(NAME, directory())
}

pub fn command(page: &str, program: &str) -> Value {
    json!([LAUNCHER, port::HEALTH.to_string(), page, program])
}

/// The only container that can write it. `sockets` mounts [`SOCKET_DIRECTORY`].
pub fn installer(tenant: &Tenant, berth: &str, sockets: &Value) -> Value {
    let hosts_file = format!("{SOCKET_DIRECTORY}/{TUNNEL_HOSTS_FILE}");
    let own = json!({ "volumeMounts": [pod::mount(NAME, directory()), sockets] });
    like_the_sidecar(tenant, merged(pod::berth_role(NAME, berth, &hosts_file), own))
}

/// For an init container of Berth's: the sidecar's image and resources, which a quota may demand of every container.
pub(super) fn like_the_sidecar(tenant: &Tenant, container: Value) -> Value {
    let own = json!({ "resources": pod::requests("10m", "8Mi"), "securityContext": pod::confined(&[]) });
    let settings = Container { env: Vec::new(), ..tenant.spec.control_plane.sidecar.clone() };
    pod::container(merged(container, own), &settings, &tenant.images)
}

fn directory() -> &'static str {
    LAUNCHER.rsplit_once('/').unwrap_or_default().0
}
