//! The trainer example, end to end, against the same training in PyTorch.

use std::process::Command;

use crate::measure::{quantile, race};
use crate::process::Process;
use crate::report::{Report, Target};
use crate::{Result, limits};

/// Where Debian's `dataset-fashion-mnist` puts it. `FASHION_MNIST` names another folder.
const FASHION_MNIST: &str = "/usr/share/datasets/fashion-mnist";

fn fashion_mnist() -> String {
    std::env::var("FASHION_MNIST").unwrap_or(FASHION_MNIST.into())
}

/// The test accuracy and the seconds of one run.
fn example(arguments: &[&str]) -> Result<(f64, f64)> {
    let output = Command::new(env!("CARGO"))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
        .args(["run", "--quiet", "--release", "--example", "train", "--", "--json"])
        .args(arguments)
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let result: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    Ok(result["accuracy"].as_f64().zip(result["seconds"].as_f64()).ok_or("no figures")?)
}

fn errors(report: &mut Report, work: &str, accuracy: f64, goal: f64) {
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    report.row(work, 1.0 - accuracy, "the most allowed", 1.0 - goal, Target::Within(1.0), percent);
}

pub fn train(report: &mut Report) -> Result {
    let (accuracy, seconds) = example(&[])?;
    errors(report, &format!("digits in {seconds:.2} s, test errors"), accuracy, 0.96);

    let folder = fashion_mnist();
    let arguments = ["--data", &folder, "--epochs", "10", "--workers", "2"];
    let (mut worst, mut ours, mut theirs) = (1.0f64, Vec::new(), Vec::new());
    for _ in 0..3 {
        let (accuracy, seconds) = example(&arguments)?;
        worst = worst.min(accuracy);
        ours.push(seconds);
        theirs.push(Process::start("train", 2, &folder)?.run(1)?);
    }
    let (ours, theirs) = (quantile(&mut ours, 0.5), quantile(&mut theirs, 0.5));
    errors(report, "Fashion-MNIST, test errors, worst of 3", worst, 0.88);
    let work = "Fashion-MNIST, 10 epochs, 2 workers";
    report.time(work, ours, "PyTorch on 2 threads", theirs, Target::Ahead(2.0));
    Ok(())
}

pub fn scale_async(report: &mut Report) -> Result {
    scale(report, "async", 1.6)?;
    // What two workers pay that one does not, at about the size of the trainer's model.
    let len = 200_000;
    let [moved, stayed] = race([
        &mut limits::on_each_core(limits::pass_to_copy(len)),
        &mut limits::pass_to_copy(len),
    ]);
    let work = "a bare pass over 200,000 weights, on each core in turn";
    report.time(work, moved, "on one core", stayed, Target::None);
    Ok(())
}

pub fn scale_sync(report: &mut Report) -> Result {
    scale(report, "sync", 1.4)
}

/// Two workers against one, in turns.
fn scale(report: &mut Report, mode: &str, goal: f64) -> Result {
    let folder = fashion_mnist();
    let run = |workers| {
        example(&["--data", &folder, "--epochs", "10", "--mode", mode, "--workers", workers])
    };
    let (mut worst, [mut one, mut two, mut apart]) = (1.0f64, [(); 3].map(|()| Vec::new()));
    for _ in 0..3 {
        for (workers, times) in [("1", &mut one), ("2", &mut two)] {
            let (accuracy, seconds) = run(workers)?;
            worst = worst.min(accuracy);
            times.push(seconds);
        }
        let (first, second) = std::thread::scope(|scope| {
            let second = scope.spawn(|| run("1"));
            (run("1"), second.join())
        });
        // Between them they do the work twice.
        apart.push((first?.1 + second.map_err(|_| "a run panicked")??.1) / 4.0);
    }
    let [one, two, apart] = [one, two, apart].map(|mut times| quantile(&mut times, 0.5));
    let work = format!("Fashion-MNIST, {mode}");
    let epochs = format!("{work}, 10 epochs, 2 workers");
    report.time(&epochs, two, "1 worker", one, Target::Ahead(goal));
    report.limit(&epochs, two, "two trainers that share nothing", apart);
    errors(report, &format!("{work}, test errors, worst of 6"), worst, 0.88);
    Ok(())
}
