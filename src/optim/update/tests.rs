//! Every instruction set and mode gives the same bits.

use super::*;
use crate::optim::clip::Shaping;
use crate::optim::column::Role;
use crate::optim::formula::Formula;
use crate::optim::gradient::Gradient;
use crate::optim::place::{Formats, Place, Places};
use crate::optim::{
    Adagrad, Adam, AdamW, Clip, Lion, NAdam, Optimizer, Packing, RmsProp, Sgd, Term,
};
use crate::simd::WritePrefetch;
use crate::simd::{Buffer, InstructionSet, Values, ValuesMut, dispatch_on};

/// One for each loop, in each format.
fn rules() -> impl Iterator<Item = Optimizer> {
    let rules: [Optimizer; 13] = [
        Sgd::new(0.1).weight_decay(0.1).into(),
        Sgd::new(0.1).momentum(0.9).dampening(0.2).into(),
        Sgd::new(0.1).momentum(0.9).nesterov(true).average_decay(0.9).into(),
        Adam::new(0.01).weight_decay(0.1).into(),
        AdamW::new(0.01).into(),
        AdamW::new(0.01).average_decay(0.9).into(),
        AdamW::new(0.01).amsgrad(true).into(),
        Adagrad::new(0.1).into(),
        NAdam::new(0.01).into(),
        Lion::new(0.01).into(),
        RmsProp::new(0.01).into(),
        RmsProp::new(0.01).momentum(0.5).into(),
        RmsProp::new(0.01).momentum(0.5).centered(true).into(),
    ];
    let formats = [MomentFormat::F32, MomentFormat::Bits16, MomentFormat::Bits8];
    rules.into_iter().flat_map(move |rule| formats.map(|it| rule.with_moment_format(it)))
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
    packing: Packing,
    clip: Option<Clip>,
    terms: &'a [Term<'a>],
    /// The weights and the packed columns.
    old: [Buffer; 2],
}

impl<'a> Case<'a> {
    /// With `weights`, and moments and an average that are their squares.
    fn new(packing: Packing, clip: Option<Clip>, terms: &'a [Term<'a>], weights: &[f32]) -> Self {
        let mut old = [Buffer::copy_of(weights).unwrap(), packing.allocate().unwrap()];
        if packing.weights != WeightFormat::F32 {
            let bits = &mut bytemuck::cast_slice_mut(&mut old[0])[..weights.len()];
            ValuesMut::Bf16(bits).narrow(weights);
        }
        let squares: Vec<_> = weights.iter().map(|it| it * it).collect();
        (0..packing.optimizer.moments()).for_each(|at| packing.write(&mut old[1], at, 0, &squares));
        let average = packing.split_mut(&mut old[1]).filter(|(it, _)| it.role == Role::Average);
        average.for_each(|(_, bytes)| bytes.copy_from_slice(bytemuck::cast_slice(&squares)));
        Self { packing, clip, terms, old }
    }

    /// The bits of the new weights and columns, and what the pass found.
    fn run(&self, set: InstructionSet, mode: WriteMode) -> (Vec<u8>, Findings) {
        let Packing { ref optimizer, len, weights: format } = self.packing;
        let formats = Formats::new(optimizer, format);
        let [mut weights, mut columns] = self.old.each_ref().map(|it| Buffer::copy_of(it).unwrap());
        let copies = matches!(mode, WriteMode::Copy | WriteMode::Stream);
        let place = |from, to: &'_ mut [u8]| {
            if copies {
                to.fill(0xFF);
            }
            if copies { from } else { &[][..] }
        };
        let bytes = len * formats.weight_bytes();
        let to = &mut bytemuck::cast_slice_mut(&mut weights)[..bytes];
        let from = place(&bytemuck::cast_slice(&self.old[0])[..bytes], to);
        let mut places = Places { weights: Place { from, to }, ..Places::default() };
        let pairs = self.packing.split(&self.old[1]).zip(self.packing.split_mut(&mut columns));
        for ((column, from), (_, to)) in pairs {
            if let Some(it) = places.of(column.role) {
                *it = Place { from: place(from, to), to };
            }
        }
        let recipe = Recipe {
            mode,
            formula: Formula::new(optimizer, 14 + len as u64 % 2, 1.0),
            shaping: Shaping::new(0.7, self.clip, false),
            formats,
            average_share: optimizer.average_share(),
            measure: true,
            write_prefetch: WritePrefetch::detect(),
        };
        let gradient = Gradient::new(self.terms);
        let findings = dispatch_on(set, &mut TensorUpdate { recipe, gradient, origin: 0, places });
        (bytemuck::cast_slice(&[&weights[..], &columns[..]].concat()).to_vec(), findings)
    }
}

#[test]
fn every_instruction_set_and_mode_gives_the_same_bits() {
    let mut rng = fastrand::Rng::with_seed(1);
    for len in (0..70).step_by(3).chain([BLOCK - 1, BLOCK, 5 * BLOCK + 22, 9 * BLOCK + 1]) {
        let (weights, floats) = (values(&mut rng, len), values(&mut rng, len));
        let halves: Vec<u16> = (0..len).map(|_| rng.u16(..) & 0xBBFF).collect();
        let mixed = [Values::F32(&floats), Values::Bf16(&halves), Values::F16(&halves)]
            .map(|values| Term { values, weight: 0.3 });
        let [plain, half] = [mixed[0], mixed[1]].map(|term| [Term { weight: 1.0, ..term }]);
        for optimizer in rules() {
            for (terms, clip, format) in [
                (&plain[..], None, WeightFormat::F32),
                (&mixed[..], Some(Clip::Value(0.1)), WeightFormat::F32),
                (&half[..], None, WeightFormat::Bf16),
            ] {
                let case =
                    Case::new(Packing { optimizer, len, weights: format }, clip, terms, &weights);
                let expected = case.run(InstructionSet::Portable, WriteMode::InPlace);
                let modes = [WriteMode::InPlace, WriteMode::Copy, WriteMode::Stream];
                for set in InstructionSet::available() {
                    for &mode in &modes[..if format == WeightFormat::F32 { 3 } else { 1 }] {
                        let context = format!("{set} {mode:?} {len} {format:?} {optimizer:?}");
                        assert!(case.run(set, mode) == expected, "{context}");
                    }
                    assert_eq!(case.run(set, WriteMode::DryRun).1, expected.1);
                    assert_eq!(dispatch_on(set, Gradient::new(terms)), expected.1.squares);
                }
            }
        }
    }
}

#[test]
fn a_nan_with_every_bit_set_leaves_the_same_codes_on_every_instruction_set() {
    let optimizer = AdamW::new(0.1).moment_format(MomentFormat::Bits16).into();
    let packing = Packing { optimizer, len: 200, weights: WeightFormat::F32 };
    let gradient = [f32::from_bits(u32::MAX >> 1); 200];
    let terms = &[Term { values: Values::F32(&gradient), weight: 1.0 }];
    let case = Case::new(packing, None, terms, &[0.5; 200]);
    let squares =
        |set| case.run(set, WriteMode::InPlace).0.split_off(4 * (200 + packing.words()) - 400);
    assert!(InstructionSet::available().all(|set| squares(set) == [0xFF, 0xFE].repeat(200)));
}

#[test]
fn a_non_finite_value_is_found_in_every_lane_and_in_the_tail() {
    const LEN: usize = 128 + 37;
    let positions = (0..LEN).filter(|at| !(40..125).contains(at));
    for (at, bad) in positions.flat_map(|at| [(at, f32::NAN), (at, f32::NEG_INFINITY)]) {
        let mut gradient = vec![0.1; LEN];
        gradient[at] = bad;
        let terms = &[Term { values: Values::F32(&gradient), weight: 1.0 }];
        for optimizer in rules() {
            let packing = Packing { optimizer, len: LEN, weights: WeightFormat::F32 };
            let case = Case::new(packing, None, terms, &[0.5; LEN]);
            for set in InstructionSet::available() {
                let (_, findings) = case.run(set, WriteMode::Copy);
                assert!(!findings.finite && !findings.squares.is_finite(), "{set} {at} {bad}");
            }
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
