//! Whole versions of a model for other processes, in shared memory.
//!
//! One [`Publisher`] has a name. Any process of the same user can [follow](Follower) it: take the
//! newest version with no copy and no system call, hold it for as long as it likes, and push
//! gradients back if it is a store's. Any process may be killed or stopped at any point: no read is
//! torn, and nobody waits for it but those that have asked to. It needs Linux.
//!
//! ```
//! use std::time::Duration;
//! use paceline::publish::{ElementType, Follower, Publisher};
//!
//! # let name = &format!("example-{}", std::process::id());
//! let mut publisher = Publisher::builder(name).tensor("w", [2], ElementType::F32).build()?;
//! publisher.publish([("w", &[1.0, 2.0])])?;
//!
//! // In another process:
//! let mut follower = Follower::attach(name, Duration::from_secs(60))?;
//! publisher.publish([("w", &[3.0, 4.0])])?;
//! assert_eq!(follower.get("w")?, [1.0, 2.0]); // it keeps its version
//! assert_eq!(follower.refresh()?, 1); // until it asks for the newest
//! assert_eq!(follower.get("w")?, [3.0, 4.0]);
//! # Ok::<(), paceline::Error>(())
//! ```

mod areas;
mod board;
mod builder;
mod copy;
mod follower;
mod inbox;
mod layout;
mod message;
mod name;
mod outbox;
mod paging;
mod publication;
mod publisher;
mod push;
mod segment;
mod slots;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
mod system;

pub use crate::error::publish::PublishError;
pub use areas::SlotMemory;
pub use builder::{FollowerBuilder, PublisherBuilder};
pub use follower::Follower;
pub use layout::{ElementType, TensorLayout};
pub use publication::Publication;
pub use publisher::{Draft, Publisher};
pub use push::Push;

/// How long a sleeper goes without looking for a process that died before it could wake anyone.
const LOOK_EVERY: std::time::Duration = std::time::Duration::from_millis(50);
