//! A team's work with its tenants.

use anyhow::{Context, Result, ensure};
use berth_plan::objects::{name, text};
use berth_testkit::{Browser, Namespace, eventually, step};
use serde_json::{Value, json};

use super::{tenant_with_status, visit};
use crate::access::{identity, with_role};
use crate::policies::bind;
use crate::test;

const NAMES: &str = "tbody .name";
const ACTIONS: &str = ".heading .actions :is(a, button)";
const TAB: char = '\u{e004}';
const ENTER: char = '\u{e007}';

fn wait_for_field(space: &Namespace, what: &str, pointer: &str, wanted: &Value) -> Result<()> {
    eventually(|| {
        let object = space.kubectl.get(what)?;
        ensure!(object.pointer(pointer) == Some(wanted), "{pointer} of {what} is {:?}", object.pointer(pointer));
        Ok(())
    })
}

fn only(space: &Namespace, kind: &str) -> Result<Value> {
    eventually(|| space.kubectl.list(kind)?.pop().with_context(|| format!("there are no {kind}")))
}

#[test]
fn a_team_creates_runs_and_deletes_tenants_within_its_policy() -> Result<()> {
    test("console-team", |space| {
        let allowed = json!({ "versions": ["1.33", "1.34"], "exposures": ["NodePort", "ClusterIP"], "storage": ["Etcd"], "workers": ["Shared"] });
        bind(space, json!({ "allowed": allowed, "limits": { "workers": 3 } }))?;
        // Until the API enforces it.
        eventually(|| {
            let refused = space.apply("WorkerPool", "probe", &json!({ "cluster": "none" })).is_err();
            space.kubectl.run("delete workerpool probe --ignore-not-found")?;
            refused.then_some(()).context("the policy is not in force")
        })?;
        visit(&with_role(space, "ada", "berth-edit")?, |browser, url| {
            step("create", || create(space, browser))?;
            step("list", || list(space, browser, url))?;
            let page = format!("{url}/tenants/{}/shop", space.name());
            step("diagnose, connect and scale", || run(space, browser, &page))?;
            step("delete", || delete(space, browser, &page))
        })
    })
}

fn create(space: &Namespace, browser: &Browser) -> Result<()> {
    browser.wait_for(".empty", "No tenants in namespace console-team")?;
    browser.press("Create tenant")?;
    browser.wait_for_all("#version option", &["Default", "v1.34.3", "v1.33.4"])?;
    browser.wait_for_all("#kind option", &["None", "Shared"])?;
    browser.wait_for_all("#endpoint option", &["NodePort", "ClusterIP"])?;
    browser.wait_for_all("#datastore option", &["An etcd of its own"])?;
    browser.fill("name", "Shop!")?;
    browser.wait_for("[role=alert]", "is not a valid name")?;
    browser.fill("name", "shop")?;
    browser.click("#version [value='v1.34.3']")?;
    browser.click("#endpoint [value=ClusterIP]")?;
    browser.click("#kind [value=Shared]")?;
    browser.fill("workers", "4")?;
    browser.press("Create tenant")?;
    browser.wait_for("[role=alert]", "at most 3 workers")?;
    assert_eq!(space.kubectl.list("tc")?.len(), 0);
    browser.fill("workers", "2")?;
    browser.wait_for("#yaml", "replicas: 2")?;
    let shown: Vec<Value> = serde_saphyr::from_multiple(&browser.texts("#yaml")?[0])?;
    assert_eq!(shown[0]["spec"], json!({ "version": "v1.34.3", "endpoint": { "type": "ClusterIP" } }));
    browser.press("Create tenant")?;

    browser.wait_for(".steps .working", "Wait for TenantCluster shop")?;
    browser.reload()?;
    browser.wait_for(".steps .working", "Wait for TenantCluster shop")?;
    wait_for_field(space, "tc shop", "/spec/version", &shown[0]["spec"]["version"])?;
    wait_for_field(space, "workerpool shop", "/spec/replicas", &shown[1]["spec"]["replicas"])
}

fn list(space: &Namespace, browser: &Browser, url: &str) -> Result<()> {
    browser.open(url)?;
    browser.wait_for("td[data-label=Workers]", "0 / 2")?;
    browser.wait_for("td[data-label=Requests]", "CPU")?;
    // A tick stays with its tenant when a row comes in above it.
    browser.click("[value='console-team/shop']")?;
    for name in ["blog", "wiki"] {
        space.apply("TenantCluster", name, &json!({ "version": "v1.34.3", "endpoint": { "type": "ClusterIP" } }))?;
    }
    space.kubectl.run("label tc blog team=web")?;
    space.kubectl.run("annotate tc blog berth.dev/expires-at=2999-01-01T00:00:00Z")?;
    browser.wait_for_all(NAMES, &["blog", "shop", "wiki"])?;
    browser.wait_for_all("tr:has(:checked) .name", &["shop"])?;
    browser.wait_for("td[data-label=Expires]", "in ")?;
    browser.press("Clear")?;

    browser.type_keys("/team=web")?;
    browser.wait_for_all(NAMES, &["blog"])?;
    browser.fill("search", "")?;
    browser.wait_for_all(NAMES, &["blog", "shop", "wiki"])?;
    // By keyboard: past the namespace and the states to the first tick, then to the third, and on to Sleep.
    browser.type_keys(&format!("{TAB}{TAB}{TAB} {TAB}{TAB}{TAB}{TAB} {TAB}{TAB}{TAB}{ENTER}"))?;
    browser.wait_for("h1", "Put 2 tenants to sleep")?;
    browser.wait_for("[role=status]", "Done")?;
    browser.press("Go to the tenants")?;
    browser.click("[name=state][value=idle]")?;
    browser.wait_for_all(NAMES, &["blog", "wiki"])?;

    for tab in ["/events", "/backups", "/yaml", ""] {
        browser.open(&format!("{url}/tenants/console-team/blog{tab}"))?;
        browser.wait_for(".title", "Asleep")?;
    }
    assert_eq!(space.kubectl.get("tc blog")?["status"]["sleep"]["state"], "Asleep");
    browser.open(&format!("{url}/?state=idle"))?;
    browser.click("[value='console-team/blog']")?;
    browser.press("Select all")?;
    browser.press("Wake")?;
    browser.wait_for("h1", "Wake 2 tenants")?;
    browser.open(&format!("{url}/?state=idle"))?;
    browser.wait_for(".empty", "Nothing matches")
}

fn run(space: &Namespace, browser: &Browser, page: &str) -> Result<()> {
    browser.open(page)?;
    browser.wait_for("#findings", "Next step: name a storage class")?;
    browser.wait_for(".part.storage", "shop-etcd-0")?;
    browser.wait_for(".part.pool", "Shared, 0 of 2 workers ready")?;
    browser.press("Conditions and Events")?;
    browser.wait_for("[id='condition:StorageReady']", "ClaimPending")?;
    browser.wait_for("[id^='event:']", "ClaimPending")?;
    browser.press("YAML")?;
    browser.wait_for("pre", "kind: TenantCluster")?;

    browser.press("Get kubeconfig")?;
    browser.click("#role [value=editor]")?;
    browser.press("Download")?;
    assert_eq!(identity(&browser.downloaded("shop.kubeconfig")?)?, "management:ada berth:editors 1h");

    browser.press("Cancel")?;
    browser.press("Scale")?;
    browser.fill("workers:shop", "3")?;
    browser.fill("replicas", "2")?;
    browser.press("Scale")?;
    wait_for_field(space, "workerpool shop", "/spec/replicas", &json!(3))?;
    wait_for_field(space, "tc shop", "/spec/replicas", &json!(2))
}

fn delete(space: &Namespace, browser: &Browser, page: &str) -> Result<()> {
    let page = page.replace("/shop", "/wiki");
    browser.open(&page)?;
    browser.wait_for("#Sleep", "Sleep")?;
    browser.press("Delete")?;
    browser.wait_for(".heading", "All its data is lost.")?;
    browser.fill("confirmation", "blog")?;
    browser.press("Delete tenant")?;
    browser.wait_for("[role=alert]", "type the tenant's name, wiki")?;
    assert!(space.kubectl.get("tc wiki")?["metadata"]["deletionTimestamp"].is_null());
    browser.fill("confirmation", "wiki")?;
    browser.press("Delete tenant")?;
    browser.wait_for(".steps", "Tenant wiki is deleted.")?;
    assert_eq!(space.kubectl.run("get tc wiki --ignore-not-found")?, "");
    browser.open(&page)?;
    browser.wait_for(".empty", "No such tenant")?;

    // Sleep would lose this one's data.
    let storage = json!({ "etcd": { "volume": { "emptyDir": {} } } });
    let spec = json!({ "version": "v1.34.3", "endpoint": { "type": "ClusterIP" }, "storage": storage });
    space.apply("TenantCluster", "wiki", &spec)?;
    browser.open(&page)?;
    browser.wait_for(".actions", "Delete")?;
    assert_eq!(browser.texts("#Sleep")?.len(), 0);
    Ok(())
}

#[test]
fn an_editor_upgrades_backs_up_restores_and_forks_and_a_viewer_is_offered_none_of_it() -> Result<()> {
    test("console-data", |space| {
        let (kubectl, path) = (&space.kubectl, "/tenants/console-data/demo");
        kubectl.run(
            "create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=a --from-literal=AWS_SECRET_ACCESS_KEY=b",
        )?;
        tenant_with_status(space, "demo", json!({ "version": "v1.33.4" }), &json!({ "version": "v1.33.4" }))?;
        let editor = with_role(space, "ada", "berth-edit")?;
        kubectl.run("create role s3 --verb=get --resource=secrets --resource-name=s3")?;
        kubectl.run("create rolebinding s3 --role=s3 --user=ada")?;
        visit(&editor, |browser, url| {
            let open = |action: &str| browser.open(&format!("{url}{path}")).and_then(|()| browser.press(action));
            open("Upgrade")?;
            browser.click("#version [value='v1.35.4']")?;
            browser.press("Upgrade")?;
            browser.wait_for(".steps", "Wait for v1.34.3 in the control plane")?;
            assert_eq!(kubectl.get("tc demo")?["spec"]["version"], "v1.34.3");
            browser.open(&format!("{url}{path}"))?;
            browser.wait_for("#tasks", "Running now: Upgrade demo")?;

            open("Back up")?;
            browser.click("#place [value='']")?;
            browser.press("Back up")?;
            browser.wait_for("[role=alert]", "a bucket and its Secret")?;
            for (field, value) in [("url", "s3://backups/all"), ("secret", "s3"), ("recipient", "none")] {
                browser.fill(field, value)?;
            }
            browser.press("Back up")?;
            browser.wait_for("[role=alert]", "must be a public key of age")?;
            browser.fill("recipient", &format!("age1{}", "q".repeat(58)))?;
            browser.press("Back up")?;
            browser.wait_for(".steps", "Wait for the backup")?;
            let backup = only(space, "backups")?;
            assert_eq!(backup["spec"]["target"], json!({ "url": "s3://backups/all", "secret": "s3" }));
            say_it_succeeded(space, name(&backup))?;
            browser.wait_for(".steps", "The backup is in s3://backups/all/file.")?;
            browser.press("Go to the tenant")?;
            browser.wait_for_all(".timeline circle.ready, tbody .badge", &["", "Succeeded"])?;

            browser.click("tbody .button")?;
            browser.fill("confirmation", "dem")?;
            browser.press("Replace its data")?;
            browser.wait_for("[role=alert]", "type the tenant's name")?;
            assert_eq!(kubectl.list("restores")?.len(), 0);
            browser.fill("confirmation", "demo")?;
            browser.press("Replace its data")?;
            browser.wait_for(".steps .working", "Wait for the restore")?;
            assert_eq!(only(space, "restores")?["spec"]["from"], json!({ "backup": name(&backup) }));
            kubectl.run("delete restores --all --timeout=4m")?;
            browser.wait_for("[role=alert]", "was deleted")?;

            open("Fork")?;
            browser.fill("name", "copy")?;
            browser.press("Fork")?;
            browser.wait_for(".steps .working", "Wait for the fork")?;
            let fork = only(space, "restores")?["spec"].take();
            assert_eq!((text(&fork["cluster"]), text(&fork["from"]["cluster"])), ("copy", "demo"));

            browser.open(&format!("{url}/tenants/console-data/gone"))?;
            browser.press("Restore it from a backup")?;
            browser.wait_for("main", "The tenant does not exist, so it is created")?;

            browser.open(&format!("{url}/tenants/new"))?;
            browser.press("Restore a deleted tenant")?;
            browser.fill("name", "../lost")?;
            browser.press("Choose the backup")?;
            browser.wait_for("[role=alert]", "is not a valid name")?;
            browser.fill("name", "lost")?;
            browser.press("Choose the backup")?;
            browser.wait_for("h1", "Restore lost")
        })?;
        visit(&with_role(space, "bo", "berth-view")?, |browser, url| {
            browser.wait_for("td[data-label='Last backup'] time", "")?;
            browser.wait_for("td[data-label=Version]", "v1.33.4")?;
            assert_eq!(browser.texts("main :is(input[type=checkbox], .primary)")?.len(), 0);
            browser.wait_for_all(".side nav a", &["Tenants", "Pools", "Operations", "Activity"])?;
            browser.press("demo")?;
            browser.wait_for_all(ACTIONS, &["Get kubeconfig"])?;
            browser.press("Get kubeconfig")?;
            browser.wait_for_all("#role option", &["viewer (view)"])?;
            for page in [&format!("{path}/delete"), "/hosts", "/?namespace=default"] {
                browser.open(&format!("{url}{page}"))?;
                browser.wait_for(".empty", "You do not have access")?;
            }
            browser.open(url)?;
            kubectl.run("delete rolebinding bo")?;
            browser.wait_for(".empty", "may not list tenantclusters")
        })
    })
}

/// As the operator would once the Backup's pod has ended.
fn say_it_succeeded(space: &Namespace, backup: &str) -> Result<()> {
    let (what, now) = (format!("backup {backup}"), format!("{:.0}", jiff::Timestamp::now()));
    space.kubectl.wait_for_fault(&what, "Ready", "Waiting")?;
    let ready = json!({ "type": "Ready", "status": "True", "reason": "Ready", "message": "", "observedGeneration": 1, "lastTransitionTime": now });
    space
        .kubectl
        .patch_status(&what, &json!({ "conditions": [ready], "finishedAt": now, "url": "s3://backups/all/file" }))
}
