//! What all pages are made of. maud escapes every value, and nothing here passes text to it as markup.

pub mod form;
pub mod layout;
pub mod widgets;

use axum::Extension;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use url::form_urlencoded;

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// What goes into the layout.
#[derive(Clone)]
pub struct Page {
    pub title: String,
    pub body: Markup,
    pub status: StatusCode,
    /// Whether the browser keeps it current.
    pub is_live: bool,
}

impl Page {
    pub fn live(title: impl Into<String>, body: Markup) -> Self {
        Self { title: title.into(), body, status: StatusCode::OK, is_live: true }
    }

    /// `refusal` is why what it has sent was not taken.
    pub fn form(title: impl Into<String>, body: Markup, refusal: Option<&Problem>) -> Self {
        Self { is_live: false, status: refusal.map_or(StatusCode::OK, |it| it.status), ..Self::live(title, body) }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub message: String,
}

impl Problem {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bad_input(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn missing(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn title(&self) -> &'static str {
        match self.status {
            StatusCode::UNAUTHORIZED => "The cluster does not accept your credentials",
            StatusCode::FORBIDDEN => "You do not have access",
            StatusCode::NOT_FOUND => "Not found",
            status if status.is_server_error() => "The management cluster does not answer",
            _ => "That did not work",
        }
    }

    pub fn panel(&self) -> Markup {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => "Sign in again.",
            StatusCode::FORBIDDEN => "Ask the platform's admin for a role, such as `berth-view`, in your namespace.",
            status if status.is_server_error() => "This page reloads by itself when the cluster answers again.",
            _ => "",
        };
        widgets::empty(
            self.title(),
            &html! { p.sentence { (widgets::prose(&self.message)) } p { (widgets::prose(advice)) } },
        )
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        let status = match error.downcast_ref::<berth_kube::Error>().map(berth_kube::Error::status) {
            Some(Some(answer)) => StatusCode::from_u16(answer.code).unwrap_or(StatusCode::BAD_GATEWAY),
            Some(None) => StatusCode::BAD_GATEWAY,
            None => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::new(status, format!("{error:#}"))
    }
}

impl From<berth_kube::Error> for Problem {
    fn from(error: berth_kube::Error) -> Self {
        anyhow::Error::from(error).into()
    }
}

impl From<Problem> for Page {
    fn from(problem: Problem) -> Self {
        let body = html! { h1.hidden { "Error" } (problem.panel()) };
        Self { status: problem.status, ..Self::live(problem.title(), body) }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        Page::from(self).into_response()
    }
}

/// Names go into URLs and selectors, so nothing else may pass for one.
pub fn require_name(what: &str, name: &str) -> Result<()> {
    let is_letter_or_digit = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    let has_sound_ends = name.starts_with(is_letter_or_digit) && name.ends_with(is_letter_or_digit);
    if has_sound_ends && name.len() <= 253 && name.chars().all(|it| is_letter_or_digit(it) || it == '.' || it == '-') {
        return Ok(());
    }
    let rule = "lower-case letters, digits, dots and hyphens, with a letter or a digit at each end";
    Err(Problem::bad_input(format!("{name:?} is not a valid {what}: use {rule}")))
}

/// Parameters that are empty are left out.
pub fn link(path: &str, parameters: &[(&str, &str)]) -> String {
    let given = parameters.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

pub fn parameter(uri: &Uri, name: &str) -> Option<String> {
    form_urlencoded::parse(uri.query()?.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value.into())
}

pub fn kubeconfig_file(tenant: &str, content: String) -> Response {
    let disposition = format!("attachment; filename=\"{tenant}.kubeconfig\"");
    ([(CONTENT_TYPE, "application/octet-stream".to_owned()), (CONTENT_DISPOSITION, disposition)], content)
        .into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_pass_for_names() {
        for name in ["a", "a.b-c", "a--b", &"a".repeat(253)] {
            assert!(require_name("name", name).is_ok(), "{name}");
        }
        for name in ["", ".", "..", "-a", "a-", "a/b", "a,b=c", "A", "é", "a b", &"a".repeat(254)] {
            assert!(require_name("name", name).is_err(), "{name}");
        }
    }
}
