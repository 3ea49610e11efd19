//! A store's settings in a file.
//!
//! The manifest has all that training goes on with. What only a later resume or change of settings
//! needs lies under a metadata key of its own, and only if it does not follow from the manifest. A
//! release that does not know the key passes over it, so the key alone needs no newer format.

use serde::{Deserialize, Serialize};

use super::optimizer::OptimizerRecord;
use super::records::{ClipRecord, ScheduleRecord};
use crate::error::{Result, require};
use crate::optim::Optimizer;
use crate::params::{SavedStore, Settings, TensorDraft};

pub(super) const KEY: &str = "paceline.settings";

/// The value of [`KEY`].
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct HistoryRecord {
    /// If it is not the most steps that a tensor has taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) global_step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    initial: Option<InitialRecord>,
    /// The positions of the tensors that were first given as frozen and are not, or the reverse.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) toggled: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct InitialRecord {
    /// Each group's first optimizer, and the proportion that its rate keeps now.
    groups: Vec<(OptimizerRecord, Option<f64>)>,
    clip: Option<ClipRecord>,
    schedule: ScheduleRecord,
}

/// The manifest's `groups` and `rate`, and what they leave unsaid.
pub(super) struct Encoded {
    pub(super) groups: Vec<OptimizerRecord>,
    pub(super) rate: Option<f64>,
    pub(super) history: Option<String>,
}

pub(super) fn encode(saved: &SavedStore, tensors: &[TensorDraft]) -> Encoded {
    let Settings { groups, clip, schedule } = &saved.settings;
    let initial: Vec<_> = groups.iter().map(|it| it.optimizer.initial).collect();
    let gives_all = |rate: &Option<f64>| {
        let mut plain = Settings::new(&initial, clip.current, schedule.current.clone());
        rate.is_none_or(|rate| plain.set_learning_rate(rate).is_ok()) && plain == saved.settings
    };
    let rate =
        [None, Some(saved.settings.optimizer(0).learning_rate())].into_iter().find(gives_all);

    let steps = tensors.iter().filter_map(|it| Some(it.trained.as_ref()?.steps));
    let first = initial.iter().map(OptimizerRecord::new);
    let history = HistoryRecord {
        global_step: Some(saved.global_step).filter(|it| *it != steps.max().unwrap_or(0)),
        initial: rate.is_none().then(|| InitialRecord {
            groups: first.clone().zip(groups.iter().map(|it| it.proportion)).collect(),
            clip: clip.initial.map(ClipRecord::new),
            schedule: ScheduleRecord::new(&schedule.initial),
        }),
        toggled: (0..tensors.len()).filter(|&at| tensors[at].freezing.toggled).collect(),
    };
    let history = serde_json::to_string(&history).expect("it has no keys but names");
    let current = groups.iter().map(|it| OptimizerRecord::new(&it.optimizer.current));
    Encoded {
        groups: if rate.is_some() { first.collect() } else { current.collect() },
        rate: rate.flatten(),
        history: Some(history).filter(|it| it != "{}"),
    }
}

impl HistoryRecord {
    /// Gives `settings`, as the manifest has them, their initial values and proportions.
    pub(super) fn complete(&self, settings: &mut Settings) -> Result<()> {
        let Some(InitialRecord { groups, clip, schedule }) = &self.initial else { return Ok(()) };
        let fits = groups.len() == settings.groups.len() && groups[0].1 == Some(1.0);
        require(
            fits,
            "the count of initial groups",
            groups.len(),
            "one for each, the default first",
        )?;
        for (group, (optimizer, proportion)) in settings.groups.iter_mut().zip(groups) {
            let valid = proportion.is_none_or(|it| it >= 0.0);
            require(valid, "a group's proportion", proportion, "at least 0")?;
            let (initial, kind) =
                (optimizer.decode()?, |it: &Optimizer| (it.family(), it.moment_format()));
            let alike = kind(&initial) == kind(&group.optimizer.current);
            require(alike, "a group's initial rule", kind(&initial), "one with the same moments")?;
            (group.optimizer.initial, group.proportion) = (initial, *proportion);
        }
        settings.clip.initial = clip.map(ClipRecord::decode).transpose()?;
        settings.schedule.initial = schedule.decode()?;
        Ok(())
    }
}
