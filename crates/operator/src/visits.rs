//! What the gateways tell of tenants' users. It is only in memory, so using a tenant writes nothing, and a new operator
//! starts every idle clock anew. Whoever can reach this can do no more than by dialling the gateway.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_api::gateway::visit::{REPORTED, SEEN, WAKE};
use berth_net::web::{self, Get};
use berth_plan::objects::{Key, kind};
use berth_plan::tenant::sleep::Visits;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use tokio::net::TcpListener;

use crate::Operator;
use crate::controllers::tenant::Sleep;

/// Two of a gateway's reports and a half, and less than the shortest `afterIdle`.
const LONGEST_SILENCE: SignedDuration = SignedDuration::from_secs(12);
const MOST_GATEWAYS: usize = 1000;

#[derive(Default)]
pub struct Visitors {
    tenants: Mutex<HashMap<Key, Visits>>,
    /// When each pod of the gateway last reported.
    gateways: Mutex<HashMap<String, Timestamp>>,
}

impl Visitors {
    /// Only tenants that have been asked about are kept, so callers cannot fill the memory.
    pub fn of(&self, tenant: &Key, is_asleep: bool) -> Visits {
        let mut all = self.lock();
        let visits = all.entry(tenant.clone()).or_insert(Visits { last: Timestamp::now(), is_awaited: false });
        visits.is_awaited &= is_asleep;
        *visits
    }

    /// Returns whether it is news that somebody waits.
    pub fn note(&self, tenant: &Key, is_awaited: bool) -> bool {
        let mut all = self.lock();
        let Some(visits) = all.get_mut(tenant) else { return false };
        let is_news = is_awaited && !visits.is_awaited;
        *visits = Visits { last: Timestamp::now(), is_awaited: visits.is_awaited || is_awaited };
        is_news
    }

    pub fn forget(&self, tenant: &Key) {
        self.lock().remove(tenant);
    }

    /// Whether all that this pod of the gateway knows of users is known here.
    pub fn has_reported(&self, gateway: &str) -> bool {
        self.recent_gateways().contains_key(gateway)
    }

    fn note_report(&self, gateway: &str) {
        let mut gateways = self.recent_gateways();
        if gateways.len() < MOST_GATEWAYS || gateways.contains_key(gateway) {
            gateways.insert(gateway.to_owned(), Timestamp::now());
        }
    }

    fn recent_gateways(&self) -> MutexGuard<'_, HashMap<String, Timestamp>> {
        let (mut gateways, oldest) =
            (self.gateways.lock().unwrap_or_else(PoisonError::into_inner), Timestamp::now() - LONGEST_SILENCE);
        gateways.retain(|_, reported| *reported > oldest);
        gateways
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Key, Visits>> {
        self.tenants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Operator {
    /// As a user's connection does.
    pub fn wake(&self, tenant: &Key) {
        if self.visitors.note(tenant, true) {
            self.awaited.set(tenant, true);
            self.starts.let_pass(tenant);
            self.triggers.wake::<Sleep>(tenant);
        }
    }
}

pub async fn serve(listener: TcpListener, operator: Arc<Operator>) -> Infallible {
    let answer = move |request: Get| {
        let tenant = |namespace, name| Key::new(kind::TENANT_CLUSTER, namespace, name);
        match request.path.split('/').collect::<Vec<_>>()[..] {
            ["", WAKE, namespace, name] => operator.wake(&tenant(namespace, name)),
            ["", SEEN, namespace, name] => _ = operator.visitors.note(&tenant(namespace, name), false),
            ["", REPORTED, _, pod] => operator.visitors.note_report(pod),
            _ => return std::future::ready(web::plain(StatusCode::NOT_FOUND)),
        }
        std::future::ready(web::plain(StatusCode::OK))
    };
    web::serve(listener, answer).await
}
