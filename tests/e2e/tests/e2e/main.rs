//! End-to-end tests, against real Kubernetes in the sandbox.

mod sandbox;
