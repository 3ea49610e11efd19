use paceline::collective::{Algorithm, Group, Topology};

use crate::{cause, refused_setting, topologies};

fn lists(topology: paceline::Result<Topology>) -> Vec<Vec<usize>> {
    let topology = topology.unwrap();
    (0..topology.size()).map(|rank| topology.neighbors(rank).to_vec()).collect()
}

#[test]
fn shapes_have_the_links_that_their_names_say() {
    assert_eq!(lists(Topology::mesh(3)), [[1, 2], [0, 2], [0, 1]]);
    assert_eq!(lists(Topology::ring(4)), [[1, 3], [0, 2], [1, 3], [0, 2]]);
    assert_eq!(lists(Topology::ring(2)), [[1], [0]]);
    assert_eq!(lists(Topology::ring(1)), [[0_usize; 0]]);
    assert_eq!(lists(Topology::tree(5, 2)), [&[1, 2][..], &[0, 3, 4], &[0], &[1], &[1]]);
    assert_eq!(lists(Topology::torus([3, 4]))[7], [3, 4, 6, 11]);
    assert_eq!(lists(Topology::torus([2, 1, 2, 2]))[0], [1, 2, 4]);
    assert_eq!(lists(Topology::custom(3, [(2, 0), (0, 2), (1, 2)])), [&[2][..], &[2], &[0, 1]]);
    assert!(Topology::mesh(3).unwrap().neighbors(3).is_empty());
}

#[test]
fn links_go_both_ways() {
    let mut rng = fastrand::Rng::with_seed(1);
    for topology in (1..=12).flat_map(|size| topologies(size, &mut rng)) {
        for a in 0..topology.size() {
            assert!(
                topology.neighbors(a).iter().all(|&b| b != a && topology.neighbors(b).contains(&a))
            );
        }
    }
}

#[test]
fn a_disconnected_topology_is_refused() {
    let error = cause(Topology::custom(5, [(0, 3), (1, 2), (2, 4)]));
    assert_eq!(error.to_string(), "no links lead from rank 0 to ranks [1, 2, 4]");
}

#[test]
fn bad_shapes_and_settings_are_refused_by_name() {
    for ranks in [0, 257, usize::MAX] {
        assert_eq!(refused_setting(Topology::mesh(ranks)), "ranks");
        assert_eq!(refused_setting(Topology::ring(ranks)), "ranks");
        assert_eq!(refused_setting(Topology::tree(ranks, 2)), "ranks");
        assert_eq!(refused_setting(Topology::torus([ranks, 2])), "shape");
    }
    assert_eq!(refused_setting(Topology::torus([])), "shape");
    assert_eq!(refused_setting(Topology::tree(3, 0)), "children");
    assert_eq!(refused_setting(Topology::custom(2, [(0, 2)])), "an edge");
    assert_eq!(refused_setting(Topology::custom(2, [(0, 1), (1, 1)])), "an edge");

    let builder = Group::builder(Topology::mesh(2).unwrap());
    let no_blocks = builder.clone().algorithm(Algorithm::Hierarchical(0));
    assert_eq!(refused_setting(no_blocks.build()), "algorithm");
    for capacity in [0, usize::MAX] {
        let refused = builder.clone().mailbox_capacity(capacity).build();
        assert_eq!(refused_setting(refused), "mailbox_capacity");
    }
    let (group, _members) = builder.build().unwrap();
    assert_eq!(refused_setting(group.join(2)), "rank");
    assert_eq!(cause(group.join(1)).to_string(), "another member holds rank 1");
    assert_eq!(cause(group.evict(2)).to_string(), "no member holds rank 2");
}
