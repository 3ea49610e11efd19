//! What an operator sees of a server.

use std::fmt;

use crate::ServerStats;
use crate::wire::proto;

/// A server's progress and settings, from [`Steering::status`](crate::Steering::status). It displays
/// as a few lines for people.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// Its counts, and the means of figures such as the loss.
    pub stats: ServerStats,
    /// The first epoch that is not complete.
    pub epoch: u64,
    /// Whether an operator has stopped the run.
    pub stopped: bool,
    /// The error that has stopped the run, if any has.
    pub error: Option<String>,
    /// The default group first. There are none until the server is initialized.
    pub groups: Vec<GroupStatus>,
    /// The floats that are not trained.
    pub frozen: Vec<String>,
    /// The clip, in words.
    pub clip: String,
    /// The schedule, in words.
    pub schedule: String,
}

/// One parameter group of a [`ServerStatus`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GroupStatus {
    /// Its tensors that are not frozen.
    pub tensors: Vec<String>,
    /// Its rule with all settings, in words.
    pub rule: String,
    /// Its rate, before the schedule.
    pub learning_rate: f64,
    /// Its weight decay.
    pub weight_decay: f64,
    /// The rate of its first tensor's next step, with the schedule.
    pub effective_learning_rate: f64,
}

impl ServerStatus {
    pub(crate) fn new(wire: proto::StatusResponse) -> Self {
        let group = |it: proto::GroupStatus| GroupStatus {
            tensors: it.tensors,
            rule: it.rule,
            learning_rate: it.learning_rate,
            weight_decay: it.weight_decay,
            effective_learning_rate: it.effective_learning_rate,
        };
        let proto::StatusResponse { stats, epoch, stopped, error, groups, frozen, clip, schedule } =
            wire;
        let stats = ServerStats::new(stats.unwrap_or_default());
        let groups = groups.into_iter().map(group).collect();
        Self { stats, epoch, stopped, error, groups, frozen, clip, schedule }
    }
}

impl fmt::Display for ServerStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ServerStats { batches, batches_done, workers, failures, .. } = self.stats;
        let Some(version) = self.stats.version else { return write!(f, "state: no model yet") };
        match &self.error {
            Some(error) => writeln!(f, "state: failed: {error}"),
            None if self.stopped => writeln!(f, "state: stopped"),
            None if batches == 0 => writeln!(f, "state: no worker has started a run"),
            None if batches_done == batches => writeln!(f, "state: finished"),
            None => writeln!(f, "state: training, in epoch {}", self.epoch + 1),
        }?;
        writeln!(f, "version: {version}")?;
        writeln!(f, "batches: {batches_done} of {batches}")?;
        writeln!(f, "workers: {workers} live, {failures} failed")?;
        for it in &self.stats.figures {
            writeln!(f, "mean {}: {:.6} in the epoch, {:.6} lately", it.name, it.mean, it.recent)?;
        }
        for group in self.groups.iter().filter(|it| !it.tensors.is_empty()) {
            let (names, rate) = (summary(&group.tensors), group.effective_learning_rate);
            writeln!(f, "group of {names}: {}; next step at {rate}", group.rule)?;
        }
        writeln!(f, "frozen: {}", summary(&self.frozen))?;
        write!(f, "clip: {}\nschedule: {}", self.clip, self.schedule)
    }
}

fn summary(names: &[String]) -> String {
    match names {
        [] => "none".into(),
        [first, second, rest @ ..] if rest.len() > 1 => {
            format!("{first}, {second} and {} more", rest.len())
        }
        few => few.join(", "),
    }
}
