//! A task may outlast the token that began it. So it uses the last one that its user has sent.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderValue, Request};
use berth_kube::Cluster;
use kube::client::{Body, ClientBuilder};
use tower::util::MapRequestLayer;

use crate::memo::lock;
use crate::session::Session;

/// A name and its groups, so that a task never gains or loses rights.
type Identity = (String, Vec<String>);

/// `Authorization` headers, each for as long as a session or a task has its client.
#[derive(Default)]
pub struct LastTokens(Mutex<HashMap<Identity, Weak<Mutex<HeaderValue>>>>);

impl LastTokens {
    /// It has no token until the next [`Self::note`]. `api` has no credentials.
    pub fn client(&self, api: &kube::Config, session: &Session) -> Result<Cluster> {
        let mut all = lock(&self.0);
        all.retain(|_, header| header.strong_count() > 0);
        let known = all.entry(identity(session)).or_default();
        let header = known.upgrade().unwrap_or_else(|| Arc::new(Mutex::new(HeaderValue::from_static("Bearer"))));
        *known = Arc::downgrade(&header);
        let sign = MapRequestLayer::new(move |mut request: Request<Body>| {
            request.headers_mut().insert(AUTHORIZATION, lock(&header).clone());
            request
        });
        Ok(Cluster::new(ClientBuilder::try_from(api.clone())?.with_layer(&sign).build()))
    }

    pub fn note(&self, session: &Session, token: &str) -> Result<()> {
        let mut new = HeaderValue::try_from(format!("Bearer {token}"))?;
        new.set_sensitive(true);
        if let Some(header) = lock(&self.0).get(&identity(session)).and_then(Weak::upgrade) {
            *lock(&header) = new;
        }
        Ok(())
    }
}

fn identity(session: &Session) -> Identity {
    (session.user.clone(), session.groups.clone())
}
