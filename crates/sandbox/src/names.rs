//! Words from the user that end up in paths and host names, checked once.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

pub(crate) fn check_label(what: &str, name: &str) -> Result<()> {
    let legal = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    ensure!(
        (1..=40).contains(&name.len()) && name.bytes().all(legal) && !name.starts_with('-') && !name.ends_with('-'),
        "{name:?} cannot name a {what}: use 1 to 40 lower-case letters, digits and inner hyphens"
    );
    Ok(())
}

/// A machine's host name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct MachineName(String);

impl MachineName {
    /// The machine that runs the management cluster.
    pub fn first() -> Self {
        Self("management".into())
    }

    /// A further node of the management cluster, counted from 2.
    pub(crate) fn of_node(ordinal: u8) -> Self {
        Self(format!("management-{ordinal}"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for MachineName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        check_label("machine", &name)?;
        ensure!(!["gateway", "localhost"].contains(&name.as_str()), "{name:?} cannot name a machine: it is reserved");
        Ok(Self(name))
    }
}

impl FromStr for MachineName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for MachineName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// A release of Kubernetes, which the sandbox's files and flags hold as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version(pub berth_api::version::Version);

impl Version {
    pub const V1_33: Self = Self(berth_api::version::Version { minor: 33, patch: 4 });
    pub const V1_34: Self = Self(berth_api::version::Version { minor: 34, patch: 3 });
    /// Those that every sandbox has, from pinned packages.
    pub const PACKAGED: [Self; 2] = [Self::V1_33, Self::V1_34];
}

impl Default for Version {
    fn default() -> Self {
        Self::V1_34
    }
}

impl FromStr for Version {
    type Err = Error;

    /// With or without the `v`, and with or without the patch.
    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(berth_api::version::Version::or_minor(text)?))
    }
}

impl TryFrom<String> for Version {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_minor_of_a_packaged_version_stands_for_that() {
        assert_eq!(["1.33", "1.34"].map(|text| text.parse::<Version>().unwrap()), Version::PACKAGED);
    }

    #[test]
    fn a_name_is_one_label() {
        for name in ["", "..", "a/b", "a.b", "-a", "a-", "A", "a,b", "gateway", &"a".repeat(41)] {
            assert!(name.parse::<MachineName>().is_err(), "{name}");
        }
        assert_eq!("worker-1".parse::<MachineName>().unwrap().as_str(), "worker-1");
    }
}
