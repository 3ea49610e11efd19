//! The paths that a collective's data takes: a pure function of the links and the members.
//!
//! Every algorithm cuts the values into segments and gives each a spanning tree. Partial sums
//! climb the tree, and the root's result comes back down. So each value is summed once, in a fixed
//! order, and everybody copies the same bits. Members are numbered by position here, not by rank.

use std::collections::VecDeque;
use std::ops::Range;

use super::topology::Graph;
use crate::sync::Memo;

/// The most values that a member reads from the others in a direct all-reduce.
const DIRECT_UP_TO: usize = 1 << 15;
/// The length from which `Auto` shares the work out.
const SCATTER_FROM: usize = 1024;

/// How a group's collectives move data. Each uses only the links of the topology.
///
/// They add in different orders, so their sums can differ in the last bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Chosen by size. Where all members are linked and the others' values come to 32,768 at most,
    /// each member does a `Central` all-reduce for itself. Otherwise it is `ReduceScatter` for an
    /// all-reduce of 1,024 values or more, and `Central` for the rest.
    #[default]
    Auto,
    /// Everything flows to the most central member along shortest paths, and back. On a mesh, the
    /// lowest rank adds in rank order. A broadcast flows from its root.
    Central,
    /// Each member is the centre for an equal share of the values, which all then gather.
    ReduceScatter,
    /// As `Central`, but ranks first sum within blocks of this many consecutive ranks, so that as
    /// little as the topology allows crosses between blocks.
    Hierarchical(usize),
}

/// A spanning tree.
#[derive(Debug)]
pub(super) struct SpanningTree {
    /// `None` for the root.
    pub(super) parent: Vec<Option<usize>>,
    pub(super) children: Vec<Vec<usize>>,
    /// Who is on the path from the root through each lowest child.
    pub(super) spine: Vec<bool>,
    height: usize,
}

impl SpanningTree {
    /// Grows breadth first, and crosses to another block only when no edge within one is left.
    fn grow(graph: &Graph, root: usize, block: impl Fn(usize) -> usize) -> Self {
        let size = graph.size();
        let (parent, children) = (vec![None; size], vec![vec![]; size]);
        let mut tree = Self { parent, children, spine: vec![false; size], height: 0 };
        let mut depth = vec![None; size];
        depth[root] = Some(0);
        // Members, each with the neighbours that it has yet to try: within its block, and beyond.
        let start = |member| (member, graph.neighbors(member).iter());
        let mut queues = [(); 2].map(|()| VecDeque::from([start(root)]));
        let mut left = size - 1;
        while left > 0 {
            let crossing = queues[0].is_empty();
            let queue = &mut queues[usize::from(crossing)];
            let Some((from, untried)) = queue.front_mut() else { break };
            let from = *from;
            let fits =
                |to: &&usize| depth[**to].is_none() && (crossing || block(**to) == block(from));
            let Some(&to) = untried.find(fits) else {
                queue.pop_front();
                continue;
            };
            depth[to] = depth[from].map(|depth| depth + 1);
            tree.height = tree.height.max(depth[to].unwrap_or(0));
            tree.parent[to] = Some(from);
            tree.children[from].push(to);
            queues.iter_mut().for_each(|queue| queue.push_back(start(to)));
            left -= 1;
        }
        let lowest_child = |&member: &usize| tree.children[member].iter().copied().min();
        std::iter::successors(Some(root), lowest_child).for_each(|it| tree.spine[it] = true);
        tree
    }
}

/// A tree from every member, each grown at its first use. A change of members so pays for none, and
/// members that need them at the same moment share the work.
pub(super) struct RoutePlan {
    algorithm: Algorithm,
    graph: Graph,
    /// The block of each member.
    blocks: Vec<usize>,
    trees: Vec<Memo<SpanningTree>>,
    /// The root of the lowest tree.
    centre: Memo<usize>,
    /// Whether every member is linked to every other.
    mesh: bool,
}

impl RoutePlan {
    /// `graph` must be connected, and `ranks` gives the rank at each position.
    pub(super) fn new(algorithm: Algorithm, graph: Graph, ranks: &[usize]) -> Self {
        let block = |rank: &usize| match algorithm {
            Algorithm::Hierarchical(size) => rank / size,
            _ => 0,
        };
        let blocks = ranks.iter().map(block).collect();
        let trees = ranks.iter().map(|_| Memo::new()).collect();
        let mesh = (0..ranks.len()).all(|it| graph.neighbors(it).len() + 1 == ranks.len());
        Self { algorithm, graph, blocks, trees, centre: Memo::new(), mesh }
    }

    fn tree(&self, root: usize) -> &SpanningTree {
        self.trees[root]
            .get_or_init(|| SpanningTree::grow(&self.graph, root, |it| self.blocks[it]).into())
    }

    fn centre(&self) -> usize {
        let lowest = || (0..self.trees.len()).min_by_key(|&root| self.tree(root).height);
        *self.centre.get_or_init(|| lowest().unwrap_or(0).into())
    }

    /// Whether an all-reduce of `len` values is direct, and so needs no route.
    pub(super) fn direct(&self, len: usize) -> bool {
        let read = len.saturating_mul(self.trees.len().max(2) - 1);
        self.algorithm == Algorithm::Auto && self.mesh && read <= DIRECT_UP_TO
    }

    /// The most parcels that `member` can receive in one collective. On a mesh that is also room
    /// for two direct ones.
    pub(super) fn parcels(&self, member: usize) -> usize {
        (0..self.trees.len()).map(|root| self.tree(root).children[member].len() + 1).sum()
    }

    /// The route for an all-reduce of `len` values, or a broadcast from `source`.
    pub(super) fn route(&self, len: usize, source: Option<usize>) -> Route<'_> {
        let scatter = match self.algorithm {
            Algorithm::ReduceScatter => true,
            Algorithm::Auto => source.is_none() && len >= SCATTER_FROM,
            Algorithm::Central | Algorithm::Hierarchical(_) => false,
        };
        let (first_root, segments) = match scatter {
            true => (0, self.trees.len()),
            false => (source.unwrap_or_else(|| self.centre()), 1),
        };
        Route { plan: self, first_root, segments, len, share: len.div_ceil(segments) }
    }
}

/// The segments of one collective.
#[derive(Clone, Copy)]
pub(super) struct Route<'a> {
    plan: &'a RoutePlan,
    /// The root of the first segment's tree. Those of the others follow it.
    first_root: usize,
    pub(super) segments: usize,
    len: usize,
    share: usize,
}

impl Route<'_> {
    pub(super) fn tree(&self, segment: usize) -> &SpanningTree {
        self.plan.tree(self.first_root + segment)
    }

    pub(super) fn range(&self, segment: usize) -> Range<usize> {
        (segment * self.share).min(self.len)..((segment + 1) * self.share).min(self.len)
    }
}
