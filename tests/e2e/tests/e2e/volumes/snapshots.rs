//! Volumes on storage that has CSI snapshots are read from those.

use anyhow::{Result, ensure};
use berth_e2e::{Disks, Lab, Run, Space, Tenant, eventually, step};
use berth_sandbox::Version;
use serde_json::json;

use super::{
    LOOK, back_up, count, count_at_start, furnish, in_app, make_another_volume, names_what_is_left_out, restore,
};

#[test]
fn soak_volumes_are_read_from_csi_snapshots_or_else_copied() -> Result<()> {
    Lab::apart(Version::V1_34, |lab| {
        let disks = Disks::install(lab)?;
        Space::test_in(lab, "snapshots", |space| {
            let volumes = json!({ "size": Disks::SIZE, "storageClassName": Disks::CLASS });
            space.apply("WorkerPool", "demo", &json!({ "cluster": "demo", "virtual": { "volumes": volumes } }))?;
            let tenant = furnish(space.create("demo", &json!({}), 0)?)?;
            let kept = in_app(&tenant, LOOK)?;
            step("one worker", || one_worker(&tenant, &disks, &kept))?;
            step("a fork", || {
                space.berth("fork demo copy").run()?;
                let copy = space.tenant("copy")?;
                count_at_start(&copy)?;
                assert_eq!((in_app(&copy, LOOK)?, disks.taken()?), (kept.clone(), 2));
                space.berth("delete copy").run()?;
                only_claims_are_left(space, &disks, 1)
            })?;
            step("two workers", || two_workers(&tenant, &disks))?;
            step("a driver that refuses", || {
                disks.refuse_snapshots()?;
                let (before, said) = (count(&tenant)?, back_up(space)?);
                assert!(said.contains("with 3 volumes") && !said.contains("from CSI"), "{said}");
                assert!(said.contains("the volumes were copied") && said.contains("no snapshots today"), "{said}");
                restore(space, "")?;
                assert!(count_at_start(&tenant)? >= before);
                only_claims_are_left(space, &disks, 2)
            })
        })
    })
}

fn one_worker(tenant: &Tenant, disks: &Disks, kept: &str) -> Result<()> {
    let (space, before) = (tenant.space, count(tenant)?);
    let said = back_up(space)?;
    assert!(
        said.contains("with 2 volumes") && said.contains("from CSI snapshots") && !said.contains("frozen"),
        "{said}"
    );
    names_what_is_left_out(&said);
    assert_eq!(disks.taken()?, 1);
    only_claims_are_left(space, disks, 1)?;

    let after = count(tenant)?;
    in_app(tenant, "test ! -e /first/prepared; rm -r /first/kept")?;
    restore(space, "")?;
    assert!((before..=after).contains(&count_at_start(tenant)?));
    assert_eq!(in_app(tenant, LOOK)?, kept);
    tenant.wait_until(&["Ready", "UpToDate"]).map(drop)
}

fn two_workers(tenant: &Tenant, disks: &Disks) -> Result<()> {
    let space = tenant.space;
    space.kubectl.run("scale workerpool demo --replicas=2")?;
    space.kubectl.wait_until("workerpool demo", &["Ready"])?;
    tenant.kubectl.run("taint node demo-worker-0 full:NoSchedule")?;
    make_another_volume(tenant)?;
    tenant.kubectl.run("taint node demo-worker-0 full-")?;
    // The test's driver copies each disk, one after the other.
    tenant.edit(&json!({ "backup": { "maxPause": "1m" } }))?;
    let said = back_up(space)?;
    eprintln!("{said}");
    assert!(
        said.contains("with 3 volumes") && said.contains("from CSI snapshots") && said.contains("frozen"),
        "{said}"
    );
    assert_eq!(disks.taken()?, 4);
    only_claims_are_left(space, disks, 2)
}

fn only_claims_are_left(space: &Space, disks: &Disks, workers: usize) -> Result<()> {
    eventually(|| {
        let left =
            space.kubectl.run("get volumesnapshots,volumesnapshotcontents,pods,pvc,networkpolicies --output=name")?;
        ensure!(!left.contains("snapshot"), "{left}");
        ensure!(disks.count()? == workers, "the driver still has a copy");
        Ok(())
    })
}
