//! Going on from a checkpoint, if it is one of this run.

use paceline::checkpoint::Folder;
use paceline::params::StoreBuilder;

use crate::Result;
use crate::data::Dataset;
use crate::options::Options;

/// The metadata key of a run's description.
pub const KEY: &str = "run";

/// All that decides which samples a batch number stands for.
pub fn describe(options: &Options, data: &Dataset) -> String {
    let (samples, labels) = (data.train.len(), crc32fast::hash(&data.train.labels));
    format!("seed {} on {samples} samples of {} (labels {labels:08x})", options.seed, data.features)
}

/// The newest intact checkpoint in `folder`, or else `new()`.
pub fn saved_or_new(
    folder: Option<&Folder>,
    run: &str,
    new: impl FnOnce() -> StoreBuilder,
) -> Result<StoreBuilder> {
    let Some(mut resumed) = folder.map(Folder::resume).transpose()?.flatten() else {
        return Ok(new());
    };
    resumed.skipped.iter().for_each(|error| eprintln!("skipped {error}"));
    let (path, saved) = (resumed.path.display(), resumed.checkpoint.take_metadata(KEY)?);
    if saved != run {
        return Err(format!("{path} is of a run with {saved}, and this one has {run}").into());
    }
    eprintln!("resuming from {path}");
    Ok(resumed.checkpoint.take_store()?)
}
