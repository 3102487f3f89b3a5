//! The containers and volumes that a user adds to the control plane's pod.

use berth_api::tenant::ExtraContainer;
use serde_json::{Value, json};

use super::Tenant;
use super::credentials::{Credentials, DIRECTORY, Holder};
use crate::render::pod;

const FILES: &str = "extra";

pub fn containers(tenant: &Tenant, before_api_server: bool) -> Vec<Value> {
    let render = |extra: &ExtraContainer| {
        let own_files = pod::read_only_mount(FILES, DIRECTORY);
        let container = json!({
            "name": format!("extra-{}", &*extra.name),
            "command": extra.command,
            "args": extra.args,
            "restartPolicy": before_api_server.then_some("Always"),
            "resources": pod::requests("10m", "16Mi"),
            "securityContext": pod::confined(&[]),
            "volumeMounts": ([own_files].into_iter().chain(mounts(tenant)).collect::<Value>()),
        });
        pod::container(container, &extra.container, &tenant.images)
    };
    let all = tenant.spec.control_plane.extra_containers.iter();
    all.filter(|extra| extra.before_api_server == before_api_server).map(render).collect()
}

/// Of all that the user adds, Secrets too.
pub fn mounts<'a>(tenant: &'a Tenant) -> impl Iterator<Item = Value> + 'a {
    let settings = &tenant.spec.control_plane;
    let volumes = settings.extra_volumes.iter().enumerate().map(|(index, volume)| {
        json!({ "name": format!("extra-{index}"), "mountPath": volume.mount_path, "readOnly": volume.empty_dir.is_none() })
    });
    pod::secret_mounts(&settings.pod).chain(volumes)
}

pub fn volumes(tenant: &Tenant, credentials: &Credentials) -> Vec<Value> {
    let settings = &tenant.spec.control_plane;
    let volumes = settings.extra_volumes.iter().enumerate().map(|(index, volume)| {
        json!({
            "name": format!("extra-{index}"),
            "configMap": volume.config_map.as_ref().map(|name| json!({ "name": name })),
            "secret": volume.secret.as_ref().map(|name| json!({ "secretName": name, "defaultMode": 0o440 })),
            "emptyDir": volume.empty_dir.as_ref().map(|_| json!({ "sizeLimit": "1Gi" })),
        })
    });
    let files = (!settings.extra_containers.is_empty()).then(|| credentials.volume(&tenant.home, FILES, Holder::Extra));
    volumes.chain(files).collect()
}
