//! The built-in tunnel beside Konnectivity: two tenants that differ in nothing else, and take turns.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_e2e::{BUSYBOX, Background, Run, Space, Tenant, eventually};
use berth_plan::objects::{items, text};
use serde_json::{Value, json};

use super::Options;
use super::figure::{Figure, Target};

const MIB: u32 = 1024;
const DIALS: u32 = 200;
/// What the API server itself measures, from its first call to the tunnel until the target has accepted.
const DIAL_TIME: &str = "apiserver_egress_dialer_dial_duration_seconds";
/// `/proc` counts CPU time in hundredths of a second on every Linux.
const TICKS_PER_SECOND: f64 = 100.0;

const FIGURES: [(&str, &str, Target); 6] = [
    ("Tunnel: bytes per CPU second", "MiB", Target::AtLeast(2.0)),
    ("Tunnel: time to open a stream", "ms", Target::AtMost(1.0)),
    ("Tunnel: agent's resident memory", "MiB", Target::AtMost(0.25)),
    ("Tunnel: server's resident memory", "MiB", Target::AtMost(0.25)),
    ("Tunnel: agent's anonymous memory", "MiB", Target::AtMost(0.25)),
    ("Tunnel: server's anonymous memory", "MiB", Target::AtMost(0.25)),
];

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    let mut figures = FIGURES.map(|it| Figure::new("Konnectivity", it));
    Space::test("bench-tunnel", |space| {
        space.lab.push_konnectivity()?;
        let builtin = Tunnel::start(space, "Builtin", "berth-agent", "sidecar")?;
        let upstream = Tunnel::start(space, "Konnectivity", "konnectivity-agent", "konnectivity-server")?;
        // The first round lets both reach their working size, and is not counted.
        for round in 0..=options.samples {
            let samples = builtin.sample()?.into_iter().zip(upstream.sample()?);
            for (figure, (berth, baseline)) in figures.iter_mut().zip(samples).filter(|_| round > 0) {
                figure.add(berth, baseline);
            }
        }
        Ok(())
    })?;
    Ok(figures.into())
}

struct Tunnel<'a> {
    tenant: Tenant<'a>,
    /// The agent's and the server's, on the management machine, which also runs the virtual worker.
    processes: [String; 2],
    /// Leads through the API server and the tunnel to a pod's web server, which closes each connection.
    url: String,
    _proxy: Background,
}

impl<'a> Tunnel<'a> {
    fn start(space: &'a Space, provider: &str, agents: &str, server: &str) -> Result<Self> {
        let tenant = space.create(&provider.to_lowercase(), &json!({ "tunnel": { "provider": provider } }), 1)?;
        let kubectl = &tenant.kubectl;
        let serve = format!("mkdir /www; echo >/www/small; truncate -s {MIB}M /www/large; exec httpd -f -p 80 -h /www");
        kubectl.command(&format!("run web --image={BUSYBOX} -- sh -c")).arg(serve).run()?;
        let path = "/api/v1/namespaces/default/pods/web/proxy";
        eventually(|| kubectl.run(&format!("get --raw {path}/small")))?;
        let proxy = kubectl.command("proxy --address=127.0.0.1 --port=0").start()?;
        let address = eventually(|| Ok(proxy.stdout()?.split(' ').nth(4).context("it does not listen")?.to_owned()))?;

        let process = |status: Option<&Value>| {
            let id =
                text(&status.context("a container is missing")?["containerID"]).trim_start_matches("containerd://");
            let found = space.lab.shell("management", &format!("grep -ls {id} /proc/[0-9]*/cgroup | cut -d/ -f3"))?;
            ensure!(found.lines().count() == 1, "container {id} has the processes {found:?}");
            Ok(found)
        };
        let agent = kubectl.within("kube-system").list(&format!("pods -l k8s-app={agents}"))?.remove(0);
        let pod = tenant.pods("control-plane")?.remove(0);
        let processes = [
            process(agent["status"]["containerStatuses"].get(0))?,
            process(
                ["initContainerStatuses", "containerStatuses"]
                    .into_iter()
                    .flat_map(|list| items(&pod["status"][list]))
                    .find(|it| it["name"] == server),
            )?,
        ];
        Ok(Self { tenant, processes, url: format!("http://{address}{path}"), _proxy: proxy })
    }

    /// In the order of [`FIGURES`].
    fn sample(&self) -> Result<[f64; 6]> {
        let before = self.dials()?;
        self.fetch(&format!("small?[1-{DIALS}]"))?;
        let after = self.dials()?;
        let (seconds, count) = (after[0] - before[0], after[1] - before[1]);
        ensure!(count >= f64::from(DIALS), "{DIALS} requests made only {count} dials");

        let began = self.cpu_seconds()?;
        let bytes = self.fetch("large")?;
        let spent = self.cpu_seconds()? - began;
        ensure!(bytes == u64::from(MIB) << 20, "only {bytes} bytes arrived");
        let ([agent, server], [own_agent, own_server]) = (self.memory("VmRSS")?, self.memory("RssAnon")?);
        Ok([f64::from(MIB) / spent, 1000.0 * seconds / count, agent, server, own_agent, own_server])
    }

    /// Returns how many bytes arrived.
    fn fetch(&self, file: &str) -> Result<u64> {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", "--output", "/dev/null", "--write-out", "%{size_download}\n"]);
        curl.arg(format!("{}/{file}", self.url)).run()?.lines().map(|size| Ok(size.parse::<u64>()?)).sum()
    }

    /// The seconds that all dials so far took, and their number.
    fn dials(&self) -> Result<[f64; 2]> {
        let page = self.tenant.kubectl.run("get --raw /metrics")?;
        let value = |part| {
            let series = format!("{DIAL_TIME}_{part}");
            let line = page.lines().find(|line| line.starts_with(&series));
            line.and_then(|line| line.rsplit(' ').next()?.parse().ok()).with_context(|| format!("{series} is missing"))
        };
        Ok([value("sum")?, value("count")?])
    }

    fn cpu_seconds(&self) -> Result<f64> {
        Ok(self.read("{ print $14 + $15 }", "stat")?.iter().sum::<f64>() / TICKS_PER_SECOND)
    }

    fn memory(&self, field: &str) -> Result<[f64; 2]> {
        self.read(&format!("/^{field}:/ {{ print $2 / 1024 }}"), "status")
    }

    /// A number for each process, which `awk` takes from its `file` under `/proc`.
    fn read(&self, awk: &str, file: &str) -> Result<[f64; 2]> {
        let mut command = self.tenant.space.lab.bare_berth("sandbox exec management -- awk");
        let output = command.arg(awk).args(self.processes.iter().map(|id| format!("/proc/{id}/{file}"))).run()?;
        let (agent, server) = output.split_once('\n').context("a process has ended")?;
        Ok([agent.parse()?, server.parse()?])
    }
}
