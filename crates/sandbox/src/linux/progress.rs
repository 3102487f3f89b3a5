//! Progress on stderr: spinners on a terminal, plain lines otherwise.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

/// Draws nothing unless stderr is a terminal.
static SPINNERS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Never fails: work must go on when nobody is reading any more.
pub fn say(line: &str) {
    SPINNERS.suspend(|| {
        let _ = writeln!(std::io::stderr(), "{line}");
    });
}

/// Shows `title` while `work` runs. The work may add detail with `set_message`.
pub fn step<T>(title: &str, work: impl FnOnce(&ProgressBar) -> Result<T>) -> Result<T> {
    let started = Instant::now();
    let style = ProgressStyle::with_template("{spinner} {prefix} {msg} ({elapsed})")?;
    let spinner = SPINNERS.add(ProgressBar::new_spinner().with_style(style).with_prefix(title.to_owned()));
    let terminal = std::io::stderr().is_terminal();
    if terminal {
        spinner.enable_steady_tick(Duration::from_millis(120));
    } else {
        say(&format!("{title}..."));
    }
    let outcome = work(&spinner);
    spinner.finish_and_clear();
    if terminal && outcome.is_ok() {
        say(&format!("✓ {title} ({:.1} s)", started.elapsed().as_secs_f32()));
    }
    outcome
}
