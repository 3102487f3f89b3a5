use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use x509_parser::prelude::{FromDer, ParsedExtension, X509CertificationRequest};

use crate::Error;
use crate::certificate::{host, identity};

/// What a certificate signing request asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub common_name: String,
    pub groups: BTreeSet<String>,
    /// DNS names and IP addresses. A request for any other kind of name does not parse.
    pub names: BTreeSet<String>,
}

impl Request {
    /// A request for a client certificate, and its new private key. Both are PEM.
    pub fn create(user: &str, group: &str) -> Result<(String, String), Error> {
        let key = crate::SigningKey::generate()?;
        Ok((Self::for_key(&key, user, group)?, key.private_pem()))
    }

    pub fn for_key(key: &crate::SigningKey, user: &str, group: &str) -> Result<String, Error> {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, user);
        params.distinguished_name.push(rcgen::DnType::OrganizationName, group);
        Ok(params.serialize_request(&key.0)?.pem()?)
    }

    /// For a pod's projected certificate: a request that names nothing, in base64, and its new private key in PEM.
    pub fn stub(key_type: &str) -> Result<(String, String), Error> {
        let rsa = |size| rcgen::KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
        let key = match key_type {
            "RSA3072" => rsa(rcgen::RsaKeySize::_3072),
            "RSA4096" => rsa(rcgen::RsaKeySize::_4096),
            "ECDSAP256" => rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
            "ECDSAP384" => rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
            "ECDSAP521" => rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P521_SHA512),
            "ED25519" => rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519),
            _ => return Err(Error::KeyType(key_type.into())),
        }?;
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name = rcgen::DistinguishedName::new();
        Ok((STANDARD.encode(params.serialize_request(&key)?.der()), key.serialize_pem()))
    }

    pub fn parse(text: &[u8]) -> Result<Self, Error> {
        let unreadable = |error: &dyn std::fmt::Display| Error::ParseRequest(error.to_string());
        let block = pem::parse(text).map_err(|error| unreadable(&error))?;
        let (_, request) = X509CertificationRequest::from_der(block.contents()).map_err(|error| unreadable(&error))?;
        let info = &request.certification_request_info;
        // The signer reads every list of extensions, so a second one must not hide names from us.
        if info.attributes().len() > 1 {
            return Err(unreadable(&"it has more than one attribute"));
        }
        let mut names = BTreeSet::new();
        for extension in request.requested_extensions().into_iter().flatten() {
            match extension {
                ParsedExtension::SubjectAlternativeName(alternatives) => {
                    for name in &alternatives.general_names {
                        names.insert(host(name).ok_or_else(|| unreadable(&"it has a name that is not a host's"))?);
                    }
                }
                ParsedExtension::ParseError { error } => return Err(unreadable(error)),
                _ => {}
            }
        }
        let (common_name, groups) = identity(&info.subject);
        Ok(Self { common_name, groups, names })
    }
}
