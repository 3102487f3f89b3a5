//! Asks the users of a tenant that is slow to wake to try again. The gateway cannot, since it holds no key.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_api::TenantCluster;
use berth_net::retry_later::Certificates;
use berth_net::tls;
use berth_plan::objects::{Key, Typed};
use berth_plan::render::secret;
use berth_plan::tenant::{Home, credentials};
use tokio::net::TcpListener;

use crate::Operator;

/// The server names by which the gateway knows each tenant's users.
#[derive(Default)]
pub struct UserNames(Mutex<HashMap<Key, Names>>);

struct Names {
    api: Vec<String>,
    relay: String,
}

impl UserNames {
    pub fn note(&self, tenant: &TenantCluster) {
        if let Some(route) = tenant.status.as_ref().and_then(|status| status.gateway.as_ref()) {
            let api = route.custom_names.iter().cloned().chain([route.names.users()]).collect();
            self.lock().insert(tenant.key(), Names { api, relay: route.names.users_relay() });
        }
    }

    pub fn forget(&self, tenant: &Key) {
        self.lock().remove(tenant);
    }

    /// With whether the name is that of its relay.
    fn owner(&self, name: &str) -> Option<(Home, bool)> {
        let (tenants, is_asked) = (self.lock(), |own: &String| own.eq_ignore_ascii_case(name));
        let (key, names) = tenants.iter().find(|(_, it)| is_asked(&it.relay) || it.api.iter().any(is_asked))?;
        Some((Home::named(key.namespace.as_deref()?, &key.name), is_asked(&names.relay)))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Names>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn serve(listener: TcpListener, operator: Arc<Operator>) -> Infallible {
    berth_net::retry_later::serve(listener, move |name| certificates(&operator, name)).await
}

fn certificates(operator: &Operator, name: &str) -> Option<Certificates> {
    let (home, is_wrapped) = operator.user_names.owner(name)?;
    let key = credentials::secret_key(&home, credentials::Holder::ApiServer);
    let found = operator.cache.select(&(&key).into())?.pop()?;
    let acceptor = |leaf: &str| {
        let [certificate, key] = ["crt", "key"].map(|extension| secret::read(&found, &format!("{leaf}.{extension}")));
        tls::public_acceptor(&certificate?, &key?).ok()
    };
    Some(Certificates {
        wrapping: is_wrapped.then(|| acceptor("tunnel")).flatten(),
        api_server: acceptor("apiserver")?,
    })
}
