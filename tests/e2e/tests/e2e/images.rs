//! `berth image push`, by a user who is not root, to a registry whose login a credential helper has.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use berth_api::version::DEFAULT_VERSION;
use berth_e2e::{Lab, Run, berth_executable, eventually, refusal, tools};
use berth_image::Architecture;
use berth_plan::objects::{items, text};
use serde_json::{Value, json};

use crate::registries::PASSWORDS;

const NOBODY: u32 = 65534;
const HELPER: &str = "#!/bin/sh\ncat >/dev/null\necho '{\"Username\": \"me\", \"Secret\": \"open sesame\"}'\n";

#[test]
fn soak_images_for_two_architectures_are_pushed_without_root() -> Result<()> {
    // It fills the cache, which has the registry's program.
    Lab::get()?;
    let work = tempfile::tempdir()?;
    let place = |name: &str| work.path().join(name);
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let settings = json!({
        "version": "0.1",
        "storage": { "filesystem": { "rootdirectory": place("data") } },
        "auth": { "htpasswd": { "realm": "private", "path": place("passwords") } },
        "http": { "addr": address },
    });
    let config = json!({ "credHelpers": { &address: "own" } });
    for (name, content) in
        [("registry", settings.to_string()), ("passwords", PASSWORDS.into()), ("config.json", config.to_string())]
    {
        fs::write(place(name), content)?;
    }
    let _registry =
        berth_sandbox::cached_program("/usr/bin/docker-registry").arg("serve").arg(place("registry")).start()?;
    let fetch = |path: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-fsSL", "--noproxy", "*", "--max-time", "60", "--user", "me:open sesame", "--header"]);
        curl.arg("Accept: application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json");
        anyhow::Ok(serde_json::from_str::<Value>(&curl.arg(format!("http://{address}/v2/{path}")).run()?)?)
    };
    eventually(|| fetch(""))?;

    // Nothing here runs arm64, so any program of that architecture stands for each that is needed.
    berth_sandbox::extract_debian("trixie", Architecture::Arm64, "busybox", &place("debian"))?;
    let kubelet = tools::kubernetes_from_source(DEFAULT_VERSION.minor)?.join("kubelet");
    let containerd = fs::read_dir(berth_sandbox::cached_containerd().join("usr/bin"))?.flatten().map(|it| it.path());
    fs::copy(berth_executable()?, place("berth"))?;
    for program in containerd.chain([kubelet]) {
        for (folder, source) in [("amd64", &program), ("arm64", &place("debian/usr/bin/busybox"))] {
            fs::create_dir_all(place(folder))?;
            fs::copy(source, place(folder).join(program.file_name().unwrap_or_default()))?;
        }
    }
    fs::set_permissions(&work, fs::Permissions::from_mode(0o755))?;
    let push = || {
        let mut berth = Command::new(place("berth"));
        berth.uid(NOBODY).gid(NOBODY).current_dir(&work).env("DOCKER_CONFIG", work.path()).env("HOME", "/nonexistent");
        berth.env("PATH", std::env::join_paths([work.path(), Path::new("/usr/bin")])?);
        berth.args(["image", "push", &format!("{address}/team"), "--kubernetes", &DEFAULT_VERSION.to_string()]);
        berth
            .args(["--from=amd64", "--from=arm64", "--executable=arm64/kubelet"])
            .start()?
            .finish_within(berth_e2e::PATIENCE * 4)
    };
    refusal(push(), "its credential helper cannot be run");
    fs::write(place("docker-credential-own"), HELPER)?;
    fs::set_permissions(place("docker-credential-own"), fs::Permissions::from_mode(0o755))?;
    let pushed = push()?;
    assert_eq!(pushed.lines().count(), 2, "{pushed}");
    for (repository, tag) in pushed.lines().filter_map(|line| line.split_once('/')?.1.split_once(':')) {
        let (index, mut architectures) = (fetch(&format!("{repository}/manifests/{tag}"))?, Vec::new());
        for entry in items(&index["manifests"]) {
            let manifest = fetch(&format!("{repository}/manifests/{}", text(&entry["digest"])))?;
            let config = fetch(&format!("{repository}/blobs/{}", text(&manifest["config"]["digest"])))?;
            assert_eq!(config["architecture"], entry["platform"]["architecture"]);
            architectures.push(config["architecture"].clone());
        }
        assert_eq!(architectures, ["amd64", "arm64"], "{repository}");
    }
    Ok(())
}
