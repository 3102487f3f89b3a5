//! Storage that is refused at apply, and the database that Berth writes for a new etcd.

use std::process::Command;

use anyhow::Result;
use berth_store::data::{Data, Entry};
use berth_store::seed::Seed;
use berth_testkit::{Run, eventually, refusal, tools};
use serde_json::{Value, json};

use crate::test;

fn etcd(settings: &Value) -> Value {
    json!({ "storage": { "etcd": settings } })
}

#[test]
fn unsafe_storage_is_refused() -> Result<()> {
    test("unsafe-storage", |space| {
        let host_path = json!({ "hostPath": { "node": "n", "path": "/data" } });
        let claim_spec = |spec: Value| json!({ "claim": { "spec": spec } });
        for (mut spec, cause) in [
            (etcd(&json!({ "members": 2 })), "must be 1, 3 or 5"),
            (etcd(&json!({ "members": 3, "volume": host_path })), "must be 1 on a hostPath"),
            (
                etcd(&json!({ "members": 3, "volume": claim_spec(json!({ "volumeName": "v" })) })),
                "each member needs its own",
            ),
            (etcd(&json!({ "volume": claim_spec(json!({ "volumeMode": "Block" })) })), "needs a file system"),
            (etcd(&json!({ "volume": { "claim": {}, "emptyDir": {} } })), "only one of claim"),
            (etcd(&json!({ "version": "3.4.1-0" })), "from 3.5.11 on"),
            (etcd(&json!({ "version": "3.5.10-0" })), "from 3.5.11 on"),
            (json!({ "storage": { "etcd": {}, "dataStore": "d" } }), "only one of etcd"),
            (
                json!({ "storage": { "etcd": { "volume": { "emptyDir": {} } } }, "deletion": { "data": "Retain" } }),
                "cannot be Retain",
            ),
        ] {
            spec["paused"] = true.into();
            refusal(space.apply("TenantCluster", "bad", &spec), cause);
        }
        space.apply("TenantCluster", "fixed", &json!({ "paused": true }))?;
        let change = json!({ "spec": etcd(&json!({ "volume": host_path })) });
        refusal(space.kubectl.patch("tc fixed", &change), "the kind of volume");
        Ok(())
    })
}

#[test]
fn etcd_reads_a_large_database_that_berth_has_written_and_writes_on() -> Result<()> {
    const REVISION: i64 = 1 << 40;
    // Enough for two levels of branches, with values of many pages among them.
    let entry = |number: u32| Entry {
        key: format!("things/{number:05}").into(),
        value: number.to_be_bytes().repeat(if number % 5000 == 1 { 200_000 } else { 50 }),
        ttl: if number == 7 { 600 } else { 0 },
    };
    test("seeded-etcd", |space| {
        let mut seed = Seed::begin(&space.path("etcd"), REVISION)?;
        (0..20_000).try_for_each(|number| seed.add("/registry", entry(number)))?;
        seed.finish()?;
        let urls = "--listen-client-urls=http://127.0.0.1:12379 --advertise-client-urls=http://127.0.0.1:12379 \
                    --listen-peer-urls=http://127.0.0.1:12380 --data-dir";
        let _etcd = Command::new(tools::ETCD.path()?).args(urls.split_whitespace()).arg(space.path("etcd")).start()?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let open = async || {
            let stream = tokio::net::TcpStream::connect("127.0.0.1:12379").await?;
            anyhow::Ok(Data::over(stream, "/registry".into(), false).await?)
        };
        let store = eventually(|| runtime.block_on(open()))?;
        runtime.block_on(async {
            store.put(entry(20_000)).await?;
            let (mut scan, mut found) = (store.scan().await?, Vec::new());
            while let Some(page) = scan.next().await? {
                found.extend(page.into_iter().map(|it| Entry { ttl: it.ttl.min(1) * 600, ..it }));
            }
            assert_eq!(scan.revision, REVISION + 20_001);
            assert!(found == (0..=20_000).map(entry).collect::<Vec<_>>());
            // A client that resumes from before is told to list again.
            assert!(store.scan_at(REVISION).next().await.is_err_and(|it| it.to_string().contains("compacted")));
            Ok(())
        })
    })
}
