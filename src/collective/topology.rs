//! Who is linked to whom.

use super::CollectiveError;
use crate::error::{Result, require};

/// A mesh of this size has 65,280 links.
const MAX_RANKS: usize = 256;

/// Who is linked to whom, among 1 to 256 ranks numbered from 0. It is always connected, and links
/// come in pairs, one each way.
///
/// ```
/// use paceline::collective::Topology;
///
/// assert_eq!(Topology::ring(5)?.neighbors(0), [1, 4]);
/// assert!(Topology::custom(3, [(0, 1)]).is_err());
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Topology(pub(super) Graph);

impl Topology {
    /// Every rank is linked to every other.
    pub fn mesh(ranks: usize) -> Result<Self> {
        Self::custom(ranks, (0..ranks).flat_map(|a| (0..a).map(move |b| (a, b))))
    }

    /// Each rank is linked to the next, and the last to the first.
    pub fn ring(ranks: usize) -> Result<Self> {
        check_size(ranks)?;
        Self::torus([ranks])
    }

    /// A grid of any number of dimensions that wraps around in each. Ranks count along the last
    /// dimension first.
    pub fn torus(shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        let ranks = shape.iter().fold(1_usize, |ranks, &side| ranks.saturating_mul(side));
        let valid = !shape.is_empty() && (1..=MAX_RANKS).contains(&ranks);
        require(valid, "shape", shape, "one side or more, with a product of 1 to 256")?;
        let mut edges = Vec::new();
        let mut stride = 1;
        for &side in shape.iter().rev().filter(|&&side| side > 1) {
            let span = stride * side;
            edges.extend((0..ranks).map(|it| (it, it - it % span + (it + stride) % span)));
            stride = span;
        }
        Self::custom(ranks, edges)
    }

    /// Rank 0 is the root, and each rank has up to `children` below it, filled level by level.
    pub fn tree(ranks: usize, children: usize) -> Result<Self> {
        require(children > 0, "children", children, "at least 1")?;
        Self::custom(ranks, (1..ranks).map(|rank| (rank, (rank - 1) / children)))
    }

    /// The given pairs are linked both ways; repeats count once. It is refused with
    /// [`CollectiveError::Disconnected`] unless they join all ranks.
    pub fn custom(ranks: usize, edges: impl IntoIterator<Item = (usize, usize)>) -> Result<Self> {
        check_size(ranks)?;
        let mut graph = Graph::new(ranks);
        for (a, b) in edges {
            let valid = a != b && a.max(b) < ranks;
            require(valid, "an edge", (a, b), "two different ranks of the topology")?;
            graph.link(a, b);
        }
        graph.require_connected(&Vec::from_iter(0..ranks))?;
        Ok(Self(graph))
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The ranks that `rank` is linked to, in order. A rank past the end has none.
    pub fn neighbors(&self, rank: usize) -> &[usize] {
        self.0.0.get(rank).map_or(&[], Vec::as_slice)
    }

    /// The pairs to link so that `live`, which is in order, stays connected: neighbours of each
    /// gap that no other path joins, in a chain.
    pub(super) fn mends(&self, live: &[usize]) -> Vec<(usize, usize)> {
        let mut is_live = vec![false; self.size()];
        live.iter().for_each(|&rank| is_live[rank] = true);
        let alive = |rank: usize| is_live[rank];
        // Parts of the living, and gaps, which are parts of the dead.
        let mut part = self.0.parts(|a, b| alive(a) == alive(b));
        let mut mends = Vec::new();
        let gaps: Vec<_> = (0..self.size()).filter(|&it| !alive(it) && part[it] == it).collect();
        for gap in gaps {
            let borders = |rank| self.neighbors(rank).iter().any(|&it| part[it] == gap);
            let rim: Vec<_> = live.iter().copied().filter(|&rank| borders(rank)).collect();
            for pair in rim.windows(2) {
                let (kept, merged) = (part[pair[0]], part[pair[1]]);
                if kept != merged {
                    mends.push((pair[0], pair[1]));
                    part.iter_mut().filter(|it| **it == merged).for_each(|it| *it = kept);
                }
            }
        }
        mends
    }
}

fn check_size(ranks: usize) -> Result<()> {
    require((1..=MAX_RANKS).contains(&ranks), "ranks", ranks, "1 to 256")
}

/// Each vertex's neighbours, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Graph(Vec<Vec<usize>>);

impl Graph {
    pub(super) fn new(size: usize) -> Self {
        Self(vec![Vec::new(); size])
    }

    pub(super) fn size(&self) -> usize {
        self.0.len()
    }

    pub(super) fn neighbors(&self, vertex: usize) -> &[usize] {
        &self.0[vertex]
    }

    pub(super) fn link(&mut self, a: usize, b: usize) {
        for (from, to) in [(a, b), (b, a)] {
            let neighbors = &mut self.0[from];
            if neighbors.last() < Some(&to) {
                neighbors.push(to);
            } else if let Err(at) = neighbors.binary_search(&to) {
                neighbors.insert(at, to);
            }
        }
    }

    /// `ranks` names the vertices in the error.
    pub(super) fn require_connected(&self, ranks: &[usize]) -> Result<(), CollectiveError> {
        let parts = self.parts(|_, _| true);
        let apart = ranks.iter().zip(parts).filter(|(_, part)| *part != 0);
        let unreachable: Vec<_> = apart.map(|(rank, _)| *rank).collect();
        if unreachable.is_empty() {
            return Ok(());
        }
        Err(CollectiveError::Disconnected { from: ranks[0], unreachable })
    }

    /// For each vertex, the lowest one that it reaches over edges that pass `joins`.
    fn parts(&self, joins: impl Fn(usize, usize) -> bool) -> Vec<usize> {
        const UNSEEN: usize = usize::MAX;
        let mut part = vec![UNSEEN; self.size()];
        let mut stack = Vec::new();
        for lowest in 0..self.size() {
            if part[lowest] == UNSEEN {
                part[lowest] = lowest;
                stack.push(lowest);
            }
            while let Some(from) = stack.pop() {
                for &to in self.neighbors(from) {
                    if part[to] == UNSEEN && joins(from, to) {
                        part[to] = lowest;
                        stack.push(to);
                    }
                }
            }
        }
        part
    }
}
