//! Berth's commands and their output.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::SUCCESS
}
