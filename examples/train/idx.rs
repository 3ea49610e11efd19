//! Finding and reading the IDX files of an MNIST-style data set.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

use crate::Result;

/// How many folders deep a set is looked for: enough for torchvision's `data/MNIST/raw`.
const DEPTH: usize = 3;

/// The four files of a set, as MNIST names them.
const NAMES: [&str; 4] = [
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
];

/// The files found so far of each set, which is told by its folder and the prefix of their names.
type Sets = BTreeMap<(PathBuf, String), [Option<PathBuf>; 4]>;

/// The training images and labels, and the test images and labels, of the set nearest to `place`.
/// Where a folder has several, as EMNIST's does, `place` is any file of the one that is meant.
pub fn find(place: &Path) -> Result<[PathBuf; 4]> {
    let unreadable = |error| format!("{}: {error}", place.display());
    let (mut sets, mut folders, mut wanted) = (Sets::new(), vec![place.to_owned()], None);
    if fs::metadata(place).map_err(unreadable)?.is_file() {
        let not_idx = || format!("{} is not a folder or an IDX file: unpack it", place.display());
        wanted = Some(classify(place).ok_or_else(not_idx)?.0);
        let file = std::path::absolute(place)?;
        folders.splice(.., file.ancestors().find(|it| classify(it).is_none()).map(Path::to_owned));
    }
    fs::read_dir(&folders[0]).map_err(unreadable)?;
    for _ in 0..=DEPTH {
        folders = folders.iter().flat_map(|folder| scan(folder, &mut sets)).collect();
        sets.retain(|(_, prefix), _| wanted.as_ref().is_none_or(|it| it == prefix));
        if sets.values().any(|files| files[0].is_some()) {
            break;
        }
    }
    sets.retain(|_, files| files[0].is_some());
    if sets.keys().any(|(_, prefix)| prefix.is_empty()) {
        sets.retain(|(_, prefix), _| prefix.is_empty());
    }
    if sets.len() > 1 {
        let choices = sets.values().flat_map(|files| &files[0]).map(|it| it.display().to_string());
        let choices = Vec::from_iter(choices).join(", ");
        return Err(format!("there are several data sets; give --data one of {choices}").into());
    }
    let nothing = ((place.to_owned(), wanted.unwrap_or_default()), Default::default());
    let ((folder, prefix), files) = sets.pop_first().unwrap_or(nothing);
    match files.iter().position(Option::is_none) {
        Some(at) => {
            Err(format!("{} has no {prefix}{}, gzipped or not", folder.display(), NAMES[at]).into())
        }
        None => Ok(files.map(Option::unwrap_or_default)),
    }
}

/// Adds the files in `folder` to `sets`, and gives the folders in it.
fn scan(folder: &Path, sets: &mut Sets) -> Vec<PathBuf> {
    let (named, others): (Vec<_>, Vec<_>) = entries(folder).partition(|it| classify(it).is_some());
    // Archivers and Kaggle put each file in a folder of its own name.
    let wrapped = Vec::from_iter(named.iter().flat_map(|wrapper| entries(wrapper)));
    for path in named.into_iter().chain(wrapped).filter(|path| path.is_file()) {
        if let Some((prefix, at)) = classify(&path) {
            sets.entry((folder.to_owned(), prefix)).or_default()[at].get_or_insert(path);
        }
    }
    others.into_iter().filter(|path| path.is_dir()).collect()
}

/// In order of name, so a plain file comes before its gzipped copy. Hidden entries, such as macOS's
/// `._` twins, are left out, and a folder that cannot be read is empty.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let visible = |entry: &fs::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(all.filter(visible).map(|entry| entry.path()));
    paths.sort();
    paths.into_iter()
}

/// The prefix of a file's name, such as `emnist-digits-`, and which of the `NAMES` follows it.
fn classify(path: &Path) -> Option<(String, usize)> {
    let name = path.file_name()?.to_str()?.to_lowercase();
    let name = name.strip_suffix(".gz").unwrap_or(&name).replace(".idx", "-idx");
    let spellings = |known: &str| [known.to_owned(), known.replace("t10k", "test")];
    NAMES.iter().enumerate().find_map(|(at, known)| {
        spellings(known).iter().find_map(|it| Some((name.strip_suffix(it)?.to_owned(), at)))
    })
}

/// The size of the first dimension, and the values, of an IDX file of bytes.
pub fn read(path: &Path, dimensions: u8) -> Result<(usize, Vec<u8>)> {
    let open = || {
        let mut file = BufReader::new(File::open(path)?);
        match file.fill_buf()? {
            [0x1F, 0x8B, ..] => parse(MultiGzDecoder::new(file), dimensions),
            _ => parse(file, dimensions),
        }
    };
    open().map_err(|error| format!("{}: {error}", path.display()).into())
}

fn parse(mut reader: impl Read, dimensions: u8) -> Result<(usize, Vec<u8>)> {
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
    // The header is not trusted with an allocation. This grows as data comes, or gives an error.
    let mut values = Vec::new();
    reader.take(expected.saturating_add(1)).read_to_end(&mut values)?;
    values.shrink_to_fit();
    match values.len() as u64 {
        _ if expected == 0 => {
            Err(format!("it is empty: its header gives the sizes {sizes:?}").into())
        }
        found if found == expected => Ok((sizes[0] as usize, values)),
        found if found > expected => Err(format!("it has more data than sizes {sizes:?}").into()),
        found => Err(format!("it is cut short: {found} bytes of data for sizes {sizes:?}").into()),
    }
}
