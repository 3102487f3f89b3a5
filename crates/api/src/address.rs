//! A host and a port, so that no URL is built from strings.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use url::Host;

/// A DNS name or an IP address, with a port. Written `host:port`, or `[v6]:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPort {
    host: Host,
    port: u16,
}

#[derive(Debug, thiserror::Error, PartialEq)]
pub enum AddressError {
    #[error("{0:?} is neither a DNS name nor an IP address")]
    Host(String),
    #[error("{0:?} needs a port from 1 to 65535, as in example.com:443 or [2001:db8::1]:443")]
    Port(String),
}

impl HostPort {
    /// `host` is a DNS name or a bare IP address.
    pub fn new(host: &str, port: u16) -> Result<Self, AddressError> {
        if let Ok(ip) = host.parse() {
            return Ok(Self::from_ip(ip, port));
        }
        match Host::parse(host) {
            Ok(Host::Domain(name)) if is_dns_name(&name) => Ok(Self { host: Host::Domain(name), port }),
            Ok(host @ Host::Ipv6(_)) => Ok(Self { host, port }),
            _ => Err(AddressError::Host(host.to_owned())),
        }
    }

    pub fn from_ip(ip: IpAddr, port: u16) -> Self {
        let host = match ip {
            IpAddr::V4(ip) => Host::Ipv4(ip),
            IpAddr::V6(ip) => Host::Ipv6(ip),
        };
        Self { host, port }
    }

    /// For names that Berth derives from parts that are already valid.
    pub fn from_name(name: String, port: u16) -> Self {
        Self { host: Host::Domain(name), port }
    }

    /// The name or the bare address, without brackets.
    pub fn host(&self) -> String {
        self.ip().map_or_else(|| self.host.to_string(), |ip| ip.to_string())
    }

    pub fn ip(&self) -> Option<IpAddr> {
        match self.host {
            Host::Domain(_) => None,
            Host::Ipv4(ip) => Some(ip.into()),
            Host::Ipv6(ip) => Some(ip.into()),
        }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Always with the port, which kubeadm needs even when it is 443.
    pub fn https_url(&self) -> String {
        format!("https://{self}")
    }
}

/// Whether `name` is a lower-case DNS name of legal length.
pub fn is_dns_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

impl fmt::Display for HostPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

impl FromStr for HostPort {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let no_port = || AddressError::Port(text.to_owned());
        let (host, port) = text.rsplit_once(':').ok_or_else(no_port)?;
        let port = port.parse().ok().filter(|port| *port != 0).ok_or_else(no_port)?;
        // Without brackets, the last group of an IPv6 address would be taken for the port.
        if host.parse::<std::net::Ipv6Addr>().is_ok() {
            return Err(no_port());
        }
        Self::new(host, port)
    }
}

impl TryFrom<String> for HostPort {
    type Error = AddressError;

    fn try_from(text: String) -> Result<Self, AddressError> {
        text.parse()
    }
}

impl From<HostPort> for String {
    fn from(address: HostPort) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_ipv6_in_urls_only() {
        let address = HostPort::new("2001:db8::1", 443).unwrap();
        assert_eq!(address.https_url(), "https://[2001:db8::1]:443");
        assert_eq!(address.host(), "2001:db8::1");
        assert_eq!("[2001:db8::1]:443".parse(), Ok(address));
    }

    #[test]
    fn refuses_what_is_not_an_address() {
        for text in
            ["example.com", "example.com:0", "a b:1", "a/b:1", "2001:db8::1:443", ":443", "https://a:1", "1.2.3:4"]
        {
            assert!(text.parse::<HostPort>().is_err(), "{text}");
        }
    }
}
