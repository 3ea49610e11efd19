//! Pointers from C, and the only code that follows them.
//!
//! Each type is a bare pointer in the header. No Rust code outside the tests can make one, so a
//! value is always a parameter of the call in progress, for which the caller has promised that it
//! is null or valid for its type and length.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::path::Path;
use std::{ptr, slice};

use crate::status::{Failure, PACELINE_ERROR_LENGTH, PACELINE_ERROR_NULL, Result, guard};

/// One value or an array, to read.
#[repr(transparent)]
pub struct In<T>(*const T);

/// One value or an array that nobody else uses during the call.
#[repr(transparent)]
pub struct InOut<T>(*mut T);

/// Room for results, which may hold anything.
#[repr(transparent)]
pub struct Out<T>(*mut T);

/// A handle that the caller gives up.
#[repr(transparent)]
pub struct Owned<T>(*mut T);

/// An `Out` that has been checked, so that writing to it cannot fail. It may be absent.
pub(crate) struct Slot<T>(*mut T);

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
    if len == 0 {
        return Ok(0..0);
    }
    check(pointer, name)?;
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    match bytes.and_then(|bytes| pointer.addr().checked_add(bytes)) {
        Some(end) => Ok(pointer.addr()..end),
        None => Err(too_long(len, name)),
    }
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

impl<T> Clone for In<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for In<T> {}

impl<T> In<T> {
    #[inline]
    pub(crate) fn get(&self, name: &str) -> Result<&T> {
        check(self.0, name)?;
        // SAFETY: it is not null, so the caller has promised a value that lasts the call.
        Ok(unsafe { &*self.0 })
    }

    pub(crate) fn optional(&self, name: &str) -> Result<Option<&T>> {
        (!self.0.is_null()).then(|| self.get(name)).transpose()
    }

    /// `len` must be the length that the caller gave for this pointer.
    #[inline]
    pub(crate) fn slice(&self, len: usize, name: &str) -> Result<&[T]> {
        if span(self.0, len, name)?.is_empty() {
            return Ok(&[]);
        }
        // SAFETY: it is aligned and not null, so the caller has promised `len` values.
        Ok(unsafe { slice::from_raw_parts(self.0, len) })
    }
}

impl In<c_void> {
    /// As `slice`. `T` must be the type of number that the caller gave for this pointer.
    #[inline]
    pub(crate) fn numbers<T>(&self, len: usize, name: &str) -> Result<&[T]> {
        if span(self.0.cast::<T>(), len, name)?.is_empty() {
            return Ok(&[]);
        }
        // SAFETY: it is aligned and not null, so the caller has promised `len` values of `T`.
        Ok(unsafe { slice::from_raw_parts(self.0.cast(), len) })
    }
}

impl In<c_char> {
    #[inline]
    fn bytes(&self, name: &str) -> Result<&[u8]> {
        check(self.0, name)?;
        // SAFETY: it is not null, so the caller has promised a string that ends in a zero.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    #[inline]
    pub(crate) fn text(&self, name: &str) -> Result<&str> {
        let bytes = self.bytes(name)?;
        if bytes.is_ascii() {
            // SAFETY: ASCII is UTF-8. For short names this test is the quicker one.
            return Ok(unsafe { str::from_utf8_unchecked(bytes) });
        }
        let refuse = |_| Failure::argument(name, String::from_utf8_lossy(bytes), "UTF-8");
        str::from_utf8(bytes).map_err(refuse)
    }

    pub(crate) fn path(&self) -> Result<&Path> {
        #[cfg(unix)]
        let text: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(self.bytes("path")?);
        #[cfg(not(unix))]
        let text = self.text("path")?;
        Ok(Path::new(text))
    }
}

impl<T> InOut<T> {
    #[inline]
    pub(crate) fn get(&mut self, name: &str) -> Result<&mut T> {
        check(self.0, name)?;
        // SAFETY: it is not null, so the caller has promised a value that only this call uses.
        Ok(unsafe { &mut *self.0 })
    }

    /// The array as numbers of type `N`. That and `len` must be what the caller gave for it.
    #[inline]
    pub(crate) fn numbers<N>(
        &mut self,
        len: usize,
        name: &str,
        taken: &mut Taken,
    ) -> Result<&mut [N]> {
        taken.write(span(self.0.cast::<N>(), len, name)?, name)?;
        if len == 0 {
            return Ok(&mut []);
        }
        // SAFETY: it is aligned and not null, so the caller has promised `len` values of `N` that
        // only this call uses, and it overlaps no other array of the call.
        Ok(unsafe { slice::from_raw_parts_mut(self.0.cast(), len) })
    }
}

impl<T> Out<T> {
    #[inline]
    pub(crate) fn required(self, name: &str) -> Result<Slot<T>> {
        check(self.0, name).map(|()| Slot(self.0))
    }

    #[inline]
    pub(crate) fn optional(self, name: &str) -> Result<Slot<T>> {
        if self.0.is_null() { Ok(Slot(self.0)) } else { self.required(name) }
    }
}

impl<T> Out<*mut T> {
    /// Writes a new handle, or null if `make` fails. Only then is anything made.
    #[inline]
    pub(crate) fn make(self, name: &str, make: impl FnOnce() -> Result<T>) -> Result {
        let slot = self.required(name)?;
        slot.set(ptr::null_mut());
        slot.set(Box::into_raw(Box::new(make()?)));
        Ok(())
    }
}

impl Out<c_char> {
    /// Writes the size of `text` with its final zero, and unless `capacity` is 0 the text too.
    pub(crate) fn text(self, capacity: usize, size: Out<usize>, text: &str) -> Result {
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

impl<T> Slot<T> {
    #[inline]
    pub(crate) fn set(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: it is aligned and not null, so the caller has promised room for a value.
            unsafe { self.0.write(value) };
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

    impl<T> From<*const T> for In<T> {
        fn from(pointer: *const T) -> Self {
            Self(pointer)
        }
    }

    impl<T> From<&mut T> for Out<T> {
        fn from(room: &mut T) -> Self {
            Self(room)
        }
    }

    impl<T> From<Box<T>> for Owned<T> {
        fn from(handle: Box<T>) -> Self {
            Self(Box::into_raw(handle))
        }
    }
}
