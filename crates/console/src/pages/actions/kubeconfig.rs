//! A kubeconfig that ends soon.

use axum::response::Response;
use berth_api::access::Role;
use berth_client::access::{self, Wish};
use berth_plan::access::guard::VERB;
use berth_plan::objects::kind;
use maud::html;

use super::Context;
use crate::html::form::Dialog;
use crate::html::{Result, kubeconfig_file};
use crate::session::Right;
use crate::visit::Visit;

/// Those that the user may have, the mightiest first.
pub async fn roles(visit: &Visit, namespace: &str, name: &str) -> Result<Vec<Role>> {
    let (mut roles, tenants) = (Vec::new(), kind::TENANT_CLUSTER);
    if visit.may("create", &kind::ACCESS_REQUEST, namespace).await? {
        for role in Role::ALL {
            let right = Right { subresource: &role.to_string(), ..Right::to(VERB, &tenants, namespace).named(name) };
            roles.extend(visit.session.may(right).await?.then_some(role));
        }
    }
    Ok(roles)
}

pub async fn form(Context { visit, fields, target, name }: &Context) -> Result<Dialog<'static>> {
    let roles = roles(visit, &target.namespace, name).await?;
    let roles = roles.iter().map(|role| (role.to_string(), format!("{role} ({})", role.cluster_role())));
    let lifetimes = [("1h", "1 hour"), ("8h", "8 hours"), ("24h", "24 hours")];
    let controls = html! {
        (fields.control("role", "Role", "The brackets show which ClusterRole you get in the tenant.").select(roles))
        (fields.control("ttl", "Works for", "The kubeconfig cannot be revoked. The namespace's policy may shorten this time.")
            .select(lifetimes))
    };
    let about = "The file holds a certificate in your name. Getting it does not wake the tenant.";
    Ok(Dialog::new(format!("Get a kubeconfig for {name}"), about, "Download", controls))
}

pub async fn submit(Context { fields, target, name, .. }: &Context) -> Result<Response> {
    let wish = Wish { role: fields.parse("role")?, ttl: Some(fields.duration("ttl")?), identity: None };
    Ok(kubeconfig_file(name, access::request(target, name, &wish).await?.to_kubeconfig()))
}
