//! The command line.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{Parser, ValueEnum, value_parser};
use paceline::pod::{Mode, Worker};

use crate::flags::Flags;
use crate::validation::Validation;

/// Trains an MLP with one hidden layer of 256, from several threads, in a paceline pod.
///
/// With no --data it learns the UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0).
#[derive(Debug, Parser)]
#[command(name = "train")]
pub struct Options {
    #[command(flatten)]
    pub flags: Flags,

    /// Threads that compute gradients
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=1024))]
    pub workers: u16,

    /// How gradients reach the weights
    #[arg(long, value_enum, default_value_t = Preset::Async)]
    pub mode: Preset,

    /// The batches in a step of sync, quorum or bulk, or the lead in stale
    #[arg(long, default_value_t = 4, value_name = "BATCHES")]
    pub mode_size: usize,

    /// Begin a new stage with the weights of this checkpoint or export, and none of its progress
    #[arg(long, value_name = "FILE")]
    pub start_from: Option<PathBuf>,

    /// Stop once this many epochs in a row have not raised the best accuracy
    #[arg(long, value_name = "EPOCHS", value_parser = value_parser!(u64).range(1..))]
    pub patience: Option<u64>,

    /// Make that worker panic once, holding a batch, at that step or its first batch after
    #[arg(long, value_name = "RANK@STEP")]
    pub fail_worker: Option<Fault>,

    /// Serve /metrics there for Prometheus, as in 127.0.0.1:9464. Needs `--features prometheus`
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Preset {
    /// Steps of fixed batches: the same weights for any number of workers
    Sync,
    /// Steps of the first gradients to arrive
    Quorum,
    /// Each worker pushes the mean of several batches
    Bulk,
    /// Each batch is pushed at once
    Async,
    /// As async, with no worker far ahead of the slowest
    Stale,
}

impl Options {
    pub fn mode(&self) -> Mode {
        match self.mode {
            Preset::Sync => Mode::sync(self.mode_size),
            Preset::Quorum => Mode::quorum(self.mode_size),
            Preset::Bulk => Mode::bulk(self.mode_size),
            Preset::Async => Mode::asynchronous(),
            Preset::Stale => Mode::stale(self.mode_size),
        }
    }

    /// `None` if nothing would show, keep or act on an epoch's accuracy.
    pub fn validation(&self) -> Option<Validation> {
        let (keep_best, patience) = (self.flags.checkpoint.is_some(), self.patience);
        let wanted = keep_best || patience.is_some() || !self.flags.json;
        wanted.then_some(Validation { keep_best, patience })
    }

    pub fn check(&self) -> Result<(), String> {
        match &self.fail_worker {
            Some(Fault { rank, .. }) if *rank >= self.workers.into() => {
                Err(format!("--fail-worker names rank {rank}, expected below {}", self.workers))
            }
            _ => Ok(()),
        }
    }
}

/// A panic to stage, once.
#[derive(Clone, Debug)]
pub struct Fault {
    rank: usize,
    step: u64,
    struck: Arc<AtomicBool>,
}

impl Fault {
    pub fn strike(&self, worker: &Worker, step: u64) {
        let due = worker.rank() == self.rank && step >= self.step;
        // Relaxed: the flag publishes nothing.
        if due && !self.struck.swap(true, Ordering::Relaxed) {
            panic!("--fail-worker {}@{}", self.rank, self.step);
        }
    }
}

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = |(rank, step): (&str, &str)| rank.parse().ok().zip(step.parse().ok());
        let (rank, step) = text.split_once('@').and_then(numbers).ok_or("expected as in 1@100")?;
        Ok(Self { rank, step, struck: Arc::default() })
    }
}
