//! The flags that say how the weights are exported.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use paceline::checkpoint::{Export, Precision};
use paceline::optim::Optimizer;

use super::output::Result;

#[derive(Debug, Args)]
pub struct ExportFlags {
    /// Write the weights alone to this file or folder, when the run finishes and at exit
    #[arg(long, value_name = "PATH")]
    export: Option<PathBuf>,

    #[command(flatten)]
    form: ExportForm,
}

/// It goes with an argument named `export`, which is the path.
#[derive(Debug, Args)]
pub struct ExportForm {
    /// Export in the types, and to a folder in the shards, of this model
    #[arg(long, value_name = "PATH", requires = "export")]
    export_like: Option<PathBuf>,

    /// Export every float in this type [default: as --export-like has it, or f32]
    #[arg(long, value_name = "TYPE", value_enum, requires = "export")]
    export_precision: Option<FloatType>,

    /// Export a tensor under a second name too, as a tied head needs. It may be given several times
    #[arg(long, num_args = 2, value_names = ["ALIAS", "TENSOR"], requires = "export")]
    export_tie: Vec<String>,

    /// Export the moving averages that --average-decay keeps, in place of the weights
    #[arg(long, requires = "export")]
    pub export_averaged: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FloatType {
    F32,
    Bf16,
    F16,
}

impl ExportFlags {
    /// Refuses to export averages that none of `optimizers` keeps.
    pub fn check(&self, optimizers: impl IntoIterator<Item = Optimizer>) -> Result<()> {
        let is_kept = optimizers.into_iter().any(|it| it.average_decay().is_some());
        if self.averaged() && !is_kept {
            return Err(
                "--export-averaged needs --average-decay, or a checkpoint that has it".into()
            );
        }
        Ok(())
    }

    pub fn averaged(&self) -> bool {
        self.form.export_averaged
    }

    pub fn export(&self) -> paceline::Result<Option<Export>> {
        self.export.as_ref().map(|path| self.form.to(path)).transpose()
    }
}

impl ExportForm {
    pub fn to(&self, path: &Path) -> paceline::Result<Export> {
        let export = self.export_like.iter().try_fold(Export::new(path)?, Export::like)?;
        let export =
            self.export_tie.chunks_exact(2).fold(export, |it, tie| it.tie(&tie[0], &tie[1]));
        Ok(match self.export_precision {
            None => export,
            Some(FloatType::F32) => export.precision(Precision::F32),
            Some(FloatType::Bf16) => export.precision(Precision::Bf16),
            Some(FloatType::F16) => export.precision(Precision::F16),
        })
    }
}
