//! A model's weights and gradients, laid out as a framework's are, and their step.

use paceline::optim::{Buffers, Clip, ModelState, Optimizer, WeightFormat};
use paceline::params::{Gradients, Store, StoreBuilder};
use paceline::{Threads, Values, ValuesMut};

use crate::Result;
use crate::optim::random;
use crate::shapes::Shapes;

/// Every gradient here has a larger norm, so the clip always bites.
pub const CLIP: Clip = Clip::GlobalNorm(1.0);

/// `len` random floats, aligned and on huge pages, as the peers' are.
pub fn floats(len: usize) -> Gradients {
    let store = Store::builder()
        .tensor("0", [len], vec![0.0; len])
        .optimizer(paceline::optim::Sgd::new(0.0));
    let mut floats = store.build().and_then(|store| store.new_gradients()).unwrap();
    let pattern = random(len.min(1 << 16));
    for part in floats.as_mut_slice().chunks_mut(pattern.len().max(1)) {
        part.copy_from_slice(&pattern[..part.len()]);
    }
    floats
}

pub struct Model {
    pub state: ModelState,
    format: WeightFormat,
    /// With bf16, each float is two values.
    weights: Vec<Gradients>,
    gradients: Vec<Gradients>,
}

impl Model {
    pub fn new(
        shapes: &Shapes,
        optimizer: impl Into<Optimizer>,
        format: WeightFormat,
    ) -> Result<Self> {
        let mut state = ModelState::new();
        let group = state.add_group(optimizer)?;
        state.set_clip(CLIP)?;
        let tensor = |&len: &usize| {
            let mut values = floats(if format == WeightFormat::F32 { len } else { len / 2 });
            if format != WeightFormat::F32 {
                let twice = |it: &mut f32| *it = f32::from_bits((it.to_bits() >> 16) * 0x1_0001);
                values.as_mut_slice().iter_mut().for_each(twice);
            }
            values
        };
        for (index, &len) in shapes.lens.iter().enumerate() {
            state.add_tensor(index.to_string(), len, format, group)?;
        }
        let [weights, gradients] = [(); 2].map(|()| shapes.lens.iter().map(tensor).collect());
        Ok(Self { state, format, weights, gradients })
    }

    pub fn on(&mut self, threads: usize) -> Result<&mut Self> {
        self.state.set_threads(&Threads::new(threads)?);
        Ok(self)
    }

    /// A guarded step with the clip.
    pub fn step(&mut self) -> f64 {
        let buffers = self.weights.iter_mut().zip(&self.gradients).map(|(weights, gradient)| {
            let (weights, gradient) = (weights.as_mut_slice(), gradient.as_slice());
            match self.format {
                WeightFormat::F32 => Buffers::new(weights, gradient),
                _ => Buffers::new(
                    ValuesMut::Bf16(bytemuck::cast_slice_mut(weights)),
                    Values::Bf16(bytemuck::cast_slice(gradient)),
                ),
            }
        });
        self.state.step(buffers.enumerate()).unwrap()
    }

    /// A store of the same weights, with the clip.
    pub fn store(&self, optimizer: impl Into<Optimizer>, threads: usize) -> Result<Store> {
        let builder =
            Store::builder().optimizer(optimizer).clip(CLIP).threads(&Threads::new(threads)?);
        let add = |builder: StoreBuilder, (index, values): (usize, &Gradients)| {
            builder.tensor(index.to_string(), [values.as_slice().len()], values.as_slice())
        };
        Ok(self.weights.iter().enumerate().fold(builder, add).build()?)
    }
}

/// Pushes a gradient for every tensor.
pub fn pusher(store: Store) -> Result<impl FnMut()> {
    let mut gradients = store.new_gradients()?;
    let len = gradients.as_slice().len();
    gradients.as_mut_slice().copy_from_slice(floats(len).as_slice());
    Ok(move || _ = store.push(&gradients).unwrap())
}
