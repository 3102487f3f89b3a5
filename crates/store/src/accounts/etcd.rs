//! In etcd a tenant is a user, known by its certificate's name, with a role for one prefix.

use std::time::Duration;

use berth_api::account::Identity;
use berth_api::connection::Connection;

use crate::etcd::messages::{
    AuthStatus, GrantPermission, GrantRole, Named, PERMIT_READ, PERMIT_READ_WRITE, Permission, UserAdd, UserOptions,
};
use crate::etcd::{Client, done_already};
use crate::{Error, Result};

/// API servers watch this key, which has no prefix, to learn what has been compacted.
const COMPACTED_KEY: &str = "compact_rev_key";
/// Holds the time at which it was written, so its own revision is that of a known time.
const MARK_KEY: &str = "berth/compaction";

pub struct Session(pub(crate) Client);

impl Session {
    /// With the first member that answers.
    pub async fn open(connection: &Connection) -> Result<Self> {
        let tls = connection.tls.clone().unwrap_or_default();
        let mut attempts = tokio::task::JoinSet::new();
        for server in &connection.servers {
            let (server, tls) = (server.clone(), tls.clone());
            attempts.spawn(async move { (Client::connect(&server, &server.host(), &tls).await, server.to_string()) });
        }
        let mut failures = Vec::new();
        while let Some(Ok((attempt, server))) = attempts.join_next().await {
            match attempt {
                Ok(client) => return Ok(Self(client)),
                Err(error) => failures.push((server, error)),
            }
        }
        // Always the same one, so that a condition's message holds still.
        let first = failures.into_iter().min_by(|one, other| one.0.cmp(&other.0));
        Err(first.map_or_else(|| Error::Unfit("no server is named".into()), |(_, error)| error))
    }

    pub async fn check(&self) -> Result<String> {
        if !self.0.call::<AuthStatus>("Auth/AuthStatus", &()).await?.enabled {
            let mend = "add the user root and run `etcdctl auth enable`";
            return Err(Error::Unfit(format!("its access control is off, so tenants could read each other: {mend}")));
        }
        // Only an admin may ask this.
        self.0.call::<()>("Auth/RoleList", &()).await?;
        Ok(self.0.status().await?.version)
    }

    pub async fn holds(&self, identity: &Identity) -> Result<bool> {
        match self.0.call("Auth/RoleGet", &named(identity)).await {
            Ok(()) => Ok(true),
            refusal => done_already(refusal, "role name not found").map(|()| false),
        }
    }

    pub async fn can_read(&self, identity: &Identity) -> bool {
        self.0.get(&identity.key_range().0).await.is_ok()
    }

    pub async fn grant(&self, identity: &Identity) -> Result<()> {
        let (name, (start, end)) = (identity.to_string(), identity.key_range());
        done_already(self.0.call("Auth/RoleAdd", &named(identity)).await, "already exists")?;
        for permission in [
            Permission { kind: PERMIT_READ_WRITE, key: start.into(), end: end.into() },
            Permission { kind: PERMIT_READ, key: COMPACTED_KEY.into(), end: Vec::new() },
        ] {
            let grant = GrantPermission { role: name.clone(), permission: Some(permission) };
            self.0.call::<()>("Auth/RoleGrantPermission", &grant).await?;
        }
        let user = UserAdd { name: name.clone(), options: Some(UserOptions { no_password: true }) };
        done_already(self.0.call("Auth/UserAdd", &user).await, "already exists")?;
        self.0.call("Auth/UserGrantRole", &GrantRole { user: name.clone(), role: name }).await
    }

    /// The user goes first, so that nothing is written behind the deletion.
    pub async fn erase(&self, identity: &Identity) -> Result<()> {
        let (start, end) = identity.key_range();
        done_already(self.0.call("Auth/UserDelete", &named(identity)).await, "not found")?;
        self.0.delete_range(&start, &end).await?;
        done_already(self.0.call("Auth/RoleDelete", &named(identity)).await, "not found")
    }

    pub async fn compact(&self, now: Duration, keep: Duration) -> Result<()> {
        if let Some(mark) = self.0.get(MARK_KEY).await?.entries.first() {
            let written = String::from_utf8_lossy(&mark.value).parse().map(Duration::from_secs).unwrap_or_default();
            if now.abs_diff(written) < keep {
                return Ok(());
            }
            self.0.compact(mark.mod_revision).await?;
            self.0.put(COMPACTED_KEY, &mark.mod_revision.to_string()).await?;
        }
        self.0.put(MARK_KEY, &now.as_secs().to_string()).await
    }
}

fn named(identity: &Identity) -> Named {
    Named { name: identity.to_string() }
}
