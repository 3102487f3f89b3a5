//! The reference of the command line.

use clap::{Arg, Command};

use super::{header, row};

pub fn reference(mut berth: Command) -> String {
    let mut lines =
        vec!["# Command reference\n\nThis page lists every command of `berth` with its flags. `berth create --help`, for example, shows the same for one command.\n\nEvery command takes these flags.\n".to_owned(), header(&["Flag", "Meaning"])];
    lines.extend(berth.get_arguments().map(argument));
    berth.build();
    describe(&mut berth, &mut lines);
    lines.join("\n") + "\n"
}

fn describe(parent: &mut Command, lines: &mut Vec<String>) {
    for command in parent.get_subcommands_mut().filter(|it| !it.is_hide_set() && it.get_name() != "help") {
        let own = command
            .get_arguments()
            .filter(|it| !it.is_global_set() && it.get_id() != "help" && it.get_help().is_some());
        let rows: Vec<_> = own.map(argument).collect();
        // One that only groups others has no section.
        if !command.has_subcommands() || !rows.is_empty() || command.get_positionals().next().is_some() {
            let usage = command.render_usage().to_string().replace("Usage: ", "");
            let usage = usage.lines().map(str::trim).collect::<Vec<_>>().join("\n");
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            lines.push(format!("\n## {}\n\n{about}.\n\n```\n{usage}\n```", command.get_bin_name().unwrap_or_default()));
        }
        if !rows.is_empty() {
            lines.push(format!("\n{}\n{}", header(&["Argument", "Meaning"]), rows.join("\n")));
        }
        describe(command, lines);
    }
}

fn argument(argument: &Arg) -> String {
    let names = [
        argument.get_short().map(|short| format!("`-{short}`")),
        argument.get_long().map(|long| format!("`--{long}`")),
    ];
    let mut names: Vec<_> = names.into_iter().flatten().collect();
    if names.is_empty() {
        names.push(format!("`{}`", argument.get_id().as_str().to_uppercase()));
    }
    let mut meaning = vec![argument.get_help().map(ToString::to_string).unwrap_or_default()];
    if argument.get_action().takes_values() {
        let choices: Vec<_> = argument.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        meaning.extend((!choices.is_empty()).then(|| format!("({})", choices.join(", "))));
        let defaults = argument.get_default_values().iter().filter(|it| !it.is_empty());
        meaning.extend(defaults.map(|default| format!("[default: {}]", default.display())));
    }
    row(&[&names.join(", "), &meaning.join(" ")])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_with_both_arguments_and_subcommands_has_a_section() {
        let backup = Command::new("backup").args_conflicts_with_subcommands(true).subcommand(Command::new("list"));
        let backup = backup.arg(Arg::new("to").long("to").help("Where"));
        let group = Command::new("host").subcommand(Command::new("approve"));
        let page = reference(Command::new("berth").subcommands([backup, group]));
        let sections: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("## ")).collect();
        assert_eq!(sections, ["berth backup", "berth backup list", "berth host approve"]);
        assert!(page.contains("| `--to` | Where |"));
    }
}
