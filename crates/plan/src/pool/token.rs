//! A pool's bootstrap token. The tenant accepts it only while a worker is joining, and it is replaced afterwards.

use berth_pki::BootstrapToken;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::Pool;
use crate::bootstrap_token;
use crate::objects::{Inventory, Object};
use crate::render::secret;
use crate::verdict::Cause;

/// How long a token outlives an operator that stops in the middle of a join.
const LIFETIME: SignedDuration = SignedDuration::from_mins(20);

pub struct PoolToken {
    token: BootstrapToken,
    expires: Option<Timestamp>,
}

impl PoolToken {
    /// `kept` is the pool's set in the management cluster, and `registered` its set in the tenant.
    pub fn ensure(
        pool: &Pool,
        kept: &Inventory,
        registered: &Inventory,
        joining: bool,
        now: Timestamp,
    ) -> Result<Self, Cause> {
        let existing = bootstrap_token::kept_in(kept.get(&pool.secret_key()));
        let registration = existing.as_ref().and_then(|token| registered.get(&bootstrap_token::key(token)));
        let is_spent = !joining && registration.is_some();
        let token = existing.filter(|_| !is_spent).map_or_else(bootstrap_token::generate, Ok)?;
        let lasting =
            registration.as_ref().and_then(bootstrap_token::expiry).filter(|expires| *expires > now + LIFETIME / 2);
        Ok(Self { token, expires: joining.then(|| lasting.unwrap_or(now + LIFETIME)) })
    }

    /// For the workers.
    pub fn secret(&self, pool: &Pool, bundle: &str, more: Vec<(&str, String)>) -> Object {
        let data = secret::data([("token", self.token.reveal()), ("ca.crt", bundle.into())].into_iter().chain(more));
        Object::verbatim(pool.secret_key(), json!({ "type": "Opaque", "data": data }))
    }

    /// For the tenant.
    pub fn registration(&self) -> Option<Object> {
        self.expires.map(|expires| bootstrap_token::object(&self.token, expires, false))
    }
}
