//! A tenant's CAs and its service-account key: the credentials that cannot be issued again.

use berth_pki::{Authority, KeyPair, SigningKey, der_blocks};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Home;
use crate::objects::{Inventory, Key, Object, kind};
use crate::render::secret;
use crate::verdict::Cause;

/// Cluster API sees only Secrets of this type that have its label.
pub(crate) const CLUSTER_API_TYPE: &str = "cluster.x-k8s.io/secret";

const CLUSTER: &str = "ca";
const FRONT_PROXY: &str = "proxy";
const ETCD: &str = "etcd";
const SERVICE_ACCOUNTS: &str = "sa";

/// A CA that signs, and all that are trusted in its place.
pub struct Signer {
    pub authority: Authority,
    pub bundle: String,
}

impl Signer {
    pub fn read(secret: &Value, now: Timestamp) -> Result<Self, berth_pki::Error> {
        let authority = Authority::load(pair(secret), now)?;
        let own = &authority.pair().public;
        let trusts_signer = |bundle: &String| der_blocks(own).first().is_some_and(|it| der_blocks(bundle).contains(it));
        let bundle = secret::read(secret, "ca.crt").filter(trusts_signer).unwrap_or_else(|| own.clone());
        Ok(Self { authority, bundle })
    }

    fn generate(common_name: &str, now: Timestamp) -> Result<Self, berth_pki::Error> {
        let authority = Authority::generate(common_name, now)?;
        Ok(Self { bundle: authority.pair().public.clone(), authority })
    }
}

pub struct Authorities {
    pub cluster: Signer,
    pub front_proxy: Signer,
    pub etcd: Signer,
    pub service_accounts: KeyPair,
}

pub fn cluster_key(home: &Home) -> Key {
    key(home, CLUSTER)
}

pub fn keys(home: &Home) -> [Key; 4] {
    [CLUSTER, FRONT_PROXY, ETCD, SERVICE_ACCOUNTS].map(|suffix| key(home, suffix))
}

fn key(home: &Home, suffix: &str) -> Key {
    home.key(kind::SECRET, home.name.data(suffix))
}

impl Authorities {
    /// Makes what is missing only if `is_new`: under a cluster that exists, a new CA would lock everybody out.
    pub fn ensure(home: &Home, inventory: &Inventory, is_new: bool, now: Timestamp) -> Result<Self, Cause> {
        fn load<T>(
            (key, inventory, is_new): (Key, &Inventory, bool),
            read: impl FnOnce(&Value) -> Result<T, berth_pki::Error>,
            generate: impl FnOnce() -> Result<T, berth_pki::Error>,
        ) -> Result<T, Cause> {
            let advice = "Berth changes nothing until it is restored";
            match inventory.0.get(&key) {
                Some(found) => read(found).map_err(|why| Cause::new("KeyDamaged", format!("{key}: {why}. {advice}"))),
                None if is_new => generate().map_err(|why| Cause::new("KeyNotMade", format!("{key}: {why}"))),
                None => Err(Cause::new("KeyMissing", format!("{key} is gone. {advice}"))),
            }
        }
        let place = |suffix| (key(home, suffix), inventory, is_new);
        let signer = |suffix, name| load(place(suffix), |it| Signer::read(it, now), || Signer::generate(name, now));
        let whole = |key: SigningKey| KeyPair { public: key.public_pem(), private: key.private_pem() };
        Ok(Self {
            cluster: signer(CLUSTER, "kubernetes")?,
            front_proxy: signer(FRONT_PROXY, "front-proxy-ca")?,
            etcd: signer(ETCD, "etcd-ca")?,
            service_accounts: whole(load(
                place(SERVICE_ACCOUNTS),
                |found| SigningKey::parse(&pair(found).private),
                SigningKey::generate,
            )?),
        })
    }

    pub fn objects(&self, home: &Home) -> Vec<Object> {
        let secret = |suffix, pair: &KeyPair, bundle: Option<&String>| {
            let files = [("tls.crt", &pair.public), ("tls.key", &pair.private)];
            let data = secret::data(files.into_iter().chain(bundle.map(|bundle| ("ca.crt", bundle))));
            cluster_api_secret(home, suffix, &data).durable()
        };
        let signer = |suffix, signer: &Signer| secret(suffix, signer.authority.pair(), Some(&signer.bundle));
        vec![
            signer(CLUSTER, &self.cluster),
            signer(FRONT_PROXY, &self.front_proxy),
            signer(ETCD, &self.etcd),
            secret(SERVICE_ACCOUNTS, &self.service_accounts, None),
        ]
    }
}

pub(super) fn cluster_api_secret(home: &Home, suffix: &str, data: &Value) -> Object {
    let name = home.name.as_str();
    let label = if name.len() <= 63 { name.to_owned() } else { home.name.short() };
    let metadata = json!({ "labels": { "cluster.x-k8s.io/cluster-name": label } });
    Object::verbatim(key(home, suffix), json!({ "metadata": metadata, "type": CLUSTER_API_TYPE, "data": data }))
}

fn pair(secret: &Value) -> KeyPair {
    let read = |key| secret::read(secret, key).unwrap_or_default();
    KeyPair { public: read("tls.crt"), private: read("tls.key") }
}
