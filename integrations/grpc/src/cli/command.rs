//! From the arguments to the exit code.

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches};

use super::flags::Flags;
use super::output::warn;
use super::serve::serve;

/// Runs the `paceline-server` command with `arguments`, of which the first is its name, and gives
/// its exit code. It is for programs that ship the command, as the Python package does: call it from
/// a plain thread, and then exit, since it takes over SIGTERM and Ctrl-C for good.
pub fn server_main(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let mut flags = match parse(arguments.into_iter().map(Into::into).collect()) {
        Ok(flags) => flags,
        Err(help_or_error) => {
            let _ = help_or_error.print();
            return if help_or_error.use_stderr() { 2 } else { 0 };
        }
    };
    let outcome = match flags.command.take() {
        Some(command) => command.run(),
        None => serve(flags),
    };
    outcome.inspect_err(|error| warn(format_args!("error: {error}"))).map_or(1, |()| 0)
}

fn parse(arguments: Vec<OsString>) -> Result<Flags, clap::Error> {
    let matches = Flags::command().try_get_matches_from(arguments)?;
    let mut flags = Flags::from_arg_matches(&matches)?;
    flags.training.schedule.keep_given(&matches);
    if let Some((command, (_, own))) = flags.command.as_mut().zip(matches.subcommand()) {
        command.keep_given(own);
    }
    Ok(flags)
}
