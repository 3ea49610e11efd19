//! Saving an optimizer with its variables, and going on from that.
//!
//! An optimizer knows its variables only by position, and `VarMap::all_vars` gives another order in
//! every process. So the metadata has the name that goes with each position.

use std::collections::HashMap;

use candle_nn::VarMap;
use paceline::checkpoint::Checkpoint;
use paceline::params::Selection;

use crate::error::{Error, Result};
use crate::in_place::InPlace;
use crate::reading::storage_address;
use crate::replica::{Replica, store_builder};
use crate::rule::Rule;

const SECTION: &str = "candle";

fn key(position: usize) -> String {
    format!("candle.variable.{position}")
}

impl<R: Rule> InPlace<R> {
    /// A checkpoint with a copy of the weights in `vars`, and this optimizer's moments and step
    /// counts. `vars` must name every variable that it trains. Add metadata if you like, and save it.
    pub fn checkpoint(&self, vars: &VarMap) -> Result<Checkpoint<'_>> {
        let weights = store_builder(vars)?.freeze_matching(Selection::pattern("*")).build()?;
        let checkpoint = Checkpoint::new().store(&weights).model_state(SECTION, &self.state);
        let names = self.names(vars)?.into_iter().enumerate();
        Ok(names.fold(checkpoint, |it, (position, name)| it.metadata(key(position), name)))
    }

    /// Sets the weights in `vars`, and the moments and step counts, to those of a
    /// [`checkpoint`](Self::checkpoint) that has been loaded. The settings stay as they are now.
    /// If the checkpoint is of other variables, neither they nor the optimizer change.
    pub fn restore(&mut self, vars: &VarMap, checkpoint: &mut Checkpoint<'_>) -> Result<()> {
        let mut state = checkpoint.take_model_state(SECTION)?;
        let mut unsaved: HashMap<_, _> = self.names(vars)?.into_iter().zip(0..).collect();
        let mut saved_at = vec![0; self.variables.len()];
        for (position, saved) in state.tensors().enumerate() {
            let name = checkpoint.take_metadata(&key(position))?;
            let same = |&at: &usize| self.variables[at].layout() == (saved.len, saved.format);
            let at = unsaved.remove(&name).filter(same);
            saved_at[at.ok_or_else(|| Error::OtherVariables { name })?] = position;
        }
        if let Some(name) = unsaved.into_keys().min() {
            return Err(Error::OtherVariables { name });
        }
        state.set_group(0, self.state.groups()[0])?;
        state.set_clip(self.state.clip())?;
        state.set_threads(&self.threads);
        let weights = checkpoint.take_store()?.build()?;
        // Making a replica sets its variables.
        Replica::new(vars, &weights)?;

        // In the saved order, so that the norm is summed as it was.
        let mut variables: Vec<_> = saved_at.into_iter().zip(self.variables.drain(..)).collect();
        variables.sort_by_key(|(position, _)| *position);
        self.variables.extend(variables.into_iter().map(|(_, variable)| variable));
        self.state = state;
        Ok(())
    }

    /// The name in `vars` of each variable. Tied weights go by the first of theirs.
    fn names(&self, vars: &VarMap) -> Result<Vec<String>> {
        let named = vars.data().lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let mut names: Vec<_> =
            named.iter().map(|(name, var)| (name, storage_address(var))).collect();
        names.sort_by(|a, b| b.cmp(a));
        let names: HashMap<_, _> =
            names.into_iter().map(|(name, address)| (address, name)).collect();
        let name = |variable: &crate::variable::Variable| {
            let name = names.get(&storage_address(&variable.var)).map(|name| name.to_string());
            name.ok_or_else(|| Error::Unnamed { what: variable.label.clone() })
        };
        self.variables.iter().map(name).collect()
    }
}
