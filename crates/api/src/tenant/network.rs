use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

checked_string! {
    /// An address range.
    Cidr, 43,
    "isCIDR(self) && cidr(self) == cidr(self).masked()"
        => "must be a range that starts at its first address, such as 10.210.0.0/16 or fd00:210::/56"
}

checked_string! {
    /// A DNS domain.
    Domain, 200,
    "self.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?([.][a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)*$')"
        => "must be a lower-case DNS domain with no final dot, such as cluster.local"
}

const ONE_FOR_EACH_FAMILY: &str =
    "size(self) < 2 || !self.all(c, isCIDR(c)) || cidr(self[0]).ip().family() != cidr(self[1]).ip().family()";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("x-kubernetes-validations" = rules![
    "!has(self.podCIDRs) || !has(self.serviceCIDRs) || self.podCIDRs.all(p, self.serviceCIDRs.all(s, !isCIDR(p) || !isCIDR(s) || !(cidr(p).containsCIDR(cidr(s)) || cidr(s).containsCIDR(cidr(p)))))"
        => "overlaps podCIDRs: choose ranges that have no address in common", at ".serviceCIDRs";
    "!has(self.podCIDRs) || !has(self.serviceCIDRs) || size(self.podCIDRs) == 0 || size(self.serviceCIDRs) == 0 || self.podCIDRs.map(c, c.contains(':')) == self.serviceCIDRs.map(c, c.contains(':'))"
        => "must have the IP families of podCIDRs, in the same order", at ".serviceCIDRs";
]))]
pub struct Network {
    /// The pods' ranges, one for each IP family. By default Berth chooses one, shown in the status.
    #[serde(rename = "podCIDRs")]
    #[schemars(length(max = 2), extend("x-kubernetes-validations" = rules![
        ONE_FOR_EACH_FAMILY => "must be one range, or one IPv4 and one IPv6 range";
        "self.all(c, !isCIDR(c) || (c.contains(':') ? cidr(c).prefixLength() >= 48 && cidr(c).prefixLength() <= 64 : cidr(c).prefixLength() >= 8 && cidr(c).prefixLength() <= 24))"
            => "must be from /8 to /24 for IPv4 and from /48 to /64 for IPv6, since each node takes a /24 or a /64";
    ]))]
    pub pod_cidrs: Vec<Cidr>,
    /// The Services' ranges, one for each IP family. By default Berth chooses one, shown in the status.
    #[serde(rename = "serviceCIDRs")]
    #[schemars(length(max = 2), extend("x-kubernetes-validations" = rules![
        ONE_FOR_EACH_FAMILY => "must be one range, or one IPv4 and one IPv6 range";
        "self.all(c, !isCIDR(c) || (c.contains(':') ? cidr(c).prefixLength() >= 108 && cidr(c).prefixLength() <= 124 : cidr(c).prefixLength() >= 12 && cidr(c).prefixLength() <= 28))"
            => "must be from /12 to /28 for IPv4 and from /108 to /124 for IPv6";
    ]))]
    pub service_cidrs: Vec<Cidr>,
    /// The DNS domain of Services.
    pub domain: Domain,
}

impl Default for Network {
    fn default() -> Self {
        Self { pod_cidrs: Vec::new(), service_cidrs: Vec::new(), domain: "cluster.local".into() }
    }
}
