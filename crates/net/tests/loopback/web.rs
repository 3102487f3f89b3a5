//! The limits on a scrape.

use std::future::ready;
use std::io::ErrorKind;
use std::net::SocketAddr;

use berth_net::web::{self, Place};

use crate::support::*;

fn place(address: SocketAddr) -> Place {
    Place { host: address.ip().to_string(), port: address.port(), path: "/".into() }
}

#[tokio::test]
async fn a_page_past_the_limit_is_refused() {
    let (listener, address) = listen();
    tokio::spawn(web::serve(listener, |_| ready(web::page("text/plain", "x".repeat(MIB)))));
    assert_eq!(place(address).get(None, None, MIB).await.unwrap().body().len(), MIB);
    let refusal = place(address).get(None, None, MIB - 1).await.unwrap_err();
    assert!(refusal.to_string().contains("limit"), "{refusal}");
}

#[tokio::test]
async fn a_silent_server_is_given_up() {
    let silent = place(serve(|mut stream| async move { rest(&mut stream).await }));
    assert_eq!(soon("the deadline", silent.get(None, None, MIB)).await.unwrap_err().kind(), ErrorKind::TimedOut);
}
