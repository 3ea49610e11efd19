//! The store that is served, which a client may have to bring.

use std::collections::HashSet;
use std::sync::{Mutex, OnceLock};

use paceline::params::{Snapshot, Store, StoreBuilder};

use super::blocking::lock;
use super::received::Received;
use crate::error::{ErrorKind, Result};
use crate::wire::proto;

pub(super) type Build = Box<dyn FnMut(StoreBuilder) -> paceline::Result<Store> + Send>;

pub(super) struct Model {
    store: OnceLock<Store>,
    /// Clients that race to initialize take turns under this lock. `None` once there is a store.
    build: Mutex<Option<Build>>,
}

impl Model {
    pub(super) fn given(store: Store) -> Self {
        Self { store: store.into(), build: Mutex::new(None) }
    }

    pub(super) fn awaited(build: Build) -> Self {
        Self { store: OnceLock::new(), build: Mutex::new(Some(build)) }
    }

    pub(super) fn store(&self) -> Result<&Store> {
        let message = "the server has no model yet: a client must initialize it";
        self.store.get().ok_or_else(|| ErrorKind::NotInitialized.because(message))
    }

    /// Makes the store, unless another call has by now. It says whether this one did.
    pub(super) fn create(&self, tensors: &[proto::Tensor], data: Received<'_>) -> Result<bool> {
        let mut turn = lock(&self.build);
        let Some(build) = &mut *turn else {
            return require_same(self.store()?, tensors).map(|()| false);
        };
        let mut builder = Store::builder();
        for (at, tensor) in tensors.iter().enumerate() {
            let (shape, data_type) = (tensor.sizes(), tensor.stored_type()?);
            builder = builder.tensor_bytes(&tensor.name, shape, data_type, data.bytes(at));
        }
        data.discard();
        let frozen = tensors.iter().filter(|it| it.frozen).map(|it| &it.name);
        let store = build(builder.freeze(frozen))?;
        self.store.get_or_init(|| store);
        *turn = None;
        Ok(true)
    }
}

/// Refuses tensors whose names, shapes or types are not those of `store`.
pub(super) fn require_same(store: &Store, tensors: &[proto::Tensor]) -> Result<()> {
    let snapshot = store.snapshot();
    let other = |problem: String| {
        Err(ErrorKind::Mismatch.because(format!("the server has another model: {problem}")))
    };
    for tensor in tensors {
        let (name, given) = (&tensor.name, (tensor.stored_type()?, &tensor.sizes()[..]));
        match snapshot.info(name).map(|own| (own.data_type(), own.shape())) {
            Ok(own) if own == given => {}
            Ok(own) => return other(format!("its {name:?} is {own:?}, not {given:?}")),
            Err(_) => return other(format!("it has no tensor {name:?}")),
        }
    }
    let names: HashSet<_> = tensors.iter().map(|tensor| &*tensor.name).collect();
    let extra = snapshot.tensors().iter().find(|own| !names.contains(own.name()));
    extra.map_or(Ok(()), |own| other(format!("it also has {:?}", own.name())))
}

/// The bytes of all tensors.
pub(super) fn size(snapshot: &Snapshot) -> usize {
    snapshot.tensors().iter().map(|it| it.elements() * it.data_type().bytes()).sum()
}
