//! Berth's web console. It has no rights of its own, and it reads only the management cluster.
//!
//! ```text
//! request ─► guard ─► login ─► live ─► a page ─┬─► Mirror ◄── watches ──┐
//!           (Host,   (whose   (holds it until  │                        ├─ the API, as that user
//!            Origin)  Session) the page differs)└─► Activity ─► client ─┘
//! ```

mod activity;
mod guard;
mod html;
mod last_tokens;
mod live;
mod login;
mod memo;
mod mirror;
mod pages;
mod server;
mod session;
mod summary;
mod visit;

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::http::Uri;
use berth_api::TenantCluster;
use berth_api::address::HostPort;
use berth_api::roles::{ConsoleConfig, port};
use berth_api::version::Version;
use berth_client::Target;
use berth_net::socket;
use tokio::net::{TcpListener, TcpSocket};
use url::Url;

use crate::activity::Activity;
use crate::login::{Bearers, Login, OneTime};
use crate::mirror::Selection;
use crate::session::Session;
use crate::visit::Visit;

const TIMEOUT_IN_A_CLUSTER: Duration = Duration::from_mins(10);

struct Console {
    /// The only URL by which a browser may call it.
    address: Url,
    login: Login,
    activity: Activity,
    /// For users who may not look into all.
    default_namespace: String,
    /// The versions that have images, where that is known.
    versions: Option<Vec<Version>>,
    /// For each wait of a task.
    timeout: Duration,
    /// Where it was started, if on its user's computer.
    directory: Option<PathBuf>,
}

/// The console on loopback, for the user of one kubeconfig.
pub struct Local {
    /// Signs one browser in, once.
    pub link: Url,
    listener: TcpListener,
    _reserved: Option<TcpSocket>,
    session: Arc<Session>,
    console: Console,
}

impl Local {
    /// Port 0 is any free one. `versions` are those that have images, where that is known.
    pub async fn listen(target: &Target, port: u16, versions: Option<Vec<Version>>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}: choose another with --port"))?;
        let port = listener.local_addr()?.port();
        // A browser tries this address first, so nobody else may have it. Without IPv6, nobody can.
        let reserved = TcpSocket::new_v6().and_then(|it| it.bind((Ipv6Addr::LOCALHOST, port).into()).map(|()| it));
        let is_taken = reserved.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        ensure!(!is_taken, "another program has port {port} of ::1: choose another with --port");
        // A browser sends a host's cookies to all its ports, so the host is one that no other server can know of.
        let address = Url::parse(&format!("http://{:.24}.localhost:{port}", login::secret()?))?;
        let session = Arc::new(Session::open(target.cluster.clone()).await?);
        let (login, token) = OneTime::new(session.clone())?;
        let mut link = address.join(login::PATH)?;
        link.query_pairs_mut().append_pair("token", &token);
        let console = Console {
            address,
            login: Login::OneTime(login),
            activity: Activity::default(),
            default_namespace: target.namespace.clone(),
            versions,
            timeout: target.timeout,
            directory: Some(std::env::current_dir().context("cannot find the current directory")?),
        };
        Ok(Self { link, listener, _reserved: reserved.ok(), session, console })
    }

    pub async fn serve(self) -> Infallible {
        let console = Arc::new(self.console);
        // The tenants are listed while the browser starts. If that fails, the page says why.
        let early = Visit::new(console.clone(), self.session, &Uri::default());
        tokio::spawn(async move { drop(early.all::<TenantCluster>(Selection::default()).await) });
        server::serve(self.listener, console).await
    }
}

/// A page that leads a browser on to `link`.
pub fn redirect_page(link: &Url) -> String {
    let page = maud::html! {
        (maud::DOCTYPE)
        meta http-equiv="refresh" content={ "0; url=" (link.as_str()) };
        a href=(link.as_str()) { "Open Berth's console" }
    };
    page.into_string()
}

/// The console in a pod, behind a proxy that signs users in and passes their tokens on. It serves until SIGTERM.
pub fn run(config: &ConsoleConfig) -> Result<()> {
    let variable = |name| std::env::var(name).with_context(|| format!("{name} is not set: this role runs in a pod"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?.parse()?);
    let address =
        host.parse().map_or_else(|_| HostPort::from_name(host.clone(), port), |ip| HostPort::from_ip(ip, port));
    let mut api = kube::Config::new(format!("https://{address}").parse()?);
    // With only the file, the client would also ask for the system's CAs, which Berth's image does not have.
    let ca = std::fs::read_to_string(&config.ca_file).context("cannot read the CA of the management cluster")?;
    (api.root_cert, api.root_cert_file) = (Some(berth_pki::der_blocks(&ca)), Some(config.ca_file.clone()));
    let console = Console {
        address: config.url.parse().context("the console's URL cannot be read")?,
        login: Login::Bearers(Box::new(Bearers::new(api))),
        activity: Activity::default(),
        default_namespace: "default".into(),
        versions: None,
        timeout: TIMEOUT_IN_A_CLUSTER,
        directory: None,
    };
    socket::raise_descriptor_limit();
    tokio::runtime::Runtime::new()?.block_on(async {
        let listener = socket::listen(socket::any_address(port::CONSOLE))?;
        tracing::info!("the console serves {}", config.url);
        tokio::select! {
            never = server::serve(listener, Arc::new(console)) => match never {},
            () = berth_net::terminated() => Ok(()),
        }
    })
}
