//! For tests: a node or a pod, as a thread in a network namespace of its own. Needs root and `ip`.

use std::net::{IpAddr, UdpSocket};
use std::process::Command;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;
use tokio::runtime::Runtime;

type Job = Box<dyn FnOnce(&Runtime) + Send>;

pub struct Machine {
    pub name: &'static str,
    jobs: mpsc::Sender<Job>,
    pub cni: TempDir,
}

impl Machine {
    pub fn new(name: &'static str) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test makes network namespaces, so it must run as root");
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            for job in queue {
                job(&runtime);
            }
        });
        let machine = Self { name, jobs, cni: TempDir::new().unwrap() };
        machine.ip("link set lo up");
        machine
    }

    pub fn run<T: Send + 'static>(&self, job: impl FnOnce(&Runtime) -> T + Send + 'static) -> T {
        let (done, result) = mpsc::channel();
        self.jobs.send(Box::new(move |runtime| done.send(job(runtime)).unwrap())).unwrap();
        result.recv_timeout(Duration::from_mins(1)).unwrap()
    }

    pub fn ip(&self, arguments: &str) -> String {
        self.program("ip", arguments)
    }

    pub fn program(&self, name: &str, arguments: &str) -> String {
        let mut command = Command::new(name);
        command.args(arguments.split(' '));
        let output = self.run(move |_| command.output()).unwrap_or_else(|_| panic!("this test needs `{name}`"));
        assert!(output.status.success(), "{name} {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The kernel takes packets for a new IPv6 address only a moment after it lets a socket bind to it.
    pub fn wait_until_local(&self, address: IpAddr) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !self.ip("route show table all").contains(&format!("local {address} ")) {
            assert!(Instant::now() < deadline, "{address} never became local");
        }
    }

    pub fn bind(&self, address: IpAddr) -> UdpSocket {
        self.wait_until_local(address);
        let socket = self.run(move |_| UdpSocket::bind((address, 0))).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        socket
    }
}
