//! What the watches have seen. Objects are kept as text, which takes a tenth of the memory of a parsed one.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_plan::objects::{Kind, name};
use serde_json::Value;

use crate::item::namespace;

/// A namespace and a name.
pub type Place = (String, String);

#[derive(Default)]
pub struct Cache(Mutex<BTreeMap<Kind, BTreeMap<Place, Box<str>>>>);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn place(object: &Value) -> Place {
    (namespace(object).into(), name(object).into())
}

fn parse(text: &str) -> Option<Value> {
    serde_json::from_str(text).ok()
}

impl Cache {
    pub fn get(&self, kind: &Kind, namespace: &str, name: &str) -> Option<Value> {
        parse(lock(&self.0).get(kind)?.get(&(namespace.into(), name.into()))?)
    }

    /// In one namespace, or in all.
    pub fn places(&self, kind: &Kind, namespace: Option<&str>) -> Vec<Place> {
        let (kinds, first) = (lock(&self.0), (namespace.unwrap_or_default().to_owned(), String::new()));
        let from_first = kinds.get(kind).into_iter().flat_map(|objects| objects.range(first.clone()..));
        from_first.map(|(place, _)| place).take_while(|it| namespace.is_none_or(|own| it.0 == own)).cloned().collect()
    }

    /// Parses one at a time.
    pub fn all<'a>(&'a self, kind: &Kind, namespace: Option<&str>) -> impl Iterator<Item = Value> + use<'a> {
        let (places, kind) = (self.places(kind, namespace), kind.clone());
        places.into_iter().filter_map(move |(namespace, name)| self.get(&kind, &namespace, &name))
    }

    /// Returns what was there.
    pub fn set(&self, kind: &Kind, place: Place, object: Option<&Value>) -> Option<Value> {
        let mut kinds = lock(&self.0);
        let objects = kinds.entry(kind.clone()).or_default();
        let old = match object {
            Some(object) => objects.insert(place, object.to_string().into()),
            None => objects.remove(&place),
        };
        parse(&old?)
    }
}
