//! The data sets.
//!
//! `digits.csv.gz` is the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin
//! and C. Kaynak, from the UCI Machine Learning Repository, under CC BY 4.0
//! (<https://creativecommons.org/licenses/by/4.0/>), unchanged from the copy in scikit-learn.

#[path = "idx.rs"]
mod idx;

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

/// Images as their files have them, in a quarter of the memory of [`Samples`].
#[derive(Default)]
pub struct Images {
    pixels: Vec<u8>,
    labels: Vec<u8>,
    /// The pixel value that is scaled to 1.
    white: f32,
}

impl Images {
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    fn read(images: &Path, labels: &Path) -> Result<Self> {
        let ((count, pixels), (_, labels)) = (idx::read(images, 3)?, idx::read(labels, 1)?);
        if count != labels.len() {
            let (name, labels) = (images.display(), labels.len());
            return Err(format!("{name}: there are {count} images and {labels} labels").into());
        }
        Ok(Self { pixels, labels, white: 255.0 })
    }

    fn scale(&self, pixels: &[u8], to: &mut Vec<f32>) {
        to.extend(pixels.iter().map(|&value| f32::from(value) / self.white));
    }

    fn into_samples(self) -> Result<Samples> {
        let (mut pixels, count) = (Vec::new(), self.len());
        let too_many = |_| format!("out of memory for {count} test images");
        pixels.try_reserve_exact(self.pixels.len()).map_err(too_many)?;
        self.scale(&self.pixels, &mut pixels);
        Ok(Samples { pixels, labels: self.labels })
    }
}

pub struct Dataset {
    pub train: Images,
    pub test: Samples,
    pub features: usize,
    pub classes: usize,
}

impl Dataset {
    /// The IDX files at `place`, or else the built-in digits.
    pub fn load(place: Option<&Path>) -> Result<Self> {
        let [train, test] = match place.map(idx::find).transpose()? {
            Some([a, b, c, d]) => [Images::read(&a, &b)?, Images::read(&c, &d)?],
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
        Ok(Self { train, test: test.into_samples()?, features, classes })
    }

    pub fn batches_an_epoch(&self) -> u64 {
        self.train.len().div_ceil(BATCH) as u64
    }

    /// Of the labels. The shards' batches are named by it, so every checkpoint has it.
    pub fn fingerprint(&self) -> u64 {
        crc32fast::hash(&self.train.labels).into()
    }

    /// Of the training images, which the fingerprint cannot tell from others with the same labels.
    #[allow(dead_code, reason = "only trainers that save checkpoints use it")]
    pub fn checksum(&self) -> String {
        format!("{:08x}", crc32fast::hash(&self.train.pixels))
    }

    /// Copies the training samples with these indices to `batch`.
    pub fn gather(&self, indices: impl Iterator<Item = usize>, batch: &mut Samples) {
        let Self { train, features, .. } = self;
        batch.pixels.clear();
        batch.labels.clear();
        for index in indices {
            train.scale(&train.pixels[index * features..][..*features], &mut batch.pixels);
            batch.labels.push(train.labels[index]);
        }
    }
}

/// Every fifth image is held out for the test.
fn digits() -> Result<[Images; 2]> {
    let mut text = String::new();
    MultiGzDecoder::new(&include_bytes!("digits.csv.gz")[..]).read_to_string(&mut text)?;
    let mut parts = [(); 2].map(|()| Images { white: 16.0, ..Images::default() });
    for (index, line) in text.lines().enumerate() {
        let mut values =
            line.split(',').map(str::parse).collect::<std::result::Result<Vec<u8>, _>>()?;
        let part = &mut parts[usize::from(index % 5 == 4)];
        part.labels.extend(values.pop());
        part.pixels.extend(values);
    }
    Ok(parts)
}
