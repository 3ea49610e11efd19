//! The subcommands, each of which makes one call to a running server.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, ArgMatches, Args, Parser, Subcommand};

use super::export::ExportForm;
use super::groups::parse_words;
use super::output::{Result, say};
use super::schedule::ScheduleFlags;
use super::text::read_text;
use super::units::seconds;
use crate::wire::proto::{ConfigureRequest, GroupChange, RuleChange};
use crate::{Change, Client, Steering};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show a running server's progress, its settings, and the means of figures such as the loss
    Status(Connection),

    /// Change the settings that these flags name, and no others
    Set(Box<Set>),

    /// Save a checkpoint now, in the server's --checkpoint folder
    Save(Connection),

    /// Write the newest weights alone to a file or folder on this machine
    Export(ExportTo),

    /// End the run, wait until the workers have left and the server has saved, and let it exit
    Stop(Connection),
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Network")]
pub struct Connection {
    /// The server
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051")]
    connect: String,

    /// A file that holds the server's steering token, or its only token
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Speak TLS, and trust the certificates of this PEM file
    #[arg(long, value_name = "FILE")]
    tls_authority: Option<PathBuf>,

    /// Send the token to any host without TLS, where others can read it
    #[arg(long)]
    insecure: bool,

    /// How long to wait for an answer [default: 30, or 900 for save, export and stop]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

#[derive(Debug, Args)]
pub struct Set {
    #[command(flatten)]
    rule: LiveRule,

    /// A pattern, and then any of the flags above for the tensors that match, all in one argument, as
    /// in 'head.* --learning-rate 0.01'. It may be given several times, and the first match counts
    #[arg(long, value_name = "PATTERN FLAGS", value_parser = parse_words::<LiveGroup>)]
    group: Vec<LiveGroup>,

    /// Stop training the tensors whose name matches. It may be given several times
    #[arg(long, value_name = "PATTERN")]
    freeze_matching: Vec<String>,

    /// Train the tensors whose name matches, whatever else has frozen them
    #[arg(long, value_name = "PATTERN")]
    unfreeze_matching: Vec<String>,

    /// Scale each step's gradients to at most this joint L2 norm. With `inf`, do not clip
    #[arg(long, value_name = "NORM")]
    clip_norm: Option<f64>,

    /// Clamp each value of a gradient to within this of zero
    #[arg(long, value_name = "VALUE", conflicts_with = "clip_norm")]
    clip_value: Option<f64>,

    #[command(flatten)]
    schedule: ScheduleFlags,

    #[command(flatten)]
    connection: Connection,
}

/// The settings of a rule that can change while its moments go on.
#[derive(Clone, Debug, Args)]
struct LiveRule {
    /// The rate, before the schedule. Groups keep their proportion to it
    #[arg(long, value_name = "RATE")]
    learning_rate: Option<f64>,

    /// Like the next three, it also reaches each group that had the default group's value
    #[arg(long, value_name = "FACTOR")]
    weight_decay: Option<f64>,

    /// For sgd and rmsprop that have a momentum already
    #[arg(long, value_name = "FACTOR")]
    momentum: Option<f64>,

    /// For adam, adamw, nadam, radam and lion
    #[arg(long, num_args = 2, value_names = ["BETA1", "BETA2"], action = ArgAction::Set)]
    betas: Option<Vec<f64>>,

    /// For every rule but sgd and lion
    #[arg(long)]
    eps: Option<f64>,
}

#[derive(Clone, Debug, Parser)]
#[command(name = "set --group", no_binary_name = true, disable_help_flag = true)]
struct LiveGroup {
    pattern: String,

    #[command(flatten)]
    rule: LiveRule,
}

#[derive(Debug, Args)]
pub struct ExportTo {
    /// A safetensors file, or a folder
    #[arg(value_name = "PATH")]
    export: PathBuf,

    #[command(flatten)]
    form: ExportForm,

    #[command(flatten)]
    connection: Connection,
}

const QUICK: Duration = Duration::from_secs(30);
/// It covers the longest that a stop waits for its workers.
const SLOW: Duration = Duration::from_secs(900);

impl Command {
    /// Forgets the defaults of flags that were not given. `matches` are the subcommand's own.
    pub fn keep_given(&mut self, matches: &ArgMatches) {
        if let Self::Set(set) = self {
            set.schedule.keep_given(matches);
        }
    }

    pub fn run(self) -> Result<()> {
        let report = match self {
            Self::Status(connection) => connection.open(QUICK)?.status()?.to_string(),
            Self::Set(set) => {
                let change = set.change()?;
                set.connection.open(QUICK)?.configure(&change)?.to_string()
            }
            Self::Save(connection) => format!("saved {}", connection.open(SLOW)?.save()?.display()),
            Self::Export(ExportTo { export: path, form, connection }) => {
                let export = form.to(&path)?;
                export.write(&connection.open(SLOW)?.export(form.export_averaged)?)?;
                format!("exported {}", path.display())
            }
            Self::Stop(connection) => match connection.open(SLOW)?.stop()? {
                Some(file) => format!("stopped, and saved {}", file.display()),
                None => "stopped, with no checkpoint".into(),
            },
        };
        say(format_args!("{report}"));
        Ok(())
    }
}

impl Connection {
    fn open(&self, usual_timeout: Duration) -> Result<Steering> {
        let timeout = self.timeout.unwrap_or(usual_timeout);
        let mut builder = Client::builder(&self.connect).insecure(self.insecure).timeout(timeout);
        if let Some(file) = &self.token_file {
            builder = builder.token(read_text(file)?.trim());
        }
        if let Some(file) = &self.tls_authority {
            builder = builder.tls(read_text(file)?);
        }
        Ok(builder.steer()?)
    }
}

impl Set {
    fn change(&self) -> Result<Change> {
        let group =
            |it: &LiveGroup| GroupChange { pattern: it.pattern.clone(), rule: it.rule.change() };
        let request = ConfigureRequest {
            rule: self.rule.change(),
            groups: self.group.iter().map(group).collect(),
            freeze: self.freeze_matching.clone(),
            unfreeze: self.unfreeze_matching.clone(),
            clip_norm: self.clip_norm,
            clip_value: self.clip_value,
            schedule: Some(self.schedule.change()).filter(|it| *it != <_>::default()),
        };
        if request == ConfigureRequest::default() {
            return Err("no setting is given: `paceline-server set --help` lists them".into());
        }
        Ok(Change(request))
    }
}

impl LiveRule {
    fn change(&self) -> Option<RuleChange> {
        let Self { learning_rate, weight_decay, momentum, eps, .. } = *self;
        let betas = self.betas.clone().unwrap_or_default();
        Some(RuleChange { learning_rate, weight_decay, momentum, betas, eps })
            .filter(|it| *it != RuleChange::default())
    }
}
