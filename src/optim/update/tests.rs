//! Every instruction set and mode gives the same bits.

use super::*;
use crate::optim::{Adagrad, Adam, AdamW, Clip, Optimizer, Sgd, Term};
use crate::simd::{Buffer, InstructionSet, Values, dispatch_on};

fn rules() -> [Optimizer; 6] {
    [
        Sgd::new(0.1).weight_decay(0.1).into(),
        Sgd::new(0.1).momentum(0.9).dampening(0.2).into(),
        Sgd::new(0.1).momentum(0.9).nesterov(true).into(),
        Adam::new(0.01).weight_decay(0.1).into(),
        AdamW::new(0.01).into(),
        Adagrad::new(0.1).into(),
    ]
}

/// Values of every size from subnormal up, with some zeros.
fn values(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    let value = |_| match rng.u8(..8) {
        0 => 0.0,
        1 => (rng.f32() - 0.5) * 2f32.powi(rng.i32(-127..-60)),
        _ => rng.f32() - 0.5,
    };
    (0..len).map(value).collect()
}

struct Case<'a> {
    optimizer: Optimizer,
    clip: Option<Clip>,
    terms: &'a [Term<'a>],
    old: &'a [Vec<f32>; 3],
}

impl Case<'_> {
    /// The bits of the new weights and moments, and what the pass found.
    fn run(&self, set: InstructionSet, mode: Mode) -> (Vec<u32>, Findings) {
        let kept = 1 + self.optimizer.moments();
        let mut new = self.old.each_ref().map(|old| Buffer::copy_of(old).unwrap());
        let mut places = new.iter_mut().zip(self.old).take(kept).map(|(to, from)| {
            if mode != Mode::InPlace {
                to.fill(f32::NAN);
            }
            Place { from, to }
        });
        let mut update = Update {
            mode,
            formula: Formula::new(
                &self.optimizer,
                self.optimizer.rate,
                14 + self.old[0].len() as u64 % 2,
            ),
            shaping: Shaping::new(0.7, self.clip, 0.0),
            gradient: Gradient::new(self.terms),
            places: std::array::from_fn(|_| places.next().unwrap_or_default()),
            measure: true,
            distant: crate::simd::WritePrefetch::detect(),
            copy: None,
        };
        let findings = match mode {
            Mode::InPlace => dispatch_on(set, In::<IN_PLACE>(&mut update)),
            Mode::Copy => dispatch_on(set, In::<COPY>(&mut update)),
            Mode::Stream => dispatch_on(set, In::<STREAM>(&mut update)),
            Mode::Rehearse => dispatch_on(set, In::<REHEARSE>(&mut update)),
        };
        (new.iter().flat_map(|new| new.iter().map(|value| value.to_bits())).collect(), findings)
    }
}

#[test]
fn every_instruction_set_and_mode_gives_the_same_bits() {
    let mut rng = fastrand::Rng::with_seed(1);
    for len in (0..70).chain([BLOCK - 1, BLOCK, 3 * BLOCK + 21]) {
        let mut old = [(); 3].map(|()| values(&mut rng, len));
        old[1..].iter_mut().flatten().for_each(|moment| *moment = moment.abs());
        let floats = values(&mut rng, len);
        let halves: Vec<u16> = (0..len).map(|_| rng.u16(..) & 0xBBFF).collect();
        let mixed = [Values::F32(&floats), Values::Bf16(&halves), Values::F16(&halves)]
            .map(|values| Term { values, weight: 0.3 });
        let plain = [Term { values: Values::F32(&floats), weight: 1.0 }];
        for optimizer in rules() {
            for (terms, clip) in [(&plain[..], None), (&mixed[..], Some(Clip::Value(0.1)))] {
                let case = Case { optimizer, clip, terms, old: &old };
                let expected = case.run(InstructionSet::Portable, Mode::InPlace);
                for set in InstructionSet::available() {
                    for mode in [Mode::InPlace, Mode::Copy, Mode::Stream] {
                        assert!(case.run(set, mode) == expected, "{set} {mode:?} {len}");
                    }
                    assert_eq!(case.run(set, Mode::Rehearse).1, expected.1);
                    assert_eq!(dispatch_on(set, Gradient::new(terms)), expected.1.squares);
                }
            }
        }
    }
}

#[test]
fn a_flaw_is_found_in_every_lane_and_in_the_tail() {
    let old = [(); 3].map(|()| vec![0.5; 37]);
    for (at, bad) in (0..37).flat_map(|at| [(at, f32::NAN), (at, f32::NEG_INFINITY)]) {
        let mut gradient = vec![0.1; 37];
        gradient[at] = bad;
        let terms = &[Term { values: Values::F32(&gradient), weight: 1.0 }];
        for (optimizer, set) in rules()
            .into_iter()
            .flat_map(|rule| InstructionSet::available().map(move |set| (rule, set)))
        {
            let (_, findings) =
                Case { optimizer, clip: None, terms, old: &old }.run(set, Mode::Copy);
            assert!(!findings.finite && !findings.squares.is_finite(), "{set} {at} {bad}");
        }
    }
}

#[test]
fn the_sum_of_squares_is_accurate_at_every_magnitude() {
    let mut rng = fastrand::Rng::with_seed(2);
    for exponent in (-44..=38).step_by(2) {
        let size = 10f64.powi(exponent);
        let gradient: Vec<f32> = (0..2 * BLOCK + 7).map(|_| (rng.f64() * size) as f32).collect();
        let exact: f64 = gradient.iter().map(|&value| f64::from(value).powi(2)).sum();
        let terms = &[Term { values: Values::F32(&gradient), weight: 1.0 }];
        for set in InstructionSet::available() {
            let sum = dispatch_on(set, Gradient::new(terms));
            assert!((sum / exact - 1.0).abs() < 1e-6, "{set} 1e{exponent}: {sum} for {exact}");
        }
    }
}
