//! Words from the user that end up in paths and host names, checked once.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};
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

/// A Kubernetes release for which the sandbox has pinned packages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    #[default]
    #[serde(rename = "v1.34.3")]
    V1_34,
    #[serde(rename = "v1.33.4")]
    V1_33,
}

impl Version {
    pub const ALL: [Self; 2] = [Self::V1_34, Self::V1_33];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::V1_34 => "v1.34.3",
            Self::V1_33 => "v1.33.4",
        }
    }
}

impl FromStr for Version {
    type Err = Error;

    /// With or without the `v`, and with or without the patch.
    fn from_str(text: &str) -> Result<Self> {
        let wanted = format!("v{}", text.strip_prefix('v').unwrap_or(text));
        for version in Self::ALL {
            let whole = version.as_str();
            if whole == wanted || whole.rsplit_once('.').is_some_and(|(minor, _)| minor == wanted) {
                return Ok(version);
            }
        }
        bail!("Berth has no packages of Kubernetes {text:?}: it has {}", Self::ALL.map(Self::as_str).join(" and "))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_people_write_them() {
        for text in ["1.33", "v1.33", "1.33.4", "v1.33.4"] {
            assert_eq!(text.parse::<Version>().unwrap(), Version::V1_33);
        }
        for text in ["", "1", "1.3", "1.33.5", "vv1.33"] {
            assert!(text.parse::<Version>().unwrap_err().to_string().contains("v1.34.3 and v1.33.4"));
        }
    }

    #[test]
    fn a_name_is_one_label() {
        for name in ["", "..", "a/b", "a.b", "-a", "a-", "A", "a,b", "gateway", &"a".repeat(41)] {
            assert!(name.parse::<MachineName>().is_err(), "{name}");
        }
        assert_eq!("worker-1".parse::<MachineName>().unwrap().as_str(), "worker-1");
    }
}
