//! The coefficients of one step of a rule.

use super::arithmetic::{Adagrad, Adam, Decay, Descent, Lion, Mixed, Momentum, Rms};
use super::column::MOMENTS;
use super::format::MomentFormat;
use super::optimizer::{Optimizer, UpdateRule};

/// Subnormal operands are many times slower on some CPUs, and a moment decays into them whenever
/// its gradient stays zero. So every few steps, moments below 2^-100 become zero. That is far
/// enough above the subnormals for neither the steps in between nor a product with the rate to
/// reach them.
const FLOOR: f32 = f32::from_bits((127 - 100) << 23);
const FLUSH_EVERY: u64 = 16;
/// Where a moment is weighed against `eps`, it is flushed only below this share of it too.
const NEGLIGIBLE: f32 = 1e-5;

/// One step of a rule, with its coefficients worked out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Formula {
    pub(super) kind: Kind,
    /// The multiple of the weights that is added to the gradient.
    pub(super) l2: f32,
    /// Moments of a smaller magnitude are stored as zero.
    pub(super) floors: [f32; MOMENTS],
    /// The rule's running product after this step.
    pub(super) product: f32,
    /// The steps before this one.
    pub(super) taken: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Descent(Descent),
    Momentum(Momentum),
    Adam(Adam<false>),
    AmsGrad(Adam<true>),
    Mixed(Mixed),
    Adagrad(Adagrad),
    RmsProp { rms: Rms, centered: bool, momentum: bool },
    Lion(Lion),
}

impl Formula {
    /// The step of `optimizer` that follows `taken` others. `product` is the rule's running product
    /// so far, if it keeps one.
    pub(crate) fn new(optimizer: &Optimizer, taken: u64, mut product: f32) -> Self {
        let (rate, step) = (optimizer.rate, taken.saturating_add(1));
        let (l2, shrink) = match optimizer.rule {
            UpdateRule::Adam { decoupled: true, .. }
            | UpdateRule::NAdam { decoupled: true, .. }
            | UpdateRule::RAdam { decoupled: true, .. }
            | UpdateRule::Lion { .. } => (0.0, (1.0 - rate * optimizer.weight_decay) as f32),
            _ => (optimizer.weight_decay as f32, 1.0),
        };
        let (beta1, beta2) = optimizer.betas().unwrap_or_default();
        let decays = [beta1, beta2].map(Decay::new);
        let correction = |beta| 1.0 - power(beta, step);
        let kind = match optimizer.rule {
            UpdateRule::Sgd { momentum: 0.0, .. } => Kind::Descent(Descent { rate: rate as f32 }),
            UpdateRule::Sgd { momentum, dampening, nesterov } => {
                let take = if taken == 0 { 1.0 } else { (1.0 - dampening) as f32 };
                let decay = Decay { keep: momentum as f32, take };
                Kind::Momentum(Momentum { rate: rate as f32, decay, nesterov })
            }
            UpdateRule::Adam { eps, amsgrad, .. } => {
                // Both bias corrections fold into the rate and eps, which saves a division a value.
                let root = correction(beta2).sqrt();
                let (rate, eps) = ((rate * root / correction(beta1)) as f32, (eps * root) as f32);
                match amsgrad {
                    false => Kind::Adam(Adam { rate, eps, shrink, decays }),
                    true => Kind::AmsGrad(Adam { rate, eps, shrink, decays }),
                }
            }
            UpdateRule::NAdam { eps, momentum_decay, .. } => {
                let mu = |step: f64| beta1 * (1.0 - 0.5 * libm::pow(0.96, step * momentum_decay));
                let (mu, next) = (mu(step as f64), mu(step as f64 + 1.0));
                product = if product < FLOOR { 0.0 } else { product * mu as f32 };
                let (so_far, root) = (f64::from(product), correction(beta2).sqrt());
                let rates = [next / (1.0 - so_far * next), (1.0 - mu) / (1.0 - so_far)];
                let (rates, eps) = (rates.map(|it| (rate * root * it) as f32), (eps * root) as f32);
                Kind::Mixed(Mixed { rates, root: 1.0, eps, shrink, decays })
            }
            UpdateRule::RAdam { eps, .. } => {
                let (rate, second) = (rate / correction(beta1), correction(beta2));
                // The length of the simple moving average that the mean square is like.
                let longest = 2.0 / (1.0 - beta2) - 1.0;
                let length = longest - 2.0 * step as f64 * power(beta2, step) / second;
                if length > 5.0 {
                    let term = |length: f64| (length - 4.0) * (length - 2.0) / length;
                    let rate = (rate * (second * term(length) / term(longest)).sqrt()) as f32;
                    Kind::Adam(Adam { rate, eps: eps as f32, shrink, decays })
                } else {
                    let rates = [rate as f32, 0.0];
                    Kind::Mixed(Mixed { rates, root: 0.0, eps: 1.0, shrink, decays })
                }
            }
            UpdateRule::Adagrad { eps, rate_decay, .. } => {
                let rate = (rate / (1.0 + taken as f64 * rate_decay)) as f32;
                Kind::Adagrad(Adagrad { rate, eps: eps as f32 })
            }
            UpdateRule::RmsProp { alpha, eps, momentum, centered } => {
                let resolution = match optimizer.moment_format {
                    MomentFormat::F32 => 0.0,
                    MomentFormat::Bits16 => 1.0 / 128.0,
                    MomentFormat::Bits8 => 1.0 / 8.0,
                };
                let (rate, eps, decay) = (rate as f32, eps as f32, Decay::new(alpha));
                let rms = Rms { rate, eps, decay, momentum: momentum as f32, resolution };
                Kind::RmsProp { rms, centered, momentum: momentum != 0.0 }
            }
            UpdateRule::Lion { .. } => Kind::Lion(Lion { rate: rate as f32, shrink, decays }),
        };
        let mut floors = [0.0; MOMENTS];
        if taken % FLUSH_EVERY == FLUSH_EVERY - 1 {
            // RAdam's first steps divide by no eps, but their moments meet it later.
            let eps = kind.bounds().eps.min(optimizer.eps().unwrap_or(1.0) as f32);
            let least = eps * NEGLIGIBLE;
            for (floor, moment) in floors.iter_mut().zip(optimizer.moment_kinds()) {
                *floor = FLOOR.min(if moment.is_square { least * least } else { least });
            }
        }
        Self { kind, l2, floors, product, taken }
    }

    /// Whether the coefficients are ordinary: with them and ordinary moments, weights and gradients
    /// up to 1e12 can neither overflow anything nor divide by zero.
    pub(super) fn is_ordinary(&self) -> bool {
        let Bounds { rate, eps, shrink } = self.kind.bounds();
        rate <= 100.0 && eps >= 1e-15 && shrink >= -1.0 && self.l2 <= 1.0
    }
}

/// The coefficients that limit the size of a step.
struct Bounds {
    rate: f32,
    eps: f32,
    shrink: f32,
}

impl Kind {
    fn bounds(self) -> Bounds {
        let (rate, eps, shrink) = match self {
            Self::Descent(Descent { rate }) | Self::Momentum(Momentum { rate, .. }) => {
                (rate, 1.0, 1.0)
            }
            Self::Adam(Adam { rate, eps, shrink, .. })
            | Self::AmsGrad(Adam { rate, eps, shrink, .. }) => (rate, eps, shrink),
            Self::Mixed(Mixed { rates, eps, shrink, .. }) => {
                (rates[0].abs() + rates[1].abs(), eps, shrink)
            }
            Self::Adagrad(Adagrad { rate, eps })
            | Self::RmsProp { rms: Rms { rate, eps, .. }, .. } => (rate, eps, 1.0),
            Self::Lion(Lion { rate, shrink, .. }) => (rate, 1.0, shrink),
        };
        Bounds { rate, eps, shrink }
    }
}

/// `base` to the `exponent`, from exactly rounded products: `powi` differs between platforms.
/// Results too small to show in `1 - power` come out as zero.
fn power(mut base: f64, mut exponent: u64) -> f64 {
    // True for most steps of a long run. The loop would square the base to below e^-50.
    if exponent as f64 * (1.0 - base) >= 100.0 {
        return 0.0;
    }
    let mut result = 1.0;
    while exponent > 0 {
        if base < 1e-20 {
            return 0.0;
        }
        result *= std::hint::select_unpredictable(exponent & 1 == 1, base, 1.0);
        base *= base;
        exponent >>= 1;
    }
    result
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::power;

    #[test]
    fn a_power_is_zero_only_where_the_squares_of_its_base_have_vanished() {
        for base in [0.0, 0.5, 0.9, 0.95, 0.999, 0.999_999, 1.0 - f64::EPSILON] {
            let edge = (100.0 / (1.0 - base)) as u64;
            for exponent in [1, 2, edge / 8, edge / 3, edge - 1, edge, edge + 1, u64::MAX] {
                let largest_square = (0..exponent.ilog2()).fold(base, |it: f64, _| it * it);
                assert_eq!(power(base, exponent) == 0.0, largest_square < 1e-20, "{base}");
            }
        }
    }
}
