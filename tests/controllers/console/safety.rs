//! Who gets in, and what tenants can put on a page.

use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use berth_testkit::{Browser, Console, Http, Run, eventually, refusal};
use serde_json::json;

use super::{tenant_with_status, visit};
use crate::{MANAGEMENT, berth, test};

#[test]
fn only_the_first_user_of_the_link_gets_in_and_only_from_the_consoles_own_pages() -> Result<()> {
    test("console-door", |space| {
        let (console, http) = (Console::start(&MANAGEMENT, &space.kubectl)?, Http::new()?);
        let (url, port) = (&*console.url, console.url.rsplit(':').next().unwrap_or_default());
        refusal(berth(&space.kubectl, "console --no-open --port").arg(port).run(), "choose another with --port");
        let host = url.strip_prefix("http://").and_then(|it| it.split_once(".localhost:")).context("another host")?.0;
        let by_address = http.get(&format!("http://127.0.0.1:{port}"), &[])?;
        assert!(by_address.status == 403 && !by_address.body.contains(host), "another user must not learn the host");
        for path in ["/", "/activity", "/nowhere", "/login", "/login?token=", "/login?token=0"] {
            assert_eq!(http.get(&format!("{url}{path}"), &[])?.status, 401, "{path}");
        }
        let rebound = format!("rebound.test:{port}");
        assert_eq!(http.get(&console.link, &[("host", &rebound)])?.status, 403);
        let first = http.get(&console.link, &[])?;
        let cookie = first.headers["set-cookie"].to_str()?;
        assert!(first.status == 303 && cookie.contains("HttpOnly"));
        assert_eq!(http.get(&console.link, &[])?.status, 401);

        let cookie = ("cookie", cookie.split(';').next().unwrap_or_default());
        let page = http.get(url, &[cookie])?;
        assert!(
            page.status == 200 && page.headers["content-security-policy"].to_str()?.starts_with("default-src 'none'")
        );
        assert_eq!(http.get(url, &[("cookie", &cookie.1[..cookie.1.len() - 1])])?.status, 401);
        for foreign in [("host", &*rebound), ("origin", "http://127.0.0.1:1")] {
            assert_eq!(http.get(url, &[cookie, foreign])?.status, 403, "{foreign:?}");
        }
        let (create, form) = (format!("{url}/tenants/new"), "name=demo&namespace=console-door");
        for origin in [None, Some("null"), Some("http://127.0.0.1:1"), Some("https://other.test")] {
            let headers: Vec<_> = [cookie].into_iter().chain(origin.map(|it| ("origin", it))).collect();
            assert_eq!(http.post_form(&create, &headers, form)?.status, 403, "{origin:?}");
        }
        let own = [cookie, ("origin", url)];
        assert_eq!(http.post_form(&create, &own, &format!("{form}&more={}", "a".repeat(70_000)))?.status, 413);
        for path in ["/?namespace=a/..", "/tenants/a%2Fb/c", "/tenants/a/b,c=d/delete"] {
            assert!(http.get(&format!("{url}{path}"), &own)?.body.contains("is not a valid"), "{path}");
        }
        assert!(http.post_form(&create, &own, &format!("{form}&kind=Hosts"))?.body.contains("Hosts is not offered"));
        assert_eq!(space.kubectl.list("tc")?.len(), 0);
        assert_eq!(http.post_form(&create, &own, form)?.status, 303);
        eventually(|| space.kubectl.get("tc demo"))?;
        for path in ["delete?confirmation=planted", "back-up?recipient=planted"] {
            let form = http.get(&format!("{url}/tenants/console-door/demo/{path}"), &own)?;
            assert!(form.status == 200 && !form.body.contains("value=\"planted\""), "{path}");
        }
        let same = space.path("same");
        let backup = berth(&space.kubectl, "backup demo --to").arg(&same).arg("--key").arg(&same).run();
        refusal(backup, "is the key's file");
        let kept = space.file("kept", "precious")?;
        let file = kept.display().to_string();
        for (key, why) in [(&*format!("{file}.key"), "choose a new name"), (&file, "same path"), ("", "give the path")]
        {
            let form = format!("place=A+file+on+this+computer&file={file}&key-file={key}");
            let refused = http.post_form(&format!("{url}/tenants/console-door/demo/back-up"), &own, &form)?;
            assert!(refused.body.contains(why) && std::fs::read_to_string(&kept)? == "precious", "{why}");
        }
        assert_eq!(http.get(&format!("{url}/tenants/console-door/demo/restore?backup=pruned"), &own)?.status, 404);
        Ok(())
    })
}

#[test]
fn the_browser_is_opened_with_no_token_in_its_arguments() -> Result<()> {
    test("console-open", |space| {
        let opener =
            space.file("xdg-open", "#!/bin/sh\necho \"$*\" > \"$0.tmp\" && /bin/mv \"$0.tmp\" \"$0.arguments\"\n")?;
        std::fs::set_permissions(&opener, PermissionsExt::from_mode(0o700))?;
        let mut console = berth(&space.kubectl, "console").env("PATH", space.path("")).start()?;
        let page = eventually(|| Ok(std::fs::read_to_string(space.path("xdg-open.arguments"))?))?;
        let (page, link) = (page.trim(), console.stdout()?);
        let token = link.split_once("token=").context("it has no token")?.1;
        assert!(!page.contains(&token[..16]) && std::fs::metadata(page)?.permissions().mode() & 0o777 == 0o600);

        let browser = Browser::start()?;
        browser.open(&format!("file://{page}"))?;
        browser.wait_for(".empty", "No tenants in namespace console-open")?;
        console.kill();
        browser.wait_for("#offline:not([hidden])", "does not answer")
    })
}

#[test]
fn what_a_tenant_writes_stays_text_and_fits_a_narrow_screen() -> Result<()> {
    const HOSTILE: &str =
        r#""><img id=injected src=x onerror="document.title='run'"></pre><script>document.title='run'</script>"#;
    test("console-text", |space| {
        let (message, now) = (format!("{HOSTILE} `{HOSTILE}` {}", "w".repeat(200)), "2020-01-01T00:00:00Z");
        let fault = json!({ "type": "ManifestsApplied", "status": "False", "reason": "BadDocument", "message": message, "lastTransitionTime": now });
        tenant_with_status(space, "demo", json!({}), &json!({ "conditions": [fault], "endpoint": HOSTILE }))?;
        visit(&space.kubectl, |browser, url| {
            let screen = json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false });
            browser.devtools("Emulation.setDeviceMetricsOverride", &screen)?;
            for (scheme, ground) in [("light", "rgb(245, 247, 249)"), ("dark", "rgb(14, 19, 25)")] {
                let wish = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
                browser.devtools("Emulation.setEmulatedMedia", &wish)?;
                assert_eq!(browser.evaluate("return getComputedStyle(document.body).backgroundColor", &[])?, ground);
            }
            let is_sound = || {
                let script = "return [document.querySelectorAll('#injected, body script').length, document.title === 'run', \
                    document.documentElement.scrollWidth > innerWidth]";
                assert_eq!(browser.evaluate(script, &[])?, json!([0, false, false]), "{:?}", browser.texts("h1")?);
                anyhow::Ok(())
            };
            browser.fill("search", HOSTILE)?;
            browser.wait_for(".empty", "Nothing matches")?;
            browser.reload()?;
            is_sound()?;
            for (tab, shown) in [("/events", HOSTILE), ("/yaml", "<img id=injected"), ("", HOSTILE)] {
                browser.open(&format!("{url}/tenants/console-text/demo{tab}"))?;
                browser.wait_for("main", shown)?;
                is_sound()?;
            }
            space.kubectl.patch_status("tc demo", &json!({ "endpoint": format!("later {HOSTILE}") }))?;
            browser.wait_for(".part.endpoint", &format!("later {HOSTILE}"))?;
            is_sound()?;
            for page in ["/", "/tenants/new"] {
                browser.open(&format!("{url}{page}"))?;
                is_sound()?;
            }
            Ok(())
        })
    })
}
