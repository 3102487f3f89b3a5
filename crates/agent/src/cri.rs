//! The calls to containerd that Berth makes, with the fields of the CRI that they need.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_store::etcd::grpc::Channel;
use prost::Message;
use tokio::net::UnixStream;
use tokio::time::timeout;

pub const SOCKET: &str = "/run/containerd/containerd.sock";
const DEADLINE: Duration = Duration::from_secs(30);

pub struct Runtime(Channel);

impl Runtime {
    pub async fn connect() -> Result<Self> {
        let open = async { anyhow::Ok(Channel::open(UnixStream::connect(SOCKET).await?).await?) };
        Ok(Self(timeout(DEADLINE, open).await?.context("cannot reach containerd")?))
    }

    /// Fails where containerd runs with its CRI plugin off, as Docker's package has it.
    pub async fn version(&self) -> Result<String> {
        Ok(self.call::<Version>("RuntimeService/Version", &()).await?.of_runtime)
    }

    /// Also those that have ended.
    pub async fn containers(&self) -> Result<Vec<Container>> {
        Ok(self.call::<Containers>("RuntimeService/ListContainers", &()).await?.all)
    }

    /// The bytes in each container's writable layer, by its id, as containerd measured them some seconds ago.
    pub async fn layer_sizes(&self) -> Result<BTreeMap<String, u64>> {
        let stats = self.call::<AllStats>("RuntimeService/ListContainerStats", &()).await?.all;
        Ok(stats.into_iter().filter_map(|it| Some((it.container?.id, it.layer?.used?.bytes))).collect())
    }

    pub async fn kill(&self, container: &Container) -> Result<()> {
        self.call("RuntimeService/StopContainer", &Id { id: container.id.clone() }).await
    }

    /// Fails unless the command ends well within `seconds`.
    pub async fn execute(&self, container: &Container, command: &[String], seconds: u32) -> Result<()> {
        let request = Execution { container: container.id.clone(), command: command.into(), seconds: seconds.into() };
        let answer = self.0.call_in::<Outcome>("runtime.v1", "RuntimeService/ExecSync", &request);
        let outcome = timeout(DEADLINE + Duration::from_secs(seconds.into()), answer).await??;
        let words = String::from_utf8_lossy(&outcome.errors[outcome.errors.len().saturating_sub(300)..]);
        let colon = if words.trim().is_empty() { "" } else { ": " };
        ensure!(outcome.code == 0, "it ended with code {}{colon}{}", outcome.code, words.trim());
        Ok(())
    }

    pub async fn images(&self) -> Result<Vec<Image>> {
        Ok(self.call::<Images>("ImageService/ListImages", &()).await?.all)
    }

    pub async fn remove(&self, image: &Image) -> Result<()> {
        self.call("ImageService/RemoveImage", &Removal { image: Some(Id { id: image.id.clone() }) }).await
    }

    async fn call<Answer: Message + Default>(&self, method: &str, message: &impl Message) -> Result<Answer> {
        let answer = timeout(DEADLINE, self.0.call_in("runtime.v1", method, message)).await;
        answer.with_context(|| format!("containerd does not answer {method}"))?.context(method.to_owned())
    }
}

#[derive(Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "5")]
    image: String,
    #[prost(int32, tag = "6")]
    state: i32,
    #[prost(btree_map = "string, string", tag = "8")]
    labels: BTreeMap<String, String>,
}

impl Container {
    /// `field` is `namespace`, `name` or `uid`.
    pub fn pod(&self, field: &str) -> String {
        self.labels.get(&format!("io.kubernetes.pod.{field}")).cloned().unwrap_or_default()
    }

    pub fn is_running_as(&self, name: &str) -> bool {
        self.state == 1 && self.labels.get("io.kubernetes.container.name").is_some_and(|own| own == name)
    }

    pub fn uses(&self, image: &Image) -> bool {
        self.image == image.id || image.digests.contains(&self.image)
    }
}

#[derive(Message)]
pub struct Image {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, repeated, tag = "2")]
    pub tags: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    digests: Vec<String>,
    /// In bytes, as it was pulled.
    #[prost(uint64, tag = "4")]
    pub size: u64,
    /// True of the pause image.
    #[prost(bool, tag = "8")]
    pub pinned: bool,
}

#[derive(Message)]
struct Version {
    #[prost(string, tag = "3")]
    of_runtime: String,
}

#[derive(Message)]
struct Containers {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Container>,
}

#[derive(Message)]
struct Images {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Image>,
}

/// Any message whose first field names its subject.
#[derive(Message)]
struct Id {
    #[prost(string, tag = "1")]
    id: String,
}

#[derive(Message)]
struct Execution {
    #[prost(string, tag = "1")]
    container: String,
    #[prost(string, repeated, tag = "2")]
    command: Vec<String>,
    #[prost(int64, tag = "3")]
    seconds: i64,
}

#[derive(Message)]
struct Outcome {
    #[prost(bytes, tag = "2")]
    errors: Vec<u8>,
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Message)]
struct Removal {
    #[prost(message, optional, tag = "1")]
    image: Option<Id>,
}

#[derive(Message)]
struct AllStats {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Stats>,
}

#[derive(Message)]
struct Stats {
    #[prost(message, optional, tag = "1")]
    container: Option<Id>,
    #[prost(message, optional, tag = "4")]
    layer: Option<Layer>,
}

#[derive(Message)]
struct Layer {
    #[prost(message, optional, tag = "3")]
    used: Option<Size>,
}

#[derive(Message)]
struct Size {
    #[prost(uint64, tag = "1")]
    bytes: u64,
}
