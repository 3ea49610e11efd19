//! Choosing tensors by name, by pattern or by predicate.

use std::fmt;
use std::sync::Arc;

use super::layout::TensorInfo;
use super::snapshot::Snapshot;
use crate::error::{Error, Result};

/// A choice of tensors. Any collection of exact names converts into one.
///
/// A choice that matches no tensor is an error where it is used, since it is mostly a typing
/// mistake.
///
/// ```
/// use paceline::optim::AdamW;
/// use paceline::params::{Selection, Store};
///
/// let store = Store::builder()
///     .tensor("bn.weight", [2], [1.0; 2])
///     .tensor("bn.running_var", [2], [1.0; 2])
///     .optimizer(AdamW::new(1e-3))
///     .group_matching(
///         Selection::predicate(|_, shape| shape.len() < 2),
///         AdamW::new(1e-3).weight_decay(0.0),
///     )
///     .freeze_matching(Selection::pattern("*.running_*"))
///     .build()?;
/// assert_eq!(store.group("bn.weight")?.optimizer().weight_decay(), 0.0);
/// assert!(store.snapshot().info("bn.running_var")?.is_frozen());
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone)]
pub struct Selection(Choice);

#[derive(Clone)]
enum Choice {
    Names(Vec<String>),
    Pattern(String),
    Predicate(Arc<Predicate>),
}

type Predicate = dyn Fn(&str, &[usize]) -> bool + Send + Sync;

impl Selection {
    /// The tensors whose whole name matches `pattern`, in which `*` stands for any text, dots
    /// included, or for none. Every other character stands for itself.
    pub fn pattern(pattern: impl Into<String>) -> Self {
        Self(Choice::Pattern(pattern.into()))
    }

    /// The tensors for whose name and shape `predicate` holds.
    pub fn predicate(predicate: impl Fn(&str, &[usize]) -> bool + Send + Sync + 'static) -> Self {
        Self(Choice::Predicate(Arc::new(predicate)))
    }

    /// The tensors of `snapshot` that it chooses, frozen or not.
    pub fn find<'a>(&self, snapshot: &'a Snapshot) -> Result<Vec<&'a TensorInfo>> {
        let layout = &snapshot.0.layout;
        let all = layout.tensors.iter().map(|it| (it.name(), it.shape()));
        let mut positions = self.positions(all, |name| layout.names.get(name).copied())?;
        positions.sort_unstable();
        positions.dedup();
        Ok(positions.into_iter().map(|at| &layout.tensors[at]).collect())
    }

    /// Whether it names each tensor, and so means even one that a pattern would pass over.
    pub(super) fn is_exact(&self) -> bool {
        matches!(self.0, Choice::Names(_))
    }

    /// The positions of the chosen ones among `tensors`. `find` gives the position of a name.
    pub(super) fn positions<'a>(
        &self,
        tensors: impl Iterator<Item = (&'a str, &'a [usize])>,
        find: impl Fn(&str) -> Option<usize>,
    ) -> Result<Vec<usize>> {
        let chosen: &dyn Fn(&str, &[usize]) -> bool = match &self.0 {
            Choice::Names(names) => {
                let unknown = |name: &String| Error::UnknownTensor { name: name.clone() };
                return names.iter().map(|name| find(name).ok_or_else(|| unknown(name))).collect();
            }
            Choice::Pattern(pattern) => &move |name, _| matches(pattern, name),
            Choice::Predicate(predicate) => &**predicate,
        };
        let tensors = tensors.enumerate().filter(|(_, (name, shape))| chosen(name, shape));
        let positions: Vec<_> = tensors.map(|(at, _)| at).collect();
        if positions.is_empty() {
            return Err(Error::setting("the selection", self, "it to match at least one tensor"));
        }
        Ok(positions)
    }
}

/// Taking each piece between two stars at its first place leaves the most room for the rest.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let after = |text: &str| {
        middle.split('*').try_fold(text, |text, piece| Some(text.split_once(piece)?.1)).is_some()
    };
    inner.is_some_and(after)
}

impl<I: IntoIterator<Item: AsRef<str>>> From<I> for Selection {
    fn from(names: I) -> Self {
        Self(Choice::Names(names.into_iter().map(|name| name.as_ref().to_owned()).collect()))
    }
}

impl fmt::Debug for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Choice::Names(names) => names.fmt(f),
            Choice::Pattern(pattern) => write!(f, "the pattern {pattern:?}"),
            Choice::Predicate(_) => f.write_str("a predicate"),
        }
    }
}
