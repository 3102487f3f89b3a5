//! Stand-ins for the images of upstream's suite: one Debian root, and for each image what sets it apart.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use berth_image::{Architecture, Files, Image, Layer};
use berth_pki::{Authority, KeyPair};

use crate::{Lab, Run, tools};

/// Where they are in the sandbox's registry.
pub const PATH: &str = "e2e";
const PACKAGES: &str = "bash,bind9-dnsutils,busybox,curl,iproute2,libc-bin,netbase,netcat-openbsd,nginx,socat";
const LEFT_OUT: [&str; 4] = ["dev", "usr/share/doc", "usr/share/locale", "usr/share/man"];
const NGINX: &str = "user root; daemon off; pid /tmp/pid; error_log stderr; events {}
http { access_log off; server { listen 80; root /usr/share/nginx/html; } }";
/// Tests expect ash's messages, but Debian's ash drops variables with names like `data-1`, which others print.
const BUSYBOX_SHELL: &str = r#"#!/usr/bin/bash
shell=busybox
grep -qz '^[^=]*[-.][^=]*=' /proc/$$/environ && shell=bash
exec -a "$0" $shell "$@"
"#;

/// `list` is what the suite prints for `--list-images`.
pub fn push(lab: &Lab, list: &str) -> Result<()> {
    let (root, agnhost) = (root()?, agnhost()?);
    for image in list.lines().filter_map(|line| line.strip_prefix("registry.k8s.io/e2e-test-images/")) {
        let (name, mut own) = (image.split(':').next().unwrap_or_default(), Files::new());
        // Tests change a pod's image to another tag, and expect another digest.
        own.text("/etc/image", image);
        let (entrypoint, command): (&[&str], &[&str]) = match name {
            "agnhost" | "glibc-dns-testing" => {
                own.symlink("/agnhost-2", "agnhost").symlink("/usr/bin/nc", "nc.openbsd");
                (if name == "agnhost" { &["/agnhost"] } else { &[] }, &["pause"])
            }
            "busybox" => {
                own.script("/usr/bin/sh", BUSYBOX_SHELL);
                (&[], &["sh"])
            }
            "kitten" | "nautilus" => {
                own.text("/data.json", format!(r#"{{"image": "{name}.jpg"}}"#));
                // The test of image volumes knows the image by these two files.
                own.text("/etc/os-release", "NAME=\"A stand-in for Alpine Linux\"");
                (&["/agnhost", "test-webserver"], &[])
            }
            "nginx" => {
                own.text("/etc/nginx/nginx.conf", NGINX).directory("/var/lib/nginx", 0o777);
                (&[], &["nginx"])
            }
            "nonewprivs" => {
                own.copy_with_mode("/usr/local/bin/nnp", tools::NO_NEW_PRIVILEGES.path()?, 0o4755);
                (&[], &["/usr/local/bin/nnp"])
            }
            "sample-apiserver" => {
                own.program("/sample-apiserver", tools::SAMPLE_API_SERVER.path()?);
                (&["/sample-apiserver"], &[])
            }
            _ => continue,
        };
        let whole = Image::new(Architecture::Amd64, [root.clone(), agnhost.clone(), own.seal()?]);
        let command = command.iter().map(|word| (*word).to_owned()).collect();
        lab.push_image(
            &format!("{PATH}/{image}"),
            &Image { command, ..whole.with_entrypoint(entrypoint.iter().copied()) },
        )?;
    }
    Ok(())
}

fn agnhost() -> Result<Layer> {
    let (mut files, authority) = (Files::new(), Authority::generate("localhost", jiff::Timestamp::now())?);
    let KeyPair { public: certificate, private: key } = authority.pair();
    files.text("/localhost.crt", certificate).text("/localhost.key", key).directory("/uploads", 0o755);
    Ok(files.program("/agnhost", tools::AGNHOST.path()?).seal()?)
}

fn root() -> Result<Layer> {
    let (debian, mut files) = (tools::debian(PACKAGES)?, Files::new());
    let (libraries, busybox) = (debian.join("usr/lib/x86_64-linux-gnu"), debian.join("usr/bin/busybox"));
    let mut list = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    for program in list.arg("--library-path").arg(&libraries).arg(busybox).arg("--list").run()?.lines() {
        files.symlink(format!("/usr/bin/{program}"), "busybox");
    }
    add_tree(&mut files, &debian, &debian)?;
    for name in ["bin", "lib", "lib64", "sbin"] {
        files.symlink(format!("/{name}"), format!("usr/{name}"));
    }
    files
        .symlink("/usr/bin/sh", "bash")
        .directory("/tmp", 0o1777)
        .directory("/root", 0o700)
        .symlink("/var/run", "../run");
    files.text("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n");
    files.text("/etc/group", "root:x:0:\nnogroup:x:65534:\n").text("/etc/nsswitch.conf", "hosts: files dns\n");
    Ok(files.seal()?)
}

fn add_tree(files: &mut Files, root: &Path, directory: &Path) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let source = entry?.path();
        let (relative, metadata) = (source.strip_prefix(root)?, source.symlink_metadata()?);
        let path = Path::new("/").join(relative);
        if metadata.is_symlink() {
            files.symlink(path, fs::read_link(&source)?);
        } else if metadata.is_file() {
            files.copy_with_mode(path, &source, metadata.permissions().mode() & 0o777);
        } else if metadata.is_dir() && !LEFT_OUT.iter().any(|it| relative == Path::new(it)) {
            add_tree(files, root, &source)?;
        }
    }
    Ok(())
}
