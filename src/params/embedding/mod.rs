//! Tables too large to copy for each push, so their rows are atomic floats updated in place.

mod bags;
mod builder;
mod cells;
mod gather;
mod handle;
mod push;
mod step;
mod sums;

pub use crate::error::embedding::EmbeddingError;
pub use bags::Bags;
pub use builder::EmbeddingBuilder;
pub use handle::Embedding;
pub(crate) use push::StagedPush;
