//! Buffer reuse, so that a steady push allocates no tensor and a reader never frees one.
//!
//! The writer that replaces a root keeps it until nobody else holds it, and then keeps its weights
//! until no snapshot does. Whichever writer finds one of those unshared takes it apart, and puts
//! each buffer that no newer root has into a few spare slots of its tensor. A buffer is written
//! again only through `Arc::get_mut`, which proves that its last reader is done.
//!
//! The list of retired values is taken whole and put back whole. A writer frozen in between delays
//! the reuse of what it holds, and nothing else: the others start a new list.

use std::collections::VecDeque;
use std::sync::Arc as StdArc;

use super::buffer::{MeteredBuffer, SPARES, SpareBuffers};
use super::root::{Root, TensorSlot, Weights};
use crate::error::Result;
use crate::simd::Buffer;
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, AtomicCell, LOOM, Statistic};

/// A sweep gives up after this many values that are still held, so that a push costs the same
/// however many snapshots readers keep.
const SWEEP: usize = 16;

/// Values in a small page.
const PAGE: usize = 1024;
/// The most copies of gradients that wait to be [combined](super::combine).
pub(super) const COPIES: usize = if LOOM { 2 } else { 7 };

enum Retired {
    Root(Arc<Root>),
    Weights(Arc<Weights>),
}

#[derive(Default)]
pub(super) struct Pool {
    #[allow(clippy::box_collection, reason = "the cell is lock-free only for one pointer")]
    retired: AtomicCell<Option<Box<VecDeque<Retired>>>>,
    /// About how many values are retired. It spares most writes a look at the list.
    retired_count: Statistic,
    /// A buffer for each copy of a gradient.
    pub(super) copies: [SpareBuffers; COPIES],
    /// Bytes in all buffers of this store, and in its spares. The second can dip below zero, while
    /// a buffer that one writer has yet to count is taken by another.
    held: StdArc<Statistic>,
    spare: Statistic,
}

impl Pool {
    /// Makes `buffer` this store's. It is copied only if something else shares it.
    pub(super) fn adopt(&self, mut buffer: Arc<MeteredBuffer>) -> Result<Arc<MeteredBuffer>> {
        if buffer.meter.as_ref().is_some_and(|meter| StdArc::ptr_eq(meter, &self.held)) {
            return Ok(buffer);
        }
        match Arc::get_mut(&mut buffer) {
            Some(held) if held.meter.is_none() => self.count(held),
            _ => return self.adopt(Arc::new(Buffer::copy_of(&buffer)?.into())),
        }
        Ok(buffer)
    }

    pub(super) fn zeroed(&self, len: usize) -> Result<Arc<MeteredBuffer>> {
        let mut held = Buffer::zeroed(len)?.into();
        self.count(&mut held);
        Ok(Arc::new(held))
    }

    fn count(&self, held: &mut MeteredBuffer) {
        // Relaxed: a statistic.
        self.held.fetch_add(held.bytes() as u64, Relaxed);
        held.meter = Some(self.held.clone());
    }

    /// The bytes in all buffers, and in spares.
    pub(super) fn bytes(&self) -> (u64, u64) {
        // Relaxed: statistics.
        (self.held.load(Relaxed), self.spare.load(Relaxed).cast_signed().max(0).cast_unsigned())
    }

    #[inline]
    pub(super) fn access<'a>(&'a self, slots: &'a [StdArc<TensorSlot>]) -> PoolAccess<'a> {
        PoolAccess { pool: self, slots, added: 0 }
    }
}

/// One writer's use of the pool. It counts the bytes that it moves once, at the end.
pub(super) struct PoolAccess<'a> {
    pool: &'a Pool,
    slots: &'a [StdArc<TensorSlot>],
    added: u64,
}

impl PoolAccess<'_> {
    /// The values of `buffer`, to write. If there is none yet it gets one of `len` values, with any
    /// contents.
    #[inline(always)]
    pub(super) fn fill<'b>(
        &mut self,
        buffer: &'b mut Option<Arc<MeteredBuffer>>,
        spares: &SpareBuffers,
        len: usize,
    ) -> Result<&'b mut [f32]> {
        let filled = match buffer.take().or_else(|| self.take_spare(spares)) {
            Some(filled) => filled,
            None => self.pool.zeroed(len)?,
        };
        let held = Arc::get_mut(buffer.insert(filled));
        Ok(held.expect("a buffer is shared only by a root that has won its swap"))
    }

    #[inline]
    fn take_spare(&mut self, spares: &SpareBuffers) -> Option<Arc<MeteredBuffer>> {
        let buffer = spares.take()?;
        self.added = self.added.wrapping_sub(buffer.bytes() as u64);
        Some(buffer)
    }

    /// Keeps `buffer` for reuse, if it is unshared and there is room.
    #[inline]
    pub(super) fn give(&mut self, spares: &SpareBuffers, buffer: Arc<MeteredBuffer>) {
        // Nobody can raise a count of one but its owner.
        if Arc::strong_count(&buffer) == 1 {
            self.added = self.added.wrapping_add(buffer.bytes() as u64);
            let displaced = spares.give(buffer);
            self.added = self.added.wrapping_sub(displaced.map_or(0, |it| it.bytes() as u64));
        }
    }

    /// A buffer of `len` values with any contents, from `spares` if that has one of the length.
    pub(super) fn take(&mut self, spares: &SpareBuffers, len: usize) -> Result<Arc<MeteredBuffer>> {
        let spare = self.take_spare(spares).filter(|spare| spare.len() == len);
        spare.map_or_else(|| self.pool.zeroed(len), Ok)
    }

    /// Makes sure of a spare of `len` values, with its pages mapped. It does without if memory is
    /// short.
    pub(super) fn reserve(&mut self, spares: &SpareBuffers, len: usize) {
        let pool = self.pool;
        let fresh = || {
            let mut fresh = pool.zeroed(len).ok()?;
            Arc::get_mut(&mut fresh)?.chunks_mut(PAGE).for_each(|page| page[0] = 1.0);
            Some(fresh)
        };
        if let Some(spare) = self.take_spare(spares).or_else(fresh) {
            self.give(spares, spare);
        }
    }

    /// Takes over a root that has just been replaced.
    #[inline]
    pub(super) fn retire(&mut self, root: Arc<Root>) {
        if let Some(held) = self.reclaim(Retired::Root(root)) {
            // Relaxed: a sweep that misses this count leaves the value to the next sweep.
            self.pool.retired_count.fetch_add(1, Relaxed);
            let mut list = self.pool.retired.swap(None).unwrap_or_default();
            // The root goes in front: most are held only for a moment, and the next sweep should
            // meet them.
            list.push_front(held);
            self.put_back(list);
        }
    }

    /// Reclaims retired values that are no longer held.
    #[inline]
    pub(super) fn sweep(&mut self) {
        if self.pool.retired_count.load(Relaxed) != 0 {
            self.sweep_past(SWEEP);
        }
    }

    /// Reclaims all that it can, and frees every spare.
    pub(super) fn trim(&mut self) {
        self.sweep_past(usize::MAX);
        let tensors = self.slots.iter().flat_map(|it| [&it.weights, &it.averages, &it.moments]);
        for spares in tensors.chain(&self.pool.copies) {
            (0..SPARES).for_each(|_| drop(self.take_spare(spares)));
        }
    }

    fn sweep_past(&mut self, mut still_held: usize) {
        let Some(mut list) = self.pool.retired.swap(None) else { return };
        for _ in 0..list.len() {
            let Some(held) = list.pop_front().and_then(|retired| self.reclaim(retired)) else {
                self.pool.retired_count.fetch_sub(1, Relaxed);
                continue;
            };
            list.push_back(held);
            still_held -= 1;
            if still_held == 0 {
                break;
            }
        }
        if !list.is_empty() {
            self.put_back(list);
        }
    }

    #[allow(clippy::box_collection, reason = "as the cell holds it")]
    fn put_back(&self, mut list: Box<VecDeque<Retired>>) {
        // Each further round means that another writer has put its own list back.
        while let Some(displaced) = self.pool.retired.swap(Some(list)) {
            list = displaced;
            list.extend(self.pool.retired.swap(None).into_iter().flat_map(|ours| *ours));
        }
    }

    /// Takes `retired` apart as far as it is unshared, and gives back what is still held.
    fn reclaim(&mut self, retired: Retired) -> Option<Retired> {
        // A value can be newer than these slots; the buffers of tensors that they lack are freed.
        let slots = self.slots;
        let weights = match retired {
            Retired::Weights(weights) => weights,
            Retired::Root(root) => match Arc::try_unwrap(root) {
                Err(root) => return Some(Retired::Root(root)),
                Ok(mut root) => {
                    root.progress.dismantle(|index, progress| {
                        if let (Some(slot), Some(moments)) = (slots.get(index), progress.moments) {
                            self.give(&slot.moments, moments);
                        }
                    });
                    root.weights
                }
            },
        };
        let mut weights = match Arc::try_unwrap(weights) {
            Err(weights) => return Some(Retired::Weights(weights)),
            Ok(weights) => weights,
        };
        weights.values.dismantle(|index, values| {
            if let Some(slot) = slots.get(index) {
                self.give(&slot.weights, values.buffer);
                values.average.into_iter().for_each(|average| self.give(&slot.averages, average));
            }
        });
        None
    }
}

impl Drop for PoolAccess<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.added != 0 {
            // Relaxed: a statistic.
            self.pool.spare.fetch_add(self.added, Relaxed);
        }
    }
}
