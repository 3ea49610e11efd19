//! The data sets.
//!
//! `digits.csv.gz` is the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin
//! and C. Kaynak, from the UCI Machine Learning Repository, under CC BY 4.0
//! (<https://creativecommons.org/licenses/by/4.0/>), unchanged from the copy in scikit-learn.

use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;

use crate::Result;

pub const BATCH: usize = 64;

/// Images with their labels.
#[derive(Default)]
pub struct Samples {
    /// A row an image, scaled to 0..=1.
    pub pixels: Vec<f32>,
    pub labels: Vec<u8>,
}

impl Samples {
    pub fn len(&self) -> usize {
        self.labels.len()
    }
}

pub struct Dataset {
    pub train: Samples,
    pub test: Samples,
    pub features: usize,
    pub classes: usize,
}

impl Dataset {
    /// The IDX files in `folder`, or else the built-in digits.
    pub fn load(folder: Option<&Path>) -> Result<Self> {
        let [train, test] = match folder {
            Some(folder) => [idx_samples(folder, "train")?, idx_samples(folder, "t10k")?],
            None => digits()?,
        };
        let [features, tested] = [&train, &test].map(|it| it.pixels.len() / it.len());
        if features != tested {
            return Err(
                format!("training images have {features} pixels, test images {tested}").into()
            );
        }
        let labels = train.labels.iter().chain(&test.labels);
        let classes = labels.max().map_or(0, |&largest| usize::from(largest) + 1);
        Ok(Self { train, test, features, classes })
    }

    pub fn batches_an_epoch(&self) -> u64 {
        self.train.len().div_ceil(BATCH) as u64
    }

    /// Tells data sets of one size apart, so that none resumes from another's checkpoint.
    pub fn fingerprint(&self) -> u64 {
        crc32fast::hash(&self.train.labels).into()
    }

    /// Copies the training samples with these indices to `batch`.
    pub fn gather(&self, indices: impl Iterator<Item = usize>, batch: &mut Samples) {
        let Self { train, features, .. } = self;
        batch.pixels.clear();
        batch.labels.clear();
        for index in indices {
            batch.pixels.extend_from_slice(&train.pixels[index * features..][..*features]);
            batch.labels.push(train.labels[index]);
        }
    }
}

/// Every fifth image is held out for the test.
fn digits() -> Result<[Samples; 2]> {
    let mut text = String::new();
    MultiGzDecoder::new(&include_bytes!("digits.csv.gz")[..]).read_to_string(&mut text)?;
    let mut parts = [Samples::default(), Samples::default()];
    for (index, line) in text.lines().enumerate() {
        let mut values =
            line.split(',').map(str::parse).collect::<std::result::Result<Vec<u8>, _>>()?;
        let part = &mut parts[usize::from(index % 5 == 4)];
        part.labels.extend(values.pop());
        part.pixels.extend(values.iter().map(|&value| f32::from(value) / 16.0));
    }
    Ok(parts)
}

fn idx_samples(folder: &Path, part: &str) -> Result<Samples> {
    let (images, pixels) = idx_file(folder, &format!("{part}-images"), 3)?;
    let (count, labels) = idx_file(folder, &format!("{part}-labels"), 1)?;
    if images != count {
        return Err(format!("the {part} files have {images} images and {count} labels").into());
    }
    Ok(Samples { pixels: pixels.iter().map(|&value| f32::from(value) / 255.0).collect(), labels })
}

/// The size of the first dimension, and the values, of an IDX file of bytes.
fn idx_file(folder: &Path, stem: &str, dimensions: u8) -> Result<(usize, Vec<u8>)> {
    // Some copies have a dot before "idx".
    let names = [("-", ""), ("-", ".gz"), (".", ""), (".", ".gz")]
        .map(|(joint, suffix)| format!("{stem}{joint}idx{dimensions}-ubyte{suffix}"));
    let Some(path) = names.iter().map(|name| folder.join(name)).find(|path| path.is_file()) else {
        return Err(format!("{} has no {} or {}", folder.display(), names[0], names[1]).into());
    };
    read_idx(&path, dimensions).map_err(|error| format!("{}: {error}", path.display()).into())
}

fn read_idx(path: &Path, dimensions: u8) -> Result<(usize, Vec<u8>)> {
    let bytes = std::fs::read(path)?;
    let mut reader: Box<dyn Read> = match bytes[..] {
        [0x1F, 0x8B, ..] => Box::new(MultiGzDecoder::new(&bytes[..])),
        _ => Box::new(&bytes[..]),
    };
    let mut word = || -> Result<[u8; 4]> {
        let mut word = [0; 4];
        reader.read_exact(&mut word).map_err(|error| format!("cannot read the header: {error}"))?;
        Ok(word)
    };
    if word()? != [0, 0, 8, dimensions] {
        return Err(format!("not an IDX file of bytes in {dimensions} dimensions").into());
    }
    let sizes = (0..dimensions).map(|_| Ok(u64::from(u32::from_be_bytes(word()?))));
    let sizes = sizes.collect::<Result<Vec<u64>>>()?;
    let expected = sizes.iter().fold(1u64, |product, &size| product.saturating_mul(size));
    let mut values = Vec::new();
    reader.take(expected.saturating_add(1)).read_to_end(&mut values)?;
    match values.len() as u64 {
        _ if expected == 0 => {
            Err(format!("it is empty: its header gives the sizes {sizes:?}").into())
        }
        found if found == expected => Ok((sizes[0] as usize, values)),
        found if found > expected => Err(format!("it has more data than sizes {sizes:?}").into()),
        found => Err(format!("it is cut short: {found} bytes of data for sizes {sizes:?}").into()),
    }
}
