//! The sources that the server issues to clients, and takes back.
//!
//! A ledger never forgets a source, so an idle one is issued again, with higher numbers. The top 40
//! bits of a number are its owner's generation. The new owner's first push raises the source's floor
//! past the old owner's numbers, so the ledger itself keeps a late push from applying, also after a
//! restart. A generation is a time, so that a server which has lost its last grants in a crash does
//! not make them again.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{SystemTime, UNIX_EPOCH};

use paceline::ledger::Ledger;

use super::blocking::lock;
use crate::wire::proto::{Key, KeyRange};
use crate::wire::random;

/// The top bits of an issued source, as the protocol gives them, and the bits below.
const PREFIX: u64 = 0x49_5353;
const ID_BITS: u32 = 40;
/// The bits of a number below its generation.
const COUNT_BITS: u32 = 24;
const LAST_GENERATION: u64 = u64::MAX >> COUNT_BITS;
/// A generation is the time since 1970 in these units, which last for 340 years.
const GENERATION_MILLIS: u128 = 10;
/// The sources that stay with their owners for each client that there may be, and in all.
const KEPT_PER_CLIENT: usize = 4;
const MOST_KEPT: usize = 32_768;

pub(super) struct Issuer {
    kept: usize,
    grants: Mutex<Grants>,
}

struct Grants {
    /// Starts at random, so that two lives of a server issue different sources.
    last_id: u64,
    last_generation: u64,
    /// When each source of the ledger was last pushed with or issued, in uses of any.
    used_at: HashMap<u64, u64>,
    uses: u64,
}

pub(super) fn is_issued(source: u64) -> bool {
    source >> ID_BITS == PREFIX
}

/// Whether a later owner of the key's source has pushed.
pub(super) fn is_expired(ledger: &Ledger, key: &Key) -> bool {
    is_issued(key.source) && key.number >> COUNT_BITS < generation(ledger, key.source)
}

fn generation(ledger: &Ledger, source: u64) -> u64 {
    ledger.floor(source).unwrap_or(u64::MAX) >> COUNT_BITS
}

impl Issuer {
    pub(super) fn new(max_clients: usize) -> Self {
        let grants =
            Grants { last_id: random(), last_generation: 0, used_at: HashMap::new(), uses: 0 };
        Self { kept: (KEPT_PER_CLIENT * max_clients).min(MOST_KEPT), grants: grants.into() }
    }

    /// Keys of a new source, or of the one that has been idle longest if the ledger has enough.
    pub(super) fn issue(&self, ledger: &Ledger) -> KeyRange {
        let mut grants = lock(&self.grants);
        let issued = || ledger.sources().filter(|&source| is_issued(source));
        let reused = (issued().count() >= self.kept).then(|| grants.take_back(ledger, issued()));
        let first = reused.flatten().unwrap_or_else(|| grants.fresh(ledger));
        // One less, since after a generation's last number the floor would be in the next.
        KeyRange { first: Some(first), count: (1 << COUNT_BITS) - 1 }
    }

    /// Notes keys that are in the ledger now.
    pub(super) fn note(&self, keys: &[Key]) {
        let issued = keys.iter().filter(|key| is_issued(key.source));
        issued.for_each(|key| lock(&self.grants).touch(key.source));
    }
}

impl Grants {
    fn fresh(&mut self, ledger: &Ledger) -> Key {
        loop {
            self.last_id = self.last_id.wrapping_add(1) % (1 << ID_BITS);
            let source = PREFIX << ID_BITS | self.last_id;
            if ledger.runs(source).next().is_none() {
                return Key { source, number: 0 };
            }
        }
    }

    fn take_back(&mut self, ledger: &Ledger, issued: impl Iterator<Item = u64>) -> Option<Key> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |it| it.as_millis());
        let next = ((now / GENERATION_MILLIS) as u64).max(self.last_generation + 1);
        // A source that is ahead, as after a clock has been put back, waits until it no longer is.
        let usable = issued.filter(|&source| generation(ledger, source) < next);
        let source = usable.min_by_key(|source| self.used_at.get(source))?;
        (next <= LAST_GENERATION).then(|| {
            self.last_generation = next;
            self.touch(source);
            Key { source, number: next << COUNT_BITS }
        })
    }

    fn touch(&mut self, source: u64) {
        self.uses += 1;
        self.used_at.insert(source, self.uses);
    }
}
