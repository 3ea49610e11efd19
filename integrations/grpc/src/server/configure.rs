//! Changing a store's settings for an operator, all or none.

use std::collections::HashSet;

use paceline::params::{DataType, Selection, Snapshot, Store};

use crate::error::{ErrorKind, Result};
use crate::wire::proto::{ConfigureRequest, GroupChange, RuleChange, ScheduleChange};

/// A store takes one setting at a time, so all are first tried on a miniature of it.
pub(super) fn configure(store: &Store, request: &ConfigureRequest) -> Result<()> {
    let rules = request.groups.iter().filter_map(|it| it.rule.as_ref()).chain(&request.rule);
    rules.into_iter().try_for_each(RuleChange::check)?;
    request.schedule.iter().try_for_each(ScheduleChange::check)?;
    apply(&miniature(store)?, request)?;
    apply(store, request)
}

/// The names, groups and settings of `store`, with no values.
fn miniature(store: &Store) -> Result<Store> {
    let (snapshot, groups) = (store.snapshot(), store.groups());
    let mut builder = Store::builder().optimizer(groups[0].optimizer()).schedule(store.schedule());
    for tensor in snapshot.tensors() {
        builder = builder.tensor_bytes(tensor.name(), [0], tensor.data_type(), &[]);
        if store.group(tensor.id()).is_err() {
            builder = builder.freeze([tensor.name()]);
        }
    }
    for group in &groups[1..] {
        let names = group.tensors().into_iter().filter_map(|id| snapshot.info(id).ok());
        builder = builder.group(names.map(|it| it.name()), group.optimizer());
    }
    Ok(builder.build()?)
}

fn apply(store: &Store, request: &ConfigureRequest) -> Result<()> {
    let snapshot = store.snapshot();
    let trained = floats_matching(&snapshot, &request.unfreeze)?;
    let frozen = &floats_matching(&snapshot, &request.freeze)? - &trained;
    // First, since only this depends on the values, and so can fail after the trial.
    store.unfreeze(trained)?;
    store.freeze(frozen)?;

    request.rule.iter().try_for_each(|rule| change_all(store, rule))?;
    let mut chosen = HashSet::new();
    for GroupChange { pattern, rule } in &request.groups {
        let matches = floats_matching(&snapshot, std::slice::from_ref(pattern))?;
        if matches.iter().all(|name| store.group(name).is_err()) {
            let message = format!("{pattern:?} matches only frozen tensors: unfreeze them too");
            return Err(ErrorKind::Invalid.because(message));
        }
        let rule = rule.clone().unwrap_or_default();
        for group in store.split_groups(&matches - &chosen)? {
            group.set_optimizer(rule.applied_to(group.optimizer())?)?;
        }
        chosen.extend(matches);
    }

    request.clip()?.into_iter().try_for_each(|clip| store.set_clip(clip))?;
    let schedule = request.schedule.map(|change| change.applied_to(store.schedule()));
    Ok(schedule.into_iter().try_for_each(|schedule| store.set_schedule(schedule))?)
}

fn change_all(store: &Store, rule: &RuleChange) -> Result<()> {
    let groups = store.groups();
    let default = groups[0].optimizer();
    for group in groups {
        let own = group.optimizer();
        group.set_optimizer(rule.shared_by(own, default).applied_to(own)?)?;
    }
    Ok(rule.learning_rate.into_iter().try_for_each(|rate| store.set_learning_rate(rate))?)
}

fn floats_matching<'a>(snapshot: &'a Snapshot, patterns: &[String]) -> Result<HashSet<&'a str>> {
    let mut names = HashSet::new();
    for pattern in patterns {
        let found = Selection::pattern(pattern).find(snapshot)?.into_iter();
        names.extend(found.filter(|it| it.data_type() == DataType::F32).map(|it| it.name()));
    }
    Ok(names)
}
