use std::collections::BTreeSet;
use std::net::IpAddr;

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use rcgen::{DistinguishedName, DnType, DnValue};
use x509_parser::asn1_rs::Tag;
use x509_parser::prelude::{FromDer, GeneralName, X509Certificate, X509Name};

use crate::{Error, SigningKey};

/// The facts of one certificate.
#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    pub(crate) der: Vec<u8>,
    pub common_name: String,
    pub groups: BTreeSet<String>,
    /// DNS names and IP addresses.
    pub names: BTreeSet<String>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub is_authority: bool,
    pub(crate) serves: bool,
    pub(crate) is_client: bool,
    public_key_info: Vec<u8>,
}

/// The contents of each certificate in a PEM bundle.
pub fn der_blocks(bundle: &str) -> Vec<Vec<u8>> {
    let blocks = pem::parse_many(bundle).unwrap_or_default();
    blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE").map(pem::Pem::into_contents).collect()
}

pub fn to_pem(der: &[u8]) -> String {
    encode("CERTIFICATE", der)
}

pub(crate) fn encode(label: &str, der: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(label, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

impl Certificate {
    /// Reads the first certificate of a PEM bundle.
    pub fn parse(bundle: &str) -> Result<Self, Error> {
        let der = der_blocks(bundle).into_iter().next().ok_or(Error::NoCertificate)?;
        let (_, parsed) = X509Certificate::from_der(&der).map_err(unreadable)?;
        let alternatives = parsed.subject_alternative_name().map_err(unreadable)?;
        let usage = parsed.extended_key_usage().map_err(unreadable)?.map(|extension| extension.value);
        let time = |seconds| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        let (common_name, groups) = identity(parsed.subject());
        Ok(Self {
            common_name,
            groups,
            names: alternatives.iter().flat_map(|extension| &extension.value.general_names).filter_map(host).collect(),
            not_before: time(parsed.validity().not_before.timestamp()),
            not_after: time(parsed.validity().not_after.timestamp()),
            is_authority: parsed.is_ca(),
            serves: usage.is_some_and(|usage| usage.server_auth),
            is_client: usage.is_some_and(|usage| usage.client_auth),
            public_key_info: parsed.public_key().raw.to_vec(),
            der: der.clone(),
        })
    }

    pub fn to_pem(&self) -> String {
        to_pem(&self.der)
    }

    /// The pin that `kubeadm join --discovery-token-ca-cert-hash` takes.
    pub fn public_key_hash(&self) -> String {
        format!("sha256:{}", hex::encode(digest(&SHA256, &self.public_key_info)))
    }

    /// Go compares names byte for byte, so a printable string must stay one.
    pub(crate) fn subject(&self) -> DistinguishedName {
        let mut subject = DistinguishedName::new();
        let Ok((_, parsed)) = X509Certificate::from_der(&self.der) else { return subject };
        for attribute in parsed.subject().iter_attributes() {
            let kind: Vec<u64> = attribute.attr_type().iter().into_iter().flatten().collect();
            let text = attribute.as_str().unwrap_or_default();
            let printable = text.try_into().ok().filter(|_| attribute.attr_value().tag() == Tag::PrintableString);
            subject.push(DnType::from_oid(&kind), printable.map_or_else(|| text.into(), DnValue::PrintableString));
        }
        subject
    }

    pub fn belongs_to(&self, key: &SigningKey) -> bool {
        self.public_key_info == key.public_key_info()
    }

    pub fn is_signed_by(&self, authority: &Self) -> bool {
        let (Ok((_, leaf)), Ok((_, authority))) =
            (X509Certificate::from_der(&self.der), X509Certificate::from_der(&authority.der))
        else {
            return false;
        };
        leaf.issuer() == authority.subject() && leaf.verify_signature(Some(authority.public_key())).is_ok()
    }
}

fn unreadable(error: impl std::fmt::Display) -> Error {
    Error::ParseCertificate(error.to_string())
}

/// The user and the groups that Kubernetes reads from a subject. Go takes the last of several common names.
pub(crate) fn identity(subject: &X509Name<'_>) -> (String, BTreeSet<String>) {
    let user = subject.iter_common_name().last().and_then(|name| name.as_str().ok()).unwrap_or_default();
    let groups = subject.iter_organization().map(|group| group.as_str().unwrap_or_default().to_owned());
    (user.to_owned(), groups.collect())
}

/// The DNS name or the IP address, if it is one.
pub(crate) fn host(name: &GeneralName<'_>) -> Option<String> {
    match name {
        GeneralName::DNSName(name) => Some((*name).to_owned()),
        GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(*bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(*bytes).map(IpAddr::from))
            .ok()
            .map(|ip| ip.to_canonical().to_string()),
        _ => None,
    }
}
