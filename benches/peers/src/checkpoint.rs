//! Saving and loading, against moving the same bytes.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use paceline::checkpoint;

use crate::measure::{beside, quantile, seconds};
use crate::optim::random;
use crate::push::model;
use crate::read::timings;
use crate::report::{Report, Target};
use crate::{Result, heap};

/// 80M parameters under AdamW: 960 MB with the moments.
pub fn save_and_load(report: &mut Report) -> Result {
    // Beside the build, since the system's temporary folder may not be on a disk.
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/checkpoints");
    fs::create_dir_all(&folder)?;
    let (ours, raw) = (folder.join("model.safetensors"), folder.join("raw"));
    let (store, gradient) = (model(80, 1_000_000).build()?, random(1_000_000));
    store.push(store.snapshot().tensors().iter().map(|tensor| (tensor.id(), &gradient)))?;
    store.trim();

    let save = || checkpoint::save(&store, &ours).unwrap();
    let ((), usage) = heap::watch(save);
    let bytes = fs::read(&ours)?;
    let write = || {
        let mut file = File::create(&raw).unwrap();
        file.write_all(&bytes).and_then(|()| file.sync_all()).unwrap();
    };
    let mut times = [(); 4].map(|()| Vec::new());
    for _ in 0..5 {
        // Both write a new file, and both read from the page cache.
        [&ours, &raw].into_iter().for_each(|path| _ = fs::remove_file(path));
        times[0].push(seconds(save));
        times[1].push(seconds(write));
        times[2].push(seconds(|| drop(checkpoint::load(&ours).unwrap().build().unwrap())));
        times[3].push(seconds(|| drop(fs::read(&raw).unwrap())));
    }
    let [saved, written, loaded, read] = times.map(|mut times| quantile(&mut times, 0.5));
    let same = Target::Within(1.3);
    report.time("save, 80M parameters", saved, "writing the bytes, with sync", written, same);
    report.time("load and build, 80M parameters", loaded, "reading the bytes", read, same);
    let version = bytes.len() as f64;
    report.bytes("extra heap of a save", usage.peak, "the version", version, Target::Within(0.1));

    let tail = || quantile(&mut timings(Duration::from_secs(1), || store.snapshot()), 0.999);
    let turns = [(); 5].map(|()| [beside(save, tail), tail()]);
    let [during, without] = [0, 1].map(|side| quantile(&mut turns.map(|turn| turn[side]), 0.5));
    report.time("snapshot during a save, p99.9", during, "with none", without, Target::Within(2.0));
    Ok(fs::remove_dir_all(folder)?)
}
