//! What the client has to tell, on stderr.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use berth_client::wait::GOES_ON;
use berth_client::{Progress, Reporter};
use indicatif::ProgressBar;

const TICK: Duration = Duration::from_millis(100);
/// A reason that passes sooner gets no line.
const WORTH_A_LINE: Duration = Duration::from_millis(500);

pub struct Stderr;

impl Reporter for Stderr {
    fn note(&self, line: &str) {
        eprintln!("{line}");
    }

    fn begin_wait(&self, goal: &str) -> Box<dyn Progress> {
        let goal = goal.strip_suffix(GOES_ON).map_or(goal, |work| {
            eprintln!("If you stop this command, {work} continues in the cluster.");
            work
        });
        let spinner = std::io::stderr().is_terminal().then(ProgressBar::new_spinner);
        let spinner = spinner.inspect(|spinner| spinner.enable_steady_tick(TICK));
        Box::new(Wait { goal: goal.to_owned(), spinner, reason: String::new(), unsaid_since: None })
    }
}

/// A spinner on a terminal, and elsewhere a line for each reason that lasts.
struct Wait {
    goal: String,
    spinner: Option<ProgressBar>,
    reason: String,
    unsaid_since: Option<Instant>,
}

impl Progress for Wait {
    fn show(&mut self, reason: String) {
        if reason != self.reason {
            (self.reason, self.unsaid_since) = (reason, Some(Instant::now()));
        }
        let line = format!("Waiting for {}: {}", self.goal, self.reason);
        if let Some(spinner) = &self.spinner {
            spinner.set_message(line);
        } else if self.unsaid_since.take_if(|since| since.elapsed() > WORTH_A_LINE).is_some() {
            eprintln!("{line}");
        }
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.spinner.iter().for_each(ProgressBar::finish_and_clear);
    }
}
