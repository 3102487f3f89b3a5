//! End-to-end tests, against real Kubernetes in the sandbox.

mod access;
mod causes;
mod installation;
mod lifecycle;
mod main_job;
mod policy;
mod sandbox;
mod validation;
