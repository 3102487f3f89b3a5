//! Reduces an object to the fields on a list, or names the first that is not.

use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{field} {why}")]
pub struct Refusal {
    pub field: String,
    pub why: String,
}

impl Refusal {
    pub fn new(field: impl Into<String>, why: impl Into<String>) -> Self {
        Self { field: field.into(), why: why.into() }
    }

    pub fn forbidden(field: impl Into<String>) -> Self {
        Self::new(field, "is not allowed on shared workers")
    }
}

/// Each rule is for the fields that are named before it, with spaces between them.
pub type Fields = &'static [(&'static str, Rule)];

pub enum Rule {
    /// Whatever it holds is harmless.
    Copy,
    /// It has its effect in the tenant, or through other fields.
    Drop,
    Among(&'static [&'static str]),
    Object(Fields),
    List(&'static Rule),
}

impl Rule {
    /// `path` leads to `value`.
    pub fn apply(&self, value: &Value, path: &str) -> Result<Value, Refusal> {
        match (self, value) {
            (Self::Drop, _) | (_, Value::Null) => Ok(Value::Null),
            (Self::Copy, _) => Ok(value.clone()),
            (Self::Among(allowed), Value::String(text)) if text.is_empty() || allowed.contains(&&**text) => {
                Ok(value.clone())
            }
            (Self::Among(allowed), _) => {
                Err(Refusal::new(path, format!("cannot be {value} on shared workers, only {}", allowed.join(", "))))
            }
            (Self::List(rule), Value::Array(list)) => {
                let items = list.iter().enumerate().filter(|(_, item)| !item.is_null());
                items.map(|(index, item)| rule.apply(item, &format!("{path}[{index}]"))).collect()
            }
            (Self::Object(rules), Value::Object(fields)) => {
                let mut kept = Map::new();
                for (name, field) in fields {
                    let path = format!("{path}.{name}");
                    match rules.iter().find(|(names, _)| names.split(' ').any(|it| it == name)) {
                        Some((_, rule)) => kept.extend(
                            Some(rule.apply(field, &path)?).filter(|it| !it.is_null()).map(|it| (name.clone(), it)),
                        ),
                        None if is_unset(field) => {}
                        None => return Err(Refusal::forbidden(path)),
                    }
                }
                Ok(kept.into())
            }
            (Self::List(_) | Self::Object(_), _) => Err(Refusal::new(path, "is of the wrong type")),
        }
    }
}

/// Charts write out such fields as `hostNetwork: false`.
fn is_unset(value: &Value) -> bool {
    value.is_null() || value == false || value == 0 || value == "" || value.as_array().is_some_and(Vec::is_empty)
}
