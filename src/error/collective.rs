//! Why a barrier, a message or a collective failed.

use std::fmt;
use std::time::Duration;

/// Why a barrier, a message or a collective failed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum CollectiveError {
    /// A barrier or a collective reached its deadline.
    #[non_exhaustive]
    Missing {
        /// The barrier or the collective.
        at: String,
        /// The members that held it up, in order. It is empty if all came, but not at once.
        ranks: Vec<usize>,
        /// The time that was allowed.
        after: Duration,
    },
    /// Members have gone since the last collective. The next one goes on without them.
    #[non_exhaustive]
    Departed {
        /// Who went and how, oldest first.
        departures: Vec<Departure>,
    },
    /// The caller has been evicted.
    #[non_exhaustive]
    Evicted {
        /// The rank that it held.
        rank: usize,
    },
    /// Another member holds the rank.
    #[non_exhaustive]
    RankTaken {
        /// The rank that was asked for.
        rank: usize,
    },
    /// No member holds the rank.
    #[non_exhaustive]
    RankVacant {
        /// The rank that was named.
        rank: usize,
    },
    /// Two members called different collectives, or gave different lengths.
    #[non_exhaustive]
    Mismatch {
        /// The lowest rank, and the first that disagrees with it.
        ranks: [usize; 2],
        /// What each of them called.
        calls: [String; 2],
    },
    /// No path of usable links joins all members.
    #[non_exhaustive]
    Disconnected {
        /// The lowest rank.
        from: usize,
        /// The ranks that it cannot reach, in order.
        unreachable: Vec<usize>,
    },
    /// The two ranks are not neighbours.
    #[non_exhaustive]
    NotLinked {
        /// The sender.
        from: usize,
        /// The receiver.
        to: usize,
    },
    /// The link has failed or is under maintenance.
    #[non_exhaustive]
    LinkDown {
        /// The sender.
        from: usize,
        /// The receiver.
        to: usize,
    },
    /// The mailbox has no room at the message's priority.
    #[non_exhaustive]
    MailboxFull {
        /// The receiver.
        rank: usize,
    },
}

/// A member that has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departure {
    /// The rank that it held.
    pub rank: usize,
    /// How it went.
    pub exit: Exit,
}

/// How a member went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Exit {
    /// Its handle was dropped.
    Left,
    /// It was evicted.
    Evicted,
    /// Its handle was dropped by a panic.
    Panicked,
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exit = match self.exit {
            Exit::Left => "left",
            Exit::Evicted => "was evicted",
            Exit::Panicked => "panicked",
        };
        write!(f, "rank {} {exit}", self.rank)
    }
}

impl fmt::Display for CollectiveError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing { at, ranks, after } if ranks.is_empty() => {
                write!(f, "{at} timed out after {after:?}: every member came, but not at once")
            }
            Self::Missing { at, ranks, after } => {
                write!(f, "{at} timed out after {after:?} waiting for ranks {ranks:?}")
            }
            Self::Departed { departures } => {
                let each: Vec<_> = departures.iter().map(Departure::to_string).collect();
                write!(f, "{}; call again to go on with the rest", each.join(", "))
            }
            Self::Evicted { rank } => write!(f, "this member, rank {rank}, has been evicted"),
            Self::RankTaken { rank } => write!(f, "another member holds rank {rank}"),
            Self::RankVacant { rank } => write!(f, "no member holds rank {rank}"),
            Self::Mismatch { ranks: [a, b], calls: [first, second] } => {
                write!(f, "rank {a} called {first}, but rank {b} called {second}")
            }
            Self::Disconnected { from, unreachable } => {
                write!(f, "no links lead from rank {from} to ranks {unreachable:?}")
            }
            Self::NotLinked { from, to } => write!(f, "rank {from} has no link to rank {to}"),
            Self::LinkDown { from, to } => {
                write!(f, "the link from rank {from} to rank {to} is down")
            }
            Self::MailboxFull { rank } => write!(f, "the mailbox of rank {rank} is full"),
        }
    }
}

impl std::error::Error for CollectiveError {}
