//! The `paceline-server` command: the server, and the subcommands that steer one.

mod command;
mod export;
mod files;
mod flags;
mod groups;
mod metrics;
mod output;
mod rule;
mod schedule;
mod serve;
mod steer;
mod text;
mod training;
mod units;
mod watch;

pub use command::server_main;
