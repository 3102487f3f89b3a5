//! `launcher PORT PATH PROGRAM [ARGUMENT...]` waits until that page on loopback answers 200, and then becomes the program.
//!
//! So the kubelet starts a control plane's containers in one step, and none crashes while it waits for another. It uses
//! only the standard library, since `build.rs` builds it without Cargo.

use std::ffi::{OsString, c_int};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(20);
/// The sidecar holds a request for less than this.
const LONGEST_ANSWER: Duration = Duration::from_secs(10);
const SIGTERM: c_int = 15;

#[allow(unsafe_code, reason = "the standard library cannot handle a signal")]
unsafe extern "C" {
    safe fn _exit(status: c_int) -> !;
    safe fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
}

extern "C" fn end(_signal: c_int) {
    _exit(0)
}

fn main() -> ExitCode {
    // The first process of a container gets only the signals that it handles.
    signal(SIGTERM, end);
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let page = |port: &OsString, path: &OsString| Some((port.to_str()?.parse().ok()?, path.to_str()?.to_owned()));
    if let [port, path, program, arguments @ ..] = &arguments[..]
        && let Some((port, path)) = page(port, path)
    {
        if !passes(port, &path).unwrap_or(false) {
            eprintln!("{} has not started yet: the sidecar's log says what it waits for", program.display());
            while !passes(port, &path).unwrap_or(false) {
                sleep(PAUSE);
            }
        }
        let error = Command::new(program).args(arguments).exec();
        eprintln!("Error: cannot run {}: {error}", program.display());
    } else {
        eprintln!("Usage: launcher PORT PATH PROGRAM [ARGUMENT...]");
    }
    ExitCode::FAILURE
}

fn passes(port: u16, path: &str) -> io::Result<bool> {
    let (mut server, mut status) = (TcpStream::connect((Ipv4Addr::LOCALHOST, port))?, [0; "HTTP/1.1 200".len()]);
    server.set_read_timeout(Some(LONGEST_ANSWER))?;
    server.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n").as_bytes())?;
    server.read_exact(&mut status)?;
    Ok(status.ends_with(b"200"))
}
