//! What happens to a gradient before the rule sees it: scaling, then clipping.

use crate::error::{Result, require};
use crate::simd::{Isa, Lanes};

/// A limit on gradients. It applies after any gradient scale, and before weight decay. A limit of
/// infinity on a norm clips nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Clip {
    /// Scales all gradients of a push so that their joint L2 norm is at most this, as PyTorch's
    /// `clip_grad_norm_`.
    GlobalNorm(f64),
    /// Scales each tensor's gradient so that its own L2 norm is at most this.
    TensorNorm(f64),
    /// Clamps each value to within this of zero, as PyTorch's `clip_grad_value_`.
    Value(f64),
}

impl Clip {
    /// The factor by which this clip scales a gradient whose norm is `norm`: at most 1, and
    /// always 1 for [`Clip::Value`].
    pub fn factor(self, norm: f64) -> f64 {
        match self {
            Self::GlobalNorm(limit) | Self::TensorNorm(limit) => (limit / (norm + 1e-6)).min(1.0),
            Self::Value(_) => 1.0,
        }
    }

    pub(crate) fn check(self) -> Result<()> {
        let (Self::GlobalNorm(limit) | Self::TensorNorm(limit) | Self::Value(limit)) = self;
        let valid = limit > 0.0 && (limit as f32).is_normal();
        let expected = "a limit above 0 that is finite as an f32, or for a norm infinity";
        require(valid || (self.needs_norm() && limit == f64::INFINITY), "clip", self, expected)
    }

    /// Whether the whole gradient must be read before any of it is applied.
    pub(crate) fn needs_norm(self) -> bool {
        !matches!(self, Self::Value(_))
    }
}

pub(crate) fn check_scale(scale: f64) -> Result<()> {
    let valid = (0.0..=f64::from(f32::MAX)).contains(&scale);
    require(valid, "gradient scale", scale, "a number of at least 0 that is finite as an f32")
}

/// A scale and a clip, as the kernels apply them to each value.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shaping {
    scale: f32,
    /// A second factor, for a scale too small for one `f32`.
    rest: f32,
    bound: f32,
}

impl Shaping {
    /// `scale` includes the factor of a clip by norm.
    #[inline]
    pub(super) fn new(scale: f64, clip: Option<Clip>, negate: bool) -> Self {
        let sign = if negate { -1.0 } else { 1.0 };
        let bound = if let Some(Clip::Value(limit)) = clip { limit as f32 } else { f32::INFINITY };
        if scale >= f64::from(f32::MIN_POSITIVE) {
            Self { scale: sign * scale as f32, rest: 1.0, bound }
        } else {
            Self { scale: sign * scale.sqrt() as f32, rest: scale.sqrt() as f32, bound }
        }
    }

    /// Whether it is a single multiplication.
    #[inline(always)]
    pub(super) fn is_plain(self) -> bool {
        self.rest == 1.0 && self.bound == f32::INFINITY
    }

    #[inline(always)]
    pub(super) fn apply<I: Isa, const PLAIN: bool>(self, isa: I, gradient: I::F32) -> I::F32 {
        let scaled = gradient * isa.splat(self.scale);
        if PLAIN {
            return scaled;
        }
        let (rest, bound) = (isa.splat(self.rest), self.bound);
        (scaled * rest).at_most(isa.splat(bound)).at_least(isa.splat(-bound))
    }
}
