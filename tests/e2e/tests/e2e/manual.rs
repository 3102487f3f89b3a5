//! Runs the `sh` blocks of the manual's pages, and looks for the output that they show.

use std::path::Path;

use anyhow::{Context, Result};
use berth_e2e::{Run, Space, step};

/// The text of a page's blocks in one language.
fn blocks(page: &str, language: &str) -> Result<Vec<String>> {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(page);
    let text = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text
        .split(&format!("```{language}\n"))
        .skip(1)
        .filter_map(|it| it.split("```").next())
        .map(Into::into)
        .collect())
}

/// Follows a page as the admin, with the test's namespace as the current one.
fn follow(space: &Space, page: &str, lead_in: &str) -> Result<()> {
    step(page, || {
        let own = space.file("admin", &std::fs::read_to_string(&space.kubectl.kubeconfig)?)?;
        let admin = space.kubectl.with_kubeconfig(own);
        admin.run(&format!("config set-context --current --namespace={}", space.name()))?;
        let script = blocks(page, "sh")?.concat();
        anyhow::ensure!(!script.is_empty(), "it has no commands");
        let output = space.shell(&admin, &format!("{lead_in}\n{script}"))?;
        // A table's ages and spaces differ from run to run.
        for shown in blocks(page, "text")?.iter().filter(|it| !it.starts_with("NAME ")) {
            assert!(output.contains(shown.trim_end()), "{page} shows\n{shown}\nand the commands print\n{output}");
        }
        Ok(())
    })
}

/// It works in the namespace `default`, and installs Berth.
#[test]
fn soak_the_manuals_tutorial_works_as_written() -> Result<()> {
    Space::test_alone("tutorial", |space| follow(space, "tutorial.md", ""))
}

#[test]
fn soak_the_manuals_tasks_for_a_tenant_work_as_written() -> Result<()> {
    Space::test("manual-tenant", |space| {
        space.berth("create demo").run()?;
        let lacking = space.shell(&space.kubectl, "berth create other --version 1.38.0");
        berth_e2e::refusal(lacking, "run `berth sandbox prepare --kubernetes v1.38.0` first");
        ["connect", "back-up", "troubleshoot", "gitops", "upgrade"]
            .iter()
            .try_for_each(|page| follow(space, &format!("tasks/{page}.md"), ""))
    })
}

#[test]
fn soak_the_manuals_tasks_for_a_platform_work_as_written() -> Result<()> {
    Space::test_alone("manual-platform", |space| {
        follow(space, "tasks/install.md", &format!("IMAGE={}", space.lab.access.berth_image))?;
        ["ci", "previews", "harden"].iter().try_for_each(|page| follow(space, &format!("tasks/{page}.md"), ""))
    })
}

#[test]
fn soak_the_manuals_tasks_for_machines_work_as_written() -> Result<()> {
    Space::test_alone("manual-machines", |space| {
        ["join-machines", "hosts"].iter().try_for_each(|page| follow(space, &format!("tasks/{page}.md"), ""))
    })
}
