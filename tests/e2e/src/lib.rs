//! End-to-end tests against real Kubernetes in the sandbox.

pub mod tools;
