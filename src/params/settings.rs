//! A store's settings, as plain values: what each is now, and what it was first given as.

use crate::error::{Result, require};
use crate::optim::{Clip, Optimizer, Schedule, check_rate};

/// A setting. A resume compares what a program gives with `initial`, to tell whether it has changed
/// its mind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tracked<T> {
    pub(crate) initial: T,
    pub(crate) current: T,
}

impl<T: Clone> From<T> for Tracked<T> {
    fn from(given: T) -> Self {
        Self { initial: given.clone(), current: given }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GroupSettings {
    pub(crate) optimizer: Tracked<Optimizer>,
    /// Its rate over the default group's, from when either was last set by itself. It is kept, not
    /// worked out, so that it survives a rate of 0 and gathers no rounding. None if the default's
    /// rate was 0 then: such a group does not follow.
    pub(crate) proportion: Option<f64>,
}

impl GroupSettings {
    /// A group that is given beside a default group at `default_rate`.
    pub(crate) fn new(optimizer: Optimizer, default_rate: f64) -> Self {
        let rate = optimizer.learning_rate();
        let proportion = if rate == default_rate { Some(1.0) } else { ratio(rate, default_rate) };
        Self { optimizer: optimizer.into(), proportion }
    }

    /// This group, at its current rate, beside a default group that has just got `default_rate`.
    pub(super) fn beside(self, default_rate: f64) -> Self {
        Self { proportion: Self::new(self.optimizer.current, default_rate).proportion, ..self }
    }

    pub(super) fn rate(&self) -> f64 {
        self.optimizer.current.learning_rate()
    }
}

/// Appends a group with the settings of `groups[original]`, and gives its index.
pub(super) fn copy_group(groups: &mut Vec<GroupSettings>, original: usize) -> usize {
    groups.push(groups[original]);
    groups.len() - 1
}

fn ratio(rate: f64, default_rate: f64) -> Option<f64> {
    Some(rate / default_rate).filter(|ratio| ratio.is_finite())
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Settings {
    /// Never empty: the first is the default group. A live store's are never removed.
    pub(crate) groups: Vec<GroupSettings>,
    pub(crate) clip: Tracked<Option<Clip>>,
    pub(crate) schedule: Tracked<Schedule>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new(&[Optimizer::default()], None, Schedule::constant())
    }
}

impl Settings {
    /// Settings as they are given. `optimizers` is not empty.
    pub(crate) fn new(optimizers: &[Optimizer], clip: Option<Clip>, schedule: Schedule) -> Self {
        let group = |it: &Optimizer| GroupSettings::new(*it, optimizers[0].learning_rate());
        let groups = optimizers.iter().map(group).collect();
        Self { groups, clip: clip.into(), schedule: schedule.into() }
    }

    #[inline]
    pub(crate) fn optimizer(&self, group: usize) -> &Optimizer {
        &self.groups[group].optimizer.current
    }

    /// Gives the default group `rate`, and moves the others in proportion.
    pub(crate) fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        check_rate(rate)?;
        for GroupSettings { optimizer, proportion } in &mut self.groups {
            if let Some(rate) = proportion.map(|proportion| rate * proportion) {
                check_rate(rate)?;
                optimizer.current = optimizer.current.with_learning_rate(rate);
            }
        }
        Ok(())
    }

    /// Changes one group, and no other.
    pub(super) fn set_optimizer(&mut self, group: usize, optimizer: Optimizer) -> Result<()> {
        optimizer.check()?;
        let old = *self.optimizer(group);
        let expected = "a rule of the group's own family, which can go on with its moments";
        let family = format_args!("{}", optimizer.family());
        require(optimizer.family() == old.family(), "optimizer", family, expected)?;
        let (format, expected) = (optimizer.moment_format(), "the group's own: a resume converts");
        require(format == old.moment_format(), "the moment format", format, expected)?;
        self.groups[group].optimizer.current = optimizer;
        if optimizer.learning_rate() != old.learning_rate() {
            let default_rate = self.groups[0].rate();
            let moved = if group == 0 { 1..self.groups.len() } else { group..group + 1 };
            for group in &mut self.groups[moved] {
                group.proportion = ratio(group.rate(), default_rate);
            }
        }
        Ok(())
    }

    /// These settings as they were first given. A closure that a file has lost cannot come back.
    pub(super) fn initial(&self) -> Self {
        let optimizers: Vec<_> = self.groups.iter().map(|it| it.optimizer.initial).collect();
        let Tracked { initial, current } = &self.schedule;
        let schedule = if initial.check().is_ok() { initial } else { current };
        Self::new(&optimizers, self.clip.initial, schedule.clone())
    }

    /// Counts the current settings as those first given.
    pub(super) fn begin(&mut self) {
        self.groups.iter_mut().for_each(|it| it.optimizer = it.optimizer.current.into());
        (self.clip, self.schedule) =
            (self.clip.current.into(), self.schedule.current.clone().into());
    }

    pub(super) fn check(&self) -> Result<()> {
        self.clip.current.map_or(Ok(()), Clip::check)?;
        self.schedule.current.check()?;
        self.groups.iter().try_for_each(|group| group.optimizer.current.check())
    }
}
