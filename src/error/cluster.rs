//! Why a node refused something.

use std::fmt;

/// Why a [`Node`](crate::cluster::Node) refused an operation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ClusterError {
    /// The handle's node has been removed, or replaced by another of its name.
    #[non_exhaustive]
    Removed {
        /// The node's name.
        node: String,
    },
    /// A value in a sample is outside its range.
    #[non_exhaustive]
    InvalidSample {
        /// The node's name.
        node: String,
        /// The part of the sample, as the API names it.
        metric: &'static str,
        /// The value that was given.
        value: String,
        /// What the metric accepts.
        expected: &'static str,
    },
}

impl fmt::Display for ClusterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Removed { node } => write!(f, "node {node:?} has been removed or replaced"),
            Self::InvalidSample { node, metric, value, expected } => {
                write!(f, "{metric} for node {node:?} is {value}, expected {expected}")
            }
        }
    }
}

impl std::error::Error for ClusterError {}
