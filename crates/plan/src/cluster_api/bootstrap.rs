//! Berth's agent joins a host in its own way, so a Machine's bootstrap configuration must ask for nothing.

use berth_api::Reason;
use serde_json::Value;

use super::core::Bootstrap;
use crate::objects::kind;
use crate::verdict::{Cause, Verdict};

/// What kubeadm's bootstrap provider fills in by itself, and what says nothing of a worker.
const WITHOUT_EFFECT: [&str; 7] = [
    "clusterConfiguration",
    "format",
    "initConfiguration",
    "joinConfiguration.discovery",
    "joinConfiguration.nodeRegistration.imagePullPolicy",
    "joinConfiguration.timeouts",
    "verbosity",
];

/// The name of the KubeadmConfig that it refers to.
pub fn kubeadm_config(bootstrap: &Bootstrap) -> Option<&str> {
    bootstrap.config_ref.as_ref().filter(|it| it.kind == kind::KUBEADM_CONFIG.name).map(|it| &*it.name)
}

/// `config` is that KubeadmConfig.
pub fn check(bootstrap: &Bootstrap, config: Option<&Value>) -> Verdict {
    let asked = match (&bootstrap.config_ref, config, bootstrap.data_secret_name.as_deref()) {
        (Some(reference), Some(config), _) => {
            let fields = fields("", &berth_api::without_empty_fields(config["spec"].clone()));
            (!fields.is_empty()).then(|| format!("{} of KubeadmConfig {}", fields.join(", "), reference.name))
        }
        (Some(_), None, _) if kubeadm_config(bootstrap).is_some() => None,
        (Some(other), None, _) => Some(format!("{} {}", other.kind, other.name)),
        (None, _, secret) => {
            secret.filter(|name| !name.is_empty()).map(|name| format!("the bootstrap data in Secret {name}"))
        }
    };
    let mend =
        "remove that, set labels and taints in the BerthMachine's spec.node, and prepare the host before you enrol it";
    asked.map_or(Ok(()), |asked| {
        Err(Cause::new(
            Reason::BootstrapUnsupported,
            format!("Berth's agent joins the host, and does not apply {asked}: {mend}"),
        ))
    })
}

fn fields(path: &str, value: &Value) -> Vec<String> {
    match value {
        _ if WITHOUT_EFFECT.contains(&path) => Vec::new(),
        Value::Null => Vec::new(),
        Value::Object(parts) => parts
            .iter()
            .flat_map(|(name, part)| fields(format!("{path}.{name}").trim_start_matches('.'), part))
            .collect(),
        _ => vec![path.to_owned()],
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(bootstrap: Value, spec: Option<Value>) -> String {
        let config = spec.map(|spec| json!({ "spec": spec }));
        check(&serde_json::from_value(bootstrap).unwrap(), config.as_ref())
            .err()
            .map(|it| it.message)
            .unwrap_or_default()
    }

    #[test]
    fn whatever_would_be_ignored_is_named() {
        let kubeadm = || json!({ "configRef": { "kind": "KubeadmConfig", "name": "a" }, "dataSecretName": "a" });
        let filled_in = json!({ "format": "cloud-config", "joinConfiguration": { "discovery": { "bootstrapToken": { "token": "t" } } } });
        assert_eq!(refusal(kubeadm(), Some(filled_in)), "");
        assert_eq!(refusal(json!({ "dataSecretName": "" }), None), "");

        let asking = json!({ "preKubeadmCommands": ["x"], "joinConfiguration": { "nodeRegistration": { "taints": [{ "key": "k" }] } } });
        let message = refusal(kubeadm(), Some(asking));
        assert!(
            message.contains("preKubeadmCommands") && message.contains("joinConfiguration.nodeRegistration.taints"),
            "{message}"
        );
        assert!(
            refusal(json!({ "configRef": { "kind": "TalosConfig", "name": "a" } }), None).contains("TalosConfig a")
        );
        assert!(refusal(json!({ "dataSecretName": "own" }), None).contains("Secret own"));
    }
}
