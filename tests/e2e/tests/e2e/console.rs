//! The console's long tasks, to their ends. `tests/controllers/console` has all that needs no running pod.

use anyhow::{Context, Result};
use berth_api::roles::port;
use berth_api::settings::{CONSOLE, DEFAULT_NAMESPACE};
use berth_e2e::{Browser, Bucket, Console, Http, Run, Space, eventually, step};

/// Sends a form, and waits for the end of its task.
fn submit(browser: &Browser, button: &str) -> Result<()> {
    browser.press(button)?;
    let end = eventually(|| {
        let states = browser.texts(".title [role=status]")?;
        states.into_iter().find(|it| it.contains("Done") || it.contains("Failed")).context("it is at work")
    })?;
    anyhow::ensure!(end.contains("Done"), "{button} has failed: {:?}", browser.texts("[role=alert]")?);
    Ok(())
}

#[test]
fn soak_a_tenant_lives_its_whole_life_in_the_console() -> Result<()> {
    Space::test("console", |space| {
        let (console, browser) = (Console::run_by(space.berth(""))?, &Browser::start()?);
        let open = |tenant: &str, action: &str| {
            browser.open(&format!("{}/tenants/console/{tenant}", console.url)).and_then(|()| browser.press(action))
        };
        browser.open(&console.link)?;
        step("create", || {
            browser.press("Create tenant")?;
            browser.fill("name", "demo")?;
            browser.click("#version [value='v1.33.4']")?;
            browser.click("#kind [value=Shared]")?;
            browser.wait_for("#yaml", "shared")?;
            submit(browser, "Create tenant")
        })?;
        let tenant = space.tenant("demo")?.kubectl;
        step("scale and upgrade", || {
            open("demo", "Scale")?;
            browser.fill("workers:demo", "2")?;
            submit(browser, "Scale")?;
            assert_eq!(tenant.list("nodes")?.len(), 2);
            open("demo", "Upgrade")?;
            browser.click("#version [value='v1.34.3']")?;
            submit(browser, "Upgrade")?;
            assert!(tenant.run("get --raw /version")?.contains("v1.34.3"));
            Ok(())
        })?;
        step("back up and restore", || back_up_and_restore(space, browser, &open))?;
        step("fork, sleep, wake and delete", || {
            open("demo", "Fork")?;
            browser.fill("name", "copy")?;
            submit(browser, "Fork")?;
            space.tenant("copy")?.kubectl.get("configmap kept")?;
            for (button, reason) in [("Sleep", "Asleep"), ("Wake", "Ready")] {
                browser.open(&format!("{}/?namespace=console", console.url))?;
                browser.click("[value='console/copy']")?;
                submit(browser, button)?;
                browser.open(&format!("{}/tenants/console/copy", console.url))?;
                browser.wait_for(".title", reason)?;
            }
            open("copy", "Delete")?;
            browser.fill("confirmation", "copy")?;
            submit(browser, "Delete tenant")?;
            assert_eq!(space.kubectl.run("get tc --output=name")?, "tenantcluster.berth.dev/demo");
            Ok(())
        })?;
        assert_eq!(browser.errors()?, [""; 0]);
        Ok(())
    })
}

fn back_up_and_restore(space: &Space, browser: &Browser, open: &dyn Fn(&str, &str) -> Result<()>) -> Result<()> {
    let (bucket, tenant) = (Bucket::start(space)?, space.tenant("demo")?.kubectl);
    tenant.run("create configmap kept")?;
    let with_files = |action: &str, button: &str| {
        open("demo", action)?;
        for (field, file) in [("file", "file"), ("key-file", "key")] {
            browser.fill(field, &space.path(file).display().to_string())?;
        }
        if action == "Restore" {
            browser.fill("confirmation", "demo")?;
        }
        submit(browser, button)
    };
    with_files("Back up", "Back up")?;
    tenant.run("delete configmap kept")?;
    with_files("Restore", "Replace its data")?;
    eventually(|| tenant.get("configmap kept"))?;

    let key = std::fs::read_to_string(space.path("key"))?;
    let public = key.split_whitespace().find(|word| word.starts_with("age1")).context("it has no public key")?;
    space.kubectl.put_secret("key", &[("key".into(), key.clone())].into())?;
    open("demo", "Back up")?;
    browser.click("#place [value='']")?;
    for (field, value) in [("url", "s3://backups"), ("secret", "s3"), ("recipient", public)] {
        browser.fill(field, value)?;
    }
    submit(browser, "Back up")?;
    assert_eq!(bucket.files()?.len(), 1);

    tenant.run("delete configmap kept")?;
    open("demo", "Restore")?;
    browser.fill("key-secret", "key")?;
    browser.fill("confirmation", "demo")?;
    submit(browser, "Replace its data")?;
    eventually(|| tenant.get("configmap kept")).map(drop)
}

#[test]
fn soak_the_console_runs_as_a_pod_with_only_its_users_rights() -> Result<()> {
    Space::test_alone("console-pod", |space| {
        let system = space.kubectl.within(DEFAULT_NAMESPACE);
        space.lab.berth("install --console-url=https://console.test").run()?;
        let ask = || {
            system.run(&format!("rollout status deployment/{CONSOLE} --timeout=2m"))?;
            let (_forward, address) = system.forward(&format!("deployment/{CONSOLE}"), port::CONSOLE)?;
            space.apply("TenantCluster", "hidden", &serde_json::json!({ "paused": true }))?;
            let (http, list) = (Http::new()?, format!("http://{address}/?namespace={}", space.name()));
            assert_eq!(http.get(&list, &[("host", "console.test")])?.status, 401);
            for (account, may_see) in [("viewer", true), ("stranger", false)] {
                space.kubectl.run(&format!("create serviceaccount {account}"))?;
                if may_see {
                    space
                        .kubectl
                        .run("create rolebinding v --clusterrole=berth-view --serviceaccount=console-pod:viewer")?;
                }
                let token = format!("Bearer {}", space.kubectl.run(&format!("create token {account}"))?);
                let page = http.get(&list, &[("host", "console.test"), ("authorization", &token)])?.body;
                assert_eq!(page.contains("/tenants/console-pod/hidden"), may_see, "{page}");
            }
            anyhow::Ok(())
        };
        let outcome = ask();
        space.lab.berth("install --console-url=").run()?;
        outcome.and_then(|()| system.wait_until_gone(&format!("deployment {CONSOLE}")))
    })
}
