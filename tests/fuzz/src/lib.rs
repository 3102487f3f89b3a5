//! The parsers that Berth wrote for what strangers, tenants and machines send. No input may make one panic or hang.

use std::sync::LazyLock;

use anyhow::Result;
use berth_api::backup_job::Manifest;
use berth_api::host::protocol::{Enrolment, Orders, Report, Task};
use berth_api::host::{Inventory, Phase};
use berth_backup::archive::VolumeWriter;
use berth_backup::summary;
use berth_pki::{BootstrapToken, Request};
use berth_plan::host::health;
use berth_store::data::Entry;
use berth_syncer::translate::fuzzing as translation;
use berth_volume::record;
use serde_json::json;

pub const TARGET_VARIABLE: &str = "BERTH_FUZZ_TARGET";
/// The magic line and the format's version, which are not compressed.
const BACKUP_HEAD: usize = 17;

pub struct Target {
    pub name: &'static str,
    /// Returns whether the input was accepted.
    feed: fn(&[u8]) -> bool,
    /// Sound inputs to start from.
    pub seeds: fn() -> Result<Vec<Vec<u8>>>,
}

pub static TARGETS: [Target; 5] = [
    Target { name: "hello", feed: berth_net::fuzzing::hello, seeds: || Ok(berth_net::fuzzing::hellos()) },
    Target { name: "tunnel", feed: berth_net::fuzzing::tunnel, seeds: || Ok(berth_net::fuzzing::tunnel_messages()) },
    Target { name: "backup", feed: backup, seeds: backups },
    Target { name: "host", feed: host, seeds: host_messages },
    Target {
        name: "shared",
        feed: translation::feed,
        seeds: || Ok(translation::samples().map(|it| it.to_string().into_bytes()).into()),
    },
];

pub fn feed_chosen(bytes: &[u8]) {
    static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
        let name = std::env::var(TARGET_VARIABLE).unwrap_or_default();
        TARGETS.iter().find(|target| target.name == name).expect("run this through `cargo xtask fuzz`")
    });
    (CHOSEN.feed)(bytes);
}

/// As it is, and compressed behind its head, since few changes to compressed bytes would get past zstd.
fn backup(bytes: &[u8]) -> bool {
    let (head, body) = bytes.split_at(BACKUP_HEAD.min(bytes.len()));
    let packed = [head, &zstd::bulk::compress(body, 1).expect("it compresses in memory")].concat();
    summary::read(bytes).is_ok() | summary::read(&packed[..]).is_ok()
}

fn backups() -> Result<Vec<Vec<u8>>> {
    let mut writer = VolumeWriter::start(Vec::new())?;
    record::sample().iter().try_for_each(|record| writer.add(record))?;
    let mut writer = writer.finish(&Manifest::default())?;
    writer.add(&Entry { key: b"secrets/default/a".into(), value: b"k8s\0value".into(), ttl: 60 })?;
    let file = writer.finish()?;
    let plain = [&file[..BACKUP_HEAD], &zstd::decode_all(&file[BACKUP_HEAD..])?].concat();
    Ok(vec![file, plain])
}

fn host(bytes: &[u8]) -> bool {
    let report = serde_json::from_slice(bytes).is_ok_and(|Report { inventory, clock, host_state, .. }| {
        let checks = health::checks("metal", &inventory, clock.duration_since(jiff::Timestamp::UNIX_EPOCH));
        drop((health::healthy(&checks), health::settled(Phase::Joining, &host_state)));
        let labels = health::labels("metal", &inventory);
        assert!(labels.values().filter_map(|value| value.as_str()).all(|value| value.is_ascii() && value.len() < 64));
        true
    });
    let enrolment = serde_json::from_slice(bytes).is_ok_and(|Enrolment { token, request }| {
        BootstrapToken::parse(&token).is_some() & Request::parse(request.as_bytes()).is_ok()
    });
    report | enrolment | Orders::read(&String::from_utf8_lossy(bytes)).task.is_some()
}

fn host_messages() -> Result<Vec<Vec<u8>>> {
    let inventory = Inventory { os: "debian".into(), memory: 4096, ..Inventory::default() };
    let enrolment =
        Enrolment { token: BootstrapToken::generate()?.reveal(), request: Request::create("metal", "hosts")?.0 };
    let orders = Orders { agent: None, task: Some(Task::Clean("binding".into())) };
    let messages = [json!(Report { inventory, ..Report::default() }), json!(enrolment), json!(orders)];
    Ok(messages.map(|message| message.to_string().into_bytes()).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Or the fuzzer would only ever see the first check of each parser.
    #[test]
    fn every_seed_is_accepted_and_its_first_half_is_not() {
        for Target { name, feed, seeds } in &TARGETS {
            for seed in seeds().unwrap() {
                assert!(feed(&seed) && !feed(&seed[..seed.len() / 2]), "{name}: {}", seed.escape_ascii());
            }
        }
    }
}
