//! Which rows a gather or a push names, and how they are pooled.

use std::ops::Range;

use super::EmbeddingError;
use super::handle::EmbeddingInner;
use crate::error::{Result, require_len};

/// Rows of an [`Embedding`](super::Embedding), grouped into bags that each give one vector.
///
/// `offsets` says where in `rows` each bag starts, as for PyTorch's `EmbeddingBag`: the first is 0,
/// none is below the one before it, and the last bag runs to the end. A bag may be empty, and may
/// name a row twice. A reference to a plain list of rows converts into bags of one row each.
///
/// ```
/// use paceline::params::{Bags, Embedding};
///
/// let table = Embedding::builder(3, 1).weights(&[1.0, 10.0, 100.0]).build()?;
/// let mut pooled = [0.0; 3];
/// table.gather(Bags::sum(&[0, 1, 2, 2], &[0, 2, 2]), &mut pooled)?;
/// assert_eq!(pooled, [11.0, 0.0, 200.0]);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Bags<'a> {
    pub(super) rows: &'a [usize],
    /// `None` if each row is a bag.
    offsets: Option<&'a [usize]>,
    mean: bool,
}

impl<'a> Bags<'a> {
    /// Each bag is the sum of its rows.
    pub fn sum(rows: &'a [usize], offsets: &'a [usize]) -> Self {
        Self { rows, offsets: Some(offsets), mean: false }
    }

    /// Each bag is the mean of its rows, and zero if it has none.
    pub fn mean(rows: &'a [usize], offsets: &'a [usize]) -> Self {
        Self { rows, offsets: Some(offsets), mean: true }
    }

    /// Refuses bags that do not fit `table`, or the `len` values of `what`: a vector for each bag.
    pub(super) fn check(&self, table: &EmbeddingInner, what: &str, len: usize) -> Result<()> {
        let &EmbeddingInner { rows, width, .. } = table;
        if let Some(position) = self.rows.iter().position(|&row| row >= rows) {
            return Err(
                EmbeddingError::UnknownRow { row: self.rows[position], position, rows }.into()
            );
        }
        let (count, unit) = match self.offsets {
            None => (self.rows.len(), "rows"),
            Some(offsets) => {
                check_offsets(offsets, self.rows.len())?;
                (offsets.len(), "bags")
            }
        };
        let what = || format!("{what} for {count} {unit} of width {width}");
        require_len(len, count.saturating_mul(width), what)
    }

    /// Where the rows of `bag` are in the list.
    #[inline(always)]
    pub(super) fn span(&self, bag: usize) -> Range<usize> {
        match self.offsets {
            None => bag..bag + 1,
            Some(offsets) => offsets[bag]..offsets.get(bag + 1).copied().unwrap_or(self.rows.len()),
        }
    }

    /// The share that each row has in a bag of `len`.
    #[inline(always)]
    pub(super) fn share(&self, len: usize) -> f32 {
        if self.mean && len > 1 { 1.0 / len as f32 } else { 1.0 }
    }
}

impl<'a, T: AsRef<[usize]> + ?Sized> From<&'a T> for Bags<'a> {
    #[inline]
    fn from(rows: &'a T) -> Self {
        Self { rows: rows.as_ref(), offsets: None, mean: false }
    }
}

fn check_offsets(offsets: &[usize], len: usize) -> Result<(), EmbeddingError> {
    if offsets.is_empty() && len > 0 {
        return Err(EmbeddingError::NoBags { len });
    }
    let (mut least, mut most) = (0, 0);
    for (bag, &offset) in offsets.iter().enumerate() {
        if !(least..=most).contains(&offset) {
            return Err(EmbeddingError::Offset { bag, offset, least, most });
        }
        (least, most) = (offset, len);
    }
    Ok(())
}
