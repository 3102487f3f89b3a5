//! The way out of a node: straight, or through an HTTP proxy.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use http::uri::Authority;
use hyper_util::client::proxy::matcher::Intercept;
pub use hyper_util::client::proxy::matcher::Matcher as Proxies;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::{http_head, socket};

const PATIENCE: Duration = Duration::from_secs(5);

/// One address, and how to reach it.
#[derive(Clone)]
pub struct Dialer {
    target: Authority,
    proxy: Option<Arc<Intercept>>,
}

impl Dialer {
    /// `target` is `host:port`. [`Proxies::from_env`] honours `HTTPS_PROXY` and `NO_PROXY`.
    pub fn new(target: &str, proxies: &Proxies) -> io::Result<Self> {
        let target: Authority = target.parse().map_err(io::Error::other)?;
        let url = Uri::builder().scheme("https").authority(target.clone()).path_and_query("/").build();
        let proxy = proxies.intercept(&url.map_err(io::Error::other)?).map(Arc::new);
        match proxy.as_ref().and_then(|proxy| proxy.uri().scheme_str()) {
            None | Some("http") => Ok(Self { target, proxy }),
            Some(other) => Err(io::Error::other(format!("HTTPS_PROXY must be an http:// URL, not {other}://"))),
        }
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        let connected = match &self.proxy {
            None => socket::connect(bare(self.target.host()), self.target.port_u16().unwrap_or(443), PATIENCE).await,
            Some(proxy) => socket::within(2 * PATIENCE, "the request", self.through(proxy))
                .await
                .map_err(|error| io::Error::other(format!("through the proxy: {error}"))),
        };
        connected.map_err(|error| io::Error::new(error.kind(), format!("cannot reach {}: {error}", self.target)))
    }

    async fn through(&self, proxy: &Intercept) -> io::Result<TcpStream> {
        let (host, port) = (proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80));
        let mut stream = socket::connect(bare(host), port, PATIENCE).await?;
        let mut request = format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n", self.target).into_bytes();
        if let Some(credentials) = proxy.basic_auth() {
            request.extend([b"Proxy-Authorization: ", credentials.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        stream.write_all(&request).await?;

        let head = http_head::read(&mut stream).await?;
        let mut headers = [httparse::EMPTY_HEADER; http_head::MOST_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let parsed = response.parse(&head);
        if let Some(code) = response.code.filter(|code| !(200..300).contains(code)) {
            return Err(io::Error::other(format!("it answered {code} {}", response.reason.unwrap_or_default())));
        }
        http_head::check(parsed, &head).map(|()| stream)
    }
}

/// A URL's host without the brackets of an IPv6 address.
pub(crate) fn bare(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}
