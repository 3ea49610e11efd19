//! The types that a column can hold.

use std::time::Duration;

use crate::clock::{Time, nanos};

/// A value that fits one atomic word. Pack values that must agree into one type.
///
/// ```
/// use paceline::table::{Table, Value};
///
/// #[derive(Clone, Copy, Debug, PartialEq)]
/// struct Packets { sent: u32, lost: u32 }
///
/// impl Value for Packets {
///     fn pack(self) -> u64 {
///         u64::from(self.sent) << 32 | u64::from(self.lost)
///     }
///     fn unpack(word: u64) -> Self {
///         Self { sent: (word >> 32) as u32, lost: word as u32 }
///     }
///     fn is_valid(self) -> bool {
///         self.lost <= self.sent
///     }
/// }
///
/// let table = Table::new();
/// let packets = table.add_column("packets", Packets { sent: 0, lost: 0 })?;
/// let row = table.insert("east", ())?;
/// packets.update(&row, |old| Packets { sent: old.sent + 10, lost: old.lost + 1 })?;
/// assert!(packets.set(&row, Packets { sent: 1, lost: 2 }).is_err());
/// assert_eq!(packets.get(&row)?, Packets { sent: 10, lost: 1 });
/// # Ok::<(), paceline::Error>(())
/// ```
pub trait Value: Copy + std::fmt::Debug + Send + Sync + 'static {
    /// The value as a word.
    fn pack(self) -> u64;

    /// The value that [`pack`](Self::pack) made `word` from.
    fn unpack(word: u64) -> Self;

    /// Whether a column accepts the value. Floats must be finite, as one NaN would spoil every
    /// later sum; a `Duration` must fit 64 bits of nanoseconds.
    #[inline]
    fn is_valid(self) -> bool {
        true
    }
}

macro_rules! value {
    ($($type:ty),+: $pack:expr, $unpack:expr $(, $valid:expr)?) => {
        value!(@each [$($type),+] {
            #[inline]
            fn pack(self) -> u64 {
                ($pack as fn(Self) -> u64)(self)
            }

            #[inline]
            fn unpack(word: u64) -> Self {
                ($unpack as fn(u64) -> Self)(word)
            }

            $(#[inline]
            fn is_valid(self) -> bool {
                ($valid as fn(Self) -> bool)(self)
            })?
        });
    };
    (@each [$($type:ty),+] $body:tt) => { $(impl Value for $type $body)+ };
}

value!(u8, u16, u32, usize, i8, i16, i32, i64, isize: |it| it as u64, |word| word as Self);
value!(u64: |it| it, |word| word);
value!(bool: u64::from, |word| word != 0);
value!(f32: |it| it.to_bits().into(), |word| f32::from_bits(word as u32), f32::is_finite);
value!(f64: f64::to_bits, f64::from_bits, f64::is_finite);
value!(Duration: nanos, Duration::from_nanos, |it| u64::try_from(it.as_nanos()).is_ok());
value!(Time: |it| nanos(it.since(Time::default())), Time::from_nanos);
