//! What a group's handles share, and the two ways in which its epoch changes.

use std::sync::Arc;

use super::desk::Desk;
use super::gate::{Epoch, EpochGate, Members};
use super::link::LinkTable;
use super::operation::Abandoned;
use super::roster::GroupRoster;
use super::settings::Settings;
use crate::error::Result;

pub(super) struct GroupInner<T> {
    pub(super) gate: EpochGate<Desk<T>, GroupRoster>,
    pub(super) links: LinkTable,
    pub(super) settings: Settings,
}

impl<T> GroupInner<T> {
    /// Begins an epoch with the members that `next` gives, and wakes whoever waited in the last.
    /// Gives the number of calls abandoned before it.
    pub(super) fn change(
        &self,
        next: impl Fn(&Members<Desk<T>>) -> Result<Members<Desk<T>>>,
    ) -> Result<u64> {
        let ended = self.gate.change(|Epoch { members, value, .. }| {
            let members = next(members)?;
            let roster =
                GroupRoster::new(&self.settings, &self.links, &members.ranks, Some(value))?;
            Ok((members, roster))
        })?;
        ended.members.wake();
        Ok(ended.value.abandoned_calls())
    }

    /// Records in a new epoch that the member at `desk` gives `call` up, unless another has.
    pub(super) fn abandon(&self, rank: usize, desk: &Arc<Desk<T>>, call: &Abandoned) -> Result<()> {
        let ended = self.gate.try_change(|Epoch { members, value, .. }| {
            members.find(rank, desk).map_err(Some)?;
            match value.abandoned_calls() < call.count {
                true => Ok((members.same(), value.abandoning(call.clone()))),
                false => Err(None),
            }
        });
        match ended {
            Ok(ended) => ended.members.wake(),
            Err(None) => {}
            Err(Some(evicted)) => return Err(evicted),
        }
        Ok(())
    }
}
