//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Parser};
use paceline::checkpoint::Folder;

use super::export::ExportFlags;
use super::rule::RULE_SOURCE;
use super::steer::Command;
use super::training::Training;
use super::units::{bytes, seconds};

/// Serves a model's weights, its optimizer and the batches of a run over gRPC.
///
/// The model is the newest checkpoint in --checkpoint, or else --model, or else what the first
/// client sends. A checkpoint's settings go on, except for those that flags now give otherwise. A
/// finished run is saved at once. SIGTERM and Ctrl-C end the calls under way, save, and exit.
/// The subcommands steer a server that is running.
#[derive(Debug, Parser)]
#[command(name = "paceline-server", version, args_conflicts_with_subcommands = true)]
#[command(group(ArgGroup::new(RULE_SOURCE).args(["optimizer", "checkpoint", "model"]).multiple(true)))]
pub struct Flags {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// A safetensors file, an index of shards, or a folder that holds either or checkpoints
    #[arg(long, value_name = "PATH")]
    pub model: Option<PathBuf>,

    /// Take only the weights of --model, and none of its progress, moments or settings
    #[arg(long, requires = "model")]
    pub new_stage: bool,

    /// A folder to save checkpoints in, and to resume from
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,

    /// The time between checkpoints
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    #[arg(requires = "checkpoint")]
    checkpoint_every_seconds: Duration,

    /// Also save after this many versions
    #[arg(long, value_name = "COUNT", requires = "checkpoint")]
    checkpoint_every_versions: Option<u64>,

    /// The checkpoints to keep
    #[arg(long, value_name = "COUNT", default_value_t = 3, requires = "checkpoint")]
    checkpoint_keep: usize,

    /// A worker that is silent for this long loses its batch to the others
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    pub lease_timeout: Duration,

    #[command(flatten, next_help_heading = "Export")]
    pub export: ExportFlags,

    #[command(flatten, next_help_heading = "Training")]
    pub training: Training,

    /// Any address but loopback needs a token and TLS, or --insecure. Port 0 is any free one
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:50051")]
    #[arg(help_heading = "Network")]
    pub listen: SocketAddr,

    /// Serve Prometheus metrics at /metrics, with no token or TLS. Off loopback it needs --insecure
    #[arg(long, value_name = "IP:PORT", help_heading = "Network")]
    pub metrics: Option<SocketAddr>,

    /// A file that holds the token which clients must send
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    pub token_file: Option<PathBuf>,

    /// A file that holds the token which the subcommands must send [default: --token-file]
    #[arg(long, value_name = "FILE", help_heading = "Network")]
    pub steering_token_file: Option<PathBuf>,

    /// The server's certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = "Network")]
    pub tls_certificate: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_certificate", help_heading = "Network")]
    pub tls_key: Option<PathBuf>,

    /// Listen on any address without a token or TLS. Whoever reaches it can change the model
    #[arg(long, help_heading = "Network")]
    pub insecure: bool,

    /// The largest message. Tensors travel in chunks, so it does not limit them
    #[arg(long, value_name = "BYTES", default_value = "4MiB", value_parser = bytes)]
    #[arg(help_heading = "Limits")]
    pub max_message_bytes: u64,

    /// The memory that all streams may hold together
    #[arg(long, value_name = "BYTES", default_value = "4GiB", value_parser = bytes)]
    #[arg(help_heading = "Limits")]
    pub max_bytes_in_flight: u64,

    /// The pushes and commits that may be under way at once
    #[arg(long, value_name = "COUNT", default_value_t = 10, help_heading = "Limits")]
    pub max_pushes: usize,

    /// The connections that may make calls, and the workers
    #[arg(long, value_name = "COUNT", default_value_t = 256, help_heading = "Limits")]
    pub max_clients: usize,

    /// A stream that moves less than 64 KiB in this time is ended, and a host that has vanished is dropped
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    #[arg(help_heading = "Limits")]
    pub idle_timeout: Duration,
}

impl Flags {
    pub fn folder(&self) -> Option<Folder> {
        let folder = Folder::new(self.checkpoint.as_ref()?);
        let folder = folder.every(self.checkpoint_every_seconds).keep(self.checkpoint_keep);
        Some(self.checkpoint_every_versions.into_iter().fold(folder, Folder::every_versions))
    }
}

#[cfg(test)]
#[path = "../../../../tests/support/listing.rs"]
mod listing;

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// A line for each flag with its values and default, and one for each choice that it offers.
    fn lines(command: &clap::Command) -> Vec<String> {
        let mut lines = Vec::new();
        for flag in command.get_arguments() {
            let defaults =
                flag.get_default_values().iter().map(|it| format!(" = {}", it.display()));
            lines.push(flag.to_string() + &defaults.collect::<String>());
            let (name, choices) = (flag.get_long().unwrap_or_default(), flag.get_possible_values());
            lines.extend(choices.iter().map(|choice| format!("--{name} {}", choice.get_name())));
        }
        lines
    }

    #[test]
    fn the_flags_are_those_listed() {
        let mut command = Flags::command();
        command.build();
        let mut all = lines(&command);
        for inner in command.get_subcommands().filter(|it| it.get_name() != "help") {
            all.extend(lines(inner).iter().map(|line| format!("{} {line}", inner.get_name())));
        }
        listing::check("../../api/text/server-flags.txt", all);
    }
}
