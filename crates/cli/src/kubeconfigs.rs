//! The user's kubeconfig files, found and merged as kubectl does. kube's own search fails on a missing file, lets an
//! empty current context win, and answers any fault in a file by aiming at the cluster that it runs in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

/// `file` and `context` are those that flags name.
pub async fn load(file: Option<&Path>, context: Option<String>) -> Result<Config> {
    if let Some(file) = file {
        ensure!(file.exists(), "the kubeconfig {} does not exist", file.display());
    }
    let merged = merge(&files(file))?;
    let Some(context) = context.filter(|name| !name.is_empty()).or(merged.current_context.clone()) else {
        let mend = if merged.contexts.is_empty() { "set KUBECONFIG" } else { "no context is current; add --context" };
        return Config::incluster()
            .ok()
            .with_context(|| format!("there is no cluster to aim at: {mend}, or add --sandbox"));
    };
    ensure!(merged.contexts.iter().any(|it| it.name == context), "the kubeconfig has no context {context:?}");
    let options = KubeConfigOptions { context: Some(context), ..KubeConfigOptions::default() };
    let mut config = Config::from_custom_kubeconfig(merged, &options).await?;
    if config.default_namespace.is_empty() {
        config.default_namespace = "default".into();
    }
    Ok(config)
}

pub fn contexts(file: Option<&Path>) -> Result<Vec<String>> {
    Ok(merge(&files(file))?.contexts.into_iter().map(|context| context.name).collect())
}

/// The files as a value for KUBECONFIG that holds in any directory, and their current context.
pub fn in_use(file: Option<&Path>) -> Result<(String, Option<String>)> {
    let files = files(file).iter().map(std::path::absolute).collect::<Result<Vec<_>, _>>()?;
    Ok((std::env::join_paths(&files)?.to_string_lossy().into_owned(), merge(&files)?.current_context))
}

/// The one to which kubectl would add a context.
pub fn file_to_write(file: Option<&Path>) -> Result<PathBuf> {
    let files = files(file);
    let chosen = files.iter().find(|path| path.exists()).or(files.last());
    chosen.cloned().context("there is no home directory: set KUBECONFIG")
}

fn files(file: Option<&Path>) -> Vec<PathBuf> {
    match (file, std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty())) {
        (Some(file), _) => vec![file.to_owned()],
        (None, Some(list)) => std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect(),
        (None, None) => std::env::home_dir().map(|home| home.join(".kube").join("config")).into_iter().collect(),
    }
}

/// The first file that sets a thing wins.
fn merge(files: &[PathBuf]) -> Result<Kubeconfig> {
    files.iter().try_fold(Kubeconfig::default(), |merged, path| {
        let wrong = format!("{} is not a kubeconfig", path.display());
        let mut next = match Kubeconfig::read_from(path) {
            Err(KubeconfigError::ReadConfig(error, _)) if error.kind() == std::io::ErrorKind::NotFound => {
                return Ok(merged);
            }
            // The parser's own words would quote the file, which holds keys.
            Err(KubeconfigError::Parse(error)) => {
                let line = error.location().map(|place| format!(": see line {}", place.line()));
                return Err(anyhow!("{wrong}{}", line.unwrap_or_default()));
            }
            read => read?,
        };
        next.current_context.take_if(|name| name.is_empty());
        merged.merge(next).context(wrong)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `None` stands for a file that is missing.
    fn current_context(contents: &[Option<&str>]) -> Result<Option<String>> {
        let (directory, mut files) = (tempfile::tempdir()?, Vec::new());
        for (number, content) in contents.iter().enumerate() {
            let path = directory.path().join(number.to_string());
            content.map(|content| std::fs::write(&path, content)).transpose()?;
            files.push(path);
        }
        Ok(merge(&files)?.current_context)
    }

    #[test]
    fn the_first_file_that_names_a_current_context_wins() {
        let by_kubectl = "apiVersion: v1\nclusters: null\ncurrent-context: \"\"\nkind: Config\npreferences: {}\n";
        for first in [None, Some(""), Some("# Nothing.\n"), Some(by_kubectl)] {
            let files = [first, Some("current-context: work"), Some("current-context: other")];
            assert_eq!(current_context(&files).unwrap().as_deref(), Some("work"), "{first:?}");
        }
    }

    #[test]
    fn a_damaged_file_is_named_with_its_line_and_never_quoted() {
        let error = current_context(&[Some("kind: Config\nusers: sesame\n"), Some("current-context: work")]);
        let message = format!("{:#}", error.unwrap_err());
        assert!(message.ends_with("/0 is not a kubeconfig: see line 2"), "{message}");
    }
}
