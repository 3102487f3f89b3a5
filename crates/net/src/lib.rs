//! The data paths of Berth's gateway and tunnel.
//!
//! ```text
//! kubectl, kubelet ─────────────► gateway ──► API server
//! pod ──► relay::forward ───────► gateway ──► relay::serve ──► API server
//! target ◄── tunnel::Agent ─────► gateway ──► tunnel::Server ◄── API server
//! ```

pub mod calls;
pub mod copy;
pub mod dial;
#[doc(hidden)]
pub mod fuzzing;
pub mod gateway;
pub mod health;
mod hello;
pub mod holdings;
mod http_head;
mod pending;
mod quota;
pub mod relay;
pub mod retry_later;
pub mod socket;
pub mod tls;
pub mod tunnel;
pub mod web;

/// Resolves on SIGTERM or SIGINT. The handlers are installed when it is first polled.
pub async fn terminated() {
    #[cfg(unix)]
    if let Ok(mut terminate) = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()) {
        tokio::select! {
            _ = terminate.recv() => {}
            Ok(()) = tokio::signal::ctrl_c() => {}
        }
        return;
    }
    if tokio::signal::ctrl_c().await.is_err() {
        std::future::pending::<()>().await;
    }
}
