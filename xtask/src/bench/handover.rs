//! How long a cluster has no API while it is imported, and while it is moved to another management cluster.

use anyhow::Result;
use berth_e2e::{Kubeadm, Run, Space, Writer};
use serde_json::json;

use super::Options;
use super::figure::Figure;
use super::wait::time_wake;

const SIZES: [u32; 2] = [3000, 30_000];
const FILL: &str = r#"cd /etc/kubernetes/pki; curl --silent --show-error --fail --parallel --parallel-max 32 --cacert ca.crt \
    --cert apiserver-kubelet-client.crt --key apiserver-kubelet-client.key --header 'Content-Type: application/json' \
    --data "{\"metadata\": {\"generateName\": \"filler-\"}, \"data\": {\"text\": \"$(head -c 384 /dev/urandom | base64 -w 0)\"}}" \
    "https://127.0.0.1:6443/api/v1/namespaces/kube-public/configmaps?number=[1-$count]" >/dev/null"#;

pub fn run(options: &Options) -> Result<Vec<Figure>> {
    Space::measure("bench-handover", |space| {
        let second = Kubeadm::init(space, "bench-second", "10.245", json!({}), "")?;
        second.install_berth("")?;
        second.kubectl.run(&format!("create namespace {}", space.name()))?;
        let sleeper = space.create("sleeper", &json!({}), 0)?;
        space.berth("sleep sleeper").run()?;
        let (mut wakes, mut imports, mut moves) = (Vec::new(), [Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for _ in 0..options.samples {
            for (index, size) in SIZES.into_iter().enumerate() {
                wakes.push(time_wake(&sleeper)?);
                let [of_import, of_move] = pauses(space, &second, size)?;
                imports[index].push(of_import);
                moves[index].push(of_move);
            }
        }
        let figures = |(small, large), [few, many]: [Vec<f64>; 2]| {
            [
                Figure::at_most((small, "s", 1.5), few.clone(), "a deep wake", wakes.clone()),
                Figure::at_most((large, "s", 1.5), many, "3,000 objects", few),
            ]
        };
        let first = figures(("An import's pause", "The same with 30,000 objects"), imports);
        Ok([first, figures(("Pause in a move to another cluster", "The same move with 30,000 objects"), moves)]
            .concat())
    })
}

fn pauses(space: &Space, second: &Kubeadm, size: u32) -> Result<[f64; 2]> {
    let old = Kubeadm::init(space, "bench-old", "10.246", json!({}), "")?;
    old.give_command(second, space.name())?;
    old.control_plane.shell(&format!("count={size}; {FILL}"))?;
    let pause = |words: &str| {
        let writer = Writer::start(&old.kubectl)?;
        old.berth(words).run()?;
        anyhow::Ok(writer.finish(words)?.longest_gap.as_secs_f64())
    };
    let pauses = [pause("import demo --from-kubeadm")?, pause("move demo --to-context second")?];
    for kubectl in [&space.kubectl, &second.kubectl.within(space.name())] {
        kubectl.run("delete tc demo --timeout=2m")?;
    }
    Ok(pauses)
}
