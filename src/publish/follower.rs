//! A reader of a segment, and of its successors.

#![allow(unsafe_code)]

use std::fmt;
use std::path::Path;
use std::time::Duration;

use super::areas::{SlotMemory, Window};
use super::board::{Board, Seat, Stamp};
use super::layout::{ElementType, TensorLayout};
use super::name::{Role, failure};
use super::outbox::Outbox;
use super::segment::Segment;
use super::{LOOK_EVERY, PublishError, system};
use crate::error::{Error, Result};
use crate::simd::Values;
use crate::sync::Deadline;

pub(super) const NAME: &str = "the follower's version";
/// How often a follower that has no publisher looks for one.
const SEARCH_EVERY: Duration = Duration::from_millis(5);

/// Holds one whole version of a [`Publisher`](super::Publisher)'s tensors, until it is refreshed.
/// Any threads may read it at once. To hold two versions, attach twice.
///
/// In a forked child it holds nothing, and reads get [`Error::Forked`], until it is refreshed
/// there.
pub struct Follower {
    pub(super) segment: Segment,
    seat: Seat,
    seat_index: usize,
    /// Only under `copy_on_write`. It shows the slot of `held`.
    window: Option<Window>,
    /// The publication that it holds. None after a damaged one.
    held: Option<Stamp>,
    incarnation: u64,
    version: u64,
    pub(super) outbox: Option<Outbox>,
}

impl Follower {
    pub(super) fn new(path: &Path, copy_on_write: bool, timeout: Duration) -> Result<Self> {
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(segment) = find_live(path)? {
                let window = copy_on_write.then(|| Window::new(&segment.slots)).transpose();
                return Self::sit(segment, window.map_err(|it| failure("map", path, it))?);
            } else if deadline.passed() {
                return Err(Error::timeout(format!("a publisher at {}", path.display()), timeout));
            }
            std::thread::sleep(deadline.at_most(SEARCH_EVERY));
        }
    }

    fn sit(segment: Segment, window: Option<Window>) -> Result<Self> {
        for seat_index in 0..segment.seats {
            if segment.locks.try_lock(Role::Seat(seat_index))? {
                let (seat, held, outbox) = (segment.board().sit(seat_index), None, None);
                let (incarnation, version) = (0, 0);
                let mut this =
                    Self { segment, seat, seat_index, window, held, incarnation, version, outbox };
                return this.take().map(|()| this);
            }
        }
        Err(segment.error(PublishError::TooManyFollowers { limit: segment.seats }))
    }

    /// Takes the newest version, and gives its number. It never waits. While the publisher lives it
    /// copies nothing and makes no system call, and if nothing has changed it is one shared load.
    ///
    /// Once the publisher is gone it takes the successor's newest version, if there is a successor,
    /// and otherwise keeps its own. It also keeps its own if the successor refuses it.
    #[inline]
    pub fn refresh(&mut self) -> Result<u64> {
        let newest = self.segment.board().peek();
        if newest.has_ended() || !self.segment.process.is_current() {
            self.refresh_by_name()?;
        } else if Some(newest) != self.held {
            self.take()?;
        }
        Ok(self.version)
    }

    #[inline]
    fn take(&mut self) -> Result<()> {
        self.held = None;
        let stamp = self.segment.board().take(&self.seat);
        if stamp.slot() >= Board::slots(self.segment.seats) {
            return Err(self.damaged());
        }
        // SAFETY: the seat holds the slot.
        let label = unsafe { &self.segment.slots.read(stamp.slot())[..24] };
        let [sequence, incarnation, version]: [u64; 3] = bytemuck::pod_read_unaligned(label);
        if sequence != stamp.sequence() || sequence == 0 {
            return Err(self.damaged());
        }
        if let Some(window) = &mut self.window {
            let Segment { file, slots, locks, .. } = &self.segment;
            window.show(file, slots, stamp.slot()).map_err(|it| failure("map", &locks.path, it))?;
        }
        (self.held, self.incarnation, self.version) = (Some(stamp), incarnation, version);
        Ok(())
    }

    #[cold]
    fn damaged(&self) -> Error {
        self.segment.error(PublishError::damaged("its newest word names no version"))
    }

    #[cold]
    fn refresh_by_name(&mut self) -> Result<()> {
        if let Some(segment) = find_live(&self.segment.locks.path)? {
            if let Some(detail) = segment.layout.difference(&self.segment.layout) {
                return Err(segment.error(PublishError::OtherLayout { detail }));
            }
            let successor = Self::sit(segment, self.window.clone()).inspect_err(|error| {
                // A mapping that fails may have taken the old one with it.
                if self.window.is_some() && matches!(error, Error::Io { .. }) {
                    self.held = None;
                }
            })?;
            // The window shows the successor's slot by now.
            self.window = None;
            *self = successor;
        } else if !self.segment.process.is_current() {
            return Err(self.segment.error(PublishError::Gone));
        } else if self.held.map(Stamp::sequence) != Some(self.segment.board().peek().sequence()) {
            self.take()?;
        }
        Ok(())
    }

    /// Sleeps until there is another version than the one held, takes it and gives its number.
    ///
    /// If the publisher goes, it waits on for a successor. After `timeout` the error is
    /// [`PublishError::Gone`] if there is no publisher, and otherwise [`Error::Timeout`].
    pub fn wait_newer(&mut self, timeout: Duration) -> Result<u64> {
        let (deadline, old) = (Deadline::after(timeout), (self.incarnation, self.version));
        loop {
            let seen = self.segment.board().peek();
            if (self.refresh()?, self.incarnation) != (old.1, old.0) {
                return Ok(self.version);
            }
            let alive = self.is_publisher_alive();
            match (deadline.passed(), alive) {
                (true, true) => {
                    return Err(Error::timeout(format!("a version after {}", old.1), timeout));
                }
                (true, false) => return Err(self.segment.error(PublishError::Gone)),
                (false, false) => std::thread::sleep(deadline.at_most(SEARCH_EVERY)),
                (false, true) => {
                    let nap = deadline.at_most(LOOK_EVERY);
                    system::sleep(self.segment.board().newest(), seen.0, nap);
                }
            }
        }
    }

    /// Whether the publisher of the version held still lives. A stopped one does. It asks the
    /// kernel, and is false in a forked child that has not refreshed.
    pub fn is_publisher_alive(&self) -> bool {
        self.segment.process.is_current() && self.segment.is_publisher_alive()
    }

    /// The number of the version held.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Tells publishers, and the lives of a published store between restores, apart. Versions
    /// compare only within an incarnation.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    /// Every tensor, in the publisher's order. A successor must have the same.
    pub fn tensors(&self) -> &[TensorLayout] {
        &self.segment.layout.tensors
    }

    /// The tensor with this name.
    pub fn info(&self, name: &str) -> Result<&TensorLayout> {
        self.segment.layout.find(name)
    }

    /// The values of an `F32` tensor, in row-major order.
    pub fn get(&self, name: &str) -> Result<&[f32]> {
        match self.info(name)? {
            tensor if tensor.element_type() != ElementType::F32 => Err(tensor.wrong_type("F32")),
            tensor => self.bytes_of(tensor).map(bytemuck::cast_slice),
        }
    }

    /// The values of an `F32`, `Bf16` or `F16` tensor.
    pub fn values(&self, name: &str) -> Result<Values<'_>> {
        let tensor = self.info(name)?;
        tensor.values(self.bytes_of(tensor)?)
    }

    /// The bytes of a tensor of any type.
    pub fn tensor_bytes(&self, name: &str) -> Result<&[u8]> {
        self.bytes_of(self.info(name)?)
    }

    /// The memory of the version held.
    pub fn memory(&self) -> Result<SlotMemory> {
        let (slot, window) = (self.slot()?, self.window.as_ref());
        Ok(window.map_or_else(|| self.segment.slots.memory(slot), |it| it.memory().clone()))
    }

    fn bytes_of(&self, tensor: &TensorLayout) -> Result<&[u8]> {
        let slot = self.slot()?;
        // SAFETY: the seat holds the slot and the window shows it. Both move only under `&mut
        // self`.
        let bytes = unsafe {
            match self.window.as_ref().map(Window::memory) {
                Some(memory) => std::slice::from_raw_parts(memory.as_ptr(), memory.size()),
                None => self.segment.slots.read(slot),
            }
        };
        Ok(&bytes[tensor.in_slot.clone()])
    }

    #[inline]
    fn slot(&self) -> Result<usize> {
        self.segment.process.require(NAME)?;
        self.held.map(Stamp::slot).ok_or_else(|| self.damaged())
    }
}

/// The segment at `path`, if it has a version and its publisher lives.
fn find_live(path: &Path) -> Result<Option<Segment>> {
    let has_version = |segment: &Segment| segment.board().peek().sequence() != 0;
    Ok(Segment::open(path)?.filter(has_version).filter(Segment::is_publisher_alive))
}

impl Drop for Follower {
    fn drop(&mut self) {
        if self.segment.process.is_current() {
            self.outbox.take().into_iter().for_each(|outbox| outbox.close(&self.segment));
            if let Some(window) = self.window.take().filter(|_| self.held.is_some())
                // SAFETY: it shows the slot that is held.
                && let Err(error) = unsafe { window.close() }
            {
                log::warn!("a follower's memory loses its version: {error}");
            }
            self.segment.board().leave(&self.seat);
            self.segment.locks.unlock(Role::Seat(self.seat_index));
        }
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower")
            .field("segment", &self.segment.locks.path)
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}
