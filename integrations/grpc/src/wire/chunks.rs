//! How tensors are cut into chunks and put together again. Floats change their precision on the
//! way, a block at a time, so that no tensor is ever copied whole.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use bytes::Bytes;
use paceline::{Values, ValuesMut};

use super::proto::DataType;
use crate::error::{ErrorKind, Result};

/// The bytes of tensors in one message. Each is copied a few times, so it should fit the cache.
pub(crate) const CHUNK: usize = 256 << 10;
/// The values that are converted at once.
const BLOCK: usize = 2048;

/// A tensor to send.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Bytes(&'a [u8]),
    AsBf16(&'a [f32]),
}

impl Source<'_> {
    /// Its bytes in a stream.
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::AsBf16(floats) => 2 * floats.len(),
        }
    }

    /// Appends `range` of those bytes to `chunk`. It may begin or end within a value.
    fn append(self, range: Range<usize>, chunk: &mut Vec<u8>) {
        let floats = match self {
            Self::Bytes(bytes) => return chunk.extend_from_slice(&bytes[range]),
            Self::AsBf16(floats) => &floats[range.start / 2..range.end.div_ceil(2)],
        };
        let (mut bits, mut skip, end) = ([0; BLOCK], range.start % 2, chunk.len() + range.len());
        for block in floats.chunks(BLOCK) {
            let bits = &mut bits[..block.len()];
            ValuesMut::Bf16(bits).copy_from(block).expect("the lengths are the same");
            let bytes = &cast_slice(bits)[std::mem::take(&mut skip)..];
            chunk.extend_from_slice(&bytes[..bytes.len().min(end - chunk.len())]);
        }
    }
}

/// Where a tensor that arrives goes. It has as many elements.
pub(crate) enum Target<'a> {
    Bytes(&'a mut [u8]),
    /// With the type that the floats travel in.
    Floats(DataType, ValuesMut<'a>),
}

/// The floats in `bytes`, which are aligned.
pub(crate) fn floats(data_type: DataType, bytes: &[u8]) -> Values<'_> {
    match data_type {
        DataType::Bf16 => Values::Bf16(cast_slice(bytes)),
        DataType::F16 => Values::F16(cast_slice(bytes)),
        _ => Values::F32(cast_slice(bytes)),
    }
}

/// The type of `values` and their bytes, or `None` for a type that the protocol lacks.
pub(crate) fn typed_bytes<'a>(values: &'a mut ValuesMut<'_>) -> Option<(DataType, &'a mut [u8])> {
    match values {
        ValuesMut::F32(floats) => Some((DataType::F32, cast_slice_mut(floats))),
        ValuesMut::Bf16(bits) => Some((DataType::Bf16, cast_slice_mut(bits))),
        ValuesMut::F16(bits) => Some((DataType::F16, cast_slice_mut(bits))),
        _ => None,
    }
}

/// The floats in `bytes`, which are aligned, to write.
pub(crate) fn floats_mut(data_type: DataType, bytes: &mut [u8]) -> ValuesMut<'_> {
    match data_type {
        DataType::Bf16 => ValuesMut::Bf16(cast_slice_mut(bytes)),
        DataType::F16 => ValuesMut::F16(cast_slice_mut(bytes)),
        _ => ValuesMut::F32(cast_slice_mut(bytes)),
    }
}

pub(crate) fn float_bytes(data_type: DataType) -> usize {
    if data_type == DataType::F32 { 4 } else { 2 }
}

/// Writes the pieces of a stream, in order. It keeps the first bytes of a value that is cut in two.
#[derive(Default)]
pub(crate) struct Decoder([u8; 4]);

impl Decoder {
    /// Writes `piece`, which is at `offset` in the bytes of its tensor.
    pub(crate) fn write(&mut self, target: Target<'_>, offset: usize, piece: &[u8]) -> Result<()> {
        let (from, mut values) = match target {
            Target::Floats(from, values) => (from, values),
            Target::Bytes(bytes) => {
                bytes[offset..][..piece.len()].copy_from_slice(piece);
                return Ok(());
            }
        };
        let unknown = || ErrorKind::Invalid.because("the floats are of an unknown type");
        let (to, bytes) = typed_bytes(&mut values).ok_or_else(unknown)?;
        if from == to {
            return self.write(Target::Bytes(bytes), offset, piece);
        }
        // A message's bytes lie at any address, so they pass through an aligned block.
        let (mut block, size) = ([0u32; BLOCK + 1], float_bytes(from));
        let (block, kept): (&mut [u8], _) = (cast_slice_mut(&mut block), offset % size);
        let mut bytes = &mut bytes[offset / size * float_bytes(to)..];
        for part in piece.chunks(4 * BLOCK) {
            let end = kept + part.len();
            block[..kept].copy_from_slice(&self.0[..kept]);
            block[kept..end].copy_from_slice(part);
            let (whole, cut) = block[..end].split_at(end - end % size);
            self.0[..cut.len()].copy_from_slice(cut);
            let written;
            (written, bytes) = bytes.split_at_mut(whole.len() / size * float_bytes(to));
            floats_mut(to, written).copy_from(floats(from, whole))?;
        }
        Ok(())
    }
}

/// A position in tensors that lie end to end.
#[derive(Debug)]
pub(crate) struct Cursor {
    lens: Vec<usize>,
    tensor: usize,
    offset: usize,
    left: usize,
}

impl Cursor {
    /// At the start of tensors with these numbers of bytes.
    pub(crate) fn new(lens: Vec<usize>) -> Self {
        let left = lens.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
        Self { lens, tensor: 0, offset: 0, left }
    }

    /// The bytes from here to the end.
    pub(crate) fn left(&self) -> usize {
        self.left
    }

    /// Moves over at most `most` bytes of one tensor, and gives it with their range.
    fn step(&mut self, most: usize) -> Option<(usize, Range<usize>)> {
        while self.offset == *self.lens.get(self.tensor)? {
            (self.tensor, self.offset) = (self.tensor + 1, 0);
        }
        let len = most.min(self.lens[self.tensor] - self.offset);
        (self.offset, self.left) = (self.offset + len, self.left - len);
        (len > 0).then_some((self.tensor, self.offset - len..self.offset))
    }

    /// Moves over the next chunk if one tensor has all of it and `is_plain` holds for that, and
    /// gives the tensor with the range.
    pub(crate) fn whole_chunk(
        &mut self,
        is_plain: impl FnOnce(usize) -> bool,
    ) -> Option<(usize, Range<usize>)> {
        let in_tensor = self.lens.get(self.tensor)? - self.offset;
        if in_tensor >= CHUNK && is_plain(self.tensor) { self.step(CHUNK) } else { None }
    }

    /// Copies the next chunk out of the tensors.
    pub(crate) fn gather<'a>(&mut self, tensor: impl Fn(usize) -> Source<'a>) -> Bytes {
        let mut chunk = Vec::with_capacity(self.left.min(CHUNK));
        while let Some((at, range)) = self.step(CHUNK - chunk.len()) {
            tensor(at).append(range, &mut chunk);
        }
        chunk.into()
    }

    /// Hands each piece of `data` to `write`, with its tensor and its offset there.
    pub(crate) fn scatter(
        &mut self,
        mut data: &[u8],
        mut write: impl FnMut(usize, usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if data.len() > self.left {
            let message = "the stream has more bytes than its header lists";
            return Err(ErrorKind::Invalid.because(message));
        }
        while let Some((at, range)) = self.step(data.len()) {
            let (piece, rest) = data.split_at(range.len());
            write(at, range.start, piece)?;
            data = rest;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `sources`, with each chunk cut at random places.
    fn relay(
        rng: &mut fastrand::Rng,
        sources: &[Source<'_>],
        mut write: impl FnMut(usize, usize, &[u8]) -> Result<()>,
    ) {
        let lens: Vec<_> = sources.iter().map(|it| it.len()).collect();
        let (mut from, mut to) = (Cursor::new(lens.clone()), Cursor::new(lens));
        while from.left() > 0 {
            let mut chunk = from.gather(|at| sources[at]);
            assert!(chunk.len() == CHUNK || from.left() == 0);
            while !chunk.is_empty() {
                let most = if rng.bool() { chunk.len().min(3) } else { chunk.len() };
                to.scatter(&chunk.split_to(rng.usize(..=most)), &mut write).unwrap();
            }
        }
        assert!(to.left() == 0 && to.scatter(&[0], write).is_err());
    }

    #[test]
    fn tensors_come_back_whole_wherever_the_stream_is_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let sizes = [0, 0, 1, 7, CHUNK - 1, CHUNK, 2 * CHUNK + 3];
            let lens: Vec<_> = (0..rng.usize(..6)).filter_map(|_| rng.choice(sizes)).collect();
            let mut tensors: Vec<_> = lens.iter().map(|&len| vec![0; len]).collect();
            let (mut copies, mut decoder) = (tensors.clone(), Decoder::default());
            tensors.iter_mut().for_each(|tensor| rng.fill(tensor));
            let sources: Vec<_> = tensors.iter().map(|it| Source::Bytes(it)).collect();
            relay(&mut rng, &sources, |at, offset, piece| {
                decoder.write(Target::Bytes(&mut copies[at]), offset, piece)
            });
            assert!(copies == tensors);
        }
    }

    #[test]
    fn floats_change_precision_on_both_sides_even_if_a_value_is_cut_in_two() {
        let mut rng = fastrand::Rng::with_seed(2);
        for odd in 0..4 {
            let wide: Vec<_> = (0..CHUNK / 2 + 5).map(|_| rng.f32() - 0.5).collect();
            let (mut narrow, mut rounded) = (vec![0; wide.len()], vec![0.0; wide.len()]);
            ValuesMut::Bf16(&mut narrow).copy_from(&wide).unwrap();
            ValuesMut::F32(&mut rounded).copy_from(Values::Bf16(&narrow)).unwrap();

            let (padding, plain) =
                (Source::Bytes(&[0; 3][..odd]), Source::Bytes(cast_slice(&wide)));
            let (mut widened, mut narrowed) = (vec![0.0; wide.len()], vec![0; wide.len()]);
            let mut decoder = Decoder::default();
            relay(&mut rng, &[padding, Source::AsBf16(&wide), plain], |at, offset, piece| {
                let target = match at {
                    0 => return Ok(()),
                    1 => Target::Floats(DataType::Bf16, ValuesMut::F32(&mut widened)),
                    _ => Target::Floats(DataType::F32, ValuesMut::Bf16(&mut narrowed)),
                };
                decoder.write(target, offset, piece)
            });
            assert!(widened == rounded && narrowed == narrow);
        }
    }
}
