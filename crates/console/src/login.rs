//! Finds out whose request it is.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, COOKIE, SET_COOKIE};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};
use berth_api::names::digest;
use berth_kube::Cluster;

use crate::Console;
use crate::html::layout::notice;
use crate::html::{Problem, link, parameter};
use crate::last_tokens::LastTokens;
use crate::memo::lock;
use crate::session::Session;
use crate::visit::Visit;

pub const PATH: &str = "/login";
const MOST_SESSIONS: usize = 200;
/// Of one user, who may be able to make any number of tokens.
const MOST_OWN_SESSIONS: usize = 4;
const IDLE_LIMIT: Duration = Duration::from_mins(5);

pub enum Login {
    OneTime(OneTime),
    Bearers(Box<Bearers>),
}

impl Login {
    pub fn drop_unused(&self) {
        match self {
            Self::OneTime(login) => login.session.mirrors.drop_unused(),
            Self::Bearers(login) => lock(&login.sessions).retain(|_, (session, used)| {
                session.mirrors.drop_unused();
                used.elapsed() < IDLE_LIMIT
            }),
        }
    }
}

pub async fn require(State(console): State<Arc<Console>>, mut request: Request, next: Next) -> Response {
    let session = match &console.login {
        Login::OneTime(login) if request.uri().path() == PATH => return login.redeem(request.uri(), request.headers()),
        Login::OneTime(login) if login.has_cookie(request.headers()) => login.session.clone(),
        Login::OneTime(_) => return signed_out("Open the link that `berth console` has printed."),
        Login::Bearers(login) => {
            let Some(token) = bearer(request.headers()) else {
                return signed_out(
                    "This request has no bearer token. The proxy in front of the console must sign you in, \
                    and pass your ID token in the Authorization header.",
                );
            };
            match login.session(token).await.map_err(Problem::from) {
                Ok(session) => session,
                Err(problem) => return notice(problem.status, problem.title(), &problem.message),
            }
        }
    };
    let visit = Visit::new(console, session, request.uri());
    request.extensions_mut().insert(visit);
    next.run(request).await
}

fn signed_out(advice: &str) -> Response {
    notice(StatusCode::UNAUTHORIZED, "You are not signed in", advice)
}

/// One user, whose browser trades the token of the first URL for a cookie.
pub struct OneTime {
    session: Arc<Session>,
    token: Mutex<Option<String>>,
    /// As `NAME=VALUE`.
    cookie: String,
}

impl OneTime {
    /// Also returns the token.
    pub fn new(session: Arc<Session>) -> Result<(Self, String)> {
        let (token, cookie) = (secret()?, format!("berth-console={}", secret()?));
        Ok((Self { session, token: Mutex::new(Some(token.clone())), cookie }, token))
    }

    fn has_cookie(&self, headers: &HeaderMap) -> bool {
        let lines = headers.get_all(COOKIE).iter().filter_map(|line| line.to_str().ok());
        lines.flat_map(|line| line.split(';')).any(|cookie| is_same(cookie.trim(), &self.cookie))
    }

    fn redeem(&self, uri: &Uri, headers: &HeaderMap) -> Response {
        let given = parameter(uri, "token").unwrap_or_default();
        if lock(&self.token).take_if(|token| is_same(token, &given)).is_none() && !self.has_cookie(headers) {
            return signed_out("This link is wrong, or was used already. Start `berth console` again for a new one.");
        }
        // A Strict cookie would be withheld after the redirect, since the visit began outside the console.
        let cookie = format!("{}; Path=/; HttpOnly; SameSite=Lax", self.cookie);
        let first_page = link("/", &[("namespace", &parameter(uri, "namespace").unwrap_or_default())]);
        ([(SET_COOKIE, cookie)], Redirect::to(&first_page)).into_response()
    }
}

pub fn secret() -> Result<String> {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(hex::encode(bytes))
}

fn is_same(one: &str, other: &str) -> bool {
    verify_slices_are_equal(one.as_bytes(), other.as_bytes()).is_ok()
}

/// Any number of users, each of whose requests has a token that the API knows.
pub struct Bearers {
    /// With no credentials.
    api: kube::Config,
    /// By the token's digest, with the time of its last use. Nothing that was read with one token is shown for another.
    sessions: Mutex<HashMap<String, (Arc<Session>, Instant)>>,
    last_tokens: LastTokens,
}

impl Bearers {
    pub fn new(api: kube::Config) -> Self {
        Self { api, sessions: Mutex::default(), last_tokens: LastTokens::default() }
    }

    async fn session(&self, token: &str) -> Result<Arc<Session>> {
        let key = digest(token, 64);
        let known = lock(&self.sessions).get(&key).map(|(session, _)| session.clone());
        let session = if let Some(session) = known {
            session.confirm().await?;
            session
        } else {
            let mut api = self.api.clone();
            api.auth_info.token = Some(token.into());
            let mut session = Session::open(Cluster::new(api.try_into()?)).await?;
            session.for_tasks = self.last_tokens.client(&self.api, &session)?;
            Arc::new(session)
        };
        self.last_tokens.note(&session, token)?;
        let mut sessions = lock(&self.sessions);
        sessions.insert(key, (session.clone(), Instant::now()));
        let own: Vec<_> = sessions.values().filter(|(it, _)| it.user == session.user).map(|(_, used)| *used).collect();
        let oldest = if own.len() > MOST_OWN_SESSIONS {
            own.into_iter().min()
        } else {
            sessions.values().map(|(_, used)| *used).min().filter(|_| sessions.len() > MOST_SESSIONS)
        };
        sessions.retain(|_, (_, used)| Some(*used) != oldest);
        Ok(session)
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    berth_net::web::bearer(headers.get(AUTHORIZATION)?)
}
