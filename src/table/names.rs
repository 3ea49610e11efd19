//! An immutable index from names to row numbers.
//!
//! It is a linear hash table: it grows by splitting one bucket at a time, so no insertion copies
//! more than two. Buckets hold plain numbers, which copy without touching a reference count.

use std::hash::{BuildHasher, RandomState};

use crate::sync::Arc;
use crate::trie::Trie;

/// The mean number of names in a bucket, above which one is split.
const LOAD: usize = 64;

#[derive(Clone, Copy)]
struct Name {
    hash: u32,
    row: u32,
}

#[derive(Clone)]
pub(super) struct NameIndex {
    hasher: RandomState,
    buckets: Trie<Arc<Vec<Name>>>,
    bucket_count: usize,
    len: usize,
}

impl NameIndex {
    pub(super) fn new() -> Self {
        Self { hasher: RandomState::new(), buckets: Trie::new(), bucket_count: 1, len: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The rows that may be named `name`.
    pub(super) fn candidates(&self, name: &str) -> impl Iterator<Item = usize> {
        let hash = self.hash(name);
        let names = self.bucket(self.home(hash)).iter();
        names.filter(move |it| it.hash == hash).map(|it| it.row as usize)
    }

    pub(super) fn with(&self, name: &str, row: usize) -> Self {
        let name = Name { hash: self.hash(name), row: row as u32 };
        let home = self.home(name.hash);
        let buckets =
            self.buckets.with(home, Some(Arc::new([self.bucket(home), &[name]].concat())));
        let mut next = Self { buckets, len: self.len + 1, ..self.clone() };
        if next.len > next.bucket_count * LOAD {
            next.split();
        }
        next
    }

    pub(super) fn without(&self, name: &str, row: usize) -> Self {
        let home = self.home(self.hash(name));
        let rest = self.bucket(home).iter().filter(|it| it.row as usize != row).copied().collect();
        let buckets = self.buckets.with(home, Some(Arc::new(rest)));
        Self { buckets, len: self.len - 1, ..self.clone() }
    }

    fn split(&mut self) {
        let new = self.bucket_count;
        let old = new - (1 << new.ilog2());
        self.bucket_count += 1;
        let (stay, go) = self.bucket(old).iter().partition(|it| self.home(it.hash) == old);
        self.buckets = self.buckets.with(old, Some(Arc::new(stay))).with(new, Some(Arc::new(go)));
    }

    fn hash(&self, name: &str) -> u32 {
        self.hasher.hash_one(name) as u32
    }

    /// The bucket for `hash`: by one bit fewer if that of the longer suffix is not split off yet.
    fn home(&self, hash: u32) -> usize {
        let span = self.bucket_count.next_power_of_two();
        let home = hash as usize % span;
        if home < self.bucket_count { home } else { home - span / 2 }
    }

    fn bucket(&self, index: usize) -> &[Name] {
        self.buckets.get(index).map_or(&[], |names| names)
    }
}
