//! The trainer, end to end.

use std::io::Write;
use std::path::Path;

use flate2::write::GzEncoder;

use super::*;

fn run(arguments: &[&str]) -> Result<Summary> {
    train(&options(arguments)?, |_| Ok(()))?.0
}

fn options(arguments: &[&str]) -> Result<Options> {
    Ok(Options::try_parse_from(["train", "--json"].iter().chain(arguments))?)
}

#[test]
fn it_learns_the_digits_and_counts_every_sample_once() {
    let summary = run(&["--workers", "3", "--epochs", "12"]).unwrap();
    assert!(summary.accuracy > 0.9, "{summary}");
    assert_eq!((summary.samples, summary.version), (12 * 1438, 12 * 23));
    let json: serde_json::Value = serde_json::from_str(&summary.json()).unwrap();
    assert_eq!((&json["samples"], &json["version"]), (&(12 * 1438).into(), &(12 * 23).into()));
    assert!(json["accuracy"].is_f64() && json["seconds"].is_f64() && json["checksum"].is_string());
}

#[test]
fn even_a_run_shorter_than_the_monitors_interval_reports_where_its_time_went() {
    let (_, report) = train(&options(&["--epochs", "1"]).unwrap(), |_| Ok(())).unwrap();
    let text = report.to_string();
    assert!(["bound by", "forward", "update"].iter().all(|it| text.contains(it)), "{text}");
}

#[test]
fn a_run_or_an_export_that_fails_still_has_its_report() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let inside_a_file = file.path().join("mlp.safetensors");
    let export = options(&["--epochs", "1", "--export", inside_a_file.to_str().unwrap()]).unwrap();
    let (summary, report) = train(&export, |_| Ok(())).unwrap();
    assert!(summary.is_err() && report.overall.is_some(), "{report}");

    // The run's last save finds a file in place of its folder.
    let folder = tempfile::tempdir().unwrap();
    let saves = folder.path().join("saves");
    let saving = options(&["--epochs", "1", "--checkpoint", saves.to_str().unwrap()]).unwrap();
    let spoil = |_: &Pod| {
        let _ = std::fs::remove_dir_all(&saves);
        Ok(std::fs::write(&saves, "")?)
    };
    let (summary, report) = train(&saving, spoil).unwrap();
    assert!(summary.is_err() && report.overall.is_some(), "{report}");
}

#[test]
fn one_worker_repeats_exactly_and_the_seed_and_rate_matter() {
    let checksum = |more: &[&str]| {
        run(&[&["--workers", "1", "--epochs", "1"], more].concat()).unwrap().checksum
    };
    assert_eq!(checksum(&[]), checksum(&[]));
    assert_ne!(checksum(&[]), checksum(&["--seed", "1"]));
    assert_ne!(checksum(&[]), checksum(&["--learning-rate", "0.1"]));
}

#[test]
fn it_resumes_from_its_folder_and_exports_the_final_weights() {
    let folder = tempfile::tempdir().unwrap();
    let [saves, file] = ["saves", "mlp.safetensors"].map(|name| folder.path().join(name));
    let files = ["--checkpoint", saves.to_str().unwrap(), "--export", file.to_str().unwrap()];
    let run = |more: &[&str]| run(&[&files, more].concat());

    let first = run(&["--epochs", "2"]).unwrap();
    let again = run(&["--epochs", "2"]).unwrap();
    assert_eq!((again.samples, again.version, again.checksum), (0, 46, first.checksum));
    let longer = run(&["--epochs", "3", "--workers", "3"]).unwrap();
    assert_eq!((longer.samples, longer.version), (1438, 69));
    let exported = paceline::checkpoint::load(&file).unwrap().build().unwrap().snapshot();
    assert_eq!(model::checksum(model::weights(&exported).unwrap()), longer.checksum);

    let error = run(&["--seed", "1"]).unwrap_err().to_string();
    assert!(error.contains("seed 0") && error.contains("seed 1"), "{error}");
}

#[test]
fn every_mode_learns_and_counts_every_sample_once() {
    for (mode, steps) in
        [("sync", 60..=60), ("quorum", 58..=58), ("bulk", 58..=70), ("stale", 230..=230)]
    {
        let summary = run(&["--mode", mode, "--workers", "3", "--epochs", "10"]).unwrap();
        assert!(summary.accuracy > 0.85 && steps.contains(&summary.version), "{mode}: {summary}");
        assert_eq!(summary.samples, 10 * 1438, "{mode}");
    }
    assert_eq!(run(&["--mode", "sync", "--mode-size", "8", "--epochs", "1"]).unwrap().version, 3);
}

#[test]
fn sync_gives_the_same_bits_whoever_does_the_work() {
    let sync = |more: &[&str]| run(&[&["--mode", "sync", "--epochs", "4"], more].concat()).unwrap();
    let alone = sync(&["--workers", "1"]);
    assert_eq!(sync(&["--workers", "4"]).checksum, alone.checksum);
    assert_eq!(sync(&["--workers", "4", "--fail-worker", "2@3"]).checksum, alone.checksum);
    let restarted = sync(&["--workers", "1", "--fail-worker", "0@9"]);
    assert_eq!((restarted.failures, restarted.samples), (1, 4 * 1438));
    assert_eq!(restarted.checksum, alone.checksum);
}

#[test]
#[cfg(unix)]
fn ctrl_c_saves_and_another_number_of_workers_ends_with_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let sync = ["--mode", "sync", "--epochs", "60"];
    let saving = [&sync[..], &["--checkpoint", folder.path().to_str().unwrap()]].concat();
    let interrupted = train(&options(&saving).unwrap(), |pod| {
        stop_on_ctrl_c(pod)?;
        // Holding a batch keeps the run from ending before the signal has come.
        let (pod, mut holder) = (pod.clone(), pod.join(9)?);
        for _ in 0..30 {
            let mut lease = holder.take()?.unwrap();
            let (data, mut samples) = (Dataset::load(None)?, Samples::default());
            let (batch, snapshot, gradients) = lease.parts();
            data.gather(batch.samples(), &mut samples);
            Mlp::default().gradient(
                model::weights(snapshot)?,
                &samples,
                gradients.get_disjoint_mut(TENSORS)?,
            );
            holder.commit(lease)?;
        }
        let held = holder.take()?;
        std::thread::spawn(move || {
            let interrupt = format!("kill -INT {}", std::process::id());
            std::process::Command::new("sh").args(["-c", &interrupt]).status().unwrap();
            while pod.join(10).is_ok() {
                std::thread::yield_now();
            }
            drop((held, holder));
        });
        Ok(())
    });
    let interrupted = interrupted.unwrap().0.unwrap();
    assert!(!interrupted.finished && (7..=8).contains(&interrupted.version), "{interrupted}");
    let resumed = run(&[&saving[..], &["--workers", "3"]].concat()).unwrap();
    assert!(resumed.finished && resumed.samples < 59 * 1438);
    assert_eq!(resumed.checksum, run(&sync).unwrap().checksum);
}

#[test]
fn bad_options_are_refused() {
    for (option, value) in [
        ("--workers", "0"),
        ("--epochs", "0"),
        ("--learning-rate", "NaN"),
        ("--mode", "eager"),
        ("--fail-worker", "1"),
        ("--fail-worker", "2@5"),
        ("--metrics", "no port"),
    ] {
        assert!(run(&[option, value]).is_err(), "{option} {value}");
    }
}

#[test]
fn the_gradient_matches_finite_differences() {
    let data = Dataset::load(None).unwrap();
    let mut batch = Samples::default();
    data.gather(0..BATCH, &mut batch);
    let initial = model::new(&data, 0).build().unwrap().snapshot();
    let weights = model::weights(&initial).unwrap().map(<[f32]>::to_vec);
    let evaluate = |weights: &[Vec<f32>; 4]| {
        let mut gradient = weights.clone();
        let out = gradient.each_mut().map(|it| &mut it[..]);
        (Mlp::default().gradient(weights.each_ref().map(|it| &it[..]), &batch, out), gradient)
    };
    let (_, gradient) = evaluate(&weights);
    for (tensor, gradient) in gradient.iter().enumerate() {
        // Along the gradient, the loss's slope is the gradient's norm.
        let norm = gradient.iter().map(|value| value * value).sum::<f32>().sqrt();
        let [up, down] = [0.01, -0.01].map(|step| {
            let mut moved = weights.clone();
            moved[tensor].iter_mut().zip(gradient).for_each(|(w, g)| *w += step * g / norm);
            evaluate(&moved).0
        });
        let slope = (up - down) / 0.02;
        assert!((slope / norm - 1.0).abs() < 0.03, "{}: {slope} for {norm}", TENSORS[tensor]);
    }
}

fn idx(sizes: &[u32], values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let sizes_bytes = sizes.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, sizes.len() as u8].into_iter().chain(sizes_bytes).chain(values).collect()
}

/// 100 images of 2 by 2, in which the one bright pixel is the label. The test part is gzipped.
fn write_idx_files(folder: &Path) {
    let images = idx(&[100, 2, 2], (0..400).map(|at| if at % 4 == at / 4 % 4 { 255 } else { 0 }));
    let labels = idx(&[100], (0..100).map(|at| at % 4));
    for (name, bytes) in [("images-idx3-ubyte", images), ("labels-idx1-ubyte", labels)] {
        let mut gzipped = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzipped.write_all(&bytes).unwrap();
        std::fs::write(folder.join(format!("t10k-{name}.gz")), gzipped.finish().unwrap()).unwrap();
        std::fs::write(folder.join(format!("train-{name}")), bytes).unwrap();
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
        std::fs::write(folder.path().join("train-images-idx3-ubyte"), images).unwrap();
        let error = run().unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
}
