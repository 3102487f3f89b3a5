//! Writes as client-go does: over HTTP/2, and a second time only when the server says that it did nothing.
//!
//! Over HTTP/1.1, a request is lost whenever it meets a stopping server's closing of an idle connection.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_plan::objects::text;
use bytes::Bytes;
use h2::Reason;
use h2::client::SendRequest;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Request, StatusCode};
use kube::Config;
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// In the error of a request whose connection ended before its answer did.
pub const CUT: &str = "cut off";
const PAUSE: Duration = Duration::from_millis(200);

pub struct Client {
    file: PathBuf,
    open: Option<Connection>,
}

struct Connection {
    kubeconfig: String,
    sender: SendRequest<Bytes>,
    head: Request<()>,
}

impl Client {
    pub fn new(file: PathBuf) -> Self {
        Self { file, open: None }
    }

    /// Creates a ConfigMap, and returns its uid.
    pub async fn create(&mut self, object: &Value) -> Result<String> {
        loop {
            let kubeconfig = std::fs::read_to_string(&self.file)?;
            // The file is empty for a moment while it is being replaced.
            let mut connection = match self.open.take() {
                Some(open) if open.kubeconfig == kubeconfig || kubeconfig.is_empty() => open,
                _ => Connection::open(kubeconfig).await?,
            };
            // Nothing has been sent if the connection turns out to have ended.
            let Ok(mut sender) = connection.sender.ready().await else { continue };
            let Ok((answer, mut body)) = sender.send_request(connection.head.clone(), false) else { continue };
            let _ = body.send_data(object.to_string().into(), true);
            let (head, mut body) = match answer.await {
                Err(error) if error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM) => continue,
                answer => answer.map_err(mark_if_cut)?.into_parts(),
            };
            if head.status == StatusCode::TOO_MANY_REQUESTS {
                tokio::time::sleep(PAUSE).await;
                continue;
            }
            let mut bytes = Vec::new();
            while let Some(part) = body.data().await.transpose().map_err(mark_if_cut)? {
                body.flow_control().release_capacity(part.len())?;
                bytes.extend(part);
            }
            connection.sender = sender;
            self.open = Some(connection);
            ensure!(head.status.is_success(), "{}: {}", head.status, String::from_utf8_lossy(&bytes));
            return Ok(text(&serde_json::from_slice::<Value>(&bytes)?["metadata"]["uid"]).to_owned());
        }
    }
}

fn mark_if_cut(error: h2::Error) -> anyhow::Error {
    if error.is_io() { anyhow::Error::new(error).context(CUT) } else { error.into() }
}

impl Connection {
    async fn open(kubeconfig: String) -> Result<Self> {
        let config = Kubeconfig::from_yaml(&kubeconfig)?;
        let config = Config::from_custom_kubeconfig(config, &KubeConfigOptions::default()).await?;
        let server = config.cluster_url.authority().context("the server has no address")?;
        let name = config.tls_server_name.clone().unwrap_or(server.host().to_owned());
        let mut tls = config.rustls_client_config()?;
        tls.alpn_protocols = vec![b"h2".into()];
        let stream = TcpStream::connect(server.as_str()).await?;
        stream.set_nodelay(true)?;
        let stream = TlsConnector::from(Arc::new(tls)).connect(name.try_into()?, stream).await?;
        let (sender, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);

        let url = format!("https://{server}/api/v1/namespaces/default/configmaps");
        let mut head = Request::post(url).header(CONTENT_TYPE, "application/json");
        if let Some(token) = serde_json::to_value(&config.auth_info)?["token"].as_str() {
            head = head.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        Ok(Self { kubeconfig, sender, head: head.body(())? })
    }
}
