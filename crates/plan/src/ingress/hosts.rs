//! The host names that a tenant may have.

use berth_api::address::is_dns_name;
use berth_api::names::digest;
use berth_api::policy::IngressGrant;
use berth_api::{Reason, TenantCluster, TenantPolicy};
use berth_pki::{Certificate, KeyPair, SigningKey, der_blocks, to_pem};
use k8s_openapi::api::core::v1::Secret;

use crate::objects::{HasFiles, Key, Typed};
use crate::tenant::Home;
use crate::verdict::Cause;

const LONGEST_LABEL: usize = 63;
const LONGEST_PEM: usize = 64 << 10;

pub struct Grant<'a> {
    pub rules: &'a IngressGrant,
    pub home: Home,
    domains: Vec<String>,
    pub has_unique_hosts: bool,
}

impl<'a> Grant<'a> {
    pub fn of(resource: &TenantCluster, policy: Option<&'a TenantPolicy>) -> Result<Self, Cause> {
        let why = "nothing is published until the platform's admin grants a domain, in a TenantPolicy's spec.ingress";
        let rules =
            policy.and_then(|it| it.spec.ingress.as_ref()).ok_or_else(|| Cause::new(Reason::NameNotGranted, why))?;
        let home = Home::of(resource);
        let domains = rules.domains.iter().map(|domain| domain.replace("{namespace}", &home.namespace)).collect();
        Ok(Self { rules, home, domains, has_unique_hosts: resource.spec.addons.ingress.unique_hosts })
    }

    pub fn covers(&self, host: &str) -> bool {
        is_dns_name(host) && self.domains.iter().any(|domain| host.ends_with(&format!(".{domain}")))
    }

    /// The host under which `source` is published, if it has `asked` for this one or for none.
    pub fn host(&self, source: &Key, asked: Option<&str>) -> Result<String, Cause> {
        let (label, domain) = match asked.map(|host| (host, host.split_once('.'))) {
            None => (source.name.replace('.', "-"), self.domains.first().map_or("", String::as_str)),
            Some((host, Some(_))) if self.covers(host) && !self.has_unique_hosts => return Ok(host.to_owned()),
            Some((host, Some((label, domain)))) if self.covers(host) => (label.to_owned(), domain),
            Some((host, _)) => {
                let domains = self.domains.join(" or ");
                let why =
                    format!("the host {host} is not granted: use one below {domains}, with no *, or name no host");
                return Err(Cause::new(Reason::NameNotGranted, why));
            }
        };
        let unique =
            digest(&format!("{} {}", self.home.full_name().as_str(), asked.map_or(source.to_string(), Into::into)), 6);
        let readable = format!("{label}-{}", self.home.name.short());
        Ok(format!("{:.room$}-{unique}.{domain}", readable, room = LONGEST_LABEL - 7))
    }
}

/// What is copied of a TLS Secret. Controllers choose among all certificates by their names, so one that names another
/// tenant's host would be served for it.
pub fn certificate(secret: &Secret, host: &str, own_hosts: &[String]) -> Result<KeyPair, Cause> {
    let unfit = |why: String| Cause::new(Reason::SecretUnfit, format!("{} is not used: {why}", secret.key()));
    let read = |file| secret.file(file).filter(|text| text.len() <= LONGEST_PEM);
    let (chain, key) = read("tls.crt")
        .zip(read("tls.key"))
        .ok_or_else(|| unfit("it needs tls.crt and tls.key, of at most 64 KiB".into()))?;
    let certificate = Certificate::parse(&chain).map_err(|why| unfit(why.to_string()))?;
    let key = SigningKey::parse(&key).map_err(|why| unfit(why.to_string()))?;
    if !certificate.belongs_to(&key) {
        return Err(unfit(berth_pki::Error::KeyMismatch.to_string()));
    }
    let mut names = certificate.names.iter().chain(Some(&certificate.common_name).filter(|name| name.contains('.')));
    if let Some(other) = names.find(|name| !own_hosts.contains(name)) {
        return Err(unfit(format!("its certificate is for {other:.253}, which is no host of this tenant")));
    } else if !certificate.names.contains(host) {
        return Err(unfit(format!("its certificate is not for {host}")));
    }
    Ok(KeyPair { public: der_blocks(&chain).iter().map(|der| to_pem(der)).collect(), private: key.private_pem() })
}
