//! Fetches Kubernetes' programs from a directory that has a `.sha256` file beside each.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::files;
use crate::programs::{command, run};

/// One that is already there, and right, is kept.
pub async fn fetch(source: &str, names: &[&str], directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    for name in names {
        let (path, wanted) = (directory.join(name), Some(checksum(source, name).await?));
        if files::sha256(&path) == wanted {
            continue;
        }
        let draft = path.with_extension("draft");
        run(curl(source, name)?.arg("--output").arg(&draft)).await.with_context(|| format!("{source}{name}"))?;
        ensure!(files::sha256(&draft) == wanted, "{source}{name} does not match its checksum");
        put_in_place(&draft, &path)?;
    }
    Ok(())
}

pub async fn checksum(source: &str, name: &str) -> Result<String> {
    let file = format!("{name}.sha256");
    let listing = run(&mut curl(source, &file)?).await.with_context(|| format!("{source}{file}"))?;
    Ok(listing.split_whitespace().next().with_context(|| format!("{source}{file} is empty"))?.to_owned())
}

/// A program that runs from `path` goes on as it was.
pub fn put_in_place(draft: &Path, path: &Path) -> Result<()> {
    fs::set_permissions(draft, fs::Permissions::from_mode(0o755))?;
    fs::File::open(draft)?.sync_all()?;
    fs::rename(draft, path).with_context(|| format!("cannot replace {}", path.display()))
}

fn curl(source: &str, file: &str) -> Result<Command> {
    let mut curl = command("curl --fail --silent --show-error --location --globoff --max-filesize 500M --url");
    curl.arg(url::Url::parse(source)?.join(file)?.as_str());
    Ok(curl)
}
