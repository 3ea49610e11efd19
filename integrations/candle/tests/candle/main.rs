//! The optimizer and the bridge, against candle itself.

mod checkpoint;
mod in_place;
mod replica;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Shape, Tensor, Var};
use candle_nn::{Linear, VarMap};

const CPU: &Device = &Device::Cpu;

/// Uniform from -1 to 1.
fn random(seed: u64, shape: impl Into<Shape>) -> Tensor {
    let (mut rng, shape) = (fastrand::Rng::with_seed(seed), shape.into());
    let values = (0..shape.elem_count()).map(|_| 2.0 * rng.f32() - 1.0).collect();
    Tensor::from_vec(values, shape, CPU).unwrap()
}

fn var(values: &[f32]) -> Var {
    Var::new(values, CPU).unwrap()
}

fn tensor(values: &[f32]) -> Tensor {
    Tensor::new(values, CPU).unwrap()
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

fn gradients<'a>(pairs: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut store = GradStore::default();
    for (var, gradient) in pairs {
        store.insert(var, gradient);
    }
    store
}

fn var_map<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a Var)>) -> VarMap {
    let vars = VarMap::new();
    let named = pairs.into_iter().map(|(name, var)| (name.to_owned(), var.clone()));
    vars.data().lock().unwrap().extend(named);
    vars
}

/// Views of the shape [3, 4] that are not the whole of their storage in order.
fn views() -> [Tensor; 4] {
    [
        random(1, (4, 3)).t().unwrap(),
        random(2, (3, 9)).narrow(1, 2, 4).unwrap(),
        random(3, (1, 4)).broadcast_as((3, 4)).unwrap(),
        random(4, (7, 4)).narrow(0, 2, 3).unwrap(),
    ]
}

/// Two layers, with the same weights each time.
struct Net([Var; 4]);

impl Net {
    const NAMES: [&str; 4] = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"];

    fn new() -> Self {
        let tensors = [random(1, (19, 7)), random(2, 19), random(3, (3, 19)), random(4, 3)];
        Self(tensors.map(|tensor| Var::from_tensor(&tensor).unwrap()))
    }

    fn vars(&self) -> VarMap {
        var_map(Self::NAMES.into_iter().zip(&self.0))
    }

    fn loss(&self, batch: u64) -> Tensor {
        let [w1, b1, w2, b2] = self.0.each_ref().map(|var| var.as_tensor().clone());
        let hidden = Linear::new(w1, Some(b1)).forward(&random(10 + batch, (8, 7))).unwrap();
        let output = Linear::new(w2, Some(b2)).forward(&hidden.tanh().unwrap()).unwrap();
        candle_nn::loss::mse(&output, &random(!batch, (8, 3))).unwrap()
    }

    /// The largest difference between any two weights in the same place.
    fn distance(&self, other: &Self) -> f32 {
        let [ours, theirs] = [self, other].map(|net| net.0.iter().flat_map(|var| floats(var)));
        ours.zip(theirs).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
    }
}
