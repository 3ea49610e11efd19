//! A segment's file: its header, and where its board, slots and inboxes lie.
//!
//! The file is sparse, and has its full length from the start. `docs/formats.md` describes it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;
use std::slice;

use bytemuck::{bytes_of, pod_read_unaligned};

use super::PublishError;
use super::areas::{Areas, Place, reserve};
use super::board::Board;
use super::layout::{Declared, Layout};
use super::name::{Locks, Role, failure};
use super::paging::Access;
use super::system::{self, Mapping};
use crate::error::{Error, Result, require};
use crate::sync::Process;

const MAGIC: [u8; 8] = *b"paceline";
const FORMAT: u32 = 1;
const HEADER_BYTES: usize = 32;
/// Where the board starts, and with it the newest word. No later format moves that.
const BOARD: usize = 128;
const MAX_LAYOUT_BYTES: usize = 100_000_000;
pub(super) const MAX_SEATS: usize = 1024;

/// A segment as one process has it open.
pub(super) struct Segment {
    pub(super) locks: Locks,
    /// Another opening of the file, to map.
    pub(super) file: File,
    pub(super) layout: Layout,
    pub(super) slots: Areas,
    /// None if the publisher has no store.
    pub(super) inboxes: Option<Areas>,
    pub(super) seats: usize,
    /// The process that has the locks.
    pub(super) process: Process,
    control: Mapping,
    words: usize,
}

/// Where the parts of a segment lie.
struct Geometry {
    seats: usize,
    words: usize,
    layout: Range<usize>,
    slots: Place,
    inboxes: Place,
}

impl Geometry {
    fn layout_start(seats: usize, inboxes: usize) -> usize {
        BOARD + Board::words(seats, inboxes) * size_of::<u64>()
    }

    fn new(seats: usize, inboxes: usize, layout: &Layout, text_bytes: usize) -> Option<Self> {
        let start = Self::layout_start(seats, inboxes);
        let slots = Place::after(start + text_bytes, Board::slots(seats), layout.slot_bytes)?;
        Some(Self {
            seats,
            words: Board::words(seats, inboxes),
            layout: start..start + text_bytes,
            inboxes: Place::after(slots.end, inboxes, layout.inbox_bytes)?,
            slots,
        })
    }
}

impl Segment {
    /// Makes the segment at `path`, in place of a dead publisher's.
    pub(super) fn create(
        path: &Path,
        tensors: Vec<Declared>,
        seats: usize,
        inboxes: usize,
    ) -> Result<Self> {
        let text = serde_json::to_vec(&tensors).unwrap_or_default();
        let fits = text.len() <= MAX_LAYOUT_BYTES;
        require(fits, "the size of the tensors' list", text.len(), "at most 100,000,000 bytes")?;
        let layout = Layout::new(tensors)?;
        let geometry = Geometry::new(seats, inboxes, &layout, text.len());
        let geometry = geometry.ok_or(Error::OutOfMemory { bytes: usize::MAX })?;
        let counts = [seats, inboxes, text.len(), 0].map(|it| it as u32);
        let fields = [FORMAT, checksum(bytes_of(&counts), &text)];
        let header = [&MAGIC, bytes_of(&fields), bytes_of(&counts)].concat();

        let locks = Locks::claim(path, mark_ended)?;
        let fill = || {
            let write = |bytes, at| system::write_at(&locks.file, bytes, at);
            locks.try_lock(Role::Publisher)?;
            let length = locks.file.set_len(geometry.inboxes.end as u64);
            length.map_err(|it| failure("size", path, it))?;
            reserve(&locks, 0..geometry.layout.end)?;
            // The first byte goes last: until then a follower sees no segment at all.
            write(&text, geometry.layout.start)
                .and_then(|()| write(&header[1..], 1))
                .and_then(|()| write(&header[..1], 0))
                .map_err(|it| failure("write", path, it))?;
            map(&locks, &geometry, Access::Write)?.ok_or_else(|| PublishError::InUse.at(path))
        };
        let mappings = fill().inspect_err(|_| locks.remove())?;
        Ok(Self::new(locks, layout, &geometry, mappings))
    }

    /// Opens the segment at `path`, unless there is none or its header is yet to be written.
    pub(super) fn open(path: &Path) -> Result<Option<Self>> {
        let Some(locks) = Locks::open(path)? else { return Ok(None) };
        let damaged = |detail: &str| PublishError::damaged(detail).at(path);
        let read = |bytes: &mut [u8], at| match system::read_at(&locks.file, bytes, at) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Err(damaged("it is cut short"))
            }
            result => result.map_err(|it| failure("read", path, it)),
        };
        let mut header = [0; HEADER_BYTES];
        if read(&mut header[..1], 0).is_err() || header[0] == 0 {
            return Ok(None);
        }
        read(&mut header, 0)?;
        let [format, sum, seats, inboxes, text_bytes, _]: [u32; 6] =
            pod_read_unaligned(&header[8..]);
        let [seats, inboxes, text_bytes] = [seats, inboxes, text_bytes].map(|it| it as usize);
        if header[..8] != MAGIC || format == 0 {
            return Err(damaged("it does not begin as a segment does"));
        } else if format > FORMAT {
            return Err(PublishError::NewerFormat { format }.at(path));
        } else if seats > MAX_SEATS || inboxes > MAX_SEATS + 1 || text_bytes > MAX_LAYOUT_BYTES {
            return Err(damaged("its header has impossible sizes"));
        }
        let mut text = vec![0; text_bytes];
        read(&mut text, Geometry::layout_start(seats, inboxes))?;
        if checksum(&header[16..], &text) != sum {
            return Err(damaged("its header does not match its checksum"));
        }
        let tensors = serde_json::from_slice(&text).map_err(|it| damaged(&it.to_string()))?;
        let layout = Layout::new(tensors).map_err(|it| damaged(&it.to_string()))?;
        let len = locks.file.metadata().map_err(|it| failure("read", path, it))?.len();
        let geometry = Geometry::new(seats, inboxes, &layout, text_bytes);
        let geometry = geometry.filter(|it| it.inboxes.end as u64 <= len);
        let geometry = geometry.ok_or_else(|| damaged("it is cut short"))?;
        Ok(map(&locks, &geometry, Access::Read)?.map(|it| Self::new(locks, layout, &geometry, it)))
    }

    fn new(locks: Locks, layout: Layout, geometry: &Geometry, mappings: Mappings) -> Self {
        let ((control, slots, inboxes, file), &Geometry { seats, words, .. }) =
            (mappings, geometry);
        Self {
            locks,
            file,
            layout,
            slots,
            inboxes,
            seats,
            process: Process::current(),
            control,
            words,
        }
    }

    #[inline]
    pub(super) fn board(&self) -> Board<'_> {
        // SAFETY: the words are aligned and lie in the mapping, and every process accesses them
        // only as atomics.
        let words =
            unsafe { slice::from_raw_parts(self.control.start().add(BOARD).cast(), self.words) };
        Board::new(words, self.seats)
    }

    /// Asks the kernel. Whoever finds the publisher dead records that for the other followers.
    pub(super) fn is_publisher_alive(&self) -> bool {
        if !self.board().peek().has_ended() && !self.locks.is_locked(Role::Publisher) {
            self.board().end();
        }
        !self.board().peek().has_ended()
    }

    pub(super) fn error(&self, cause: PublishError) -> Error {
        cause.at(&self.locks.path)
    }
}

type Mappings = (Mapping, Areas, Option<Areas>, File);

/// Maps the file of `locks` through another opening, unless another file has its name by now.
fn map(locks: &Locks, geometry: &Geometry, access: Access) -> Result<Option<Mappings>> {
    let path = &locks.path;
    let opened = system::open(path, false);
    // A name never returns to a file, so `opened` is the same one.
    if !system::is_at(&locks.file, path) {
        return Ok(None);
    }
    let file = opened.map_err(|it| failure("open", path, it))?;
    let map = |range: Range<usize>, access| {
        let action = format!("map {} bytes, in proportion to max_followers, of", range.len());
        Mapping::new(&file, range, access).map_err(|it| failure(&action, path, it))
    };
    let areas =
        |place: Place, access| map(place.start..place.end, access).map(|it| Areas::new(it, place));
    Ok(Some((
        map(0..geometry.layout.start, Access::Write)?,
        areas(geometry.slots, access)?,
        (geometry.inboxes.count > 0).then(|| areas(geometry.inboxes, Access::Write)).transpose()?,
        file,
    )))
}

fn checksum(counts: &[u8], text: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(counts);
    hasher.update(text);
    hasher.finalize()
}

/// As [`Board::end`], for a dead publisher's file of any format, which may be damaged.
fn mark_ended(file: &File) {
    let _ = system::write_at(file, &[1], BOARD);
}
