//! The names of backups in a bucket: `TIME-TAG-scheduled.berth` and `TIME-TAG-manual-NAME.berth`, perhaps with `.age`.
//!
//! They begin with a time, so they sort by age. The tag comes from the tenant's uid, since tenants of one name and
//! namespace in several clusters may share a bucket.

use jiff::Timestamp;

use crate::names::digest;

const TAG_LENGTH: usize = 8;
const SCHEDULED: &str = "scheduled";
const MANUAL: &str = "manual";

/// Who asked for a backup.
#[derive(Clone, Copy)]
pub enum Maker<'a> {
    Schedule,
    /// With a word that tells it from others of the same second.
    User(&'a str),
}

pub fn name(at: Timestamp, tenant_uid: &str, maker: Maker, is_encrypted: bool) -> String {
    let maker = match maker {
        Maker::Schedule => SCHEDULED.to_owned(),
        Maker::User(word) => format!("{MANUAL}-{word}"),
    };
    let ending = if is_encrypted { ".age" } else { "" };
    format!("{}-{}-{maker}.berth{ending}", at.strftime("%Y%m%dT%H%M%SZ"), tag(tenant_uid))
}

pub fn tag(tenant_uid: &str) -> String {
    digest(tenant_uid, TAG_LENGTH)
}

pub fn is_backup(file: &str) -> bool {
    stem(file).is_some()
}

/// `None` for a file that does not say whose it is.
pub fn tag_of(file: &str) -> Option<&str> {
    let mut words = stem(file)?.split('-').skip(1);
    let tag = words.next().filter(|tag| tag.len() == TAG_LENGTH)?;
    words.next().filter(|maker| [SCHEDULED, MANUAL].contains(maker)).map(|_| tag)
}

/// When its Backup was created.
pub fn time_of(file: &str) -> Option<Timestamp> {
    stem(file)?.split('-').next()?.parse().ok()
}

pub fn is_scheduled(file: &str) -> bool {
    stem(file).is_some_and(|stem| stem.split('-').skip(2).eq([SCHEDULED]))
}

/// Whether one tenant's schedule made both.
pub fn is_same_schedule(one: &str, other: &str) -> bool {
    is_scheduled(one) && is_scheduled(other) && tag_of(one) == tag_of(other)
}

fn stem(file: &str) -> Option<&str> {
    file.strip_suffix(".age").unwrap_or(file).strip_suffix(".berth")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_that_a_user_picks_joins_a_schedule() {
        let file = |uid, maker, is_encrypted| name(Timestamp::UNIX_EPOCH, uid, maker, is_encrypted);
        let own = file("a", Maker::Schedule, true);
        assert_eq!(time_of(&own), Some(Timestamp::UNIX_EPOCH));
        assert!(is_same_schedule(&own, &file("a", Maker::Schedule, false)));
        assert!(!is_same_schedule(&own, &file("b", Maker::Schedule, true)));
        for word in ["scheduled", "x-scheduled", ""] {
            let manual = file("a", Maker::User(word), true);
            assert!(!is_same_schedule(&own, &manual) && tag_of(&manual) == tag_of(&own), "{manual}");
        }
    }

    #[test]
    fn files_without_a_tag_are_backups_all_the_same() {
        for file in ["20300101T000000Z.berth", "20300101T000000Z-scheduled-0123abcd.berth.age"] {
            assert!(is_backup(file) && tag_of(file).is_none(), "{file}");
        }
        assert!(!is_backup("backups.berth.dev"));
    }
}
