//! What tests run in pods where busybox will not do.
//!
//! - `serve` is a webhook that denies everything, and an aggregated API. Its answers name its pod.
//! - `api` asks `kubernetes.default` who this pod is, and verifies the certificate.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv6Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::{env, fs, thread};

use anyhow::{Result, bail};
use berth_e2e::tls;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

const LONGEST_MESSAGE: u64 = 1 << 20;

fn main() -> Result<()> {
    match env::args().nth(1).as_deref() {
        Some("serve") => serve(),
        Some("api") => ask_api(),
        _ => bail!("say serve or api"),
    }
}

fn serve() -> Result<()> {
    let certificate = CertificateDer::from_pem_slice(env::var("CERTIFICATE")?.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(env::var("KEY")?.as_bytes())?;
    let config =
        ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
    let config = Arc::new(config.with_no_client_auth().with_single_cert(vec![certificate], key)?);
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, 8443)).or_else(|_| TcpListener::bind("0.0.0.0:8443"))?;
    loop {
        let ((client, peer), config) = (listener.accept()?, config.clone());
        println!("a connection from {}", peer.ip().to_canonical());
        thread::spawn(|| answer(client, config));
    }
}

fn answer(client: TcpStream, config: Arc<ServerConfig>) -> Result<()> {
    client.set_read_timeout(Some(tls::DEADLINE))?;
    let mut stream = StreamOwned::new(ServerConnection::new(config)?, client);
    let (first_line, body) = read_message(&mut stream)?;
    let pod = env::var("HOSTNAME")?;
    let answer = if first_line.starts_with("POST") {
        let uid = serde_json::from_slice::<Value>(&body)?["request"]["uid"].take();
        let response = json!({ "uid": uid, "allowed": false, "status": { "message": format!("denied by {pod}") } });
        json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })
    } else {
        json!({ "apiVersion": "v1", "kind": "APIResourceList", "resources": [], "servedBy": pod })
    }
    .to_string();
    let head = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close";
    write!(stream, "{head}\r\nContent-Length: {}\r\n\r\n{answer}", answer.len())?;
    Ok(stream.flush()?)
}

fn ask_api() -> Result<()> {
    let read = |file| fs::read_to_string(format!("/var/run/secrets/kubernetes.io/serviceaccount/{file}"));
    let (name, body) =
        ("kubernetes.default.svc", r#"{"apiVersion":"authentication.k8s.io/v1","kind":"SelfSubjectReview"}"#);
    // The address goes in the place of the name, as with client-go, so that no server name is sent.
    let address = env::var("KUBERNETES_SERVICE_HOST")?;
    let mut stream = tls::connect((name, 443), &address, &read("ca.crt")?)?;
    let head = format!(
        "POST /apis/authentication.k8s.io/v1/selfsubjectreviews HTTP/1.1\r\nHost: {name}\r\n\
         Authorization: Bearer {}\r\nContent-Type: application/json\r\nContent-Length: {}",
        read("token")?,
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
    let (first_line, body) = read_message(&mut stream)?;
    match serde_json::from_slice::<Value>(&body)?["status"]["userInfo"]["username"].as_str() {
        Some(user) => println!("{user}"),
        None => bail!("the API answered {first_line}"),
    }
    Ok(())
}

/// The first line and the body of a request or a response.
fn read_message(stream: impl Read) -> Result<(String, Vec<u8>)> {
    let mut reader = BufReader::new(stream.take(LONGEST_MESSAGE));
    let lines = reader.by_ref().lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head: Vec<_> = lines.collect::<Result<_, _>>()?;
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = Vec::new();
    reader.take(length.unwrap_or(0)).read_to_end(&mut body)?;
    Ok((head.into_iter().next().unwrap_or_default(), body))
}
