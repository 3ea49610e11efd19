//! Barriers, messages, broadcast and all-reduce between threads that may die.
//!
//! [`Barriers`] make threads meet. A [`Group`] lays its members out on a [`Topology`], gives each
//! a mailbox, and runs collectives along the links.
//!
//! ```
//! use paceline::collective::{Group, Reduce, Topology};
//!
//! let (_group, members) = Group::builder(Topology::ring(4)?).build()?;
//! std::thread::scope(|scope| {
//!     for mut member in members {
//!         scope.spawn(move || {
//!             let mut gradient = vec![member.rank() as f32; 1000];
//!             member.all_reduce(&mut gradient, Reduce::Mean).unwrap();
//!             assert_eq!(gradient, [1.5; 1000]);
//!         });
//!     }
//! });
//! # Ok::<(), paceline::Error>(())
//! ```
//!
//! Every wait spins briefly, then sleeps, and has a deadline. A collective succeeds for all its
//! members or for none, and one that fails leaves their values as they were. Dropping a [`Seat`]
//! or a [`Member`], also in a panic, tells the others, who can go on without it.

mod barrier;
mod builder;
mod call;
mod desk;
mod direct;
mod exchange;
mod gate;
mod group;
mod inbox;
mod link;
mod mailbox;
mod member;
mod message;
mod operation;
mod plan;
mod roster;
mod round;
mod settings;
mod shared;
mod sum;
mod tally;
mod topology;
mod wire;

pub use crate::error::collective::{CollectiveError, Departure, Exit};
pub use barrier::{Barriers, OpenBarrier, Seat};
pub use builder::GroupBuilder;
pub use group::Group;
pub use link::{Link, LinkStatus};
pub use member::Member;
pub use message::{Message, MessageKind, Received};
pub use operation::Reduce;
pub use plan::Algorithm;
pub use round::Round;
pub use topology::Topology;
