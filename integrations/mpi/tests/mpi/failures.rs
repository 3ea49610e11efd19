//! A mistake on one rank is an error on all, and never a hang.

use std::time::Duration;

use paceline::params::Store;
use paceline_mpi::{Error, Replica, World};

use crate::{fill, job, on_ranks, text, weights, zeros};

#[test]
fn a_non_finite_gradient_on_one_rank_is_refused_on_all() {
    on_ranks(&[2, 3], |world| {
        let (rank, last) = (world.rank(), world.size() - 1);
        for len in [5, 400_000] {
            let mut replica = zeros(world, len);
            let cases = [(vec![last], 0), (vec![0], len - 1), (vec![0, last], len / 2)];
            for ((bad, at), value) in
                cases.into_iter().zip([f32::NAN, f32::INFINITY, -f32::INFINITY])
            {
                fill(&mut replica, 1.0);
                if bad.contains(&rank) {
                    replica.gradients_mut().as_mut_slice()[at] = value;
                }
                let error = replica.prepare().keys([(0, rank as u64)]).commit().unwrap_err();
                assert!(error.to_string().contains("\"w\""), "{error}");
                assert!(matches!(error, Error::NonFinite { ranks, .. } if ranks == bad));
            }
            // Finite on every rank, but not once it is scaled.
            fill(&mut replica, f32::MAX);
            assert!(matches!(replica.prepare().scale(8.0).commit(), Err(Error::Paceline(_))));
            assert_eq!(replica.store().version(), 0);
            assert_eq!(replica.store().snapshot().ledger().sources().count(), 0);

            fill(&mut replica, if rank == 0 { 1.0 } else { f32::NAN });
            replica.step(if rank == 0 { 1.0 } else { 0.0 }).unwrap();
            assert!(weights(&replica) == vec![-1.0; len]);
        }
    });
}

#[test]
fn a_bad_call_on_one_rank_is_refused_on_all() {
    on_ranks(&[3], |world| {
        let (mut replica, mut other, odd) = (zeros(world, 4), zeros(world, 4), world.rank() == 1);
        for bad in [-1.0, f64::NAN, f64::INFINITY] {
            let value = if odd { bad } else { 1.0 };
            let refused = replica.step(value);
            assert!(matches!(refused, Err(Error::Argument { rank: 1, name: "weight", .. })));
            let refused = replica.prepare().scale(value).commit();
            assert!(matches!(refused, Err(Error::Argument { rank: 1, name: "scale", .. })));
        }
        let refused = replica.mean(1.0, &mut vec![0.0; if odd { 9 } else { 2 }]);
        assert!(matches!(refused, Err(Error::Argument { rank: 1, .. })));

        let refused = if odd { replica.verify().map(drop) } else { replica.step(1.0).map(drop) };
        assert_eq!(
            refused.unwrap_err().to_string(),
            "rank 0 called step while rank 1 called verify"
        );
        let refused = if odd { other.step(1.0) } else { replica.step(1.0) };
        assert!(matches!(refused, Err(Error::OutOfStep { ranks: [0, 1], .. })));

        let refused = Replica::new(world, || Err::<Store, _>("no such model")).unwrap_err();
        assert_eq!(refused.to_string(), "rank 0 cannot start: no such model");
        let refused = Replica::new(world, || Err::<Store, _>("")).unwrap_err();
        assert_eq!(refused.to_string(), "rank 0 cannot start: ");
        let first = || Store::builder().tensor("w", [1], [0.0]).build();
        let refused = Replica::new_with(world, first, |it| it.freeze(odd.then_some("typo")));
        let message = refused.unwrap_err().to_string();
        assert!(message.starts_with("rank 1 cannot start") && message.contains("typo"));
        assert!(matches!(World::init(), Err(Error::Init { .. })));

        replica.step(1.0).unwrap();
        assert_eq!(replica.store().version(), 1);
    });
}

#[test]
fn a_store_that_one_rank_changes_alone_is_found_out() {
    on_ranks(&[2], |world| {
        let odd = world.rank() == 1;
        let what = |error| match error {
            Error::Diverged { ranks: [0, 1], what, .. } => what,
            other => panic!("{other}"),
        };
        let mut replica = zeros(world, 1);
        replica.store().set_learning_rate(if odd { 2.0 } else { 1.0 }).unwrap();
        assert_eq!(what(replica.step(1.0).unwrap_err()), "learning rates");

        let mut replica = zeros(world, 1);
        if odd {
            replica.store().push([("w", &[1.0])]).unwrap();
        }
        assert_eq!(what(replica.step(1.0).unwrap_err()), "versions");
        if !odd {
            replica.store().push([("w", &[2.0])]).unwrap();
        }
        assert_eq!(what(replica.verify().unwrap_err()), "weights");
        assert_eq!(what(replica.finish().unwrap_err()), "weights");

        let (mut replica, longer) = (zeros(world, 1), zeros(world, 2));
        if odd {
            *replica.gradients_mut() = longer.store().new_gradients().unwrap();
        }
        assert_eq!(what(replica.step(1.0).unwrap_err()), "gradients' lengths");
    });
}

#[test]
fn a_rank_that_panics_is_an_error_on_the_others() {
    let output = job(3, || {
        let world = World::init().unwrap();
        let mut replica = zeros(&world, 1);
        assert!(world.rank() != 1, "staged");
        assert!(matches!(replica.step(1.0), Err(Error::Left { rank: 1, .. })));
        assert!(matches!(replica.finish(), Err(Error::Left { rank: 1, .. })));
        println!("told of it");
    });
    let Some(output) = output else { return };
    assert!(!output.status.success());
    assert_eq!(text(&output).matches("told of it").count(), 2, "{}", text(&output));
}

#[test]
fn a_rank_that_hangs_ends_the_job_at_the_timeout() {
    let output = job(2, || {
        let too_short = World::builder().timeout(Duration::ZERO).init();
        assert!(matches!(too_short, Err(Error::Init { .. })));
        // First, so that a slow launch is not what runs into the timeout.
        let _universe = mpi::initialize().unwrap();
        let world = World::builder().timeout(Duration::from_secs(2)).init().unwrap();
        if world.rank() == 1 {
            loop {
                std::thread::park();
            }
        }
        extern "C" fn hang() {
            loop {
                std::thread::sleep(Duration::MAX);
            }
        }
        // Neither an exit handler nor stderr's lock may hold up the exit.
        // SAFETY: the handler touches nothing.
        #[allow(unsafe_code)]
        let registered = unsafe { libc::atexit(hang) };
        assert_eq!(registered, 0);
        let _stderr = std::io::stderr().lock();
        println!("waiting");
        zeros(&world, 1);
    });
    let Some(output) = output else { return };
    let text = text(&output);
    assert!(!output.status.success());
    assert!(text.contains("waiting") && text.contains("waited 2s for another rank"), "{text}");
    assert!(!text.contains("time limit"), "mpirun's own timeout ended it: {text}");
}

#[test]
fn a_program_that_initializes_mpi_keeps_it() {
    let output = job(2, || {
        use mpi::traits::CommunicatorCollectives;
        let universe = mpi::initialize().unwrap();
        let elsewhere = std::thread::spawn(|| World::init().map(drop)).join().unwrap();
        assert!(matches!(elsewhere, Err(Error::Init { .. })));
        let world = World::init().unwrap();
        zeros(&world, 1).step(1.0).unwrap();
        drop(world);
        universe.world().barrier();
        println!("still usable");
    });
    let Some(output) = output else { return };
    assert!(output.status.success(), "{}", text(&output));
    assert_eq!(text(&output).matches("still usable").count(), 2);
}
