//! TLS for the tunnel, the relay and scrapes.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
pub use tokio_rustls::TlsAcceptor;

pub type BlockingClient = rustls::StreamOwned<rustls::ClientConnection, std::net::TcpStream>;
pub type BlockingServer = rustls::StreamOwned<rustls::ServerConnection, std::net::TcpStream>;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::{pending, socket};

pub(crate) fn provider() -> Arc<CryptoProvider> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // The cheapest suite goes first.
    provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

/// Serves one certificate, whatever name is asked for.
pub fn acceptor(certificate: &Path, key: &Path) -> io::Result<TlsAcceptor> {
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
    let chain = certificates(certificate)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| unreadable(certificate, error))?;
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// The same from PEM, and for any client.
pub fn public_acceptor(certificate: &str, key: &str) -> io::Result<TlsAcceptor> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.map_err(io::Error::other)?.with_no_client_auth();
    Ok(Arc::new(builder.with_single_cert(blocks(certificate), private(key)?).map_err(io::Error::other)?).into())
}

/// Also asks for a certificate from `ca`, and lets in those who have none. All are in PEM form.
pub fn mutual_acceptor(ca: &str, certificate: &str, key: &str) -> io::Result<TlsAcceptor> {
    let clients = WebPkiClientVerifier::builder_with_provider(roots(ca).into(), provider()).allow_unauthenticated();
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(io::Error::other)?.with_client_cert_verifier(clients.build().map_err(io::Error::other)?);
    let mut config = builder.with_single_cert(blocks(certificate), private(key)?).map_err(io::Error::other)?;
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// For a thread of its own. Returns after the handshake, with the client's certificate in DER form.
pub fn accept_blocking(
    acceptor: &TlsAcceptor,
    mut stream: std::net::TcpStream,
) -> io::Result<(BlockingServer, Option<Vec<u8>>)> {
    let mut session = rustls::ServerConnection::new(acceptor.config().clone()).map_err(io::Error::other)?;
    session.complete_io(&mut stream)?;
    let client = session.peer_certificates().and_then(<[_]>::first).map(|it| it.to_vec());
    Ok((BlockingServer::new(session, stream), client))
}

fn blocks(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}

fn roots(pem: &str) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(blocks(pem));
    roots
}

fn private(pem: &str) -> io::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).map_err(io::Error::other)
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(path).and_then(Iterator::collect).map_err(|error| unreadable(path, error))
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("cannot use {}: {cause}", path.display()))
}

/// A client's certificate, and the CAs that it trusts.
pub struct Identity(TlsConnector);

impl Identity {
    pub fn load(ca: &Path, certificate: &Path, key: &Path) -> io::Result<Self> {
        let [ca, certificate, key] =
            [ca, certificate, key].map(|path| std::fs::read_to_string(path).map_err(|it| unreadable(path, it)));
        Self::new(&ca?, Some((&certificate?, &key?)))
    }

    /// All in PEM form. Without a certificate and its key, it only checks the server.
    pub fn new(ca: &str, own: Option<(&str, &str)>) -> io::Result<Self> {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(io::Error::other)?.with_root_certificates(roots(ca));
        let config = match own {
            Some((chain, key)) => {
                builder.with_client_auth_cert(blocks(chain), private(key)?).map_err(io::Error::other)?
            }
            None => builder.with_no_client_auth(),
        };
        Ok(Self(Arc::new(config).into()))
    }

    /// The certificate that the server shows for `host`, in DER form.
    pub async fn served(&self, host: &str, stream: tokio::net::TcpStream) -> io::Result<Vec<u8>> {
        let stream = self.connect(host, stream).await?;
        let first = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        first.map(|it| it.to_vec()).ok_or_else(|| io::Error::other("it shows no certificate"))
    }

    /// For a thread of its own. The handshake comes with the first read or write.
    pub fn connect_blocking(&self, host: &str, stream: std::net::TcpStream) -> io::Result<BlockingClient> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let session = rustls::ClientConnection::new(self.0.config().clone(), name).map_err(io::Error::other)?;
        Ok(BlockingClient::new(session, stream))
    }

    pub async fn connect<S>(&self, host: &str, stream: S) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        self.0.connect(ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, stream).await
    }
}

/// Whom an agent will talk to. The server name that it sends only steers the gateway.
#[derive(Clone, Debug)]
pub struct Trust {
    /// Read for each connection, so that a new CA needs no restart.
    pub ca: PathBuf,
    /// The name that the certificate must have.
    pub name: String,
}

impl Trust {
    pub async fn connect<S>(&self, server_name: &str, stream: S) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let parse = |name: &str| ServerName::try_from(name.to_owned()).map_err(io::Error::other);
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&self.ca)?);
        let provider = provider();
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
        let verifier =
            FixedName { chains: chains.map_err(|error| unreadable(&self.ca, error))?, name: parse(&self.name)? };
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        config.resumption = rustls::client::Resumption::disabled();
        let handshake = TlsConnector::from(Arc::new(config)).connect(parse(server_name)?, stream);
        socket::within(pending::DEADLINE, "the TLS handshake", Box::pin(handshake)).await.map_err(|error| {
            match error.kind() {
                // This is all that the gateway can say when no replica answers it.
                io::ErrorKind::UnexpectedEof => {
                    io::Error::other("closed before TLS began; is the control plane running?")
                }
                _ => error,
            }
        })
    }
}

/// The usual checks, for a name other than the one that was sent.
#[derive(Debug)]
struct FixedName {
    chains: Arc<WebPkiServerVerifier>,
    name: ServerName<'static>,
}

impl ServerCertVerifier for FixedName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _sent: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.chains.verify_server_cert(leaf, intermediates, &self.name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
