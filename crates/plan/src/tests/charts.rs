//! What Helm is told, and what counts as installed.

use std::collections::BTreeMap;

use berth_api::tenant::Chart;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::api::typed;
use super::fixture::Fixture;
use crate::charts::{Release, Run};
use crate::objects::{items, kind, text};
use crate::render::secret;

#[test]
fn no_secret_is_in_the_pod_and_only_what_is_installed_changes_the_release() {
    let mut fixture = Fixture::new(&json!({}));
    fixture.plan().unwrap();
    let tenant = fixture.tenant();
    let chart: Chart = typed(
        &json!({ "name": "shop", "repository": "https://charts.test", "version": "1.0.0", "valuesSecret": "s", "repositorySecret": "s" }),
    );
    let run = |values: &str, password: &str| {
        let data = secret::data([("values.yaml", values), ("username", "user"), ("password", password)]);
        let found = typed(&json!({ "metadata": { "resourceVersion": password }, "data": data }));
        Run::new(&tenant.home, &chart, &BTreeMap::from([(tenant.home.key(kind::SECRET, "s"), found)])).unwrap()
    };
    let first = run("key: sesame", "sesame");
    let pod = first.pod(&tenant, 10).body;
    assert!(!pod.to_string().contains("sesame"));
    let digest = items(&pod["spec"]["containers"][0]["args"])
        .iter()
        .find_map(|it| text(it).strip_prefix("--labels=berth.dev/revision=10,berth.dev/chart="));
    let revision = |version: &str, status: &str| -> Value {
        json!({ "metadata": { "labels": { "version": version, "status": status, "berth.dev/chart": digest, "berth.dev/revision": "10" } } })
    };
    let release = Release(vec![revision("10", "deployed"), revision("9", "failed")]);
    let (new_login, new_values) = (run("key: sesame", "other"), run("key: other", "sesame"));
    assert_eq!([&first, &new_login, &new_values].map(|run| release.is_at(run)), [true, true, false]);
    assert!(first.name != new_login.name && !release.is_foreign());
    let killed = Release(vec![revision("10", "deployed"), revision("11", "pending-upgrade")]);
    assert_eq!((killed.is_at(&first), killed.next_revision()), (false, 11));
    assert!(!Release(vec![revision("11", "deployed")]).is_at(&first), "it was upgraded by hand");
    assert!(Release(vec![json!({})]).is_foreign());

    // As PowerShell saves files.
    let wide = |text: &str| ByteString(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect());
    let data =
        json!({ "values.yaml": wide("key: sesame"), "username": wide("user\r\n"), "password": wide("sesame\r\n") });
    let found = typed(&json!({ "metadata": { "resourceVersion": "sesame" }, "data": data }));
    let same = Run::new(&tenant.home, &chart, &BTreeMap::from([(tenant.home.key(kind::SECRET, "s"), found)])).unwrap();
    assert_eq!(same.secret(&tenant.home).body, first.secret(&tenant.home).body);
}
