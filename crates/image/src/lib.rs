//! Builds and pushes OCI images without a container engine.
