//! The network: linear, ReLU, linear, trained on softmax cross-entropy.
//!
//! Its tensors have the names and shapes of a PyTorch module with layers `fc1` and `fc2`.

use paceline::params::{Snapshot, Store, StoreBuilder};

use crate::data::{Dataset, Samples};

const HIDDEN: usize = 256;
pub const TENSORS: [&str; 4] = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"];

/// In the order of [`TENSORS`].
pub type Weights<'a> = [&'a [f32]; 4];

pub fn weights(snapshot: &Snapshot) -> paceline::Result<Weights<'_>> {
    let [w1, b1, w2, b2] = TENSORS.map(|name| snapshot.get(name));
    Ok([w1?, b1?, w2?, b2?])
}

/// The untrained tensors: uniform within one over the root of the layer's inputs.
pub fn new(data: &Dataset, seed: u64) -> StoreBuilder {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let layers = [(HIDDEN, data.features), (data.classes, HIDDEN)];
    let shapes = layers.into_iter().flat_map(|(outputs, inputs)| {
        [vec![outputs, inputs], vec![outputs]].map(|shape| (shape, (inputs as f32).sqrt()))
    });
    TENSORS.into_iter().zip(shapes).fold(Store::builder(), |builder, (name, (shape, root))| {
        let values = (0..shape.iter().product()).map(|_| (2.0 * rng.f32() - 1.0) / root);
        builder.tensor(name, &shape, values.collect::<Vec<_>>())
    })
}

/// The CRC-32 of the weights' little-endian bytes.
pub fn checksum(weights: Weights<'_>) -> u32 {
    let bytes: Vec<u8> = weights.concat().iter().flat_map(|value| value.to_le_bytes()).collect();
    crc32fast::hash(&bytes)
}

/// One thread's room for activations.
#[derive(Default)]
pub struct Mlp {
    hidden: Vec<f32>,
    logits: Vec<f32>,
    hidden_error: Vec<f32>,
}

impl Mlp {
    /// The share of `samples` that `weights` classify correctly.
    pub fn accuracy(&mut self, weights: Weights<'_>, samples: &Samples) -> f64 {
        let (features, classes) = (weights[0].len() / HIDDEN, weights[3].len());
        let mut correct = 0;
        for (pixels, labels) in
            samples.pixels.chunks(512 * features).zip(samples.labels.chunks(512))
        {
            self.forward(weights, pixels);
            for (logits, &label) in self.logits.chunks(classes).zip(labels) {
                let best = (0..classes).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
                correct += usize::from(best == Some(label.into()));
            }
        }
        correct as f64 / samples.len() as f64
    }

    /// Writes the gradient of the mean loss over `batch`, and gives that loss.
    #[allow(dead_code, reason = "a trainer may call the two passes itself")]
    pub fn gradient(&mut self, weights: Weights<'_>, batch: &Samples, out: [&mut [f32]; 4]) -> f32 {
        let loss = self.loss(weights, batch);
        self.backward(weights, batch, out);
        loss
    }

    /// The forward pass: the mean loss over `batch`.
    pub fn loss(&mut self, weights: Weights<'_>, batch: &Samples) -> f32 {
        let (rows, classes) = (batch.len(), weights[3].len());
        self.forward(weights, &batch.pixels);

        // The logits become the loss's derivative by them.
        let mut loss = 0.0;
        for (logits, &label) in self.logits.chunks_mut(classes).zip(&batch.labels) {
            let largest = logits.iter().copied().fold(f32::MIN, f32::max);
            let right = logits[usize::from(label)] - largest;
            // The floor keeps subnormal numbers, which are slow, out of the products.
            logits.iter_mut().for_each(|logit| *logit = (*logit - largest).max(-30.0).exp());
            let sum: f32 = logits.iter().sum();
            logits.iter_mut().for_each(|logit| *logit /= sum * rows as f32);
            logits[usize::from(label)] -= 1.0 / rows as f32;
            loss += (sum.ln() - right) / rows as f32;
        }
        loss
    }

    /// Writes the gradient of the [`loss`](Self::loss) that was just computed on `batch`.
    pub fn backward(&mut self, weights: Weights<'_>, batch: &Samples, out: [&mut [f32]; 4]) {
        let [dw1, db1, dw2, db2] = out;
        let (rows, classes) = (batch.len(), db2.len());
        let error = Matrix::new(&self.logits, rows);
        multiply(error.transposed(), Matrix::new(&self.hidden, rows), dw2);
        sum_rows(&self.logits, db2);

        self.hidden_error.resize(self.hidden.len(), 0.0);
        multiply(error, Matrix::new(weights[2], classes), &mut self.hidden_error);
        for (error, &hidden) in self.hidden_error.iter_mut().zip(&self.hidden) {
            *error = if hidden > 0.0 { *error } else { 0.0 };
        }
        let error = Matrix::new(&self.hidden_error, rows);
        multiply(error.transposed(), Matrix::new(&batch.pixels, rows), dw1);
        sum_rows(&self.hidden_error, db1);
    }

    fn forward(&mut self, [w1, b1, w2, b2]: Weights<'_>, pixels: &[f32]) {
        linear(pixels, w1, b1, &mut self.hidden);
        self.hidden.iter_mut().for_each(|value| *value = value.max(0.0));
        linear(&self.hidden, w2, b2, &mut self.logits);
    }
}

fn linear(inputs: &[f32], weight: &[f32], bias: &[f32], outputs: &mut Vec<f32>) {
    let weight = Matrix::new(weight, bias.len());
    let rows = inputs.len() / weight.columns;
    outputs.resize(rows * bias.len(), 0.0);
    multiply(Matrix::new(inputs, rows), weight.transposed(), outputs);
    for row in outputs.chunks_mut(bias.len()) {
        row.iter_mut().zip(bias).for_each(|(output, bias)| *output += bias);
    }
}

fn sum_rows(matrix: &[f32], sums: &mut [f32]) {
    sums.fill(0.0);
    for row in matrix.chunks(sums.len()) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
    }
}

/// A view of a slice whose every element, by rows, columns and strides, lies within it.
#[derive(Clone, Copy)]
struct Matrix<'a> {
    values: &'a [f32],
    rows: usize,
    columns: usize,
    strides: (isize, isize),
}

impl<'a> Matrix<'a> {
    /// `values` in row-major order.
    fn new(values: &'a [f32], rows: usize) -> Self {
        let columns = values.len() / rows;
        Self { values, rows, columns, strides: (columns as isize, 1) }
    }

    fn transposed(self) -> Self {
        let Self { values, rows, columns, strides: (down, across) } = self;
        Self { values, rows: columns, columns: rows, strides: (across, down) }
    }
}

/// Writes `a` times `b` to `product`, in row-major order.
#[allow(unsafe_code)]
fn multiply(a: Matrix<'_>, b: Matrix<'_>, product: &mut [f32]) {
    assert!(a.columns == b.rows && product.len() == a.rows * b.columns);
    // SAFETY: `a` and `b` lie within their slices, `product` has the size just checked, and as a
    // mutable borrow it overlaps neither.
    #[rustfmt::skip]
    unsafe {
        matrixmultiply::sgemm(
            a.rows, a.columns, b.columns,
            1.0, a.values.as_ptr(), a.strides.0, a.strides.1,
            b.values.as_ptr(), b.strides.0, b.strides.1,
            0.0, product.as_mut_ptr(), b.columns as isize, 1,
        );
    };
}
