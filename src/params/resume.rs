//! Which settings a resumed run has: a pure function of those that were saved and those now given.
//!
//! Each setting is decided by itself. If the program gives what the run began with, the saved value
//! goes on. If it gives anything else, it has changed its mind, and that applies.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc as StdArc;

use super::layout::{Freezing, TensorInfo};
use super::root::Model;
use super::settings::{GroupSettings, Settings, Tracked, copy_group};
use crate::error::Result;
use crate::optim::{Optimizer, Schedule};

/// A setting that a program gives otherwise than it was saved, from
/// [`Store::resume`](super::Store::resume). It displays as a sentence that has both values.
#[derive(Clone, Debug, PartialEq)]
pub struct SettingDifference {
    setting: &'static str,
    tensors: Vec<StdArc<str>>,
    saved: String,
    given: String,
    value: String,
}

impl SettingDifference {
    /// Which it is: `learning rate`, `weight decay`, `betas`, `eps`, `momentum`, `direction` for
    /// `maximize`, `moment format`, `average decay`, `rule` for anything else about an optimizer,
    /// `clip`, `schedule` or `state`, which is frozen or trained.
    pub fn setting(&self) -> &str {
        self.setting
    }

    /// The names of the tensors that it is about. There are none for the clip and the schedule.
    pub fn tensors(&self) -> impl Iterator<Item = &str> {
        self.tensors.iter().map(|name| &**name)
    }

    /// Whether the run goes on with what was changed while training, rather than with what is
    /// given.
    pub fn keeps_saved(&self) -> bool {
        self.value != self.given
    }
}

impl fmt::Display for SettingDifference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { setting, tensors, saved, given, value } = self;
        match &tensors[..] {
            [] => write!(f, "the {setting}")?,
            [only] => write!(f, "the {setting} of {only:?}")?,
            [first, rest @ ..] => write!(f, "the {setting} of {first:?} and {} more", rest.len())?,
        }
        if self.keeps_saved() {
            write!(f, " is {value}, as changed while training, and not {given}, as given")
        } else {
            write!(f, " is {value}, as now given, and not {saved}, as saved")
        }
    }
}

/// One setting of an optimizer.
struct Field {
    name: &'static str,
    /// Its value, exactly.
    show: fn(&Optimizer) -> String,
    /// The first optimizer with the second's value, if both rules have the setting.
    copy: fn(Optimizer, &Optimizer) -> Option<Optimizer>,
}

const FIELDS: [Field; 8] = [
    Field {
        name: "learning rate",
        show: |it| show(Some(it.learning_rate())),
        copy: |to, from| Some(to.with_learning_rate(from.learning_rate())),
    },
    Field {
        name: "weight decay",
        show: |it| show(Some(it.weight_decay())),
        copy: |to, from| Some(to.with_weight_decay(from.weight_decay())),
    },
    Field {
        name: "betas",
        show: |it| show(it.betas()),
        copy: |to, from| from.betas().and_then(|(one, two)| to.with_betas(one, two).ok()),
    },
    Field {
        name: "eps",
        show: |it| show(it.eps()),
        copy: |to, from| to.with_eps(from.eps()?).ok(),
    },
    Field {
        name: "momentum",
        show: |it| show(it.momentum()),
        copy: |to, from| to.with_momentum(from.momentum()?).ok(),
    },
    Field {
        name: "direction",
        show: |it| if it.maximizes() { "ascent" } else { "descent" }.into(),
        copy: |to, from| Some(to.with_maximize(from.maximizes())),
    },
    Field {
        name: "moment format",
        show: |it| show(Some(it.moment_format())),
        copy: |to, from| Some(to.with_moment_format(from.moment_format())),
    },
    Field {
        name: "average decay",
        show: |it| show(it.average_decay()),
        copy: |to, from| Some(to.with_average_decay(from.average_decay())),
    },
];

fn show(value: Option<impl fmt::Debug>) -> String {
    value.map_or("none".into(), |value| format!("{value:?}"))
}

/// `rule` with the fields of `other`: it equals `other` if they differ in nothing else.
fn with_fields(rule: Optimizer, other: &Optimizer) -> Optimizer {
    FIELDS.iter().fold(rule, |it, field| (field.copy)(it, other).unwrap_or(it))
}

fn continue_optimizer(saved: &Tracked<Optimizer>, given: &Optimizer) -> Optimizer {
    if given.family() != saved.current.family() {
        return *given;
    }
    let rule =
        if with_fields(*given, &saved.initial) == saved.initial { saved.current } else { *given };
    FIELDS.iter().fold(rule, |optimizer, field| {
        let unchanged = (field.show)(given) == (field.show)(&saved.initial);
        (field.copy)(optimizer, if unchanged { &saved.current } else { given }).unwrap_or(optimizer)
    })
}

/// The warm-up is one setting, and the curve another. Closures cannot be compared, so any counts as
/// the one that the run began with, and one that a file has lost gives way to what is given.
fn continue_schedule(saved: &Tracked<Schedule>, given: &Schedule) -> Schedule {
    let Tracked { initial, current } = saved;
    if current.check().is_err() || (current.is_closure() && given.is_closure()) {
        return given.clone();
    }
    if initial.is_closure() {
        return if given.is_closure() { current } else { given }.clone();
    }
    let curve = if given.clone().warmup(initial.warmup) == *initial { current } else { given };
    curve.clone().warmup(if given.warmup == initial.warmup { current } else { given }.warmup)
}

fn continue_value<T: Copy + PartialEq>(saved: &Tracked<T>, given: &T) -> T {
    if *given == saved.initial { saved.current } else { *given }
}

/// What a saved store had for one tensor: its group, and how it was frozen.
pub(super) type SavedRole = (Option<usize>, Freezing);

/// A resume that is being decided.
pub(super) struct Continuation<'a> {
    pub(super) saved: &'a Settings,
    /// In the order of the live store's tensors.
    pub(super) roles: &'a [SavedRole],
    /// Whether the live store has applied pushes, so that its own changes were made while training.
    pub(super) has_trained: bool,
    pub(super) differences: Vec<SettingDifference>,
}

impl Continuation<'_> {
    /// The model that goes on, where the program gives `live`.
    pub(super) fn of(&mut self, live: &Model) -> Result<Model> {
        let (mut model, saved, given) = (live.clone(), self.saved, &live.settings);
        let tensors = &mut StdArc::make_mut(&mut model.layout).tensors;
        self.freezing(tensors);
        self.split_again(tensors, &mut model.settings.groups);
        model.settings.groups = self.groups(tensors, &model.settings);

        let clip = self.track(&saved.clip, &given.clip, continue_value);
        self.report("clip", &[], [&saved.clip, &given.clip, &clip].map(|it| show(it.current)));
        let schedule = self.track(&saved.schedule, &given.schedule, continue_schedule);
        let schedules = [&saved.schedule, &given.schedule, &schedule].map(|it| &it.current);
        if !schedules.iter().all(|it| it.is_closure()) {
            self.report("schedule", &[], schedules.map(|it| show(Some(it))));
        }
        (model.settings.clip, model.settings.schedule) = (clip, schedule);
        model.settings.check().map(|()| model)
    }

    /// What is given now counts as first given from here on, unless this very run changed it.
    fn track<T: Clone + PartialEq>(
        &self,
        saved: &Tracked<T>,
        live: &Tracked<T>,
        decide: impl Fn(&Tracked<T>, &T) -> T,
    ) -> Tracked<T> {
        let same_run = self.has_trained && live.initial == saved.initial;
        let initial = if same_run { &live.initial } else { &live.current }.clone();
        Tracked { initial, current: decide(saved, &live.current) }
    }

    fn freezing(&mut self, tensors: &mut [TensorInfo]) {
        let mut by_states = BTreeMap::<_, Vec<_>>::new();
        for (tensor, &(group, freezing)) in tensors.iter_mut().zip(self.roles) {
            let (saved, live) = (freezing.tracked(group), tensor.freezing.tracked(tensor.group));
            let frozen = self.track(&saved, &live, continue_value);
            // The tensor was built frozen and has been trained since, so it has moments to keep.
            if group.is_some() && saved.initial {
                tensor.group.get_or_insert(0);
            }
            tensor.set_frozen(frozen.current);
            tensor.freezing.toggled = frozen.current != frozen.initial;
            let states = [saved.current, live.current, frozen.current];
            by_states.entry(states).or_default().push(tensor.name.clone());
        }
        for (states, names) in by_states {
            self.report(
                "state",
                &names,
                states.map(|it| if it { "frozen" } else { "trained" }.into()),
            );
        }
    }

    /// Splits each live group whose tensors began with the same settings, and were given different
    /// ones while training.
    fn split_again(&self, tensors: &mut [TensorInfo], groups: &mut Vec<GroupSettings>) {
        let (mut sources, mut parts) = (BTreeMap::from([(0, 0)]), BTreeMap::new());
        for (tensor, role) in tensors.iter_mut().zip(self.roles) {
            let Some((live, saved)) = tensor.group.zip(role.0) else { continue };
            let [first, own] = [*sources.entry(live).or_insert(saved), saved]
                .map(|group| self.saved.groups[group].optimizer);
            if own.initial == first.initial && own.current != first.current {
                let part = parts.entry((live, saved)).or_insert_with(|| copy_group(groups, live));
                tensor.group = Some(*part);
            }
        }
    }

    /// The default group goes on from the default group, and any other from the saved group of its
    /// first tensor.
    fn groups(&mut self, tensors: &[TensorInfo], given: &Settings) -> Vec<GroupSettings> {
        let (saved, mut sources) = (&self.saved.groups, vec![None; given.groups.len()]);
        sources[0] = Some(0);
        let mut pairs = BTreeMap::from([((0, 0), Vec::new())]);
        for (tensor, role) in tensors.iter().zip(self.roles) {
            if let Some((live, saved)) = tensor.group.zip(role.0) {
                sources[live].get_or_insert(saved);
                pairs.entry((live, saved)).or_default().push(tensor.name.clone());
            }
        }

        let mut groups = given.groups.clone();
        for (group, source) in groups.iter_mut().zip(&sources) {
            if let Some(source) = source.map(|source| &saved[source]) {
                group.optimizer =
                    self.track(&source.optimizer, &group.optimizer, continue_optimizer);
            }
        }
        let default_rate = groups[0].rate();
        for (at, group) in groups.iter_mut().enumerate().skip(1) {
            // A proportion still holds where both of its rates do.
            let known = sources[at].map(|source| (saved, source)).into_iter();
            let mut known = known.chain([(&given.groups, at)]);
            let rates = (default_rate, group.rate());
            match known.find(|(all, at)| (all[0].rate(), all[*at].rate()) == rates) {
                Some((all, at)) => group.proportion = all[at].proportion,
                None => *group = group.beside(default_rate),
            }
        }

        for ((live, source), names) in pairs {
            let three = [saved[source], given.groups[live], groups[live]];
            let three = three.map(|group| group.optimizer.current);
            for field in &FIELDS {
                self.report(field.name, &names, three.each_ref().map(field.show));
            }
            self.report("rule", &names, three.map(|it| show(Some(with_fields(it, &three[2])))));
        }
        groups
    }

    /// Takes the saved value, the given one, and the one that applies.
    fn report(&mut self, setting: &'static str, tensors: &[StdArc<str>], values: [String; 3]) {
        let [saved, given, value] = values;
        if saved != given || value != given {
            let tensors = tensors.to_vec();
            self.differences.push(SettingDifference { setting, tensors, saved, given, value });
        }
    }
}
