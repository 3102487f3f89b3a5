//! End-to-end tests, against real Kubernetes in the sandbox.

mod access;
mod apps;
mod causes;
mod certificates;
mod data_stores;
mod etcd;
mod hosts;
mod installation;
mod lifecycle;
mod main_job;
mod monitoring;
mod operations;
mod policy;
mod pools;
mod registries;
mod sandbox;
mod validation;
mod workers;
