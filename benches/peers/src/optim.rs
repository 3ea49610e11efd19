//! The in-place step against PyTorch, DeepSpeed and a plain loop.

use paceline::optim::{AdamW, State};
use paceline::{Threads, Values, ValuesMut};

use crate::measure::{race, repeat};
use crate::python::Python;
use crate::report::{Report, Target};
use crate::{Result, limits};

pub const SIZES: [(&str, usize); 3] = [("64K", 1 << 16), ("1M", 1 << 20), ("16M", 1 << 24)];

pub fn random(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// An AdamW state, with weights and a gradient for it.
pub fn adamw(len: usize, threads: usize) -> Result<(State, Vec<f32>, Vec<f32>)> {
    let mut state = State::new(AdamW::new(1e-3), len)?;
    state.set_threads(&Threads::new(threads)?);
    Ok((state, random(len), random(len)))
}

fn unguarded(len: usize, threads: usize) -> Result<impl FnMut(u64) -> f64> {
    let (mut state, mut weights, gradient) = adamw(len, threads)?;
    Ok(repeat(move || state.step_unguarded(&mut weights, &gradient).unwrap()))
}

pub fn step(report: &mut Report) -> Result {
    for (size, len) in SIZES {
        let (mut state, mut weights, gradient) = adamw(len, 1)?;
        let [mut w, mut m, mut v] = [random(len), vec![0.0; len], vec![0.0; len]];
        let [ours, guarded, plain, torch, deepspeed, divider, copy, pass, read] = race([
            &mut unguarded(len, 1)?,
            &mut repeat(|| state.step(&mut weights, &gradient).unwrap()),
            &mut repeat(|| plain_adamw(&mut w, &mut m, &mut v, &gradient)),
            &mut Python::start("fused", 1, len)?.contender(),
            &mut Python::start("deepspeed", 1, len)?.contender(),
            &mut limits::divider(len),
            // It reads four floats for each weight, and writes three.
            &mut limits::copy(28 * len),
            &mut limits::pass_in_place(len),
            &mut limits::read(&gradient),
        ]);
        let work = format!("`step_unguarded`, AdamW, {size}");
        report.time(&work, ours, "PyTorch's raw fused kernel", torch, Target::Ahead(1.25));
        report.time(&work, ours, "DeepSpeed's CPUAdam", deepspeed, Target::Ahead(1.0));
        report.time(&work, ours, "the faster of those", torch.min(deepspeed), Target::Ahead(1.5));
        report.time(&work, ours, "a plain loop for AVX2", plain, Target::Ahead(1.0));
        // The smaller sizes fit a cache.
        match len <= 1 << 20 {
            true => report.limit(&work, ours, "its roots and divisions", divider),
            false => report.limit(&work, ours, "a copy of the same bytes", copy),
        }
        if len == 1 << 20 {
            report.limit(&work, ours, "a pass that only adds", pass);
        }
        let work = format!("`step`, AdamW, {size}");
        report.time(&work, guarded, "`step_unguarded`", ours, Target::Within(1.3));
        if len > 1 << 20 {
            report.limit(&work, guarded, "that and a read of the gradient", ours + read);
        }
    }
    Ok(())
}

pub fn deepspeed(report: &mut Report) -> Result {
    for (size, len) in SIZES {
        let mut peer = Python::start("deepspeed", 2, len)?.contender();
        let [ours, theirs] = race([&mut unguarded(len, 2)?, &mut peer]);
        let work = format!("`step_unguarded`, AdamW, {size}, threads: 2");
        report.time(&work, ours, "DeepSpeed's CPUAdam", theirs, Target::Ahead(1.0));
    }
    Ok(())
}

pub fn half(report: &mut Report) -> Result {
    let len = 1 << 24;
    for threads in [1, 2] {
        let (mut state, mut weights, gradient) = adamw(len, threads)?;
        let gradient: Vec<u16> = gradient.iter().map(|g| (g.to_bits() >> 16) as u16).collect();
        let mut copy = vec![0; len];
        let [ours, theirs] = race([
            &mut repeat(|| {
                let (gradient, copy) = (Values::Bf16(&gradient), ValuesMut::Bf16(&mut copy));
                state.step_and_copy_unguarded(&mut weights, gradient, copy).unwrap();
            }),
            &mut Python::start("fused_bf16", threads, len)?.contender(),
        ]);
        let work = format!("step with bf16 in and out, 16M, threads: {threads}");
        report.time(&work, ours, "PyTorch's cast, fused step and cast", theirs, Target::Ahead(1.5));
    }
    Ok(())
}

/// AdamW as one would write it by hand, at a late step, left to the compiler to vectorise.
fn plain_adamw(w: &mut [f32], m: &mut [f32], v: &mut [f32], g: &[f32]) {
    #[inline(always)]
    fn body(w: &mut [f32], m: &mut [f32], v: &mut [f32], g: &[f32]) {
        let [rate, shrink, inverse_root] = std::hint::black_box([1e-3, 0.99999, 1.25]);
        for (((w, m), v), g) in w.iter_mut().zip(m).zip(v).zip(g) {
            *m = 0.9 * *m + 0.1 * g;
            *v = 0.999 * *v + 0.001 * g * g;
            *w = *w * shrink - rate * *m / (v.sqrt() * inverse_root + 1e-8);
        }
    }

    limits::with_avx2(
        #[inline(always)]
        || body(w, m, v, g),
    );
}
