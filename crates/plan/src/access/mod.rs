//! Who gets into which tenant.
//!
//! ```text
//! roles ─► the management cluster's RBAC ─► guard admits an AccessRequest ─► planner signs it ─► the tenant's RBAC
//! ```

pub mod guard;
pub mod planner;
pub mod roles;

use berth_api::access::{Access, Role, USER_PREFIX};
use berth_api::span::Span;
use berth_api::{Reason, TenantPolicy};
use berth_pki::Leaf;
use jiff::{SignedDuration, Timestamp};

use crate::tenant::ApiAccess;
use crate::verdict::Cause;

/// What signing for one tenant takes.
#[derive(Default)]
pub struct Issuer {
    /// Once it has its CA and an address.
    pub tenant: Option<ApiAccess>,
    pub policy: Option<TenantPolicy>,
    /// Whether the objects at [`guard::keys`] exist.
    pub is_guarded: bool,
}

/// A user of the management cluster, as the tenant and its audit log know them.
pub fn person(user: &str, role: Role) -> Leaf {
    Leaf::client(&format!("{USER_PREFIX}{user}"), Some(&*role.group()))
}

impl Issuer {
    pub fn sign(&self, request: &str, leaf: &Leaf, ttl: SignedDuration, now: Timestamp) -> Result<Access, Cause> {
        if !self.is_guarded {
            let [policy, _] = guard::keys();
            let why = format!("nothing checks who asks, since {policy} or its binding is gone: install Berth again");
            return Err(Cause::new(Reason::Forbidden, why));
        }
        let starting = || Cause::new(Reason::WaitingForTenant, "the tenant has no CA or no address yet");
        let ApiAccess { address, signer } = self.tenant.as_ref().ok_or_else(starting)?;
        let longest = self.policy.as_ref().and_then(|policy| policy.spec.limits.access_ttl.as_ref());
        let ttl = ttl.min(longest.map_or(SignedDuration::MAX, Span::duration));
        let certificate = signer.authority.issue_for(request, leaf, ttl, now);
        let certificate = certificate.map_err(|why| Cause::new(Reason::NotIssued, why.to_string()))?;
        Ok(Access {
            certificate: certificate.to_pem(),
            expires_at: certificate.not_after,
            server: address.users.https_url(),
            server_name: address.server_name.clone(),
            ca_bundle: signer.bundle.clone(),
        })
    }
}
