//! Events in a tenant's own API.

use berth_api::names::{BERTH, digest};
use jiff::Timestamp;
use serde_json::json;

use crate::objects::{Key, Object, Typed, kind};
use crate::reconcile::{Action, Actions, Api, Event, Verb};
use crate::verdict::Cause;

/// An Event that is there already stays as it is.
pub fn about(subject: &Key, uid: &str, event: &Event, now: Timestamp) -> Action {
    let event = object(subject, uid, event, now);
    Api::Tenant.action(event.key, Verb::Record(event.body))
}

/// The same subject and event give the same name.
pub fn object(subject: &Key, uid: &str, Event { is_warning, reason, message }: &Event, now: Timestamp) -> Object {
    let (namespace, time) =
        (subject.namespace.as_deref().unwrap_or_default(), now.strftime("%Y-%m-%dT%H:%M:%SZ").to_string());
    let body = json!({
        "involvedObject": {
            "apiVersion": subject.kind.api_version,
            "kind": subject.kind.name,
            "namespace": namespace,
            "name": subject.name,
            "uid": uid,
        },
        "type": if *is_warning { "Warning" } else { "Normal" },
        "reason": reason,
        "message": message,
        "source": { "component": BERTH },
        "firstTimestamp": time,
        "lastTimestamp": time,
    });
    let place = if namespace.is_empty() { "default" } else { namespace };
    Object::new(kind::EVENT, place, format!("berth.{}", digest(&format!("{uid}{message}"), 16)), body)
}

/// Tells a tenant's users why Berth does not serve these.
pub fn warn<'a, K: Typed + 'a>(
    actions: &mut Actions,
    faults: impl IntoIterator<Item = (&'a K, Cause)>,
    now: Timestamp,
) {
    // An Event only adds to what the object itself shows.
    actions.run_each(faults.into_iter().map(|(subject, cause)| {
        let uid = subject.meta().uid.as_deref().unwrap_or_default();
        about(&subject.key(), uid, &Event::warning(cause.reason.as_str(), cause.message), now)
    }));
}
