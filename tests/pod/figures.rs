//! The means of what commits report.

use super::*;

/// Batches of 3, 3 and 2 samples.
const RUN: Run = Run { samples: 8, batch_size: 3, epochs: 2 };

fn report(worker: &mut Worker, value: f64) -> Lease {
    let mut lease = RUN.take(worker).unwrap();
    lease.split().2.figure("loss", value).unwrap();
    lease
}

fn commit(worker: &mut Worker, values: &[f64]) {
    for &value in values {
        let lease = report(worker, value);
        worker.commit(lease).unwrap();
    }
}

fn mean(pod: &Pod) -> (f64, u64) {
    let [figure] = &pod.figures()[..] else { panic!("{:?}", pod.figures()) };
    assert_eq!(figure.name, "loss");
    (figure.mean, figure.samples)
}

#[test]
fn a_mean_is_weighted_by_samples_and_starts_again_with_each_epoch() {
    for mode in all_modes() {
        let pod = RUN.pod(mode, 1, &ManualClock::new()).build().unwrap();
        let [mut worker] = join(&pod);
        commit(&mut worker, &[8.0, 16.0, 4.0, 1.0, f64::NAN, 6.0]);
        assert_eq!(mean(&pod), (3.0, 5), "{mode:?}");
        assert!((pod.figures()[0].recent - 7.0).abs() < 1e-12);
    }
}

#[test]
fn only_a_batch_that_counted_is_in_the_mean_and_only_once() {
    let time = ManualClock::new();
    let pod = RUN.pod(Mode::default(), 1, &time).build().unwrap();
    let [mut slow, mut other] = join(&pod);
    let mut refused = report(&mut slow, 100.0);
    refused.gradients_mut().as_mut_slice()[0] = f32::NAN;
    assert_eq!((slow.commit(refused).unwrap(), pod.figures()), (Commit::Refused, vec![]));
    let late = report(&mut slow, 100.0);
    time.advance(SILENCE);
    commit(&mut other, &[8.0, 16.0, 4.0]);
    assert_eq!((slow.commit(late).unwrap(), mean(&pod)), (Commit::Duplicate, (10.0, 8)));
}

#[test]
fn a_resume_and_a_rollback_go_back_to_the_saved_sums() {
    let folder = tempfile::tempdir().unwrap();
    let start =
        || RUN.pod(Mode::default(), 1, &ManualClock::new()).checkpoints(Folder::new(folder.path()));
    let pod = start().build().unwrap();
    let [mut worker] = join(&pod);
    commit(&mut worker, &[8.0]);
    pod.save().unwrap();
    commit(&mut worker, &[100.0]);
    pod.rollback().unwrap();
    commit(&mut worker, &[16.0]);
    pod.shutdown().unwrap();
    let resumed = start().build().unwrap();
    commit(&mut resumed.join(0).unwrap(), &[4.0]);
    assert_eq!(mean(&resumed), (10.0, 8));
}

#[test]
fn a_pod_takes_64_names() {
    let [mut worker] = join(&RUN.pod(Mode::default(), 1, &ManualClock::new()).build().unwrap());
    let mut lease = RUN.take(&mut worker).unwrap();
    let mut update = lease.split().2;
    (0..64).for_each(|name| update.figure(&name.to_string(), 0.0).unwrap());
    assert!(update.figure("one more", 0.0).unwrap_err().to_string().contains("64 names"));
    update.figure("0", 2.0).unwrap();
    worker.commit(lease).unwrap();
    let figures = worker.pod().figures();
    assert_eq!((figures.len(), figures[0].mean, figures[0].samples), (64, 2.0, 3));
}
