//! Forms. One handler shows a form and takes it, so that a refusal comes back with what was typed.

use std::ops::RangeInclusive;
use std::time::Duration;

use axum::Form;
use axum::extract::rejection::FormRejection;
use axum::extract::{FromRequest, Request};
use axum::http::Method;
use maud::{Markup, html};

use super::{Problem, Result, require_name, widgets};

/// Of the query, or of the body of a POST.
pub struct Fields {
    pairs: Vec<(String, String)>,
    pub is_submitted: bool,
}

impl<S: Send + Sync> FromRequest<S> for Fields {
    type Rejection = FormRejection;

    async fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection> {
        let is_submitted = request.method() == Method::POST;
        Ok(Self { pairs: Form::from_request(request, state).await?.0, is_submitted })
    }
}

impl Fields {
    pub fn all<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        let values = self.pairs.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.trim());
        values.filter(|value| !value.is_empty())
    }

    /// Drops what a link has filled in, but for the fields that are `harmless`.
    pub fn distrust_links(mut self, harmless: &[&str]) -> Self {
        self.pairs.retain(|(name, _)| self.is_submitted || harmless.contains(&&**name));
        self
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.pairs.iter().map(|(name, _)| &**name)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    pub fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    /// The name of a Kubernetes object.
    pub fn name(&self, name: &str) -> Result<&str> {
        require_name(name, self.text(name)).map(|()| self.text(name))
    }

    pub fn number(&self, name: &str, range: RangeInclusive<u16>) -> Result<Option<u16>> {
        let refusal =
            || Problem::bad_input(format!("{name} must be a whole number from {} to {}", range.start(), range.end()));
        self.get(name).map(|text| text.parse().ok().filter(|it| range.contains(it)).ok_or_else(refusal)).transpose()
    }

    pub fn parse<T: std::str::FromStr<Err: std::fmt::Display>>(&self, name: &str) -> Result<Option<T>> {
        self.get(name).map(str::parse).transpose().map_err(|why| Problem::bad_input(format!("{name}: {why}")))
    }

    pub fn duration(&self, name: &str) -> Result<Duration> {
        Ok(berth_client::time::parse_duration(self.text(name))?)
    }

    /// Checked here and not only in the browser, which may have no script and any idea of `pattern`.
    pub fn require_confirmation(&self, name: &str) -> Result<()> {
        let refusal = || Problem::bad_input(format!("nothing was changed: type the tenant's name, {name}, to confirm"));
        (self.text("confirmation") == name).then_some(()).ok_or_else(refusal)
    }
}

/// One control, with its label and its hint.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    fields: &'a Fields,
    name: &'a str,
    label: &'a str,
    hint: &'a str,
}

impl Fields {
    pub fn control<'a>(&'a self, name: &'a str, label: &'a str, hint: &'a str) -> Control<'a> {
        Control { fields: self, name, label, hint }
    }

    /// Always empty, or a link could fill it in.
    pub fn confirmation(&self, name: &str) -> Markup {
        self.control("confirmation", &format!("Type {name} to confirm"), "").text("", "", true)
    }
}

impl Control<'_> {
    pub fn optional(self, example: &str) -> Markup {
        self.text(self.fields.text(self.name), example, false)
    }

    /// With a default, which may be removed.
    pub fn filled(self, default: &str) -> Markup {
        self.text(if self.fields.is_submitted { self.fields.text(self.name) } else { default }, "", false)
    }

    pub fn required(self, default: &str) -> Markup {
        self.text(self.fields.get(self.name).unwrap_or(default), "", true)
    }

    fn text(self, value: &str, example: &str, is_required: bool) -> Markup {
        self.around(&html! {
            input id=(self.name) name=(self.name) value=(value) placeholder=(example) required[is_required]
                aria-describedby=[self.hint_id()] autocomplete="off" autocapitalize="none" spellcheck="false";
        })
    }

    pub fn number(self, default: i32, range: RangeInclusive<u16>) -> Markup {
        let value = self.fields.get(self.name).map_or(default.to_string(), Into::into);
        self.around(&html! {
            input id=(self.name) name=(self.name) type="number" value=(value) min=(range.start()) max=(range.end())
                required aria-describedby=[self.hint_id()];
        })
    }

    /// Of values with their labels. The first is the default.
    pub fn select<V: AsRef<str>, L: AsRef<str>>(self, options: impl IntoIterator<Item = (V, L)>) -> Markup {
        self.around(&html! {
            select id=(self.name) name=(self.name) aria-describedby=[self.hint_id()] {
                @for (value, label) in options {
                    @let value = value.as_ref();
                    @let is_selected = self.fields.pairs.iter().any(|(key, given)| key == self.name && given == value);
                    option id={ (self.name) ":" (value) } value=(value) selected[is_selected] { (label.as_ref()) }
                }
            }
        })
    }

    pub fn checkbox(self, default: bool) -> Markup {
        let is_checked = if self.fields.is_submitted { self.fields.get(self.name).is_some() } else { default };
        html! {
            div.field id={ (self.name) "-field" } {
                label.tick {
                    input id=(self.name) name=(self.name) type="checkbox" checked[is_checked]
                        aria-describedby=[self.hint_id()];
                    (self.label)
                }
                (self.hint())
            }
        }
    }

    fn around(self, control: &Markup) -> Markup {
        html! {
            div.field id={ (self.name) "-field" } { label for=(self.name) { (self.label) } (control) (self.hint()) }
        }
    }

    fn hint(self) -> Markup {
        html! { @if let Some(id) = self.hint_id() { small id=(id) { (widgets::prose(self.hint)) } } }
    }

    fn hint_id(self) -> Option<String> {
        (!self.hint.is_empty()).then(|| format!("{}-hint", self.name))
    }
}

pub fn refusal(problem: Option<&Problem>) -> Markup {
    html! {
        @if let Some(problem) = problem {
            div #refusal .callout.failing role="alert" { p.sentence { (widgets::prose(&problem.message)) } }
        }
    }
}

/// A page's only form.
pub struct Dialog<'a> {
    pub title: String,
    pub about: &'a str,
    pub controls: Markup,
    /// With none, it only explains why it cannot be done.
    pub submit: Option<&'a str>,
    pub destroys_data: bool,
}

impl<'a> Dialog<'a> {
    pub fn new(title: String, about: &'a str, submit: &'a str, controls: Markup) -> Self {
        Self { title, about, controls, submit: Some(submit), destroys_data: false }
    }

    /// `back` is the page that it was opened from, and its name.
    pub fn page(self, back: (&str, &str), problem: Option<&Problem>) -> super::Page {
        let body = html! {
            (widgets::trail(&[back]))
            (widgets::heading(&self.title, self.about, &html! {}))
            form.card.dialog method="post" {
                (refusal(problem))
                (self.controls)
                div.actions {
                    @if let Some(label) = self.submit {
                        button.(if self.destroys_data { "danger" } else { "primary" }) { (label) }
                    }
                    a.button href=(back.1) { "Cancel" }
                }
            }
        };
        super::Page::form(self.title, body, problem)
    }
}
