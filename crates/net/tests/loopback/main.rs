//! The data paths over real sockets on loopback.
#![cfg(test)]

mod calls;
mod cluster;
mod gateway;
mod link;
mod proxy;
mod relay;
mod sessions;
mod streams;
mod support;
mod web;
