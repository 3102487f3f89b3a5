//! Which version of etcd a tenant runs. The record holds the one that all its members have reached.

use berth_api::Reason;

use super::member_config::MemberConfig;
use crate::tenant::Tenant;
use crate::verdict::{Cause, Verdict};

/// For each minor, the first patch from which etcd can be upgraded to the next. Earlier ones leave records of members
/// that the next misreads.
const UPGRADABLE_FROM: [(u32, u32); 2] = [(5, 26), (6, 11)];

/// The minor and the patch of an image's tag, or of what a member reports.
pub fn parse(tag: &str) -> Option<(u32, u32)> {
    let (minor, rest) = tag.trim_start_matches('v').strip_prefix("3.")?.split_once('.')?;
    Some((minor.parse().ok()?, rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()?))
}

/// The tag for the members' pods, and why it is not the one that was asked for.
pub fn to_run<'a>(tenant: &'a Tenant, member_config: &MemberConfig) -> (&'a str, Verdict) {
    let recorded = &tenant.record.etcd_version;
    let Some(asked) = tenant.spec.storage.etcd.version.as_deref() else { return (recorded, Ok(())) };
    match refusal(recorded, asked, member_config) {
        Some(why) => {
            (recorded, Err(Cause::new(Reason::EtcdVersionRefused, format!("etcd stays at {recorded}: {why}"))))
        }
        None => (asked, Ok(())),
    }
}

fn refusal(recorded: &str, asked: &str, member_config: &MemberConfig) -> Option<String> {
    let ((from, patch), (to, _)) = parse(recorded).zip(parse(asked)).filter(|_| member_config.founded)?;
    if to < from {
        Some(format!("{asked} cannot read its data"))
    } else if to > from + 1 {
        Some(format!("it moves one minor at a time, so set storage.etcd.version to a release of 3.{} first", from + 1))
    } else {
        let (_, needed) =
            UPGRADABLE_FROM.into_iter().find(|(minor, needed)| *minor == from && to > from && patch < *needed)?;
        Some(format!("set storage.etcd.version to 3.{from}.{needed} or a later patch first"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moves_up_one_minor_at_a_time() {
        let lone = MemberConfig { founded: true, ..MemberConfig::NEW };
        for (from, to, member_config, refused_with) in [
            ("3.5.26-0", "v3.6.5", &lone, ""),
            ("3.6.11-0", "3.7.0-0", &lone, ""),
            ("3.6.5-0", "3.6.4-0", &lone, ""),
            ("3.7.0-0", "3.5.26-0", &MemberConfig::NEW, ""),
            ("3.5.25-0", "3.6.5-0", &lone, "3.5.26 or a later patch first"),
            ("3.6.10-0", "3.7.0-0", &lone, "3.6.11 or a later patch first"),
            ("3.5.26-0", "3.7.0-0", &lone, "a release of 3.6 first"),
            ("3.6.5-0", "3.5.26-0", &lone, "cannot read its data"),
        ] {
            let why = refusal(from, to, member_config).unwrap_or_default();
            assert!(why.ends_with(refused_with) && why.is_empty() == refused_with.is_empty(), "{from} to {to}: {why}");
        }
    }
}
