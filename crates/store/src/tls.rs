//! Connections to a server whose certificate is always checked.

use std::sync::Arc;
use std::time::Duration;

use berth_api::address::HostPort;
use berth_api::connection::Tls;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(3);

pub async fn dial(server: &HostPort) -> Result<TcpStream> {
    berth_net::socket::connect(&server.host(), server.port(), PATIENCE).await.map_err(Error::unreachable)
}

/// `name` is what the server's certificate must be for.
pub async fn secure(stream: TcpStream, name: &str, tls: &Tls, protocol: &[u8]) -> Result<TlsStream<TcpStream>> {
    let mut config = config(tls)?;
    config.alpn_protocols = vec![protocol.to_vec()];
    let name = ServerName::try_from(name.to_owned()).map_err(|why| Error::Unfit(why.to_string()))?;
    TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(Error::unreachable)
}

pub fn config(tls: &Tls) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match &tls.ca {
        Some(ca) => drop(roots.add_parsable_certificates(certificates(ca, "ca.crt")?)),
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
    }
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(|why| Error::Unfit(why.to_string()))?;
    let builder = builder.with_root_certificates(roots);
    let Some((certificate, key)) = &tls.client else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
    let key = key.map_err(|_| Error::Unfit("tls.key holds no unencrypted key in PEM form".into()))?;
    builder
        .with_client_auth_cert(certificates(certificate, "tls.crt")?, key)
        .map_err(|why| Error::Unfit(format!("tls.crt and tls.key cannot be used: {why}")))
}

fn certificates(pem: &str, file: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|all| !all.is_empty()).ok_or_else(|| Error::Unfit(format!("{file} holds no certificate in PEM form")))
}
