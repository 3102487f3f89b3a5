//! Makes a backup's entries fit for the tenant that gets them: under its key, and for a fork without the other's identity.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_api::roles::ORDERS_ANNOTATION;
use berth_store::data::Entry;
use crypto_secretbox::aead::Aead;
use crypto_secretbox::{KeyInit, XSalsa20Poly1305};
use prost::encoding::WireType;

use crate::protobuf::{self, Message, field};
use crate::volumes::objects::{self, Volume};
use crate::volumes::placement::Placement;

/// Then come the key's name, a colon, the nonce and the box.
const SEALED: &[u8] = b"k8s:enc:secretbox:v1:";
const NONCE: usize = 24;
/// These providers, which only a user's own configuration has, sign the whole key along with the value.
const BOUND_TO_THE_KEY: [&[u8]; 2] = [b"k8s:enc:kms:", b"k8s:enc:aesgcm:"];
/// The API server only ever adds CAs to it, and makes it anew when it is gone.
const PUBLISHED_AUTHORITIES: &[u8] = b"configmaps/kube-system/extension-apiserver-authentication";
/// What names the other tenant's nodes or credentials.
const NOT_FOR_A_FORK: [&str; 8] = [
    "certificatesigningrequests/",
    "configmaps/kube-public/cluster-info",
    "csinodes/",
    "events/",
    "leases/",
    "minions/",
    "resourceslices/",
    "volumeattachments/",
];
const TOKENS: [&[u8]; 2] = [b"bootstrap.kubernetes.io/token", b"kubernetes.io/service-account-token"];

pub fn is_bound_to_its_key(entry: &Entry) -> bool {
    BOUND_TO_THE_KEY.iter().any(|lead| entry.value.starts_with(lead))
}

/// Fails for an entry that no API server could read after its prefix has changed.
pub fn check_prefix(entry: &Entry, from: Option<&str>, to: &str) -> Result<()> {
    ensure!(
        from == Some(to) || !is_bound_to_its_key(entry),
        "{} is encrypted by a KMS or with aesgcm, and can be read only under the prefix that it has. \
         An etcd of the tenant's own or an SQL DataStore can keep that prefix, and this storage cannot",
        String::from_utf8_lossy(&entry.key)
    );
    Ok(())
}

pub struct SecretKey {
    name: String,
    cipher: XSalsa20Poly1305,
}

impl SecretKey {
    /// From the files `name` and `key` of an encryption Secret.
    pub fn new(name: String, key: &str) -> Result<Self> {
        let cipher =
            XSalsa20Poly1305::new_from_slice(&STANDARD.decode(key)?).map_err(|_| anyhow!("a key is damaged"))?;
        Ok(Self { name, cipher })
    }

    /// Those in the `data` of such a Secret: two while it is rotated.
    pub fn all_in(data: &BTreeMap<String, String>) -> Result<Vec<Self>> {
        let read = |file: String| String::from_utf8(STANDARD.decode(data.get(&file)?).ok()?).ok();
        let pairs =
            ["", "other."].into_iter().filter_map(|lead| read(format!("{lead}name")).zip(read(format!("{lead}key"))));
        pairs.map(|(name, key)| Self::new(name, &key)).collect()
    }

    fn lead(&self) -> Vec<u8> {
        [SEALED, self.name.as_bytes(), b":"].concat()
    }

    fn open(&self, value: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed) = value.strip_prefix(&*self.lead())?.split_first_chunk::<NONCE>()?;
        self.cipher.decrypt(nonce.into(), sealed).ok()
    }

    fn seal(&self, plain: &[u8]) -> Result<Vec<u8>> {
        let mut nonce = [0; NONCE];
        aws_lc_rs::rand::fill(&mut nonce).map_err(|_| anyhow!("the system gives no random numbers"))?;
        let sealed = self.cipher.encrypt(&nonce.into(), plain).map_err(|_| anyhow!("cannot encrypt"))?;
        Ok([&self.lead()[..], &nonce, &sealed].concat())
    }
}

pub struct Converter {
    pub theirs: Vec<SecretKey>,
    pub own: SecretKey,
    pub is_fork: bool,
    pub placement: Placement,
    /// Of the volumes that the tenant has now. One that keeps its data keeps its size.
    pub capacities: BTreeMap<String, Vec<u8>>,
    /// The workers that have lost a volume to another. PersistentVolumes come before pods.
    pub vacated: BTreeSet<String>,
    /// The PersistentVolumes that it has let through.
    pub volumes: BTreeSet<String>,
}

impl Converter {
    /// `None` for an entry that is left out.
    pub fn convert(&mut self, mut entry: Entry) -> Result<Option<Entry>> {
        let is_below = |lead: &str| entry.key.starts_with(lead.as_bytes());
        if entry.key == PUBLISHED_AUTHORITIES || (self.is_fork && NOT_FOR_A_FORK.into_iter().any(is_below)) {
            return Ok(None);
        }
        // One that none of Berth's keys opens was sealed by a provider of the user's own, and stays as it is.
        let opened = self.theirs.iter().find_map(|key| key.open(&entry.value));
        let (is_sealed, plain) = (opened.is_some(), opened.unwrap_or(entry.value));
        let unreadable =
            || format!("cannot tell what {} holds, so it cannot be changed", String::from_utf8_lossy(&entry.key));
        let Some(plain) = self.change(&entry.key, plain).with_context(unreadable)? else { return Ok(None) };
        self.volumes.extend(entry.key.strip_prefix(b"persistentvolumes/").map(|it| String::from_utf8_lossy(it).into()));
        entry.value = if is_sealed { self.own.seal(&plain)? } else { plain };
        Ok(Some(entry))
    }

    fn change(&mut self, key: &[u8], value: Vec<u8>) -> Result<Option<Vec<u8>>> {
        let change: fn(&mut Self, &mut Message) -> Result<bool> =
            match (key.split(|byte| *byte == b'/').next().unwrap_or_default(), self.is_fork) {
                (b"persistentvolumes", is_fork) if !protobuf::is_readable(&value) => {
                    return Ok((!is_fork).then_some(value));
                }
                (b"persistentvolumes", _) => Self::relocate,
                // A worker would make and erase the directories of the backup's time.
                (b"minions", _) if protobuf::is_readable(&value) => {
                    |_, node| node.annotate(ORDERS_ANNOTATION, None).map(|()| true)
                }
                (b"pods", false) if !self.vacated.is_empty() => |this, pod| {
                    let is_stranded = this.vacated.contains(&pod.inner(field::SPEC)?.text(field::NODE_NAME));
                    if is_stranded { unbind_pod(pod) } else { Ok(true) }
                },
                (b"pods", true) => |_, pod| unbind_pod(pod),
                (b"secrets", true) => {
                    |_, secret| Ok(secret.get(field::SECRET_TYPE).is_none_or(|it| !TOKENS.contains(&it)))
                }
                (b"persistentvolumeclaims", true) => |this, claim| {
                    let has_data =
                        this.placement.filled.contains_key(&claim.inner(field::SPEC)?.text(field::VOLUME_NAME));
                    if has_data { Ok(true) } else { unbind_claim(claim) }
                },
                (b"cronjobs", true) => |_, cron_job| suspend_cron_job(cron_job),
                _ => return Ok(Some(value)),
            };
        protobuf::change(&value, |object| change(self, object))
    }

    /// Points a PersistentVolume at where its data now is. Returns whether it stays.
    fn relocate(&mut self, object: &mut Message) -> Result<bool> {
        let Volume { name, location, .. } = Volume::read(object)?;
        let Some(old) = location.filter(|_| !self.is_fork || self.placement.filled.contains_key(&name)) else {
            return Ok(!self.is_fork);
        };
        let is_kept = !self.placement.filled.contains_key(&name);
        if let Some(capacity) = self.capacities.remove(&name).filter(|it| is_kept && !it.is_empty()) {
            object.edit(field::SPEC, |spec| spec.set(field::CAPACITY, capacity))?;
        }
        let new = self.placement.location(&name, &old);
        self.vacated.extend((new.worker != old.worker).then_some(old.worker));
        objects::relocate(object, &new).map(|()| true)
    }
}

/// Takes it off its node. Returns whether it stays.
fn unbind_pod(pod: &mut Message) -> Result<bool> {
    // A finished pod keeps its status, and no scheduler looks at it. Its Job may not have counted it yet.
    if !matches!(pod.inner(field::STATUS)?.get(field::PHASE), Some(b"Succeeded" | b"Failed")) {
        // Its controller makes it again.
        if pod.inner(field::METADATA)?.get(field::OWNERS).is_some() {
            return Ok(false);
        }
        pod.edit(field::STATUS, |status| {
            // A pod's class is set only at its creation, and no kubelet can report on a pod without it.
            status.0.retain(|(number, ..)| *number == field::QOS_CLASS);
            status.set(field::PHASE, b"Pending".into());
        })?;
    }
    pod.edit(field::SPEC, |spec| spec.set(field::NODE_NAME, Vec::new())).map(|()| true)
}

fn unbind_claim(claim: &mut Message) -> Result<bool> {
    let is_binding = |pair: &[u8]| {
        let name = Message::parse(pair).ok().and_then(|pair| pair.get(field::MAP_KEY).map(<[u8]>::to_vec));
        name.is_some_and(|name| name.starts_with(b"pv.kubernetes.io/") || name.starts_with(b"volume.kubernetes.io/"))
    };
    claim.edit(field::METADATA, |metadata| {
        metadata.0.retain(|(number, _, bytes)| *number != field::ANNOTATIONS || !is_binding(bytes));
    })?;
    claim.edit(field::SPEC, |spec| spec.set(field::VOLUME_NAME, Vec::new()))?;
    claim.set(field::STATUS, Message(vec![(field::PHASE, WireType::LengthDelimited, b"Pending".into())]).to_bytes());
    Ok(true)
}

fn suspend_cron_job(cron_job: &mut Message) -> Result<bool> {
    let suspend = |spec: &mut Message| {
        spec.0.retain(|(number, ..)| *number != field::SUSPEND);
        spec.0.push((field::SUSPEND, WireType::Varint, vec![1]));
    };
    cron_job.edit(field::SPEC, suspend).map(|()| true)
}
