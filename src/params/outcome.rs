//! How a push ended.

/// How a push that was not refused ended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// It made a new version.
    Applied(Receipt),
    /// All its keys were done already, so nothing changed.
    Duplicate,
}

impl Outcome {
    /// The receipt, unless the push was a duplicate.
    pub fn receipt(self) -> Option<Receipt> {
        match self {
            Self::Applied(receipt) => Some(receipt),
            Self::Duplicate => None,
        }
    }
}

/// Proof that a push was applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Receipt {
    version: u64,
    grad_norm: f64,
    staleness: Option<u64>,
}

impl Receipt {
    #[inline]
    pub(crate) fn new(version: u64, grad_norm: f64, staleness: Option<u64>) -> Self {
        Self { version, grad_norm, staleness }
    }

    /// The version that the push made.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The L2 norm of all its gradients together, after the scale and before clipping.
    pub fn grad_norm(&self) -> f64 {
        self.grad_norm
    }

    /// How many versions came between the snapshot that it was computed on and the push, if it
    /// named one.
    pub fn staleness(&self) -> Option<u64> {
        self.staleness
    }
}
