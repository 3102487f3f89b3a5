//! Installs a build of the agent beside the running one, and points the service at it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_api::host::protocol::{AGENT_PATH, AgentBuild};
use berth_net::calls::Caller;
use tokio::process::Command;

use crate::files;
use crate::programs::{command, run};

pub const UNIT: &str = "berth-host.service";
/// Tells an agent which build it is.
const BUILD_VARIABLE: &str = "BERTH_AGENT";
const LIMITS: (usize, Duration) = (1 << 30, Duration::from_mins(15));

fn unit_file() -> PathBuf {
    Path::new("/etc/systemd/system").join(UNIT)
}

fn builds() -> PathBuf {
    Path::new(super::PROGRAM_DIRECTORY).join("agents")
}

/// Returns the digest of the running agent, and removes the others.
pub fn settle() -> Result<String> {
    let own = std::env::var(BUILD_VARIABLE).with_context(|| format!("only {UNIT} runs this role"))?;
    // An agent that was killed in an update comes back before systemd has read the new unit.
    let unit = fs::read_to_string(unit_file())?;
    let is_needed = |name: &str| name == own || unit.contains(name);
    for entry in fs::read_dir(builds())?.flatten().filter(|entry| !is_needed(&entry.file_name().to_string_lossy())) {
        fs::remove_dir_all(entry.path())?;
    }
    Ok(own)
}

pub async fn install(caller: &Caller, agent: &AgentBuild) -> Result<()> {
    // They go into a unit file, where other characters have meanings.
    let is_plain = |word: &String| word.chars().all(|it| it.is_ascii_alphanumeric() || "/-_.".contains(it));
    let is_sound = hex::decode(&agent.sha256).is_ok_and(|sum| sum.len() == 32) && agent.command.iter().all(is_plain);
    ensure!(is_sound, "the description of the agent is malformed");
    let home = builds().join(&agent.sha256);
    if !home.exists() {
        download(caller, agent, &home).await.context("cannot fetch the agent")?;
    }
    let rooted = |word: &String| word.strip_prefix('/').map_or(word.clone(), |it| home.join(it).display().to_string());
    let words: Vec<_> = agent.command.iter().map(rooted).collect();
    let (program, arguments) = words.split_first().context("the agent has no command")?;
    run(Command::new(program).args(arguments).arg("--version")).await.context("the new agent does not run here")?;
    let unit = format!(
        "[Unit]\nDescription=Berth's host agent\nAfter=network.target\nStartLimitIntervalSec=0\n\n\
         [Service]\nEnvironment={BUILD_VARIABLE}={}\nEnvironmentFile=-/etc/default/berth-host\n\
         ExecStart={} serve host\nRestart=always\nRestartSec=1\n\n\
         [Install]\nWantedBy=multi-user.target\n",
        agent.sha256,
        words.join(" ")
    );
    files::replace(unit_file(), &unit)?;
    run(&mut command("systemctl daemon-reload")).await.map(drop)
}

async fn download(caller: &Caller, agent: &AgentBuild, home: &Path) -> Result<()> {
    fs::create_dir_all(builds())?;
    let draft = tempfile::tempdir_in(builds())?;
    let (archive, unpacked) = (draft.path().join("archive"), draft.path().join("files"));
    caller.call(AGENT_PATH, Vec::new(), LIMITS, &mut tokio::fs::File::create(&archive).await?).await?;
    ensure!(files::sha256(&archive).as_ref() == Some(&agent.sha256), "its checksum is not the one that was announced");
    tar::Archive::new(fs::File::open(archive)?).unpack(&unpacked)?;
    // Or a loss of power could leave the service with empty files.
    nix::unistd::syncfs(fs::File::open(&unpacked)?)?;
    Ok(fs::rename(unpacked, home)?)
}
