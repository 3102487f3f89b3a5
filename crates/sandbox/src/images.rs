//! The images in the sandbox's registry: stand-ins for upstream's, with upstream's names and paths, and Berth's own.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use berth_image::{Executable, Files, Image, Layer, PushOptions, Registry};

use crate::addresses::DOMAIN;
use crate::system::{self, LIBRARIES, LOADER};
use crate::{Version, files, paths};

pub const ETCD_TAG: &str = "3.5.16-0";
pub const COREDNS_TAG: &str = "v1.8.4";
pub const HELM_TAG: &str = "4.2.0";
pub const PAUSE: &str = "pause:3.10";
/// kubeadm 1.34 asks for this one.
const NEWER_PAUSE: &str = "pause:3.10.1";
pub const BUSYBOX: &str = "busybox:latest";
pub const CNI_DIRECTORY: &str = "/opt/cni/bin";

const ARCHITECTURE: &str = "amd64";
const CA_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

/// The container runtime, and what it and the kubelet run.
const NODE_PROGRAMS: [&str; 16] = [
    "/usr/bin/containerd",
    "/usr/bin/containerd-shim-runc-v2",
    "/usr/bin/ctr",
    "/usr/sbin/runc",
    "/usr/bin/du",
    "/usr/bin/find",
    "/usr/bin/findmnt",
    "/usr/bin/getent",
    "/usr/bin/ip",
    "/usr/bin/mount",
    "/usr/bin/nice",
    "/usr/bin/nsenter",
    "/usr/bin/umount",
    "/usr/bin/unshare",
    "/usr/sbin/blkid",
    "/usr/sbin/losetup",
];

pub fn berth_name(tag: &str) -> String {
    format!("berth:{tag}")
}

pub fn node_name(version: Version, tag: &str) -> String {
    format!("berth-node:{version}-{tag}")
}

/// The path and content of the file that tells containerd how to reach the sandbox's registry.
pub fn registry_settings() -> (String, String) {
    let url = format!("http://{DOMAIN}");
    let content = format!("server = \"{url}\"\n\n[host.\"{url}\"]\ncapabilities = [\"pull\", \"resolve\"]\n");
    (format!("/etc/containerd/certs.d/{DOMAIN}/hosts.toml"), content)
}

pub fn parts_are_cached() -> bool {
    let others = [paths::system(), paths::coredns(), paths::helm()];
    Version::ALL.map(paths::kubernetes).iter().chain(&others).all(|part| part.exists())
}

pub fn sandbox_registry(port: u16) -> Result<Registry> {
    let options = PushOptions { uncompressed: true, ..PushOptions::default() };
    Ok(Registry::new(&format!("{}:{port}", Ipv4Addr::LOCALHOST), options)?)
}

/// Every image that does not depend on Berth's executable, by name.
pub fn stock() -> Result<Vec<(String, Image)>> {
    let (base, firewall) = (base()?, firewall()?);
    let on_base = |files: &Files| anyhow::Ok(Image::new(ARCHITECTURE, [base.clone(), files.seal()?]));

    let pause = |program: &str, entrypoint: &[&str]| {
        let image = on_base(Files::new().program("/pause", system::path(program)))?;
        anyhow::Ok(Image { user: Some("65535:65535".into()), ..image.with_entrypoint(entrypoint.iter().copied()) })
    };
    let coredns = paths::coredns().join("usr/bin/coredns");
    let coredns = on_base(Files::new().capable_program("/coredns", coredns, Files::NET_BIND_SERVICE))?;
    let mut etcd = Files::new();
    for name in ["etcd", "etcdctl", "etcdutl"] {
        etcd.program(format!("/usr/local/bin/{name}"), system::path("/usr/bin").join(name));
    }
    let mut images = vec![
        (PAUSE.to_owned(), pause("/usr/bin/catatonit", &["/pause", "-P"])?),
        // Only `kubeadm upgrade` runs it, with `-v`, to see that a pod can succeed. catatonit lacks that flag.
        (NEWER_PAUSE.to_owned(), pause("/usr/bin/true", &["/pause"])?),
        (BUSYBOX.to_owned(), Image { command: vec!["sh".into()], ..on_base(&busybox()?)? }),
        (format!("etcd:{ETCD_TAG}"), on_base(&etcd)?),
        (
            format!("alpine/helm:{HELM_TAG}"),
            on_base(Files::new().program("/usr/bin/helm", paths::helm().join("usr/bin/helm")))?,
        ),
        (format!("coredns/coredns:{COREDNS_TAG}"), coredns.with_entrypoint(["/coredns"])),
    ];
    for version in Version::ALL {
        for (name, capabilities, below) in [
            ("kube-apiserver", Files::NET_BIND_SERVICE, None),
            ("kube-controller-manager", 0, None),
            ("kube-scheduler", 0, None),
            ("kube-proxy", 0, Some(firewall.clone())),
        ] {
            let layers = [Some(base.clone()), below, Some(kubernetes_program(version, name, capabilities)?)];
            images.push((
                format!("{name}:{version}"),
                Image::new(ARCHITECTURE, layers.into_iter().flatten().collect::<Vec<_>>()),
            ));
        }
    }
    Ok(images)
}

/// The layers of the node image that are the same for every version of Kubernetes and of Berth.
pub fn node_base(for_sandbox: bool) -> Result<Vec<Layer>> {
    let mut files = Files::new();
    for program in NODE_PROGRAMS {
        system::copy_program(&mut files, program)?;
    }
    for plugin in ["bridge", "host-local", "loopback", "portmap", "ptp"] {
        system::copy_program(&mut files, &format!("{CNI_DIRECTORY}/{plugin}"))?;
    }
    files.data("/etc/os-release", system::path("/usr/lib/os-release"));
    files.directory("/etc/cni/net.d", 0o755).directory("/var/lib", 0o755).directory("/var/log", 0o755);
    if for_sandbox {
        let (path, content) = registry_settings();
        files.text(path, content);
    }
    Ok(vec![base()?, firewall()?, files.seal()?])
}

pub fn node(base: &[Layer], berth: &Executable, version: Version) -> Result<Image> {
    Ok(berth.on_top_of([base, &[kubernetes_program(version, "kubelet", 0)?]].concat()))
}

/// busybox and `extra`, each a source and its path in the image.
pub fn of_files(extra: &[(PathBuf, PathBuf)], entrypoint: &[String]) -> Result<Image> {
    let mut files = Files::new();
    for (source, destination) in extra {
        // These are links in the lowest layer, which a directory of the same name would hide.
        let linked = ["/bin", "/sbin", "/lib", "/lib64"].iter().any(|link| destination.starts_with(link));
        match destination.strip_prefix("/") {
            Ok(relative) if linked => files.program(PathBuf::from("/usr").join(relative), source),
            _ => files.program(destination, source),
        };
    }
    Ok(Image::new(ARCHITECTURE, [base()?, busybox()?.seal()?, files.seal()?]).with_entrypoint(entrypoint))
}

/// What any Go or Rust program expects to find.
fn base() -> Result<Layer> {
    let mut files = Files::new();
    for name in ["bin", "sbin", "lib", "lib64"] {
        files.directory(format!("/usr/{name}"), 0o755).symlink(format!("/{name}"), format!("usr/{name}"));
    }
    for name in ["c.so.6", "dl.so.2", "gcc_s.so.1", "m.so.6", "pthread.so.0", "resolv.so.2", "rt.so.1"] {
        let library = format!("{LIBRARIES}/lib{name}");
        files.program(&library, system::path(&library));
    }
    files
        .program(LOADER, system::path(LOADER))
        .symlink("/usr/lib64/ld-linux-x86-64.so.2", LOADER)
        .data(CA_ROOTS, system::path(CA_ROOTS))
        .text("/etc/passwd", "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
        .text("/etc/group", "root:x:0:\nnogroup:x:65534:\n")
        .text("/etc/nsswitch.conf", "hosts: files dns\n")
        .directory("/root", 0o700)
        .directory("/run", 0o755)
        .symlink("/var/run", "../run")
        .directory("/tmp", 0o1777);
    Ok(files.seal()?)
}

/// iptables over nftables, and its kin.
fn firewall() -> Result<Layer> {
    let mut files = Files::new();
    for program in ["/usr/sbin/xtables-nft-multi", "/usr/sbin/conntrack", "/usr/sbin/nft"] {
        system::copy_program(&mut files, program)?;
    }
    for family in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            files.symlink(format!("/usr/sbin/{family}{suffix}"), "xtables-nft-multi");
        }
    }
    let extensions = format!("{LIBRARIES}/xtables");
    for name in files::list(&system::path(&extensions))? {
        let extension = format!("{extensions}/{name}");
        files.data(&extension, system::path(&extension));
    }
    files.data("/etc/protocols", system::path("/etc/protocols"));
    Ok(files.seal()?)
}

fn busybox() -> Result<Files> {
    const PROGRAM: &str = "/usr/bin/busybox";
    let listing = system::command(PROGRAM).arg("--list").output()?;
    ensure!(listing.status.success(), "busybox cannot list its programs: {}", String::from_utf8_lossy(&listing.stderr));
    let mut files = Files::new();
    for name in String::from_utf8_lossy(&listing.stdout).lines() {
        files.symlink(format!("/usr/bin/{name}"), "busybox");
    }
    system::copy_program(&mut files, PROGRAM)?;
    Ok(files)
}

fn kubernetes_program(version: Version, name: &str, capabilities: u32) -> Result<Layer> {
    let source = paths::kubernetes(version).join("usr/bin").join(name);
    Ok(Files::new().capable_program(format!("/usr/local/bin/{name}"), source, capabilities).seal()?)
}
