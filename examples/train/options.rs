//! The command line.

use std::path::PathBuf;

use clap::{Parser, value_parser};

/// Trains an MLP with one hidden layer of 256, from several threads, through a paceline store.
///
/// With no --data it learns the UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0).
#[derive(Debug, Parser)]
#[command(name = "train")]
pub struct Options {
    /// A folder with the four MNIST-style IDX files, gzipped or not
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// Threads that compute gradients
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=1024))]
    pub workers: u16,

    /// Passes over the training set
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    pub epochs: u32,

    /// Seeds the initial weights and the order of the samples
    #[arg(long, default_value_t = 0)]
    pub seed: u64,

    /// AdamW's rate at the start; it falls to a hundredth along a cosine
    #[arg(long, default_value_t = 3e-3, value_name = "RATE")]
    pub learning_rate: f64,

    /// A folder to save checkpoints in; if it holds one, training resumes from it
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,

    /// A safetensors file to write the final weights to
    #[arg(long, value_name = "FILE")]
    pub export: Option<PathBuf>,

    /// Print the result as one line of JSON, and no progress
    #[arg(long)]
    pub json: bool,
}
