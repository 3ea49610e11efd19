//! Every rule against a naive version of its formula: one weight at a time, in `f64`, with the bias
//! corrections where the papers have them. It shares no code with the library.

use fastrand::Rng;
use paceline::optim::*;
use paceline::params::Store;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Sgd,
    Adam,
    AdamW,
    NAdam,
    RAdam,
    Adagrad,
    RmsProp,
    Lion,
}

/// Random settings. Each rule reads those that it has.
#[derive(Clone, Copy, Debug)]
struct Settings {
    kind: Kind,
    rate: f64,
    decay: f64,
    betas: (f64, f64),
    eps: f64,
    momentum: f64,
    /// Dampening, NAdam's momentum decay, or Adagrad's rate decay and initial sum.
    extra: f64,
    /// Nesterov, AMSGrad, decoupled decay or centering.
    variant: bool,
    maximize: bool,
    average: f64,
}

impl Settings {
    fn random(rng: &mut Rng, kind: Kind) -> Self {
        let mut maybe = |most: f64| if rng.bool() { 0.0 } else { most * (0.1 + 0.9 * rng.f64()) };
        let (decay, momentum, extra) = (maybe(0.3), maybe(0.95), maybe(0.5));
        let variant = rng.bool() && (kind != Kind::Sgd || (momentum > 0.0 && extra == 0.0));
        Self {
            kind,
            rate: 0.02 * rng.f64(),
            decay,
            betas: (0.95 * rng.f64(), 0.7 + 0.299 * rng.f64()),
            eps: 10f64.powi(rng.i32(-8..-1)),
            momentum,
            extra,
            variant,
            maximize: rng.bool(),
            average: rng.f64(),
        }
    }

    fn optimizer(self) -> Optimizer {
        let Self { rate, betas: (b1, b2), eps, momentum, extra, variant, .. } = self;
        macro_rules! common {
            ($rule:expr) => {
                $rule
                    .weight_decay(self.decay)
                    .maximize(self.maximize)
                    .average_decay(self.average)
                    .into()
            };
        }
        match self.kind {
            Kind::Sgd => {
                common!(Sgd::new(rate).momentum(momentum).dampening(extra).nesterov(variant))
            }
            Kind::Adam => common!(Adam::new(rate).betas(b1, b2).eps(eps).amsgrad(variant)),
            Kind::AdamW => common!(AdamW::new(rate).betas(b1, b2).eps(eps).amsgrad(variant)),
            Kind::NAdam => {
                let rule = NAdam::new(rate).betas(b1, b2).eps(eps).momentum_decay(extra);
                common!(rule.decoupled_weight_decay(variant))
            }
            Kind::RAdam => {
                common!(RAdam::new(rate).betas(b1, b2).eps(eps).decoupled_weight_decay(variant))
            }
            Kind::Adagrad => {
                common!(Adagrad::new(rate).eps(eps).rate_decay(extra).initial_sum(extra))
            }
            Kind::RmsProp => {
                common!(RmsProp::new(rate).alpha(b2).eps(eps).momentum(momentum).centered(variant))
            }
            Kind::Lion => common!(Lion::new(rate).betas(b1, b2)),
        }
    }
}

#[derive(Clone, Default)]
struct Weight {
    value: f64,
    average: f64,
    steps: i32,
    mean: f64,
    square: f64,
    /// AMSGrad's largest square, or RMSprop's velocity.
    third: f64,
}

impl Weight {
    fn step(&mut self, settings: Settings, gradient: f64) {
        let Settings { kind, rate, decay, betas: (b1, b2), eps, momentum, extra, variant, .. } =
            settings;
        self.steps += 1;
        let (t, mut g) = (self.steps, if settings.maximize { -gradient } else { gradient });
        match (kind, variant) {
            (Kind::AdamW | Kind::Lion, _) | (Kind::NAdam | Kind::RAdam, true) => {
                self.value *= 1.0 - rate * decay;
            }
            _ => g += decay * self.value,
        }
        let (mean, square) =
            (b1 * self.mean + (1.0 - b1) * g, b2 * self.square + (1.0 - b2) * g * g);
        let (first, second) = (1.0 - b1.powi(t), 1.0 - b2.powi(t));
        let direction;
        (self.mean, self.square, direction) = match kind {
            Kind::Sgd if momentum == 0.0 => (0.0, 0.0, g),
            Kind::Sgd => {
                let velocity = if t == 1 { g } else { momentum * self.mean + (1.0 - extra) * g };
                (velocity, 0.0, if variant { g + momentum * velocity } else { velocity })
            }
            Kind::Adam | Kind::AdamW => {
                self.third = if variant { self.third.max(square) } else { square };
                (mean, square, mean / first / ((self.third / second).sqrt() + eps))
            }
            Kind::NAdam => {
                let mu = |t: i32| b1 * (1.0 - 0.5 * 0.96f64.powf(f64::from(t) * extra));
                let product = |t: i32| (1..=t).map(mu).product::<f64>();
                let ahead = mu(t + 1) * mean / (1.0 - product(t + 1));
                let ahead = ahead + (1.0 - mu(t)) * g / (1.0 - product(t));
                (mean, square, ahead / ((square / second).sqrt() + eps))
            }
            Kind::RAdam => {
                let most = 2.0 / (1.0 - b2) - 1.0;
                let rho = most - 2.0 * f64::from(t) * b2.powi(t) / second;
                let r =
                    ((rho - 4.0) * (rho - 2.0) * most / ((most - 4.0) * (most - 2.0) * rho)).sqrt();
                let adaptive =
                    if rho > 5.0 { r * second.sqrt() / (square.sqrt() + eps) } else { 1.0 };
                (mean, square, mean / first * adaptive)
            }
            Kind::Adagrad => {
                let sum = if t == 1 { extra } else { self.square } + g * g;
                (0.0, sum, g / (sum.sqrt() + eps) / (1.0 + f64::from(t - 1) * extra))
            }
            Kind::RmsProp => {
                let mean = if variant { b2 * self.mean + (1.0 - b2) * g } else { 0.0 };
                self.third = momentum * self.third + g / ((square - mean * mean).sqrt() + eps);
                (mean, square, self.third)
            }
            Kind::Lion => {
                let sign = if mean == 0.0 { 0.0 } else { mean.signum() };
                (b2 * self.mean + (1.0 - b2) * g, 0.0, sign)
            }
        };
        self.value -= rate * direction;
        self.average = settings.average * self.average + (1.0 - settings.average) * self.value;
    }
}

fn norm<'a>(values: impl IntoIterator<Item = &'a f32>) -> f64 {
    values.into_iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt()
}

/// Three tensors in two groups, which sit out at random, under a random scale and clip.
fn run(seed: u64, kind: Kind, steps: usize) {
    let mut rng = Rng::with_seed(seed);
    let groups = [(); 2].map(|()| Settings::random(&mut rng, kind));
    let clips = [Clip::GlobalNorm(3.0), Clip::TensorNorm(2.0), Clip::Value(0.3)];
    let (clip, scale) = (clips.get(rng.usize(..4)).copied(), [1.0, 0.7][rng.usize(..2)]);
    let lens = [rng.usize(..5), rng.usize(..70), rng.usize(128..300)];
    let mut weights = lens.map(|len| crate::random(rng.u64(..), len));
    let start =
        |&value: &f32| Weight { value: value.into(), average: value.into(), ..Weight::default() };
    let mut naive = weights.each_ref().map(|it| it.iter().map(start).collect::<Vec<_>>());

    let (mut state, mut builder) = (ModelState::new(), Store::builder().clip(clip));
    groups.iter().for_each(|it| _ = state.add_group(it.optimizer()).unwrap());
    let names = ["a", "b", "c"];
    for (at, name) in names.into_iter().enumerate() {
        state.add_tensor(name, lens[at], WeightFormat::F32, at % 2).unwrap();
        builder = builder.tensor(name, [lens[at]], &weights[at]);
    }
    let store = builder.optimizer(groups[0].optimizer()).group(["b"], groups[1].optimizer());
    let store = store.build().unwrap();
    state.set_clip(clip).and(state.set_gradient_scale(scale)).unwrap();

    for _ in 0..steps {
        let gradients = lens.map(|len| crate::random(rng.u64(..), len));
        let due: Vec<_> = (0..3).filter(|&at| at == 2 || rng.u8(..8) > 0).collect();
        let all = scale * norm(due.iter().flat_map(|&at| &gradients[at]));
        for &at in &due {
            let (factor, bound) = match clip {
                Some(Clip::GlobalNorm(most)) => (most / (all + 1e-6), f64::MAX),
                Some(Clip::TensorNorm(most)) => {
                    (most / (scale * norm(&gradients[at]) + 1e-6), f64::MAX)
                }
                Some(Clip::Value(most)) => (1.0, most),
                _ => (1.0, f64::MAX),
            };
            for (weight, &g) in naive[at].iter_mut().zip(&gradients[at]) {
                let g = f64::from(g) * scale * factor.min(1.0);
                weight.step(groups[at % 2], g.clamp(-bound, bound));
            }
        }
        let buffers = weights.iter_mut().enumerate().filter(|(at, _)| due.contains(at));
        let got =
            state.step(buffers.map(|(at, it)| (at, Buffers::new(it, &gradients[at])))).unwrap();
        assert!((got / all - 1.0).abs() < 1e-6, "seed {seed}: a norm of {got} for {all}");
        let push = store.prepare().gradients(due.iter().map(|&at| (names[at], &gradients[at])));
        assert_eq!(push.scale(scale).commit().unwrap().receipt().unwrap().grad_norm(), got);
    }

    let snapshot = store.snapshot();
    for at in 0..3 {
        let averages = state.averaged_weights(at).unwrap().unwrap();
        assert_eq!(snapshot.get(names[at]).unwrap(), weights[at], "seed {seed}");
        assert_eq!(snapshot.averaged().get(names[at]).unwrap(), averages, "seed {seed}");
        for ((&weight, &average), naive) in weights[at].iter().zip(averages).zip(&naive[at]) {
            let errors = [f64::from(weight) - naive.value, f64::from(average) - naive.average];
            let close = errors.iter().all(|it| it.abs() < 1e-5 * naive.value.abs().max(1.0));
            assert!(close, "seed {seed}: {:?} is off by {errors:?}", groups[at % 2]);
        }
    }
}

#[test]
fn every_rule_follows_its_formula_under_random_settings() {
    use Kind::*;
    for (kind, seeds) in
        [Sgd, Adam, AdamW, NAdam, RAdam, Adagrad, RmsProp, Lion].into_iter().zip(0..)
    {
        for seed in 100 * seeds..100 * seeds + 24 {
            run(seed, kind, if seed % 8 == 0 { 100 } else { 20 });
        }
    }
}
