//! End-to-end tests, against real Kubernetes in the sandbox.

mod access;
mod apps;
mod backups;
mod causes;
mod certificates;
mod chart;
mod claims;
mod cluster_api;
mod data_stores;
mod drill;
mod etcd;
mod examples;
mod hosts;
mod installation;
mod lifecycle;
mod main_job;
mod monitoring;
mod moves;
mod operations;
mod policy;
mod pools;
mod registries;
mod sandbox;
mod sleep;
mod validation;
mod workers;
