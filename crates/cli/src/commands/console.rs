//! `berth console`.

use std::io::Write;

use anyhow::Result;
use berth_console::Local;
use tempfile::NamedTempFile;
use url::Url;

use crate::output;
use crate::target::Global;

#[derive(clap::Args)]
pub struct Options {
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long)]
    port: Option<u16>,
    /// Only print the link, and open no browser
    #[arg(long)]
    no_open: bool,
}

impl Options {
    pub async fn run(self, global: &Global) -> Result<()> {
        let target = global.target().await?;
        target.require_berth().await?;
        let versions = target.sandbox_behind().map(|sandbox| sandbox.versions.iter().map(|it| it.0).collect());
        let mut console = Local::listen(&target, self.port.unwrap_or_default(), versions).await?;
        if global.namespace.as_ref().is_some_and(|it| !it.is_empty()) {
            console.link.query_pairs_mut().append_pair("namespace", &target.namespace);
        }
        eprintln!("The console runs until you press Ctrl-C. This link signs one browser in, once:");
        output::print(console.link.as_str())?;
        let opened = (!self.no_open).then(|| open_browser(&console.link)).transpose();
        let _page =
            opened.inspect_err(|error| eprintln!("No browser was opened ({error}), so open the link yourself."));
        tokio::select! {
            never = console.serve() => match never {},
            interrupt = tokio::signal::ctrl_c() => Ok(interrupt?),
            () = berth_net::terminated() => Ok(()),
        }
    }
}

/// Through a page that only its owner can read, since any user can see a browser's arguments.
fn open_browser(link: &Url) -> std::io::Result<NamedTempFile> {
    let mut page = tempfile::Builder::new().prefix("berth-console-").suffix(".html").tempfile()?;
    page.write_all(berth_console::redirect_page(link).as_bytes())?;
    open::that_detached(page.path())?;
    Ok(page)
}
