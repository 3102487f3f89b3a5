//! What a user adds to the control plane's pod and to the kubelets' configuration.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::pod::{AbsolutePath, Container, ObjectName};

pub const MOST_EXTRA_CONTAINERS: usize = 4;

checked_string! {
    /// A DNS label.
    Label, 53,
    "self.matches('^[a-z0-9]([-a-z0-9]*[a-z0-9])?$')" => "must be lower-case letters, digits and -"
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules!["has(self.image)" => "is required", at ".image"]))]
pub struct ExtraContainer {
    /// In the pod it is called extra-NAME.
    pub name: Label,
    #[serde(flatten)]
    pub container: Container,
    /// Replaces the image's entry point.
    #[serde(default)]
    pub command: Vec<String>,
    /// Its arguments. The kubeconfig /etc/berth/extra.conf leads to the tenant's API, as the user berth:extra.
    #[serde(default)]
    pub args: Vec<String>,
    /// Starts it before the API server and stops it after, as a KMS plugin needs.
    #[serde(default, rename = "beforeAPIServer")]
    pub before_api_server: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = rules![
    "[has(self.configMap), has(self.secret), has(self.emptyDir)].exists_one(it, it)"
        => "must have one of configMap, secret and emptyDir";
    "!self.mountPath.matches('^/(etc|run)(/berth.*|/)?$')" => "would hide Berth's own files", at ".mountPath";
]))]
pub struct ExtraVolume {
    /// Where the containers find it.
    pub mount_path: AbsolutePath,
    /// A ConfigMap of this namespace, read-only.
    pub config_map: Option<ObjectName>,
    /// A Secret of this namespace, read-only.
    pub secret: Option<ObjectName>,
    /// {} gives a directory that the containers share and can write in, such as for a socket.
    pub empty_dir: Option<SharedDirectory>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedDirectory {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Kubelet {
    /// Fields of a KubeletConfiguration, such as maxPods, laid over Berth's. A machine reads them when it joins or is
    /// upgraded.
    #[schemars(schema_with = "kubelet_configuration")]
    pub config: Option<Map<String, Value>>,
}

impl Kubelet {
    pub fn allows_cgroup_v1(&self) -> bool {
        self.config.as_ref().is_some_and(|config| config.get("failCgroupV1") == Some(&Value::Bool(false)))
    }
}

/// A rule sees only the fields that the schema declares.
fn kubelet_configuration(_: &mut SchemaGenerator) -> Schema {
    const WHY: &str = "cannot be set, since nodes join, and are verified, by Berth's value";
    let fixed = [
        ("authentication", "object"),
        ("authorization", "object"),
        ("rotateCertificates", "boolean"),
        ("serverTLSBootstrap", "boolean"),
    ];
    let field =
        |(name, kind): (&str, &str)| (name.to_owned(), json!({ "type": kind, "description": format!("It {WHY}.") }));
    let rule =
        |(name, _)| json!({ "rule": format!("!has(self.{name})"), "message": WHY, "fieldPath": format!(".{name}") });
    json_schema!({
        "type": "object",
        "properties": Map::from_iter(fixed.map(field)),
        "x-kubernetes-preserve-unknown-fields": true,
        "x-kubernetes-validations": fixed.map(rule),
    })
}
