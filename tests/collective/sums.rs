use std::thread;

use paceline::collective::{Algorithm, Group, Member, Reduce, Topology};

use crate::{ALGORITHMS, each, topologies};

fn group(topology: &Topology, algorithm: Algorithm) -> (Group, Vec<Member>) {
    Group::builder(topology.clone()).algorithm(algorithm).build().unwrap()
}

/// Values of mixed magnitudes, so that the order of a sum shows in its bits.
fn input(rank: usize, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed((rank * 100_000 + len) as u64);
    (0..len).map(|_| (rng.f32() - 0.5) * (1 << rng.u8(..12)) as f32).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn reduced(member: &mut Member, len: usize, reduce: Reduce) -> Vec<f32> {
    let mut values = input(member.rank(), len);
    let size = member.group().topology().size();
    assert_eq!(member.all_reduce(&mut values, reduce).unwrap().ranks().len(), size);
    values
}

/// The bytes on each link that has carried any.
fn traffic(group: &Group) -> Vec<(usize, usize, u64)> {
    group.links().iter().filter(|it| it.bytes > 0).map(|it| (it.from, it.to, it.bytes)).collect()
}

#[test]
fn every_algorithm_on_every_topology_gives_everyone_the_same_plain_sum() {
    let mut rng = fastrand::Rng::with_seed(2);
    for size in 1..=9 {
        for (topology, algorithm) in
            topologies(size, &mut rng).iter().flat_map(|it| ALGORITHMS.map(|a| (it, a)))
        {
            let lengths = [rng.usize(2048..4096), 0, 1, size - 1, rng.usize(2..300)];
            let calls = Vec::from_iter(
                lengths.iter().flat_map(|&len| [(len, Reduce::Sum), (len, Reduce::Mean)]),
            );
            let run = |member: &mut Member| {
                Vec::from_iter(
                    calls.iter().map(|&(len, reduce)| bits(&reduced(member, len, reduce))),
                )
            };
            let context = format!("{algorithm:?} on {topology:?}");
            let (group, mut members) = group(topology, algorithm);
            let first = each(&mut members, run);
            let again = each(&mut members, |member| {
                (0..member.rank() % 3).for_each(|_| thread::yield_now());
                run(member)
            });
            assert!(first.iter().chain(&again).all(|it| *it == first[0]), "{context}");

            for (&(len, reduce), result) in calls.iter().zip(&first[0]) {
                let inputs = Vec::from_iter((0..size).map(|rank| input(rank, len)));
                let divisor = if reduce == Reduce::Mean { size as f64 } else { 1.0 };
                for (at, &got) in result.iter().enumerate() {
                    let terms = || inputs.iter().map(|it| f64::from(it[at]) / divisor);
                    let bound = terms().map(f64::abs).sum::<f64>() * size as f64 * 2f64.powi(-24);
                    let error = f64::from(f32::from_bits(got)) - terms().sum::<f64>();
                    assert!(error.abs() <= bound, "{context}: value {at} of {len}");
                }
            }
            // Over a tree, each value crosses a link twice for every member but one; in a direct
            // sum, once between every two members. If the links carried that, nothing went around.
            let direct = algorithm == Algorithm::Auto && group.links().len() == size * (size - 1);
            let crossings = (size - 1) * if direct { size } else { 2 };
            let values = 2 * calls.iter().map(|call| call.0).sum::<usize>();
            let carried: u64 = traffic(&group).iter().map(|link| link.2).sum();
            assert_eq!(carried as usize, values * 4 * crossings, "{context}");
            assert!(
                traffic(&group).iter().all(|(from, to, _)| topology.neighbors(*from).contains(to))
            );
        }
    }
}

#[test]
fn every_algorithm_on_every_topology_broadcasts_from_every_root() {
    let mut rng = fastrand::Rng::with_seed(3);
    for size in 1..=9 {
        for topology in topologies(size, &mut rng) {
            for algorithm in ALGORITHMS {
                let lengths = [0, 1, rng.usize(2..3000)];
                each(&mut group(&topology, algorithm).1, |member| {
                    for (root, len) in (0..size).flat_map(|root| lengths.map(|len| (root, len))) {
                        let mut values = input(member.rank(), len);
                        assert_eq!(
                            member.broadcast(&mut values, root).unwrap().ranks().len(),
                            size
                        );
                        assert_eq!(
                            bits(&values),
                            bits(&input(root, len)),
                            "{algorithm:?} on {topology:?}"
                        );
                    }
                });
            }
        }
    }
}

#[test]
fn central_and_small_automatic_sums_on_a_mesh_are_in_rank_order() {
    let inputs = Vec::from_iter((0..7).map(|rank| input(rank, 500)));
    let plain = Vec::from_iter((0..500).map(|at| inputs.iter().map(|it| it[at]).sum::<f32>()));
    for algorithm in [Algorithm::Central, Algorithm::Auto] {
        let (_, mut members) = group(&Topology::mesh(7).unwrap(), algorithm);
        assert_eq!(each(&mut members, |member| reduced(member, 500, Reduce::Sum))[6], plain);
    }
}

/// The bytes that one sum puts on each pair's link towards the higher rank.
fn loads(topology: &Topology, algorithm: Algorithm, len: usize) -> Vec<(usize, usize, u64)> {
    let (group, mut members) = group(topology, algorithm);
    each(&mut members, |member| reduced(member, len, Reduce::Sum));
    traffic(&group).into_iter().filter(|(from, to, _)| from < to).collect()
}

#[test]
fn each_algorithm_loads_the_links_in_its_own_way() {
    let on_mesh = |algorithm| loads(&Topology::mesh(4).unwrap(), algorithm, 100);
    let bytes = |algorithm| Vec::from_iter(on_mesh(algorithm).iter().map(|link| link.2));
    assert_eq!(on_mesh(Algorithm::Central), [(0, 1, 400), (0, 2, 400), (0, 3, 400)]);
    assert_eq!(on_mesh(Algorithm::Hierarchical(2)), [(0, 1, 400), (0, 2, 400), (2, 3, 400)]);
    assert_eq!(bytes(Algorithm::ReduceScatter), [200; 6]);
    assert_eq!(bytes(Algorithm::Auto), [400; 6]);
}

#[test]
fn the_automatic_choice_follows_the_size() {
    let (mesh, ring) = (Topology::mesh(5).unwrap(), Topology::ring(5).unwrap());
    let acts_as = |topology, len, algorithm| {
        loads(topology, Algorithm::Auto, len) == loads(topology, algorithm, len)
    };
    assert!(acts_as(&ring, 1023, Algorithm::Central));
    assert!(acts_as(&ring, 1024, Algorithm::ReduceScatter));
    assert!(!acts_as(&mesh, 8192, Algorithm::ReduceScatter));
    assert!(acts_as(&mesh, 8193, Algorithm::ReduceScatter));
}

#[test]
fn values_that_are_not_finite_reach_everyone() {
    let (_, mut members) = group(&Topology::ring(3).unwrap(), Algorithm::Auto);
    each(&mut members, |member| {
        let mut values = if member.rank() == 1 { [f32::NAN, f32::INFINITY, 1.0] } else { [1.0; 3] };
        member.all_reduce(&mut values, Reduce::Mean).unwrap();
        assert!(values[0].is_nan() && values[1..] == [f32::INFINITY, 1.0]);
    });
}

#[test]
fn the_largest_group_works() {
    let (_, mut members) = group(&Topology::torus([16, 16]).unwrap(), Algorithm::ReduceScatter);
    each(&mut members, |member| {
        let mut values = [member.rank() as f32; 300];
        member.all_reduce(&mut values, Reduce::Mean).unwrap();
        assert_eq!(values, [127.5; 300]);
    });
}
