//! The memory traffic of a step, with no arithmetic: on huge pages, asking ahead for every cache
//! line, and writing past the cache what it does not read.

use std::hint::black_box;
use std::sync::Mutex;

use paceline::params::Gradients;

use crate::limits::with_avx2;
use crate::measure::{repeat, seconds};
use crate::model::floats;

type Line = [f32; 16];

/// The weights in a round: one line of the narrowest array.
const ROUND: usize = 64;
/// The rounds that a thread takes at a time.
const PIECE: usize = 4096;
/// The rounds by which to ask ahead. The best of these on the machine at hand is used.
const DISTANCES: [usize; 3] = [2, 4, 12];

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
        // SAFETY: both hold four floats, `to` is aligned, and `pass` fences before it ends.
        unsafe { _mm_stream_ps(to.as_mut_ptr(), _mm_loadu_ps(from.as_ptr())) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(&line);
}

/// An array that has as many lines in a round as it has bytes a weight.
struct Array(Gradients, usize);

impl Array {
    fn pieces(&mut self) -> impl Iterator<Item = &mut [Line]> + Send {
        self.0.as_mut_slice().as_chunks_mut().0.chunks_mut(PIECE * self.1)
    }
}

/// Has `threads` work through `pieces`.
fn share<T>(threads: usize, pieces: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let pieces = Mutex::new(pieces);
    let drain = || std::iter::from_fn(|| pieces.lock().unwrap().next()).for_each(&work);
    std::thread::scope(|scope| {
        (1..threads).for_each(|_| _ = scope.spawn(drain));
        drain();
    });
}

#[inline(always)]
fn read(gradient: &[Line]) {
    let mut any = [0; 16];
    for (at, line) in gradient.iter().enumerate() {
        prefetch(gradient, at + 64);
        any.iter_mut().zip(line).for_each(|(any, it)| *any |= it.to_bits());
    }
    black_box(any);
}

/// Adds `gradient` to each array of `state`, or writes the sums to those of `next` if there are any.
#[inline(always)]
fn pass(
    rounds: usize,
    ahead: usize,
    gradient: &[Line],
    state: Vec<&mut [Line]>,
    mut next: Vec<&mut [Line]>,
) {
    let mut state = Vec::from_iter(state.into_iter().map(|array| (array.len() / rounds, array)));
    let width = gradient.len() / rounds;
    for round in 0..rounds {
        let mut g = [0.0; 16];
        for at in round * width..(round + 1) * width {
            prefetch(gradient, at + ahead * width);
            g.iter_mut().zip(&gradient[at]).for_each(|(sum, it)| *sum += it);
        }
        for (index, (width, array)) in state.iter_mut().enumerate() {
            for at in round * *width..(round + 1) * *width {
                prefetch(array, at + ahead * *width);
                let mut new = array[at];
                new.iter_mut().zip(g).for_each(|(it, g)| *it += g);
                match next.get_mut(index) {
                    Some(copy) => stream(new, &mut copy[at]),
                    None => array[at] = new,
                }
            }
        }
    }
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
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
    let array = |&bytes: &usize| Array(floats(len / ROUND * ROUND * bytes / 4), bytes);
    let mut gradient = array(&gradient);
    let mut next = Vec::from_iter(state.iter().filter(|_| copies).map(array));
    let mut state = Vec::from_iter(state.iter().map(array));
    let mut run = move |ahead: usize| {
        share(threads, gradient.pieces(), |piece| {
            with_avx2(
                #[inline(always)]
                || read(piece),
            )
        });
        let width = gradient.1;
        let [mut old, mut new] =
            [&mut state, &mut next].map(|it| Vec::from_iter(it.iter_mut().map(Array::pieces)));
        let pieces = gradient.pieces().map(move |gradient| {
            let [old, new] = [&mut old, &mut new]
                .map(|it| Vec::from_iter(it.iter_mut().flat_map(Iterator::next)));
            (gradient, old, new)
        });
        share(threads, pieces, |(gradient, old, new)| {
            with_avx2(
                #[inline(always)]
                || pass(gradient.len() / width, ahead, gradient, old, new),
            );
        });
        if copies {
            std::mem::swap(&mut state, &mut next);
        }
    };
    let mut best = |ahead| (0..3).map(|_| seconds(|| run(ahead))).fold(f64::MAX, f64::min);
    let timed = DISTANCES.map(|ahead| (best(ahead), ahead));
    let ahead = timed.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |it| it.1);
    repeat(move || run(ahead))
}
