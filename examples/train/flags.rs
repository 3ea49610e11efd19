//! The flags that every trainer takes, whether it runs on threads, over gRPC or under MPI.

use std::path::PathBuf;

use clap::{Args, value_parser};
use paceline::checkpoint::Export;

#[derive(Debug, Args)]
pub struct Flags {
    /// A folder with the four IDX files of an MNIST-style set, gzipped or not, in it or up to three
    /// folders below. If it has several sets, give one of the files instead
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// Passes over the training set
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..))]
    pub epochs: u32,

    /// Seeds the initial weights and the order of the samples
    #[arg(long, default_value_t = 0)]
    pub seed: u64,

    /// AdamW's rate at the start; it falls to a hundredth along a cosine
    #[arg(long, default_value_t = 3e-3, value_name = "RATE")]
    pub learning_rate: f64,

    /// A folder to save checkpoints in; if it holds one, training resumes from it. Ctrl-C and
    /// SIGTERM save
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,

    /// A safetensors file to write the final weights to
    #[arg(long, value_name = "FILE")]
    pub export: Option<PathBuf>,

    /// Print the result as one line of JSON, and no progress
    #[arg(long)]
    pub json: bool,
}

impl Flags {
    /// Call it before training, so that a place that cannot be written is refused then.
    #[allow(dead_code, reason = "not every trainer exports through it")]
    pub fn export(&self) -> paceline::Result<Option<Export>> {
        self.export.as_ref().map(Export::new).transpose()
    }
}
