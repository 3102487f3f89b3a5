//! `berth image`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use berth_api::minors::MINORS;
use berth_api::settings::Settings;
use berth_api::version::Version;
use berth_image::{Credentials, Executable, PushOptions};
use berth_plan::render::images;
use berth_sandbox::Source;

use crate::kubernetes_source::KubernetesSource;
use crate::output;
use crate::target::Global;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List every image that must be mirrored for a cluster with no way out
    List {
        /// A Kubernetes version that tenants will run; can be repeated [default: that of new tenants]
        #[arg(long, visible_alias = "kubernetes", value_parser = Version::or_minor)]
        version: Vec<Version>,
        /// Berth's own image, which adds it and the workers' image to the list
        #[arg(long, value_name = "REFERENCE")]
        image: Option<String>,
        /// Use the settings of the Berth that is installed, and not the defaults
        #[arg(long)]
        installed: bool,
    },
    /// Build the images of Berth and of virtual workers from this executable, push them, and print their references
    Push {
        /// Such as registry.example.com/team. The login is that of `docker login`
        registry: String,
        /// A Kubernetes version to build the workers' image for; can be repeated [default: one patch of each minor]
        #[arg(long, visible_alias = "version", value_name = "VERSION")]
        kubernetes: Vec<berth_sandbox::Version>,
        #[command(flatten)]
        source: KubernetesSource,
        /// The same Berth built for another architecture, which the images then also hold
        #[arg(long, value_name = "FILE")]
        executable: Vec<PathBuf>,
        /// Leave out the workers' images, which take mmdebstrap and downloads
        #[arg(long, conflicts_with_all = ["kubernetes", "releases"])]
        no_node: bool,
        /// Use no TLS
        #[arg(long)]
        plain_http: bool,
    },
    /// Write the files of Berth's image to a directory, as the Dockerfile does
    Export { directory: PathBuf },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::List { version, image, installed } => {
                let mut settings = Settings::default();
                if installed || global.sandbox {
                    let target = global.target().await?;
                    target.require_berth().await?;
                    settings = target.settings().await?.unwrap_or_default();
                }
                settings.image = image.unwrap_or(settings.image);
                if settings.image.is_empty() {
                    eprintln!(
                        "Berth's own two images are left out: push them with `berth image push`, or add --image."
                    );
                }
                let versions = if version.is_empty() { vec![settings.default_version()] } else { version };
                let all: BTreeSet<_> =
                    versions.into_iter().flat_map(|version| images::all(&settings, version)).collect();
                output::print(&Vec::from_iter(all).join("\n"))
            }
            Self::Export { directory } => Ok(Executable::current()?.unpack(&directory)?),
            Self::Push { registry, kubernetes, source, executable, no_node, plain_http } => {
                let options = PushOptions {
                    credentials: Credentials::from_docker_config(&registry)?,
                    plain_http,
                    uncompressed: false,
                };
                let known = MINORS.map(|minor| berth_sandbox::Version(minor.version));
                let (versions, source) =
                    (if kubernetes.is_empty() && !no_node { known.into() } else { kubernetes }, source.resolve()?);
                // Its downloads block, and run a runtime of their own.
                tokio::task::spawn_blocking(move || push(&registry, options, &executable, &versions, &source)).await?
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn push(
    registry: &str,
    options: PushOptions,
    others: &[PathBuf],
    versions: &[berth_sandbox::Version],
    source: &Source,
) -> Result<()> {
    let has_mmdebstrap =
        ["/usr/bin", "/usr/local/bin"].iter().any(|it| std::path::Path::new(it).join("mmdebstrap").exists());
    anyhow::ensure!(
        has_mmdebstrap || (versions.is_empty() && others.is_empty()),
        "the workers' images are built with mmdebstrap: run `apt-get install mmdebstrap debian-archive-keyring`, or add --no-node"
    );
    let runtime = tokio::runtime::Handle::current();
    let (mut registry, mut nodes) =
        (berth_image::Registry::new(registry, options)?, berth_sandbox::NodeImages::new(others)?);
    let own: Vec<_> = nodes.executables.iter().map(Executable::image).collect();
    let name = format!("berth:{}", Executable::tag_of(&nodes.executables));
    output::print(&runtime.block_on(registry.push_index(&name, &own))?)?;
    for version in versions.iter().copied() {
        let images = nodes.build(version, source)?;
        output::print(&runtime.block_on(registry.push_index(&nodes.name(version), &images))?)?;
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn push(_: &str, _: PushOptions, _: &[PathBuf], _: &[berth_sandbox::Version], _: &Source) -> Result<()> {
    anyhow::bail!("images are built only on Linux")
}
