//! The trainer, end to end.

mod files;

use paceline::checkpoint::Checkpoint;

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
    assert!(
        ["bound by", "forward", "backward", "update"].iter().all(|it| text.contains(it)),
        "{text}"
    );
}

#[test]
fn a_destination_that_cannot_be_written_is_refused_before_training() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let folder = tempfile::tempdir().unwrap();
    for (flag, path) in [
        ("--export", folder.path().join("missing/mlp.safetensors")),
        ("--export", file.path().join("mlp.safetensors")),
        ("--checkpoint", file.path().join("saves")),
    ] {
        let path = path.to_str().unwrap();
        let refused = train(&options(&[flag, path]).unwrap(), |_| panic!("it has started"));
        assert!(refused.unwrap_err().to_string().contains(path));
    }
}

#[test]
fn if_the_last_save_or_the_export_fails_the_other_is_written_and_there_is_a_report() {
    for (spoiled, kept) in [("saves", "out"), ("out", "saves")] {
        let folder = tempfile::tempdir().unwrap();
        let [saves, out, spoiled, kept] = ["saves", "out", spoiled, kept].map(|name| {
            std::fs::create_dir_all(folder.path().join(name)).unwrap();
            folder.path().join(name).to_str().unwrap().to_owned()
        });
        let options = options(&["--epochs", "2", "--checkpoint", &saves, "--export", &out]);
        let spoil = |_: &Pod| {
            std::fs::remove_dir_all(&spoiled)?;
            Ok(std::fs::write(&spoiled, "")?)
        };
        let (summary, report) = train(&options.unwrap(), spoil).unwrap();
        assert!(summary.unwrap_err().to_string().contains(&spoiled));
        assert!(report.overall.is_some(), "{report}");
        let newest = std::fs::read_dir(kept).unwrap().map(|it| it.unwrap().path()).max();
        assert_eq!(
            checkpoint::load(newest.unwrap()).unwrap().build().unwrap().snapshot().tensors().len(),
            4
        );
    }
}

#[test]
fn the_hook_keeps_the_best_epoch_and_patience_stops_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let saves = folder.path().to_str().unwrap();
    let mut kept = None;
    let options = options(&["--mode", "sync", "--patience", "2", "--checkpoint", saves]).unwrap();
    let keep = |pod: &Pod| {
        kept = Some(pod.clone());
        Ok(())
    };
    let summary = train(&options, keep).unwrap().0.unwrap();

    let mut best = Checkpoint::load(folder.path().join("best.safetensors")).unwrap();
    let epoch: u64 = best.take_metadata("best.epoch").unwrap().parse().unwrap();
    assert_eq!((summary.finished, summary.samples), (false, (epoch + 2) * 1438));
    let best = best.take_store().unwrap().build().unwrap().snapshot();
    let test = Dataset::load(None).unwrap().test;
    assert_eq!(best.version(), 6 * epoch);
    assert!(Mlp::default().accuracy(model::weights(&best).unwrap(), &test) >= summary.accuracy);

    let pod = kept.unwrap();
    let (loss, accuracy) = (pod.figures()[0].mean, 100.0 * summary.accuracy);
    assert!(loss > 0.0 && loss < 10f64.ln());
    assert_eq!(report::figures(&pod), format!("loss {loss:.4}, accuracy {accuracy:.1}%"));
}

#[test]
fn a_new_stage_starts_from_a_finished_runs_weights_if_they_fit_the_data() {
    let folder = tempfile::tempdir().unwrap();
    let first = run(&["--epochs", "9", "--checkpoint", folder.path().to_str().unwrap()]).unwrap();
    let file = folder.path().join("checkpoint-00000009.safetensors");
    let stage = ["--start-from", file.to_str().unwrap(), "--epochs", "1", "--seed", "1"];
    let still = run(&[&stage[..], &["--learning-rate", "0"]].concat()).unwrap();
    assert_eq!((still.version, still.samples, still.checksum), (23, 1438, first.checksum));
    assert_ne!(run(&stage).unwrap().checksum, first.checksum);

    files::write_idx_files(folder.path());
    let other = run(&[&stage[..], &["--data", folder.path().to_str().unwrap()]].concat());
    assert!(other.unwrap_err().to_string().contains("fc1.weight"));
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

/// A signal reaches a whole process, so this runs the test below in one of its own.
#[test]
#[cfg(unix)]
fn sigterm_saves_as_ctrl_c_does_also_if_it_comes_twice() {
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("ctrl_c_saves_and")
        .env("TRAIN_TEST_SIGNALS", "TERM TERM")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{output:?}");
}

#[test]
#[cfg(unix)]
fn ctrl_c_saves_and_another_number_of_workers_ends_with_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let sync = ["--mode", "sync", "--epochs", "60"];
    let saving = [&sync[..], &["--checkpoint", folder.path().to_str().unwrap()]].concat();
    let interrupted = train(&options(&saving).unwrap(), |pod| {
        operation::stop_on_signals(pod)?;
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
            let interrupt = "for it in ${TRAIN_TEST_SIGNALS:-INT}; do kill -$it $PPID; done";
            std::process::Command::new("sh").args(["-c", interrupt]).status().unwrap();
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
        ("--patience", "0"),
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
