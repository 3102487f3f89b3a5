//! Versions of Kubernetes, and that of Berth.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::minors::{self, Minor};

pub const BERTH_VERSION: &str = env!("CARGO_PKG_VERSION");
/// What a new tenant gets unless its spec, its policy or the installation says otherwise.
pub const DEFAULT_VERSION: Version = minors::DEFAULT.version;
pub const SUPPORTED_MINORS: RangeInclusive<u32> = minors::OLDEST.version.minor..=minors::NEWEST.version.minor;

/// A release of Kubernetes 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Version {
    pub minor: u32,
    pub patch: u32,
}

#[derive(Debug, thiserror::Error, PartialEq)]
pub enum VersionError {
    #[error("{0:?} is not a Kubernetes version: write all three numbers, as in {DEFAULT_VERSION}")]
    Malformed(String),
    #[error("{0} is not supported: use {range}", range = supported_range())]
    Unsupported(Version),
}

pub fn supported_range() -> String {
    format!("v1.{} to v1.{}", SUPPORTED_MINORS.start(), SUPPORTED_MINORS.end())
}

impl Version {
    /// Also reads a minor alone, such as `1.37`, as the patch that Berth knows of it.
    pub fn or_minor(text: &str) -> Result<Self, VersionError> {
        text.parse().or_else(|error| match format!("{text}.0").parse() {
            Err(VersionError::Malformed(_)) => Err(error),
            first => first.map(|first| Minor::of(first).version),
        })
    }

    /// Reads the version that a component reports, which may be any release and may have a suffix.
    pub fn reported(text: &str) -> Option<Self> {
        Self::any_release(text.split(['-', '+']).next()?)
    }

    fn any_release(text: &str) -> Option<Self> {
        let number = |digits: &str| digits.parse::<u32>().ok().filter(|number| number.to_string() == digits);
        let (minor, patch) = text.strip_prefix('v').unwrap_or(text).strip_prefix("1.")?.split_once('.')?;
        Some(Self { minor: number(minor)?, patch: number(patch)? })
    }

    /// The regular expression that accepts what [`FromStr`] does.
    pub(crate) fn pattern() -> String {
        let minors: Vec<String> = SUPPORTED_MINORS.map(|minor| minor.to_string()).collect();
        format!("^v?1[.]({})[.](0|[1-9][0-9]{{0,3}})$", minors.join("|"))
    }
}

/// For a whole TenantCluster. They compare with what runs, so an upgrade that does not start can be taken back.
pub(crate) fn upgrade_rules() -> serde_json::Value {
    let exempt = "!has(oldSelf.status) || !has(oldSelf.status.version) || !has(self.spec.version) \
        || (has(oldSelf.spec.version) && self.spec.version == oldSelf.spec.version)";
    let step = "int(self.spec.version.split('.')[1]) - int(oldSelf.status.version.split('.')[1])";
    rules![
        format!("{exempt} || {step} >= 0")
            => "cannot go back to an older minor, which may not be able to read the data", at ".spec.version";
        format!("{exempt} || {step} <= 1")
            => "cannot skip a minor: take them in turn, as `berth upgrade` does", at ".spec.version";
    ]
}

impl FromStr for Version {
    type Err = VersionError;

    fn from_str(text: &str) -> Result<Self, VersionError> {
        let version = Self::any_release(text).ok_or_else(|| VersionError::Malformed(text.to_owned()))?;
        if SUPPORTED_MINORS.contains(&version.minor) { Ok(version) } else { Err(VersionError::Unsupported(version)) }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "v1.{}.{}", self.minor, self.patch)
    }
}

checked_string! {
    /// A Kubernetes version, with or without the leading v.
    VersionText, 16,
    format!("self.matches('{}')", Version::pattern()) => format!("must be a whole Kubernetes version from {}, such as {DEFAULT_VERSION}", supported_range())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_v_is_optional() {
        assert_eq!("1.34.3".parse(), Ok(Version { minor: 34, patch: 3 }));
        assert_eq!("v1.34.3".parse::<Version>().unwrap().to_string(), "v1.34.3");
    }

    #[test]
    fn a_minor_stands_for_its_known_patch() {
        for text in ["1.33", "v1.33", "1.33.4"] {
            assert_eq!(Version::or_minor(text), Ok(Version { minor: 33, patch: 4 }));
        }
        assert_eq!(Version::or_minor("1.37.9"), Ok(Version { minor: 37, patch: 9 }));
        assert!(matches!(Version::or_minor("1.3"), Err(VersionError::Unsupported(_))));
        assert_eq!(Version::or_minor("1"), Err(VersionError::Malformed("1".into())));
    }

    #[test]
    fn refuses_partial_padded_and_unsupported_versions() {
        for text in ["1.34", "latest", "v1.34.03", "v1.34.+3", "2.34.3", "vv1.34.3", "v1.34.3-rc.1", ""] {
            assert_eq!(text.parse::<Version>(), Err(VersionError::Malformed(text.into())));
        }
        assert!(matches!("v1.20.0".parse::<Version>(), Err(VersionError::Unsupported(_))));
    }
}
