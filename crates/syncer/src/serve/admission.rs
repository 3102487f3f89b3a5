//! The tenant's two webhooks: one gives a new Service its address, and one refuses what could not run.

use anyhow::{Result, anyhow};
use berth_api::names::digest;
use berth_plan::objects::{items, name, text};
use berth_plan::render::secret::encode;
use http::Request;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::Response;
use crate::sync::services;
use crate::translate::{Refusal, allowed, service};
use crate::{Syncer, What};

pub const ADDRESS_PATH: &str = "/admission/address";
pub const CHECK_PATH: &str = "/admission/check";
/// An object and its old form, each as large as the API server takes.
const LONGEST_REVIEW: usize = 8 << 20;

pub async fn review(syncer: &Syncer, request: Request<Incoming>) -> Result<Response> {
    let is_check = request.uri().path() == CHECK_PATH;
    let body = Limited::new(request.into_body(), LONGEST_REVIEW).collect().await.map_err(|error| anyhow!(error))?;
    let review: Value = serde_json::from_slice(&body.to_bytes())?;
    let asked = &review["request"];
    let outcome = if is_check {
        check(syncer, asked).map(|()| Vec::new()).map_err(Into::into)
    } else {
        address(syncer, asked).await
    };
    let mut response = match outcome {
        Ok(patch) if patch.is_empty() => json!({ "allowed": true }),
        Ok(patch) => json!({ "allowed": true, "patchType": "JSONPatch", "patch": encode(&json!(patch).to_string()) }),
        Err(error) => {
            json!({ "allowed": false, "status": { "code": 403, "reason": "Forbidden", "message": format!("{error:#}") } })
        }
    };
    response["uid"] = asked["uid"].clone();
    Ok(super::json(&json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })))
}

fn check(syncer: &Syncer, request: &Value) -> Result<(), Refusal> {
    let judge = |object: &Value| {
        allowed::check(object, &syncer.config.workers)?;
        service::check_endpoints(object, |address| syncer.has_address(What::Pod, address))
    };
    // What was stored before stays editable.
    judge(&request["object"])
        .or_else(|refusal| if judge(&request["oldObject"]) == Err(refusal.clone()) { Ok(()) } else { Err(refusal) })
}

/// Returns a JSON patch.
async fn address(syncer: &Syncer, request: &Value) -> Result<Vec<Value>> {
    let (mut new, old) = (request["object"].clone(), &request["oldObject"]);
    let is_headless = items(&new["spec"]["clusterIPs"]).iter().any(|it| it == "None");
    let keeps_its_own = old.is_object() && old["spec"]["type"] != "ExternalName";
    if !new["metadata"].is_object() || !service::has_address(&new) || is_headless || keeps_its_own {
        return Ok(Vec::new());
    }
    allowed::service(&new["spec"])?;
    let chosen = text(&new["spec"]["clusterIP"]).to_owned();
    let refusal =
        || Refusal::new("spec.clusterIP", "cannot be chosen on shared workers, since the management cluster gives it");
    if request["dryRun"] == true {
        return if chosen.is_empty() { Ok(Vec::new()) } else { Err(refusal().into()) };
    }
    let add = |path: String, value: &Value| json!({ "op": "add", "path": path, "value": value });
    let mut patch = Vec::new();
    if name(&new).is_empty() && new["metadata"]["generateName"].is_string() {
        // The API server would choose it only after this.
        let name = format!("{:.58}{}", text(&new["metadata"]["generateName"]), digest(text(&request["uid"]), 5));
        new["metadata"]["name"] = name.into();
        patch.push(add("/metadata/name".into(), &new["metadata"]["name"]));
    }
    new["metadata"]["namespace"] = request["namespace"].clone();
    let address = match services::reserve(syncer, &new).await {
        // The tenant's API server says better what is wrong with it.
        Err(error) if error.downcast_ref().is_some_and(|it: &berth_kube::Error| it.has_code(422)) => {
            return Ok(Vec::new());
        }
        reserved => reserved?,
    };
    // A Service that is made again from its own manifest may name the address that it still has.
    if !chosen.is_empty() && chosen != address {
        return Err(refusal().into());
    }
    let fields = service::address_fields(&address, &syncer.config);
    patch.extend(fields.as_object().into_iter().flatten().map(|(field, value)| add(format!("/spec/{field}"), value)));
    Ok(patch)
}
