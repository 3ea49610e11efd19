//! Two vectors as one, for loops that want more independent work in each round.

use std::ops::{Add, Div, Mul, Sub};

use super::isa::{Integer, Isa, Kernel, Lanes};

/// The instruction set `I` at twice its width. With AVX2 that is a whole cache line, which
/// streaming stores need to fill at once.
#[derive(Clone, Copy)]
pub(crate) struct Doubled<I>(pub(crate) I);

#[derive(Clone, Copy)]
pub(crate) struct Pair<I: Isa>(I::F32, I::F32);

impl<I: Isa> Isa for Doubled<I> {
    type F32 = Pair<I>;
    const LANES: usize = 2 * I::LANES;

    #[inline(always)]
    fn splat(self, value: f32) -> Pair<I> {
        Pair(self.0.splat(value), self.0.splat(value))
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Pair<I> {
        Pair(self.0.load(from), self.0.load(&from[I::LANES..]))
    }

    #[inline(always)]
    fn load_integers<T: Integer>(self, from: &[T]) -> Pair<I> {
        Pair(self.0.load_integers(from), self.0.load_integers(&from[I::LANES..]))
    }

    #[inline(always)]
    fn store_integers<T: Integer>(self, Pair(low, high): Pair<I>, to: &mut [T]) {
        self.0.store_integer_pair([low, high], to);
    }

    #[inline(always)]
    fn call<K: Kernel>(self, kernel: K) -> K::Output {
        self.0.call(kernel)
    }
}

macro_rules! on_both {
    ($($method:ident)*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            Self(self.0.$method(other.0), self.1.$method(other.1))
        }
    )*};
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<I: Isa> $op for Pair<I> {
            type Output = Self;
            on_both!($method);
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<I: Isa> Lanes for Pair<I> {
    on_both!(at_most at_least flush or and add_bits max_bits);

    #[inline(always)]
    fn if_greater(self, left: Self, right: Self) -> Self {
        Self(self.0.if_greater(left.0, right.0), self.1.if_greater(left.1, right.1))
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(self.0.shift_left(bits), self.1.shift_left(bits))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(self.0.shift_right(bits), self.1.shift_right(bits))
    }

    #[inline(always)]
    fn reduce_max_bits(self) -> i32 {
        self.0.max_bits(self.1).reduce_max_bits()
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0.sqrt(), self.1.sqrt())
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        self.0.store(to);
        self.1.store(&mut to[I::LANES..]);
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    unsafe fn stream(self, to: &mut [f32]) {
        // SAFETY: the caller's promise covers both halves.
        unsafe {
            self.0.stream(to);
            self.1.stream(&mut to[I::LANES..]);
        }
    }
}
