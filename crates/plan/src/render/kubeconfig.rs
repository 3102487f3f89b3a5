//! Kubeconfig files, with one cluster and one user.

use berth_api::without_empty_fields;
use berth_pki::KeyPair;
use serde_json::{Value, json};

use super::secret::encode;

pub struct Kubeconfig<'a> {
    /// Of the cluster and the context.
    pub name: &'a str,
    pub user: &'a str,
    pub server: String,
    pub server_name: Option<&'a str>,
    pub trust: Trust<'a>,
    pub proof: Proof<'a>,
}

pub enum Trust<'a> {
    Bundle(&'a str),
    File(&'a str),
}

pub enum Proof<'a> {
    Certificate(&'a KeyPair),
    CertificateFiles {
        certificate: String,
        key: String,
    },
    TokenFile(&'a str),
    /// The `exec` of a user.
    Command(&'a Value),
}

impl Kubeconfig<'_> {
    pub fn to_yaml(&self) -> String {
        let mut cluster = json!({ "server": self.server, "tls-server-name": self.server_name });
        match self.trust {
            Trust::Bundle(bundle) => cluster["certificate-authority-data"] = encode(bundle).into(),
            Trust::File(path) => cluster["certificate-authority"] = path.into(),
        }
        let user = match &self.proof {
            Proof::Certificate(pair) => {
                json!({ "client-certificate-data": encode(&pair.public), "client-key-data": encode(&pair.private) })
            }
            Proof::CertificateFiles { certificate, key } => {
                json!({ "client-certificate": certificate, "client-key": key })
            }
            Proof::TokenFile(path) => json!({ "tokenFile": path }),
            Proof::Command(command) => json!({ "exec": command }),
        };
        yaml(&without_empty_fields(json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": self.name, "cluster": cluster }],
            "users": [{ "name": self.user, "user": user }],
            "contexts": [{ "name": self.name, "context": { "cluster": self.name, "user": self.user } }],
            "current-context": self.name,
        })))
    }
}

pub fn yaml(value: &Value) -> String {
    // JSON is YAML too.
    serde_saphyr::to_string(value).unwrap_or_else(|_| value.to_string())
}
