//! One module for each page, and their paths.

mod actions;
mod activity;
mod claim;
mod create;
mod data_stores;
mod deleted;
mod hosts;
mod list;
mod operations;
mod policies;
mod pools;
mod sleep;
mod tenant;
mod tenants;

use axum::Router;
use axum::routing::{get, post};

use crate::html::Problem;

pub fn router() -> Router {
    Router::new()
        .route("/", get(tenants::page))
        .route("/tenants", get(tenants::page))
        .route("/tenants/new", get(create::page).post(create::page))
        .route(deleted::PATH, get(deleted::page).post(deleted::page))
        .route("/tenants/sleep", post(sleep::sleep))
        .route("/tenants/wake", post(sleep::wake))
        .route("/tenants/{namespace}/{name}", get(tenant::overview::page))
        .route("/tenants/{namespace}/{name}/events", get(tenant::events::page))
        .route("/tenants/{namespace}/{name}/backups", get(tenant::backups::page))
        .route("/tenants/{namespace}/{name}/yaml", get(tenant::manifest::page))
        .route("/tenants/{namespace}/{name}/{action}", get(actions::page).post(actions::page))
        .route("/pools", get(pools::page))
        .route("/pools/{namespace}/{name}/claim", get(claim::page).post(claim::page))
        .route("/hosts", get(hosts::page))
        .route("/hosts/{name}/approve", get(hosts::approve).post(hosts::approve))
        .route("/operations", get(operations::list))
        .route("/operations/{namespace}/{name}", get(operations::page))
        .route("/operations/{namespace}/{name}/pause", post(operations::pause))
        .route("/operations/{namespace}/{name}/resume", post(operations::resume))
        .route("/datastores", get(data_stores::page))
        .route("/policies", get(policies::page))
        .route("/activity", get(activity::list))
        .route("/activity/{id}", get(activity::page))
        .route("/activity/{id}/kubeconfig", post(activity::kubeconfig))
        .fallback(async || Problem::missing("the console has no such page"))
}

fn tenant_path(namespace: &str, name: &str) -> String {
    format!("/tenants/{namespace}/{name}")
}
