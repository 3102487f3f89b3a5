use std::collections::BTreeSet;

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
