//! Builds the launcher once more, with its C library linked in: it runs in Kubernetes' images, which have none.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/bin/launcher.rs";
const OPTIONS: [&str; 5] = ["target-feature=+crt-static", "opt-level=z", "lto", "panic=abort", "strip=symbols"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let program = Path::new(&env::var("OUT_DIR")?).join("launcher");
    // Only a build for Linux ever runs in a pod.
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(std::fs::write(program, [])?);
    }
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([SOURCE, "--edition=2024", "--target", &env::var("TARGET")?, "-o"]).arg(program);
    rustc.args(OPTIONS.map(|option| format!("-C{option}")));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if rustc.status()?.success() {
        Ok(())
    } else {
        Err("cannot link the launcher statically: install the static C library, such as glibc-static".into())
    }
}
