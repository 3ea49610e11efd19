//! Data sets on disk.

use std::fs;
use std::io::Write;

use flate2::write::GzEncoder;

use super::*;

fn idx(sizes: &[u32], values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let sizes_bytes = sizes.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, sizes.len() as u8].into_iter().chain(sizes_bytes).chain(values).collect()
}

/// 100 images of 2 by 2, in which the one bright pixel is the label. The test part is gzipped.
pub fn write_idx_files(folder: &Path) {
    let images = idx(&[100, 2, 2], (0..400).map(|at| if at % 4 == at / 4 % 4 { 255 } else { 0 }));
    let labels = idx(&[100], (0..100).map(|at| at % 4));
    for (name, bytes) in [("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)] {
        let mut gzipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzipped.write_all(&bytes).unwrap();
        fs::write(folder.join(format!("t10k-{name}.gz")), gzipped.finish().unwrap()).unwrap();
        fs::write(folder.join(format!("train-{name}")), bytes).unwrap();
    }
}

#[test]
fn it_reads_idx_files_gzipped_or_not_and_names_what_is_wrong_with_bad_ones() {
    let folder = tempfile::tempdir().unwrap();
    let run = || run(&["--data", folder.path().to_str().unwrap()]);
    assert!(run().unwrap_err().to_string().contains("has no train-images-idx3-ubyte"));
    write_idx_files(folder.path());
    let summary = run().unwrap();
    assert_eq!((summary.accuracy, summary.samples), (1.0, 10_000));

    for (images, complaint) in [
        (vec![], "header"),
        (b"<html></html>".to_vec(), "not an IDX file"),
        (idx(&[100, 2, 2], [0; 399]), "cut short"),
        (idx(&[100, 2, 2], [0; 401]), "more data"),
        (idx(&[u32::MAX; 3], [0; 9]), "cut short"),
        (idx(&[100, 0, 2], []), "empty"),
        (idx(&[99, 2, 2], [0; 396]), "99 images and 100 labels"),
        (idx(&[100, 1, 3], [0; 300]), "3 pixels, test images 4"),
    ] {
        fs::write(folder.path().join("train-images-idx3-ubyte"), images).unwrap();
        let error = run().unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}

/// A set of one image, of the label `label`, whose file called `name` by MNIST is at `place(name)`.
fn unpack(root: &Path, label: u8, place: impl Fn(&str) -> String) {
    let files = [("images-idx3", idx(&[1, 1, 1], [9])), ("labels-idx1", idx(&[1], [label]))];
    for (part, (kind, bytes)) in
        ["train", "t10k"].iter().flat_map(|it| files.each_ref().map(|file| (it, file)))
    {
        let path = root.join(place(&format!("{part}-{kind}-ubyte")));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

fn label(place: &Path) -> std::result::Result<u8, String> {
    Dataset::load(Some(place)).map(|data| data.test.labels[0]).map_err(|error| error.to_string())
}

#[test]
fn it_finds_a_set_however_it_was_unpacked() {
    let layouts: [fn(&str) -> String; 8] = [
        |name| name.replace("-idx", ".idx"),
        |name| name.to_uppercase(),
        |name| format!("data/MNIST/raw/{name}"),
        |name| format!("fashion-mnist-master/data/fashion/{name}.gz"),
        |name| format!("{name}/{name}"),
        |name| format!("archive/{name}/{}", name.replace("-idx", ".idx")),
        |name| format!("gzip/emnist-digits-{}.gz", name.replace("t10k", "test")),
        |name| format!("MNIST (1)/{name}"),
    ];
    for layout in layouts {
        let root = tempfile::tempdir().unwrap();
        unpack(root.path(), 7, layout);
        unpack(root.path(), 1, |name| format!("__MACOSX/._{name}"));
        let file = layout("train-images-idx3-ubyte");
        assert_eq!([label(root.path()), label(&root.path().join(&file))], [Ok(7), Ok(7)], "{file}");
    }
}

#[test]
fn of_several_sets_it_takes_the_nearest_or_the_one_named_and_never_guesses() {
    let root = tempfile::tempdir().unwrap();
    let label = |place: &str| label(&root.path().join(place));
    unpack(root.path(), 1, |name| format!("MNIST/raw/{name}"));
    unpack(root.path(), 2, |name| format!("KMNIST/raw/{name}"));
    let error = label("").unwrap_err();
    assert!(
        ["several", "/MNIST/raw", "/KMNIST/raw"].iter().all(|it| error.contains(it)),
        "{error}"
    );
    assert_eq!(label("KMNIST"), Ok(2));

    unpack(root.path(), 3, |name| format!("emnist-digits-{name}"));
    assert_eq!(label(""), Ok(3));
    unpack(root.path(), 4, |name| format!("emnist-letters-{name}"));
    assert!(label("").unwrap_err().contains("several"));
    assert_eq!(label("emnist-letters-train-images-idx3-ubyte"), Ok(4));

    fs::remove_file(root.path().join("MNIST/raw/t10k-labels-idx1-ubyte")).unwrap();
    assert!(label("MNIST").unwrap_err().contains("raw has no t10k-labels-idx1-ubyte"));
    fs::write(root.path().join("mnist.zip"), "PK").unwrap();
    assert!(label("mnist.zip").unwrap_err().contains("unpack it"));
    assert!(label("nowhere").unwrap_err().contains("nowhere: "));
}

#[test]
fn other_images_with_the_same_labels_are_refused_unless_the_checkpoint_has_no_checksum() {
    let root = tempfile::tempdir().unwrap();
    let (data, saves) = (root.path(), root.path().join("saves"));
    let places = ["--data", data.to_str().unwrap(), "--checkpoint", saves.to_str().unwrap()];
    let run = |epochs| run(&[&places[..], &["--epochs", epochs]].concat());
    write_idx_files(data);
    run("1").unwrap();
    fs::write(data.join("train-images-idx3-ubyte"), idx(&[100, 2, 2], [7; 400])).unwrap();
    assert!(run("2").unwrap_err().to_string().contains("other images"));

    let folder = checkpoint::Folder::new(&saves);
    let store = folder.resume().unwrap().unwrap().checkpoint.take_store().unwrap().build().unwrap();
    folder.save(&Checkpoint::new().store(&store)).unwrap();
    assert_eq!(run("2").unwrap().version, 4);
}

/// The cap holds for a whole process, so the test runs itself in one.
#[test]
#[cfg(target_os = "linux")]
fn six_hundred_thousand_images_fit_in_2_gb_and_are_refused_where_they_do_not() {
    const IMAGES: u32 = 600_000;
    if let Some(folder) = std::env::var_os("TRAIN_TEST_DATA") {
        let loaded = Dataset::load(Some(folder.as_ref())).map(|data| data.train.len());
        return println!("{:?}", loaded.map_err(|error| error.to_string()));
    }
    let folder = tempfile::tempdir().unwrap();
    for (part, count) in [("train", IMAGES), ("t10k", 10)] {
        for (name, sizes) in [("images-idx3", &[count, 28, 28][..]), ("labels-idx1", &[count])] {
            // The rest of the file is a hole, which takes no room.
            let mut file =
                fs::File::create(folder.path().join(format!("{part}-{name}-ubyte"))).unwrap();
            let header = idx(sizes, []);
            file.write_all(&header).unwrap();
            file.set_len(header.len() as u64 + u64::from(sizes.iter().product::<u32>())).unwrap();
        }
    }
    for (kilobytes, expected) in [(2_000_000, "Ok(600000)"), (300_000, "out of memory")] {
        let script = format!("ulimit -v {kilobytes}; exec \"$0\" --nocapture six_hundred_thousand");
        let mut command = std::process::Command::new("sh");
        command.args(["-c", &script]).arg(std::env::current_exe().unwrap());
        let output = command.env("TRAIN_TEST_DATA", folder.path()).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    }
}
