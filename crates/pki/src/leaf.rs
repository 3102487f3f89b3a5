use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::Certificate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Server,
    Client,
    /// As for an etcd member, which both serves and dials its peers.
    Both,
}

/// The certificate that is wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct Leaf {
    pub(crate) common_name: String,
    pub(crate) groups: BTreeSet<String>,
    pub(crate) names: BTreeSet<String>,
    pub(crate) usage: Usage,
}

impl Leaf {
    pub fn client<'a>(user: &str, groups: impl IntoIterator<Item = &'a str>) -> Self {
        let groups = groups.into_iter().map(str::to_owned).collect();
        Self { common_name: user.to_owned(), groups, names: BTreeSet::new(), usage: Usage::Client }
    }

    /// `names` are DNS names and IP addresses.
    pub fn server(common_name: &str, names: impl IntoIterator<Item = String>) -> Self {
        // An address is compared in the form in which it is read back.
        let canonical = |name: String| name.parse::<IpAddr>().map_or(name, |ip| ip.to_canonical().to_string());
        let names = names.into_iter().map(canonical).collect();
        Self { common_name: common_name.to_owned(), groups: BTreeSet::new(), names, usage: Usage::Server }
    }

    pub fn also_client(self) -> Self {
        Self { usage: Usage::Both, ..self }
    }

    pub fn in_group(mut self, group: &str) -> Self {
        self.groups.insert(group.to_owned());
        self
    }

    pub(crate) fn serves(&self) -> bool {
        self.usage != Usage::Client
    }

    pub(crate) fn is_client(&self) -> bool {
        self.usage != Usage::Server
    }

    pub(crate) fn describes(&self, certificate: &Certificate) -> bool {
        self.common_name == certificate.common_name
            && self.groups == certificate.groups
            && self.names == certificate.names
            && self.serves() == certificate.serves
            && self.is_client() == certificate.is_client
    }
}
