//! The images in the sandbox's registry: stand-ins for upstream's, with upstream's names and paths, and Berth's own.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use berth_api::minors::MINORS;
use berth_image::{Architecture, Executable, Files, Image, Layer, PushOptions, Registry};

use crate::addresses::DOMAIN;
use crate::system::{self, System};
use crate::{Version, files, paths};

pub const ETCD_TAG: &str = "3.5.16-0";
pub const COREDNS_TAG: &str = "v1.8.4";
pub const HELM_TAG: &str = "4.2.0";
pub const PAUSE: &str = "pause:3.10";
pub const BUSYBOX: &str = "busybox:latest";
pub const CNI_DIRECTORY: &str = "/opt/cni/bin";

pub const CONTAINERD_PROGRAMS: [&str; 3] = ["containerd", "containerd-shim-runc-v2", "ctr"];

const ARCHITECTURE: Architecture = Architecture::Amd64;
const CA_SOURCES: &str = "/usr/share/ca-certificates/mozilla";
/// `kubeadm upgrade` runs it with `-v`, to see that a pod can succeed.
const PAUSE_SCRIPT: &str = "#!/usr/bin/busybox sh\n[ \"$1\" = -v ] || exec /usr/bin/catatonit -P\n";

/// Debian's packages with all that [`node_base`] takes.
pub const NODE_PACKAGES: &str = "base-files,ca-certificates,conntrack,containernetworking-plugins,coreutils,findutils,\
    iproute2,iptables,libc-bin,libgcc-s1,mount,netbase,nftables,runc,util-linux";
/// What containerd and the kubelet run.
const NODE_PROGRAMS: [&str; 14] = [
    "/usr/sbin/runc",
    "/usr/bin/du",
    "/usr/bin/env",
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
    let others = [paths::system(), paths::coredns(), paths::helm(), paths::containerd()];
    Version::PACKAGED.map(paths::kubernetes).iter().chain(&others).all(|part| part.exists())
}

pub fn sandbox_registry(port: u16) -> Result<Registry> {
    let options = PushOptions { uncompressed: true, ..PushOptions::default() };
    Ok(Registry::new(&format!("{}:{port}", Ipv4Addr::LOCALHOST), options)?)
}

/// The images that depend neither on Berth's executable nor on a version of Kubernetes, by name.
pub fn stock() -> Result<Vec<(String, Image)>> {
    let system = System::cached();
    let base = base(&system)?;
    let on_base = |files: &Files| anyhow::Ok(Image::new(ARCHITECTURE, [base.clone(), files.seal()?]));
    let mut etcd = Files::new();
    for name in ["etcd", "etcdctl", "etcdutl"] {
        etcd.program(format!("/usr/local/bin/{name}"), system.path("/usr/bin").join(name));
    }
    let mut images = vec![
        (BUSYBOX.to_owned(), Image { command: vec!["sh".into()], ..on_base(&busybox()?)? }),
        (format!("etcd:{ETCD_TAG}"), on_base(&etcd)?),
        (
            format!("alpine/helm:{HELM_TAG}"),
            on_base(Files::new().program("/usr/bin/helm", paths::helm().join("usr/bin/helm")))?,
        ),
        (format!("coredns/coredns:{COREDNS_TAG}"), core_dns(&paths::coredns().join("usr/bin/coredns"))?),
    ];
    let mut pause = Files::new();
    for program in ["/usr/bin/busybox", "/usr/bin/catatonit"] {
        system.copy_program(&mut pause, program)?;
    }
    let pause = on_base(pause.script("/pause", PAUSE_SCRIPT))?.with_entrypoint(["/pause"]);
    let pause = Image { user: Some("65535:65535".into()), ..pause };
    let mut tags = Vec::from(MINORS.map(|minor| minor.pause));
    tags.dedup();
    images.extend(tags.into_iter().map(|tag| (format!("pause:{tag}"), pause.clone())));
    Ok(images)
}

pub fn core_dns(program: &Path) -> Result<Image> {
    let own = Files::new().capable_program("/coredns", program, Files::NET_BIND_SERVICE).seal()?;
    Ok(Image::new(ARCHITECTURE, [base(&System::cached())?, own]).with_entrypoint(["/coredns"]))
}

/// The images of a release that is in the cache, by name.
pub fn kubernetes(version: Version) -> Result<Vec<(String, Image)>> {
    let (system, programs) = (System::cached(), paths::kubernetes(version).join("usr/bin"));
    let (base, mut images) = (base(&system)?, Vec::new());
    for (name, capabilities, below) in [
        ("kube-apiserver", Files::NET_BIND_SERVICE, None),
        ("kube-controller-manager", 0, None),
        ("kube-scheduler", 0, None),
        ("kube-proxy", 0, Some(firewall(&system)?)),
    ] {
        let layers = [Some(base.clone()), below, Some(kubernetes_program(&programs, name, capabilities)?)];
        images.push((
            format!("{name}:{version}"),
            Image::new(ARCHITECTURE, layers.into_iter().flatten().collect::<Vec<_>>()),
        ));
    }
    Ok(images)
}

/// The layers of the node image that are the same for every version of Kubernetes and of Berth. `containerd` is the
/// directory of [`CONTAINERD_PROGRAMS`], and `files` has whatever else the image is to hold.
pub fn node_base(system: &System, containerd: &Path, mut files: Files) -> Result<Vec<Layer>> {
    for program in NODE_PROGRAMS {
        system.copy_program(&mut files, program)?;
    }
    for program in CONTAINERD_PROGRAMS {
        system.add_program(&mut files, format!("/usr/bin/{program}"), &containerd.join(program))?;
    }
    for plugin in ["bridge", "host-local", "loopback", "portmap", "ptp"] {
        system.add_program(
            &mut files,
            format!("{CNI_DIRECTORY}/{plugin}"),
            &system.path("/usr/lib/cni").join(plugin),
        )?;
    }
    files.data("/etc/os-release", system.path("/usr/lib/os-release"));
    files.directory("/etc/cni/net.d", 0o755).directory("/var/lib", 0o755).directory("/var/log", 0o755);
    Ok(vec![base(system)?, firewall(system)?, files.seal()?])
}

/// `programs` is the directory of the kubelet.
pub fn node(base: &[Layer], berth: &Executable, programs: &Path) -> Result<Image> {
    Ok(berth.on_top_of([base, &[kubernetes_program(programs, "kubelet", 0)?]].concat()))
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
    Ok(Image::new(ARCHITECTURE, [base(&System::cached())?, busybox()?.seal()?, files.seal()?])
        .with_entrypoint(entrypoint))
}

/// What any Go or Rust program expects to find.
fn base(system: &System) -> Result<Layer> {
    let mut files = Files::new();
    for name in ["bin", "sbin", "lib", "lib64"] {
        files.directory(format!("/usr/{name}"), 0o755).symlink(format!("/{name}"), format!("usr/{name}"));
    }
    for name in ["c.so.6", "dl.so.2", "gcc_s.so.1", "m.so.6", "pthread.so.0", "resolv.so.2", "rt.so.1"] {
        let library = system.libraries().join(format!("lib{name}"));
        files.program(&library, system.path(&library));
    }
    // Debian joins them only as it installs them.
    let sources = system.path(CA_SOURCES);
    let roots = files::list(&sources)?.into_iter().map(|name| Ok(files::read(sources.join(name))? + "\n"));
    let (link, loader) = system.loader();
    files
        .program(&loader, system.path(&loader))
        .symlink(link, loader)
        .text("/etc/ssl/certs/ca-certificates.crt", roots.collect::<Result<String>>()?)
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
fn firewall(system: &System) -> Result<Layer> {
    let mut files = Files::new();
    for program in ["/usr/sbin/xtables-nft-multi", "/usr/sbin/conntrack", "/usr/sbin/nft"] {
        system.copy_program(&mut files, program)?;
    }
    for family in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            files.symlink(format!("/usr/sbin/{family}{suffix}"), "xtables-nft-multi");
        }
    }
    let extensions = system.libraries().join("xtables");
    for name in files::list(&system.path(&extensions))? {
        files.data(extensions.join(&name), system.path(&extensions).join(name));
    }
    files.data("/etc/protocols", system.path("/etc/protocols"));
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
    System::cached().copy_program(&mut files, PROGRAM)?;
    Ok(files)
}

fn kubernetes_program(directory: &Path, name: &str, capabilities: u32) -> Result<Layer> {
    let source = directory.join(name);
    Ok(Files::new().capable_program(format!("/usr/local/bin/{name}"), source, capabilities).seal()?)
}
