//! The files that a control plane's containers start with. An init container writes them, so that the sidecar, which
//! talks to tenants' nodes, cannot change what runs beside the keys.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;
use berth_api::roles::LAUNCHER;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/launcher"));

pub fn install_launcher(hosts_file: &Path) -> anyhow::Result<()> {
    // In the place of a missing file, the kubelet would mount a directory. The sidecar fills it.
    let made = File::options().create(true).append(true).open(hosts_file);
    made.with_context(|| format!("cannot make {}", hosts_file.display()))?;
    write_program(LAUNCHER.as_ref()).with_context(|| format!("cannot write {LAUNCHER}"))
}

/// The kubelet may run an init container again while an earlier copy runs.
fn write_program(path: &Path) -> io::Result<()> {
    let unfinished = path.with_extension("new");
    fs::write(&unfinished, PROGRAM)?;
    fs::set_permissions(&unfinished, Permissions::from_mode(0o755))?;
    fs::rename(unfinished, path)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::process::{Command, Stdio};

    use nix::sys::signal::{Signal, kill};
    use nix::unistd::Pid;

    use super::*;

    #[test]
    fn the_launcher_becomes_its_program_once_the_page_passes_and_ends_when_it_is_told_to() {
        let (directory, server) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (path, port) = (directory.path().join("launcher"), server.local_addr().unwrap().port().to_string());
        write_program(&path).unwrap();
        let launch = |words: &[&str]| {
            let mut command = Command::new(&path);
            command.args([&port, "/page"]).args(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        };
        let answer = |status: &str| {
            let (mut client, mut request) = (server.accept().unwrap().0, [0; 100]);
            let length = client.read(&mut request).unwrap();
            assert!(request[..length].starts_with(b"GET /page "));
            client.write_all(status.as_bytes()).unwrap();
        };

        let launcher = launch(&["sh", "-c", r#"echo "$$ $0""#, "two words"]);
        let id = launcher.id();
        ["HTTP/1.1 503", "", "HTTP/1.1 200"].into_iter().for_each(answer);
        assert_eq!(launcher.wait_with_output().unwrap().stdout, format!("{id} two words\n").as_bytes());

        let launcher = launch(&["no-such-program"]);
        answer("HTTP/1.1 200");
        let output = launcher.wait_with_output().unwrap();
        assert!(!output.status.success() && output.stderr.starts_with(b"Error: cannot run no-such-program: No such"));

        let mut launcher = launch(&["false"]);
        answer("HTTP/1.1 503");
        write_program(&path).unwrap();
        kill(Pid::from_raw(launcher.id().cast_signed()), Signal::SIGTERM).unwrap();
        assert!(launcher.wait().unwrap().success());
    }
}
