//! End-to-end tests, against real Kubernetes in the sandbox.

mod causes;
mod installation;
mod lifecycle;
mod main_job;
mod sandbox;
mod validation;
