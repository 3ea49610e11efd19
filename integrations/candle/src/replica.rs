//! The bridge between a `VarMap` and a store.

use std::sync::PoisonError;

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_nn::VarMap;
use paceline::Values;
use paceline::params::{
    Gradients, Outcome, Push, Receipt, Snapshot, Store, StoreBuilder, TensorId,
};
use paceline::pod::Update;

use crate::error::{Error, Result};
use crate::reading::{Reading, with_f32};
use crate::variable::Variable;

/// Begins a store with a copy of every variable of floats, under its name, in the order of the
/// names. Half precision is widened to f32.
pub fn store_builder(vars: &VarMap) -> Result<StoreBuilder> {
    variables(vars)?.into_iter().try_fold(Store::builder(), |builder, (name, variable)| {
        with_f32(&variable.var, |values| builder.tensor(name, variable.var.dims(), values))
    })
}

/// One thread's copy of a store's weights, in the variables of a model of its own.
///
/// ```
/// use candle_core::{DType, Device};
/// use candle_nn::{Init, VarMap};
/// use paceline::optim::Sgd;
/// use paceline_candle::{Replica, store_builder};
///
/// let vars = VarMap::new();
/// let w = vars.get(2, "w", Init::Const(1.0), DType::F32, &Device::Cpu)?;
/// let store = store_builder(&vars)?.optimizer(Sgd::new(0.25)).build()?;
///
/// let mut replica = Replica::new(&vars, &store)?;
/// replica.push(&w.sqr()?.sum_all()?.backward()?)?;
/// replica.refresh(&store.snapshot())?;
/// assert_eq!(w.to_vec1::<f32>()?, [0.5, 0.5]);
/// # Ok::<(), paceline_candle::Error>(())
/// ```
#[derive(Debug)]
pub struct Replica {
    store: Store,
    /// In the order of the names.
    links: Vec<Link>,
    /// Of the snapshot that the variables were last refreshed from.
    incarnation: u64,
    version: u64,
}

/// A variable, and its tensor in the store.
#[derive(Debug)]
struct Link {
    name: String,
    variable: Variable,
    id: TensorId,
    role: Role,
}

/// What a push carries for a variable.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Gradient,
    Values,
    Nothing,
}

impl Replica {
    /// Ties each variable of floats that `vars` has now to the store's tensor of the same name and
    /// shape, and sets it to the current version. The store may have more tensors.
    pub fn new(vars: &VarMap, store: &Store) -> Result<Self> {
        let snapshot = store.snapshot();
        let link = |(name, variable): (String, Variable)| {
            let tensor = snapshot.info(&name)?;
            if variable.var.dims() != tensor.shape() {
                let [shape, expected] = [variable.var.dims(), tensor.shape()].map(<[_]>::to_vec);
                return Err(Error::Shape { what: variable.label, shape, expected });
            }
            Ok(Link { name, variable, id: tensor.id(), role: Role::Gradient })
        };
        let links = variables(vars)?.into_iter().map(link).collect::<Result<_>>()?;
        let mut replica = Self { store: store.clone(), links, incarnation: 0, version: 0 };
        replica.refresh(&snapshot)?;
        Ok(replica)
    }

    /// Makes every push and update assign the values of these variables, in place of a gradient: for running
    /// statistics, which the forward pass of a batch norm changes.
    pub fn assigning(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        for name in names {
            let name = name.as_ref();
            let found = self.links.binary_search_by(|link| link.name.as_str().cmp(name));
            let at = found.map_err(|_| Error::UnknownVariable { name: name.to_owned() })?;
            self.links[at].role = Role::Values;
        }
        Ok(self)
    }

    /// Copies a snapshot of the store into the variables' own memory, in their precision.
    ///
    /// It also takes over which tensors are frozen. The backward pass reads the variables too, so
    /// do not refresh between the two passes.
    pub fn refresh(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.links.iter().try_for_each(|link| snapshot.get(link.id).map(drop))?;
        for link in &mut self.links {
            link.variable.write(|values| snapshot.copy_to(link.id, values))?;
            if link.role != Role::Values {
                let is_frozen = snapshot.info(link.id)?.is_frozen();
                link.role = if is_frozen { Role::Nothing } else { Role::Gradient };
            }
        }
        (self.incarnation, self.version) = (snapshot.incarnation(), snapshot.version());
        Ok(())
    }

    /// Pushes the gradients of the variables, as computed on the last refresh. A variable that has
    /// none, or that the store has frozen, sits the push out.
    pub fn push(&self, gradients: &GradStore) -> Result<Receipt> {
        let outcome = self.commit(self.store.prepare(), gradients)?;
        Ok(outcome.receipt().expect("only keys make a duplicate"))
    }

    /// As [`push`](Self::push), within a push that you have begun: one with keys, a scale or a
    /// limit on staleness, or a worker's.
    pub fn commit(&self, push: Push<'_>, gradients: &GradStore) -> Result<Outcome> {
        let gradients = self.gradients(gradients)?;
        let gradients: Vec<_> = gradients.iter().map(|(id, it)| (*id, Reading::new(it))).collect();
        let assigned = self.with_role(Role::Values);
        let assigned: Vec<_> = assigned.map(|it| (it.id, Reading::new(&it.variable.var))).collect();
        let push = push.gradients(values(&gradients)?).assign(values(&assigned)?);
        Ok(push.computed_at(self.incarnation, self.version).commit()?)
    }

    /// Gives the update of a pod's [lease](paceline::pod::Lease::split) what a push would carry: the
    /// gradients that there are, and the values of the [assigned](Self::assigning) variables.
    ///
    /// An error can leave the update partly filled, so drop the lease then.
    pub fn fill_update(&self, update: &mut Update<'_>, gradients: &GradStore) -> Result<()> {
        for (id, gradient) in self.gradients(gradients)? {
            let to = update.gradient_mut(id)?;
            with_f32(&gradient, |values| to.copy_from_slice(values))?;
        }
        for link in self.with_role(Role::Values) {
            update.assign(link.id, Reading::new(&link.variable.var).values()?)?;
        }
        Ok(())
    }

    /// Copies the gradients into a buffer of the store's, and leaves the rest of the buffer as it
    /// is. In a lease's buffer that is zero, so prefer [`fill_update`](Self::fill_update) there.
    pub fn fill(&self, buffer: &mut Gradients, gradients: &GradStore) -> Result<()> {
        let gradients = self.gradients(gradients)?;
        gradients.iter().try_for_each(|(id, _)| buffer.get(id).map(drop))?;
        for (id, gradient) in gradients {
            let to = buffer.get_mut(id)?;
            with_f32(&gradient, |values| to.copy_from_slice(values))?;
        }
        Ok(())
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Link> {
        self.links.iter().filter(move |link| link.role == role)
    }

    fn gradients(&self, gradients: &GradStore) -> Result<Vec<(TensorId, Tensor)>> {
        let mut found = Vec::with_capacity(self.links.len());
        for link in self.with_role(Role::Gradient) {
            found.extend(link.variable.gradient(gradients)?.map(|gradient| (link.id, gradient)));
        }
        if found.is_empty() { Err(Error::NoGradients) } else { Ok(found) }
    }
}

fn values<'a>(readings: &'a [(TensorId, Reading<'_>)]) -> Result<Vec<(TensorId, Values<'a>)>> {
    readings.iter().map(|(id, reading)| Ok((*id, reading.values()?))).collect()
}

/// The variables of floats, in the order of their names: a `VarMap`'s own differs from run to run.
fn variables(vars: &VarMap) -> Result<Vec<(String, Variable)>> {
    // A panic under the lock leaves the map itself whole.
    let mut all =
        Vec::from_iter(vars.data().lock().unwrap_or_else(PoisonError::into_inner).clone());
    all.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    let mut floats = Vec::with_capacity(all.len());
    for (name, var) in all {
        let label = format!("variable {name:?}");
        floats.extend(Variable::new(var, label)?.map(|variable| (name, variable)));
    }
    if floats.is_empty() { Err(Error::NoVariables) } else { Ok(floats) }
}
