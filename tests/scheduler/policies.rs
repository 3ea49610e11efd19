use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paceline::scheduler::{Device, DeviceSpec, Fleet, Job, JobKind, Policy, Scheduler, Telemetry};

use crate::simulation::{mean_outcome, presets};
use crate::{equal, fleet_of, ms, place};

fn loads<const N: usize>(devices: &[Device; N]) -> [usize; N] {
    devices.each_ref().map(Device::jobs)
}

#[test]
fn equal_idle_devices_fill_evenly() {
    fn spread<const N: usize>(policy: Policy, timed: bool) -> usize {
        let (time, fleet, devices) = equal::<N>(policy);
        devices.iter().filter(|_| timed).for_each(|it| it.observe(&Job::new(()), ms(1)));
        time.advance(ms(60_000));
        let _held = place(&fleet, 1_000);
        loads(&devices).iter().max().unwrap() - loads(&devices).iter().min().unwrap()
    }
    for (policy, timed) in presets().iter().flat_map(|it| [(it, false), (it, true)]) {
        assert!(spread::<7>(policy.clone(), timed) <= 1, "{policy:?}");
        assert!(spread::<100>(policy.clone(), timed) <= 4, "{policy:?}");
    }
}

#[test]
fn round_robin_ignores_load_and_least_loaded_does_not() {
    for (policy, expected) in
        [(Policy::round_robin(), [9, 3, 3]), (Policy::least_loaded(), [6, 5, 4])]
    {
        let (_, fleet, devices) = equal::<3>(policy);
        let pinned = Job::new(()).device(&devices[0]);
        let _held = ([(); 6].map(|()| fleet.place(&pinned).unwrap()), place(&fleet, 9));
        let mut loads = loads(&devices);
        loads.sort_by(|a, b| b.cmp(a));
        assert_eq!(loads, expected);
    }
}

#[test]
fn weights_set_shares_and_can_change() {
    for policy in [Policy::weighted_round_robin(), Policy::least_loaded()] {
        let specs = [1.0, 2.0, 5.0].map(|weight| DeviceSpec::new().weight(weight));
        let (_, fleet, devices) = fleet_of(Fleet::builder().policy(policy), specs);
        let shares = |expected: [usize; 3]| {
            let _held = place(&fleet, expected.iter().sum());
            let close = loads(&devices).iter().zip(expected).all(|(it, to)| it.abs_diff(to) <= 2);
            assert!(close, "{:?} for {expected:?}", loads(&devices));
        };
        shares([100, 200, 500]);
        devices[2].set_weight(0.5).unwrap();
        shares([200, 400, 100]);
        devices[0].set_weight(1e6).unwrap();
        shares([300, 0, 0]);
        fleet.remove("0");
        shares([0, 400, 100]);
    }
}

#[test]
fn each_term_of_the_score_counts() {
    let specs =
        [1e12, 2e12, 1e12].map(|ops| DeviceSpec::new().ops_per_second(ops).memory_bytes(100));
    let chosen = |policy| {
        let (_, fleet, devices) = fleet_of(Fleet::builder().policy(policy), specs.clone());
        let _held = [1, 2].map(|at| fleet.place(&Job::new(()).device(&devices[at])).unwrap());
        devices[0].record(Telemetry::new().utilization(0.5)).unwrap();
        devices[1].record(Telemetry::new().memory_used_bytes(50)).unwrap();
        place(&fleet, 1)[0].device().name().to_owned()
    };
    assert_eq!(chosen(Policy::weighted_score_of(1.0, 0.0, 0.0)), "0");
    assert_eq!(chosen(Policy::weighted_score_of(0.0, 1.0, 0.0)), "1");
    assert_eq!(chosen(Policy::weighted_score_of(0.0, 0.0, 1.0)), "2");
    assert_eq!(chosen(Policy::weighted_score()), "1");
}

#[test]
fn fastest_lately_reacts_to_one_peak_and_forgives_it() {
    let (time, fleet, devices) = equal::<2>(Policy::fastest_lately());
    let job = Job::new(());
    (0..50).for_each(|_| devices[0].observe(&job, ms(10)));
    devices[1].observe(&job, ms(31));
    let held = place(&fleet, 40);
    assert_eq!(loads(&devices), [31, 9]);
    drop(held);

    devices[0].observe(&job, ms(100));
    let tried_again = (1..60).find(|_| {
        time.advance(ms(1_000));
        place(&fleet, 1)[0].device() == &devices[0]
    });
    assert_eq!(tried_again, Some(26));
}

#[test]
fn predictive_knows_each_kind_and_counts_the_backlog() {
    let (_, fleet, devices) = equal::<2>(Policy::predictive());
    let jobs =
        [JobKind::Convolution, JobKind::Custom(3)].map(|kind| Job::new(()).kind(kind).size(100));
    for (device, times) in devices.iter().zip([[10, 45], [45, 10]]) {
        jobs.iter().zip(times).for_each(|(job, time)| device.observe(job, ms(time)));
    }
    assert_eq!(fleet.place(&jobs[1]).unwrap().device(), &devices[1]);
    let held = [(); 5].map(|()| fleet.place(&jobs[0]).unwrap());
    assert_eq!(held.each_ref().map(|it| it.device().name()), ["0", "0", "0", "0", "1"]);
}

#[test]
fn with_nothing_learned_predictive_goes_by_peak_and_bandwidth() {
    let spec = DeviceSpec::new().memory_bytes(1 << 40);
    let specs = [spec.clone().ops_per_second(1e15), spec.memory_bytes_per_second(1e15)];
    let (_, fleet, devices) = fleet_of(Fleet::builder().policy(Policy::predictive()), specs);
    assert_eq!(fleet.place(&Job::new(()).size(1 << 40)).unwrap().device(), &devices[0]);
    assert_eq!(fleet.place(&Job::new(()).memory_bytes(1 << 40)).unwrap().device(), &devices[1]);
}

#[test]
fn adaptive_predicts_only_while_it_is_confident() {
    for (policy, when_erratic) in
        [(Policy::adaptive(), [5, 5]), (Policy::adaptive_from(0.0), [10, 0])]
    {
        let (_, fleet, devices) = equal::<2>(policy);
        let teach = |fast: [u64; 2]| {
            for round in 0..100 {
                devices[0].observe(&Job::new(()), ms(fast[round % 2]));
                devices[1].observe(&Job::new(()), ms(1_000));
            }
            let _held = place(&fleet, 10);
            (fleet.stats().confidence >= 0.8, loads(&devices))
        };
        assert_eq!(teach([10, 10]), (true, [10, 0]));
        assert_eq!(teach([2, 40]), (false, when_erratic));
    }
}

#[test]
fn users_write_costs_and_rotations() {
    let by_name = |it: &Device| it.name().parse::<f64>().unwrap();
    let (_, fleet, devices) = equal::<3>(Policy::rotation(move |it| by_name(it.device())));
    let _held = place(&fleet, 300);
    assert!(loads(&devices)[0] == 0 && loads(&devices)[1].abs_diff(100) <= 1);

    let (_, fleet, devices) = equal::<3>(Policy::cost(move |it| match it.size() {
        0 => [f64::NAN, 2.0, 1.0][by_name(it.device()) as usize],
        _ => f64::INFINITY,
    }));
    assert_eq!(place(&fleet, 1)[0].device(), &devices[2]);
    // A job that the policy refuses does not hold up the next.
    let scheduler = Scheduler::new(&fleet);
    let _tickets = [1, 0].map(|size| scheduler.submit(Job::new(size).size(size)).unwrap());
    assert_eq!(*scheduler.try_take().unwrap().job().payload(), 0);

    let price = fleet.add_column("price", 1.0).unwrap();
    price.set(devices[1].row(), 5.0).unwrap();
    assert_eq!(price.scan(&fleet.roster()).unwrap().sum::<f64>(), 7.0);
}

#[test]
fn a_large_fleet_is_sampled_but_its_last_room_is_found() {
    for (sample_size, expected) in [(4, 4), (2, 2), (usize::MAX, 100)] {
        let looks = Arc::new(AtomicUsize::new(0));
        let counted = looks.clone();
        let policy = Policy::cost(move |_| counted.fetch_add(1, Relaxed) as f64);
        let specs = [(); 100].map(|()| DeviceSpec::new().max_jobs(1));
        let (_, fleet, _) =
            fleet_of(Fleet::builder().policy(policy).sample_size(sample_size), specs);
        let _first = place(&fleet, 1);
        assert_eq!(looks.load(Relaxed), expected);
        let _rest = place(&fleet, 99);
        assert!(fleet.place(&Job::new(())).is_err());
    }
}

#[test]
fn predictive_wins_the_simulation_and_every_preset_differs() {
    let outcomes = presets().map(|policy| mean_outcome(&policy).unwrap());
    let [round_robin, .., predictive] = outcomes;
    assert!(predictive.makespan <= 1.1 * predictive.lower_bound);
    assert!(predictive.p99 <= round_robin.p99 / 2.0);
    for (index, outcome) in outcomes.iter().enumerate() {
        assert!(predictive.p99 <= outcome.p99 && outcome.lower_bound <= outcome.makespan);
        assert!(outcomes[..index].iter().all(|other| other.p50 != outcome.p50));
    }
}

#[test]
fn a_users_policy_sees_the_job_and_its_predicted_finish() {
    let (sender, seen) = std::sync::mpsc::channel();
    let (time, fleet, [device]) = equal(Policy::cost(move |it| {
        sender.send((it.kind(), it.memory_bytes(), it.predicted_finish().as_secs_f64())).unwrap();
        0.0
    }));
    let job = Job::new(()).kind(JobKind::Elementwise).estimate(ms(1_000));
    drop(fleet.place(&job).unwrap());
    device.observe(&job, ms(2_000));
    let _running = fleet.place(&job).unwrap();
    time.advance(ms(500));
    drop(fleet.place(&job).unwrap());
    for expected in [1.0, 2.0, 3.5] {
        let (kind, bytes, seconds) = seen.try_recv().unwrap();
        assert_eq!((kind, bytes), (JobKind::Elementwise, 0));
        assert!((seconds - expected).abs() < 1e-6, "{seconds}");
    }
}

#[test]
fn a_job_with_no_room_costs_no_device_its_turn() {
    for policy in [Policy::round_robin(), Policy::weighted_round_robin()] {
        let specs = [(); 2].map(|()| DeviceSpec::new().memory_bytes(10));
        let (_, fleet, devices) = fleet_of(Fleet::builder().policy(policy), specs);
        let large = Job::new(()).memory_bytes(6);
        let _held = [(); 2].map(|()| fleet.place(&large).unwrap());
        let scheduler = Scheduler::new(&fleet);
        scheduler.submit(large).unwrap();
        for _ in 0..20 {
            scheduler.submit(Job::new(())).unwrap();
            assert!(scheduler.try_take().unwrap().finish());
        }
        assert_eq!(devices.map(|it| it.counts().finished), [10, 10]);
    }
}
