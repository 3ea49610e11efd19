//! The memory traffic of a step, with no arithmetic: on huge pages, asking ahead for every cache
//! line, and writing past the cache what it does not read.

use std::hint::black_box;

use paceline::params::Gradients;

use crate::limits::with_avx2;
use crate::measure::repeat;
use crate::model::floats;

type Line = [f32; 16];

/// The weights in a round: one line of the narrowest array.
const ROUND: usize = 64;
const AHEAD_ROUNDS: usize = 8;

#[inline(always)]
fn prefetch(_lines: &[Line], _at: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch of any address is only a hint.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_lines.as_ptr().wrapping_add(_at).cast());
    }
}

#[inline(always)]
fn stream(line: Line, to: &mut Line) {
    #[cfg(target_arch = "x86_64")]
    for (from, to) in line.as_chunks::<4>().0.iter().zip(to.as_chunks_mut::<4>().0) {
        use std::arch::x86_64::{_mm_loadu_ps, _mm_stream_ps};
        assert!(to.as_ptr().addr() % 16 == 0);
        // SAFETY: both hold four floats, `to` is aligned, and `Part::pass` fences before it ends.
        unsafe { _mm_stream_ps(to.as_mut_ptr(), _mm_loadu_ps(from.as_ptr())) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(&line);
}

fn lines(floats: &mut Gradients) -> &mut [Line] {
    floats.as_mut_slice().as_chunks_mut().0
}

/// One thread's share of the arrays. Each has as many lines in a round as it has bytes a weight.
struct Part {
    rounds: usize,
    gradient: Gradients,
    state: Vec<Gradients>,
    /// Empty for a step in place.
    next: Vec<Gradients>,
}

impl Part {
    fn read_gradient(&mut self) {
        let gradient = lines(&mut self.gradient);
        with_avx2(
            #[inline(always)]
            || {
                let mut any = [0; 16];
                for (at, line) in gradient.iter().enumerate() {
                    prefetch(gradient, at + 64);
                    any.iter_mut().zip(line).for_each(|(any, it)| *any |= it.to_bits());
                }
                black_box(any);
            },
        );
    }

    fn pass(&mut self) {
        let Self { rounds, gradient, state, next } = self;
        let width = |lines: &[Line]| lines.len() / *rounds;
        let gradient = &*lines(gradient);
        let mut state: Vec<_> = state.iter_mut().map(lines).map(|it| (width(it), it)).collect();
        let (mut copies, gradient_width) =
            (Vec::from_iter(next.iter_mut().map(lines)), width(gradient));
        with_avx2(
            #[inline(always)]
            || {
                for round in 0..*rounds {
                    let mut g = [0.0; 16];
                    for at in round * gradient_width..(round + 1) * gradient_width {
                        prefetch(gradient, at + AHEAD_ROUNDS * gradient_width);
                        g.iter_mut().zip(&gradient[at]).for_each(|(sum, it)| *sum += it);
                    }
                    for (index, (width, array)) in state.iter_mut().enumerate() {
                        for at in round * *width..(round + 1) * *width {
                            prefetch(array, at + AHEAD_ROUNDS * *width);
                            let mut new = array[at];
                            new.iter_mut().zip(g).for_each(|(it, g)| *it += g);
                            match copies.get_mut(index) {
                                Some(copy) => stream(new, &mut copy[at]),
                                None => array[at] = new,
                            }
                        }
                    }
                }
            },
        );
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if !self.next.is_empty() {
            std::mem::swap(&mut self.state, &mut self.next);
        }
    }
}

/// What a clipped step of `len` weights moves. It reads the gradient twice, and reads and writes
/// each array of `state`: into another one if it `copies`. Sizes are in bytes a weight.
pub fn step(
    len: usize,
    threads: usize,
    gradient: usize,
    state: &[usize],
    copies: bool,
) -> impl FnMut(u64) -> f64 + use<> {
    let rounds = len / threads / ROUND;
    let array = |bytes: &usize| floats(rounds * ROUND * bytes / 4);
    let part = |_| Part {
        rounds,
        gradient: array(&gradient),
        state: state.iter().map(array).collect(),
        next: state.iter().filter(|_| copies).map(array).collect(),
    };
    let mut parts: Vec<_> = (0..threads).map(part).collect();
    repeat(move || {
        let work = |part: &mut Part| (part.read_gradient(), part.pass());
        let (first, others) = parts.split_first_mut().unwrap();
        std::thread::scope(|scope| {
            others.iter_mut().for_each(|part| _ = scope.spawn(move || work(part)));
            work(first);
        });
    })
}
