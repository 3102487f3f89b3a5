//! The API server's `/etc/hosts`, which lets it resolve the names of nodes.
//!
//! It refuses `nodes/NAME/proxy` unless the node's host name resolves, although it then hands the name to the tunnel
//! and never uses the address.

use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::nodes::Nodes;
use crate::retry::Retry;

/// Reserved for documentation. The same for all nodes, so that none can draw the API server to an address of its choice.
const NOWHERE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PAUSE: Duration = Duration::from_millis(500);

pub struct HostsFile {
    file: File,
    /// The pod's own file.
    base: String,
    datastores: Vec<String>,
}

impl HostsFile {
    pub fn create(path: &Path, datastores: Vec<String>) -> io::Result<Self> {
        let file = File::options().create(true).write(true).truncate(false).open(path)?;
        let hosts = Self { file, base: fs::read_to_string("/etc/hosts")?, datastores };
        hosts.write(&hosts.render([])).map(|()| hosts)
    }

    /// Does not return.
    pub async fn follow(&self, mut nodes: watch::Receiver<Nodes>) {
        let (mut written, mut retry) = (String::new(), Retry::new(PAUSE));
        loop {
            let text = self.render(nodes.borrow_and_update().host_names());
            if text != written {
                if let Err(error) = self.write(&text) {
                    retry.after("write the API server's hosts file", &error).await;
                    continue;
                }
                retry.succeeded();
                written = text;
            }
            sleep(PAUSE).await;
            let _ = nodes.changed().await;
        }
    }

    fn render<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> String {
        let taken = |name: &str| {
            self.datastores.iter().map(String::as_str).chain(self.base.split_whitespace()).any(|it| it == name)
        };
        let lines = names.into_iter().filter(|name| !taken(name)).map(|name| format!("{NOWHERE} {name}\n"));
        format!("{}\n{}", self.base, lines.collect::<String>())
    }

    /// In place, since a mount follows the file and not its name. The pod's own lines are never absent.
    fn write(&self, text: &str) -> io::Result<()> {
        self.file.write_all_at(text.as_bytes(), 0)?;
        self.file.set_len(text.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_cannot_hide_a_name_that_the_api_server_needs() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let hosts =
            HostsFile { file: file.reopen().unwrap(), base: "::1\tlocalhost".into(), datastores: vec!["etcd".into()] };
        hosts.write(&hosts.render(["a", "a-node-that-then-goes"])).unwrap();
        hosts.write(&hosts.render(["a", "etcd", "localhost"])).unwrap();
        assert_eq!(fs::read_to_string(file.path()).unwrap(), "::1\tlocalhost\n192.0.2.1 a\n");
    }
}
