//! The arithmetic of each rule, written once for any lanes.
//!
//! There is no fused multiply-add and no approximate reciprocal here, so every instruction set
//! gives the same bits.

use super::column::MOMENTS;
use crate::simd::{Isa, Lanes};

/// A rule's arithmetic on one vector of weights, in three stages that the loop overlaps.
pub(super) trait Arithmetic: Copy {
    const MOMENTS: usize;
    /// Whether the last moment is a velocity of the divided step, which the third stage updates.
    const LATE_VELOCITY: bool = false;
    /// Whether its loop is short enough to gain from a copy without what most steps do not need.
    const HAS_PLAIN_LOOP: bool = false;

    /// Updates the moments. Gives the step, and the square that divides it.
    fn moments<I: Isa>(self, isa: I, g: I::F32, moments: &mut [I::F32; MOMENTS]) -> [I::F32; 2];

    /// Turns that square into the divisor.
    #[inline(always)]
    fn divisor<I: Isa>(self, _isa: I, square: I::F32) -> I::F32 {
        square
    }

    /// The new weights. A rule that divides by nothing ignores the divisor.
    #[inline(always)]
    fn weights<I: Isa>(
        self,
        _: I,
        w: I::F32,
        [step, _]: [I::F32; 2],
        _late: &mut I::F32,
    ) -> I::F32 {
        w - step
    }
}

/// `keep` times a mean, plus `take` times what is new.
#[derive(Clone, Copy, Debug)]
pub(super) struct Decay {
    pub(super) keep: f32,
    pub(super) take: f32,
}

impl Decay {
    pub(super) fn new(beta: f64) -> Self {
        Self { keep: beta as f32, take: (1.0 - beta) as f32 }
    }

    #[inline(always)]
    fn mean<I: Isa>(self, isa: I, mean: I::F32, g: I::F32) -> I::F32 {
        isa.splat(self.keep) * mean + isa.splat(self.take) * g
    }

    #[inline(always)]
    fn mean_square<I: Isa>(self, isa: I, mean: I::F32, g: I::F32) -> I::F32 {
        isa.splat(self.keep) * mean + isa.splat(self.take) * g * g
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Descent {
    pub(super) rate: f32,
}

impl Arithmetic for Descent {
    const MOMENTS: usize = 0;
    const HAS_PLAIN_LOOP: bool = true;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, _: &mut [I::F32; MOMENTS]) -> [I::F32; 2] {
        [isa.splat(self.rate) * g; 2]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Momentum {
    pub(super) rate: f32,
    pub(super) decay: Decay,
    pub(super) nesterov: bool,
}

impl Arithmetic for Momentum {
    const MOMENTS: usize = 1;
    const HAS_PLAIN_LOOP: bool = true;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, [v, ..]: &mut [I::F32; MOMENTS]) -> [I::F32; 2] {
        *v = self.decay.mean(isa, *v, g);
        let direction = if self.nesterov { g + isa.splat(self.decay.keep) * *v } else { *v };
        [isa.splat(self.rate) * direction; 2]
    }
}

/// Adam, AdamW and rectified RAdam. With `AMSGRAD`, the largest mean square so far divides.
#[derive(Clone, Copy, Debug)]
pub(super) struct Adam<const AMSGRAD: bool> {
    pub(super) rate: f32,
    pub(super) eps: f32,
    pub(super) shrink: f32,
    pub(super) decays: [Decay; 2],
}

impl<const AMSGRAD: bool> Arithmetic for Adam<AMSGRAD> {
    const MOMENTS: usize = 2 + AMSGRAD as usize;
    const HAS_PLAIN_LOOP: bool = !AMSGRAD;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, moments: &mut [I::F32; MOMENTS]) -> [I::F32; 2] {
        let m = self.decays[0].mean(isa, moments[0], g);
        let v = self.decays[1].mean_square(isa, moments[1], g);
        let square = if AMSGRAD { v.at_least(moments[2]) } else { v };
        *moments = [m, v, square];
        [isa.splat(self.rate) * m, square]
    }

    #[inline(always)]
    fn divisor<I: Isa>(self, isa: I, square: I::F32) -> I::F32 {
        square.sqrt() + isa.splat(self.eps)
    }

    #[inline(always)]
    fn weights<I: Isa>(self, isa: I, w: I::F32, [step, by]: [I::F32; 2], _: &mut I::F32) -> I::F32 {
        w * isa.splat(self.shrink) - step / by
    }
}

/// Adam's moments with a step that mixes the gradient and its mean: NAdam, and RAdam's first
/// steps, whose divisor is the constant `eps`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mixed {
    /// Of the mean and of the gradient.
    pub(super) rates: [f32; 2],
    /// The multiple of the root in the divisor.
    pub(super) root: f32,
    pub(super) eps: f32,
    pub(super) shrink: f32,
    pub(super) decays: [Decay; 2],
}

impl Arithmetic for Mixed {
    const MOMENTS: usize = 2;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, [m, v, _]: &mut [I::F32; MOMENTS]) -> [I::F32; 2] {
        (*m, *v) = (self.decays[0].mean(isa, *m, g), self.decays[1].mean_square(isa, *v, g));
        [isa.splat(self.rates[0]) * *m + isa.splat(self.rates[1]) * g, *v]
    }

    #[inline(always)]
    fn divisor<I: Isa>(self, isa: I, square: I::F32) -> I::F32 {
        square.sqrt() * isa.splat(self.root) + isa.splat(self.eps)
    }

    #[inline(always)]
    fn weights<I: Isa>(self, isa: I, w: I::F32, [step, by]: [I::F32; 2], _: &mut I::F32) -> I::F32 {
        w * isa.splat(self.shrink) - step / by
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Adagrad {
    pub(super) rate: f32,
    pub(super) eps: f32,
}

impl Arithmetic for Adagrad {
    const MOMENTS: usize = 1;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, [sum, ..]: &mut [I::F32; MOMENTS]) -> [I::F32; 2] {
        *sum = *sum + g * g;
        [isa.splat(self.rate) * g, *sum]
    }

    #[inline(always)]
    fn divisor<I: Isa>(self, isa: I, square: I::F32) -> I::F32 {
        square.sqrt() + isa.splat(self.eps)
    }

    #[inline(always)]
    fn weights<I: Isa>(self, _: I, w: I::F32, [step, by]: [I::F32; 2], _: &mut I::F32) -> I::F32 {
        w - step / by
    }
}

/// The coefficients of RMSprop, which its four forms share.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rms {
    pub(super) rate: f32,
    pub(super) eps: f32,
    pub(super) decay: Decay,
    pub(super) momentum: f32,
    /// The share of the mean square below which a variance is only the rounding of the moments.
    pub(super) resolution: f32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RmsProp<const CENTERED: bool, const MOMENTUM: bool>(pub(super) Rms);

impl<const CENTERED: bool, const MOMENTUM: bool> Arithmetic for RmsProp<CENTERED, MOMENTUM> {
    const MOMENTS: usize = 1 + CENTERED as usize + MOMENTUM as usize;
    const LATE_VELOCITY: bool = MOMENTUM;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, [v, m, _]: &mut [I::F32; MOMENTS]) -> [I::F32; 2] {
        *v = self.0.decay.mean_square(isa, *v, g);
        if !CENTERED {
            return [g, *v];
        }
        *m = self.0.decay.mean(isa, *m, g);
        [g, (*v - *m * *m).at_least(*v * isa.splat(self.0.resolution))]
    }

    #[inline(always)]
    fn divisor<I: Isa>(self, isa: I, square: I::F32) -> I::F32 {
        square.sqrt() + isa.splat(self.0.eps)
    }

    #[inline(always)]
    fn weights<I: Isa>(self, isa: I, w: I::F32, [g, by]: [I::F32; 2], late: &mut I::F32) -> I::F32 {
        *late = if MOMENTUM { isa.splat(self.0.momentum) * *late + g / by } else { g / by };
        w - isa.splat(self.0.rate) * *late
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Lion {
    pub(super) rate: f32,
    pub(super) shrink: f32,
    /// Of the direction and of the mean.
    pub(super) decays: [Decay; 2],
}

impl Arithmetic for Lion {
    const MOMENTS: usize = 1;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, [m, ..]: &mut [I::F32; MOMENTS]) -> [I::F32; 2] {
        let direction = self.decays[0].mean(isa, *m, g);
        *m = self.decays[1].mean(isa, *m, g);
        // The sign: twice this factor takes anything but zero beyond 1.
        let huge = isa.splat(1e30);
        let sign = (direction * huge * huge).at_most(isa.splat(1.0)).at_least(isa.splat(-1.0));
        [isa.splat(self.rate) * sign; 2]
    }

    #[inline(always)]
    fn weights<I: Isa>(self, isa: I, w: I::F32, [step, _]: [I::F32; 2], _: &mut I::F32) -> I::F32 {
        w * isa.splat(self.shrink) - step
    }
}
