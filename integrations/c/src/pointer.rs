//! Pointers from C, and the only code that follows them.
//!
//! Each type is a bare pointer in the header, and is null or valid for its type for as long as `'a`.
//! Only C can make one, as a parameter, and an exported function leaves `'a` unnamed, so the
//! compiler ends the pointer with the call. A pointer that must outlast its call becomes a `Kept`,
//! which takes an unsafe call to follow.
//!
//! A pointer does not know the length of its array or the type behind a `void`, so each function
//! that is told them is unsafe.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;
use std::{ptr, slice};

use crate::status::{
    Failure, PACELINE_ERROR_LENGTH, PACELINE_ERROR_NULL, PACELINE_ERROR_OUT_OF_MEMORY, Result,
    guard,
};

/// One value or an array, to read.
#[repr(transparent)]
pub struct In<'a, T>(*const T, PhantomData<&'a T>);

/// One value or an array that nobody else uses during the call.
#[repr(transparent)]
pub struct InOut<'a, T>(*mut T, PhantomData<&'a mut T>);

/// Room for results, which may be uninitialised, and which nobody else uses during the call.
#[repr(transparent)]
pub struct Out<'a, T>(*mut T, PhantomData<&'a mut T>);

/// A handle that the caller gives up.
#[repr(transparent)]
pub struct Owned<T>(*mut T);

/// An `Out` that has been checked, so that writing to it cannot fail. It may be absent.
pub(crate) struct Slot<'a, T>(Out<'a, T>);

/// The address of an `In` whose call has returned.
pub(crate) struct Kept<T>(*const T);

/// The type of an array's values: it has no padding, and any bits are one.
pub(crate) trait Number: Copy + Default {}

impl Number for f32 {}
impl Number for u16 {}

#[inline]
fn check<T>(pointer: *const T, name: &str) -> Result {
    if pointer.is_null() || !pointer.is_aligned() {
        return Err(refuse(pointer.addr(), align_of::<T>(), name));
    }
    Ok(())
}

#[cold]
fn refuse(address: usize, alignment: usize, name: &str) -> Failure {
    match address {
        0 => Failure::new(PACELINE_ERROR_NULL, format_args!("{name} is null")),
        _ => Failure::argument(
            name,
            format_args!("{address:#x}"),
            &format!("a multiple of {alignment}"),
        ),
    }
}

/// The addresses of an array, if one can be there. An empty one may be null.
#[inline]
fn span<T>(pointer: *const T, len: usize, name: &str) -> Result<Range<usize>> {
    if len > 0 {
        check(pointer, name)?;
    }
    unaligned_span(pointer, len, name)
}

/// As `span`, for an array that may lie at any address.
#[inline]
fn unaligned_span<T>(pointer: *const T, len: usize, name: &str) -> Result<Range<usize>> {
    if len == 0 {
        return Ok(0..0);
    }
    check(pointer.cast::<u8>(), name)?;
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    match bytes.and_then(|bytes| pointer.addr().checked_add(bytes)) {
        Some(end) => Ok(pointer.addr()..end),
        None => Err(too_long(len, name)),
    }
}

#[cold]
fn zeros<N: Number>(len: usize, name: &str) -> Result<Vec<N>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| {
        Failure::new(PACELINE_ERROR_OUT_OF_MEMORY, format_args!("no memory for a copy of {name}"))
    })?;
    values.resize(len, N::default());
    Ok(values)
}

/// Freezes the memory at `room`, so that each uninitialised byte holds some fixed value, and says
/// whether this target can. It costs nothing, where zeroing would cost a pass and would spoil the
/// output of a call that is then refused.
#[inline(always)]
#[allow(unreachable_code, unused_variables)]
fn freeze<N>(room: *mut N) -> bool {
    #[cfg(any(target_arch = "x86", target_arch = "x86_64", target_arch = "aarch64"))]
    {
        // SAFETY: the block has no instruction. It has neither `nomem` nor `readonly`, so the
        // compiler must take it to have written whatever the memory holds afterwards.
        unsafe { std::arch::asm!("/* {} */", in(reg) room, options(nostack, preserves_flags)) };
        return true;
    }
    false
}

#[cold]
fn too_long(len: usize, name: &str) -> Failure {
    Failure::new(PACELINE_ERROR_LENGTH, format_args!("{name} has an impossible length of {len}"))
}

/// The arrays that a call has taken so far. Rust forbids writing to one that overlaps another.
#[derive(Default)]
pub(crate) struct Taken([Range<usize>; 2]);

impl Taken {
    /// Notes an array that is only read. There is room for one.
    #[inline]
    pub(crate) fn reading<T>(values: &[T]) -> Self {
        let Range { start, end } = values.as_ptr_range();
        Self([start.addr()..end.addr(), 0..0])
    }

    /// Refuses an array that overlaps what is read or the last one written.
    #[inline]
    fn write(&mut self, span: Range<usize>, name: &str) -> Result {
        if self.0.iter().any(|taken| taken.start.max(span.start) < taken.end.min(span.end)) {
            return Err(Failure::argument(name, "overlapping", "an array of its own"));
        }
        self.0[1] = span;
        Ok(())
    }
}

/// The arrays of a call that takes any number of them, each with whether it is written.
#[derive(Default)]
pub(crate) struct Arrays(Vec<(Range<usize>, bool)>);

impl Arrays {
    pub(crate) fn read(&mut self, taken: &Taken) {
        self.0.push((taken.0[0].clone(), false));
    }

    pub(crate) fn write(&mut self, array: &InOut<c_void>, bytes: usize, name: &str) -> Result {
        self.0.push((span(array.0.cast::<u8>(), bytes, name)?, true));
        Ok(())
    }

    /// Refuses an array that is written and overlaps any other.
    pub(crate) fn require_apart(mut self, name: &str) -> Result {
        self.0.sort_unstable_by_key(|(span, _)| span.start);
        let (mut end_of_any, mut end_of_written) = (0, 0);
        for (span, written) in self.0.into_iter().filter(|(span, _)| !span.is_empty()) {
            if span.start < if written { end_of_any } else { end_of_written } {
                return Err(Failure::argument(name, "overlapping", "arrays of their own"));
            }
            end_of_any = end_of_any.max(span.end);
            end_of_written = if written { span.end } else { end_of_written };
        }
        Ok(())
    }
}

impl<T> Clone for In<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for In<'_, T> {}

impl<'a, T> In<'a, T> {
    #[inline]
    pub(crate) fn get(self, name: &str) -> Result<&'a T> {
        check(self.0, name)?;
        // SAFETY: it is aligned and not null, so the caller has promised a value for `'a`.
        Ok(unsafe { &*self.0 })
    }

    pub(crate) fn optional(self, name: &str) -> Result<Option<&'a T>> {
        (!self.0.is_null()).then(|| self.get(name)).transpose()
    }

    /// # Safety
    ///
    /// `len` must be the length that the caller gave for this pointer.
    #[inline]
    pub(crate) unsafe fn slice(self, len: usize, name: &str) -> Result<&'a [T]> {
        if span(self.0, len, name)?.is_empty() {
            return Ok(&[]);
        }
        // SAFETY: it is aligned and not null, so the caller has promised `len` values for `'a`.
        Ok(unsafe { slice::from_raw_parts(self.0, len) })
    }

    pub(crate) fn keep(self) -> Kept<T> {
        Kept(self.0)
    }
}

impl<'a, N: Number> In<'a, N> {
    /// As `slice`, but an array at an odd address is copied.
    ///
    /// # Safety
    ///
    /// As `slice`.
    pub(crate) unsafe fn unaligned(self, len: usize, name: &str) -> Result<Cow<'a, [N]>> {
        if self.0.is_aligned() {
            // SAFETY: this function has the same contract.
            return unsafe { self.slice(len, name) }.map(Cow::Borrowed);
        }
        let bytes = unaligned_span(self.0, len, name)?.len();
        let mut copy = zeros::<N>(len, name)?;
        // SAFETY: the caller has promised `len` values, and `copy` is new and as long.
        unsafe { self.0.cast::<u8>().copy_to_nonoverlapping(copy.as_mut_ptr().cast(), bytes) };
        Ok(Cow::Owned(copy))
    }
}

impl<'a> In<'a, c_void> {
    /// # Safety
    ///
    /// `N` must be the type that the caller gave for this pointer.
    #[inline]
    pub(crate) unsafe fn cast<N: Number>(self) -> In<'a, N> {
        In(self.0.cast(), PhantomData)
    }
}

impl<'a> In<'a, c_char> {
    #[inline]
    fn bytes(self, name: &str) -> Result<&'a [u8]> {
        check(self.0, name)?;
        // SAFETY: it is not null, so the caller has promised a string that ends in a zero.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    #[inline]
    pub(crate) fn text(self, name: &str) -> Result<&'a str> {
        let bytes = self.bytes(name)?;
        if bytes.is_ascii() {
            // SAFETY: ASCII is UTF-8. For short names this test is the quicker one.
            return Ok(unsafe { str::from_utf8_unchecked(bytes) });
        }
        let refuse = |_| Failure::argument(name, String::from_utf8_lossy(bytes), "UTF-8");
        str::from_utf8(bytes).map_err(refuse)
    }

    pub(crate) fn path(self) -> Result<&'a Path> {
        #[cfg(unix)]
        let text: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(self.bytes("path")?);
        #[cfg(not(unix))]
        let text = self.text("path")?;
        Ok(Path::new(text))
    }
}

impl<T> Kept<T> {
    /// # Safety
    ///
    /// The header must bind the caller to keep the memory valid and unchanged for `'a`.
    pub(crate) unsafe fn renew<'a>(&self) -> In<'a, T> {
        In(self.0, PhantomData)
    }
}

impl<'a, T> InOut<'a, T> {
    #[inline]
    pub(crate) fn get(&mut self, name: &str) -> Result<&mut T> {
        check(self.0, name)?;
        // SAFETY: it is not null, so the caller has promised a value that only this call uses.
        Ok(unsafe { &mut *self.0 })
    }

    /// # Safety
    ///
    /// `len` must be the length that the caller gave for this pointer, and `taken` must know of
    /// every other array of the call that is in use.
    #[inline]
    pub(crate) unsafe fn slice(
        self,
        len: usize,
        name: &str,
        taken: &mut Taken,
    ) -> Result<&'a mut [T]> {
        taken.write(span(self.0, len, name)?, name)?;
        if len == 0 {
            return Ok(&mut []);
        }
        // SAFETY: it is aligned and not null, so the caller has promised `len` values that only
        // this call uses, and it overlaps no other array of the call.
        Ok(unsafe { slice::from_raw_parts_mut(self.0, len) })
    }
}

impl<'a> InOut<'a, c_void> {
    /// The array of an entry in a list.
    ///
    /// # Safety
    ///
    /// `N` and `len` must be the type and length that the caller gave for this pointer. It must have
    /// passed `Arrays::require_apart` with every other array of the call, and be taken only once.
    pub(crate) unsafe fn entry<N: Number>(&self, len: usize, name: &str) -> Result<&'a mut [N]> {
        // SAFETY: by this function's contract.
        unsafe { InOut(self.0.cast(), PhantomData).slice(len, name, &mut Taken::default()) }
    }
}

impl<'a, T> Out<'a, T> {
    #[inline]
    pub(crate) fn required(self, name: &str) -> Result<Slot<'a, T>> {
        check(self.0, name).map(|()| Slot(self))
    }

    #[inline]
    pub(crate) fn optional(self, name: &str) -> Result<Slot<'a, T>> {
        if self.0.is_null() { Ok(Slot(self)) } else { self.required(name) }
    }
}

impl Out<'_, c_void> {
    /// Lets `fill` write the array, which may lie at any address. `fill` must write all of it, or
    /// fail and write none.
    ///
    /// # Safety
    ///
    /// As `InOut::slice`, and `N` must be the type that the caller gave for this pointer.
    #[inline(always)]
    pub(crate) unsafe fn fill<N: Number, R>(
        self,
        len: usize,
        name: &str,
        taken: &mut Taken,
        fill: impl FnOnce(&mut [N]) -> Result<R>,
    ) -> Result<R> {
        let room = self.0.cast::<N>();
        taken.write(unaligned_span(room, len, name)?, name)?;
        if len > 0 && room.is_aligned() && freeze(room) {
            // SAFETY: the caller has promised room for `len` values that only this call uses, and
            // it overlaps no other array of the call. It is frozen, and any bits are an `N`.
            return fill(unsafe { slice::from_raw_parts_mut(room, len) });
        }
        let mut stage = zeros::<N>(len, name)?;
        let result = fill(&mut stage)?;
        let bytes = size_of_val(&stage[..]);
        // SAFETY: the caller has promised room for `len` values, and `stage` is new and as long.
        unsafe { room.cast::<u8>().copy_from_nonoverlapping(stage.as_ptr().cast(), bytes) };
        Ok(result)
    }
}

impl<T> Out<'_, *mut T> {
    /// Writes a new handle, or null if `make` fails. Only then is anything made.
    #[inline]
    pub(crate) fn make(self, name: &str, make: impl FnOnce() -> Result<T>) -> Result {
        let slot = self.required(name)?;
        slot.set(ptr::null_mut());
        slot.set(Box::into_raw(Box::new(make()?)));
        Ok(())
    }
}

impl Out<'_, c_char> {
    /// Writes the size of `text` with its final zero, and unless `capacity` is 0 the text too.
    ///
    /// # Safety
    ///
    /// `capacity` must be the length that the caller gave for this pointer.
    pub(crate) unsafe fn text(self, capacity: usize, size: Out<usize>, text: &str) -> Result {
        let needed = text.len() + 1;
        span(self.0, capacity, "buffer")?;
        let size = if capacity == 0 { size.required("size") } else { size.optional("size") }?;
        size.set(needed);
        if capacity >= needed {
            // SAFETY: it is not null, so the caller has promised room for `capacity` bytes, which
            // cannot be the library's own text.
            unsafe {
                self.0.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
                self.0.add(text.len()).write(0);
            }
        } else if capacity > 0 {
            let message = format_args!("buffer has {capacity} bytes, the text needs {needed}");
            return Err(Failure::new(PACELINE_ERROR_LENGTH, message));
        }
        Ok(())
    }
}

impl<T> Slot<'_, T> {
    #[inline]
    pub(crate) fn set(&self, value: T) {
        let Out(room, _) = self.0;
        if !room.is_null() {
            // SAFETY: it is aligned and not null, so the caller has promised room for a value.
            unsafe { room.write(value) };
        }
    }
}

impl<T> Owned<T> {
    #[inline]
    pub(crate) fn free(self) {
        guard(|| {
            if !self.0.is_null() {
                // SAFETY: the caller has promised a handle from `make`, and uses it no more.
                drop(unsafe { Box::from_raw(self.0) });
            }
            Ok(())
        });
    }
}

#[cfg(test)]
mod from_rust {
    //! The tests play the caller, and keep its promises.

    use super::*;

    impl<T> From<*const T> for In<'_, T> {
        fn from(pointer: *const T) -> Self {
            Self(pointer, PhantomData)
        }
    }

    impl<'a, T> From<&'a mut T> for Out<'a, T> {
        fn from(room: &'a mut T) -> Self {
            Self(room, PhantomData)
        }
    }

    impl<T> From<Box<T>> for Owned<T> {
        fn from(handle: Box<T>) -> Self {
            Self(Box::into_raw(handle))
        }
    }
}
