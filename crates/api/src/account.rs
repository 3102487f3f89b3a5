//! The name and password of a tenant's account in a DataStore. Neither holds a character that needs an escape in
//! any statement, path or URL.

use std::fmt;

use crate::names::digest;

const LEAD: &str = "berth";
const SALT_LENGTH: usize = 8;
/// The whole is then 32 characters, the most that MySQL allows a user's name.
const PROOF_LENGTH: usize = 19;

/// Names a tenant's account and its database, prefix or directory.
///
/// It ends in a digest of the tenant's namespace and name. Whoever can edit one tenant's record therefore cannot pass
/// it off as another's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity(String);

impl Identity {
    /// `uid` tells apart tenants that had the same name, or have it in another management cluster.
    pub fn new(namespace: &str, name: &str, uid: &str) -> Self {
        Self::salted(namespace, name, &digest(uid, SALT_LENGTH))
    }

    /// `None` unless `recorded` was made for this tenant.
    pub fn verified(namespace: &str, name: &str, recorded: &str) -> Option<Self> {
        let salt = recorded.strip_prefix(LEAD)?.get(..SALT_LENGTH).filter(|salt| is_hex(salt))?;
        Some(Self::salted(namespace, name, salt)).filter(|identity| identity.0 == recorded)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The API server's `--etcd-prefix`.
    pub fn prefix(&self) -> String {
        format!("/{self}")
    }

    /// The first key below the prefix, and the first after those.
    pub fn key_range(&self) -> (String, String) {
        (format!("/{self}/"), format!("/{self}0"))
    }

    fn salted(namespace: &str, name: &str, salt: &str) -> Self {
        Self(format!("{LEAD}{salt}{}", digest(&format!("{namespace}/{name}/{salt}"), PROOF_LENGTH)))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Password(String);

impl Password {
    const BYTES: usize = 24;
    /// For servers that insist on several classes of characters. The sign needs no escape anywhere.
    const LEAD: &str = "Pw0-";

    /// `None` if the system gives no random numbers.
    pub fn generate() -> Option<Self> {
        let mut bytes = [0; Self::BYTES];
        aws_lc_rs::rand::fill(&mut bytes).ok()?;
        Some(Self(format!("{}{}", Self::LEAD, hex::encode(bytes))))
    }

    /// `None` unless it has the form that [`Self::generate`] gives.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.strip_prefix(Self::LEAD)?;
        (digits.len() == 2 * Self::BYTES && is_hex(digits)).then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_tenants_keys_lie_in_the_range_of_another() {
        let tenants = [("n", "a"), ("n", "a-1"), ("n", "aa"), ("n-a", "1"), ("m", "a")];
        let identities = tenants.map(|(namespace, name)| Identity::new(namespace, name, "the same uid"));
        for (one, owner) in identities.iter().enumerate() {
            let (start, end) = owner.key_range();
            for (other, writer) in identities.iter().enumerate() {
                for key in ["/", "/health", "/secrets/default/\u{10ffff}"].map(|rest| writer.prefix() + rest) {
                    assert_eq!(start <= key && key < end, one == other, "{key} and the range of {owner}");
                }
            }
        }
    }

    /// Identities are kept for the life of a tenant, so every later release must accept this one.
    #[test]
    fn an_identity_is_short_and_belongs_to_one_tenant() {
        let recorded = "berth6b86b27394beb0c332b2e5613f7";
        assert_eq!(Identity::new("team", "demo", "1").as_str(), recorded);
        assert_eq!(Identity::new("team", &"long".repeat(63), "1").as_str().len(), 32);
        assert!(Identity::verified("team", "demo", recorded).is_some());
        for (namespace, name, text) in [
            ("other", "demo", recorded),
            ("team", "other", recorded),
            ("team", "demo", "postgres"),
            ("t", "d", "berthé"),
        ] {
            assert_eq!(Identity::verified(namespace, name, text), None);
        }
    }

    #[test]
    fn only_generated_passwords_are_read_back() {
        let password = Password::generate().unwrap();
        assert!(Password::parse(password.as_str()) == Some(password.clone()));
        assert!(Password::generate() != Some(password));
        assert!(Password::parse(&format!("Pw0-{}'", "0".repeat(47))).is_none());
    }
}
