//! A sorted, immutable sequence whose updated copies share all that has not changed.

use std::ops::Range;

use crate::index::{Index, Keyed};

/// The most items in a leaf, and leaves in one of several branches.
const FANOUT: usize = 128;

type Leaf<T> = Index<T>;
type Branch<T> = Index<Leaf<T>>;

/// Items in rising order of key. Up to `FLAT` leaves share one branch, which spares each lookup a
/// level, and which each update copies.
#[derive(Clone, Debug, Default)]
pub enum Tree<T, const FLAT: usize> {
    #[default]
    Empty,
    Flat(Branch<T>),
    Deep(Index<Branch<T>>),
}

/// An item, and those after it.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'t, T> {
    pub item: &'t T,
    items: &'t [T],
    leaves: &'t [Leaf<T>],
    branches: &'t [Branch<T>],
}

impl<'t, T: Keyed> Cursor<'t, T> {
    #[inline(always)]
    pub fn next_key(&self) -> Option<u64> {
        let in_leaf = self.items.first().map(Keyed::key);
        let in_branch = in_leaf.or_else(|| self.leaves.first().map(Keyed::key));
        in_branch.or_else(|| self.branches.first().map(Keyed::key))
    }

    pub fn iter(self) -> impl Iterator<Item = &'t T> {
        let leaves = self.leaves.iter().chain(self.branches.iter().flat_map(Index::items));
        [self.item].into_iter().chain(self.items).chain(leaves.flat_map(Index::items))
    }
}

/// The last node at or before `key`, or else the first; and the nodes after it.
#[inline(always)]
fn descend<T: Keyed>(index: &Index<T>, key: u64) -> (&T, &[T]) {
    let at = index.floor(key);
    (&index.items()[at], &index.items()[at + 1..])
}

impl<T: Keyed + Clone, const FLAT: usize> Tree<T, FLAT> {
    /// The last item at or before `key`, or else the first.
    #[inline(always)]
    pub fn floor(&self, key: u64) -> Option<Cursor<'_, T>> {
        let (branch, branches) = match self {
            Self::Empty => return None,
            Self::Flat(branch) => (branch, &[][..]),
            Self::Deep(root) => descend(root, key),
        };
        let (leaf, leaves) = descend(branch, key);
        let (item, items) = descend(leaf, key);
        Some(Cursor { item, items, leaves, branches })
    }

    /// A copy in which `rewrite` has replaced some consecutive items: at least those from the
    /// [`floor`](Self::floor) of `keys.start` to that of `keys.end`. New keys must lie in `keys`, or
    /// between the start of the first item that it is given and the end of the last.
    pub fn update(&self, keys: &Range<u64>, rewrite: impl FnOnce(&[T]) -> Vec<T>) -> Self {
        let branches = self.branches();
        let near = around(branches, keys);
        let mut leaves = children(&branches[near.clone()]);
        // One more leaf on the left lets a new item join its neighbour, and small leaves merge.
        let Range { start, end } = around(&leaves, keys);
        let touched = start.saturating_sub(1)..end;
        let items = rewrite(&children(&leaves[touched.clone()]));
        leaves.splice(touched, nodes(items));
        if near.len() == branches.len() && leaves.len() <= FLAT {
            return Index::new(leaves.into()).map_or(Self::Empty, Self::Flat);
        }
        let mut branches = branches.to_vec();
        branches.splice(near, nodes(leaves));
        Index::new(branches.into()).map_or(Self::Empty, Self::Deep)
    }

    /// How many items there are.
    pub fn count(&self) -> usize {
        self.leaves().map(|leaf| leaf.items().len()).sum()
    }

    /// The heap memory that it takes.
    pub fn memory_bytes(&self) -> usize {
        let node = size_of::<Leaf<T>>() + 2 * size_of::<usize>();
        self.count() * size_of::<T>() + (self.leaves().count() + self.branches().len()) * node
    }

    fn leaves(&self) -> impl Iterator<Item = &Leaf<T>> {
        self.branches().iter().flat_map(Index::items)
    }

    fn branches(&self) -> &[Branch<T>] {
        match self {
            Self::Empty => &[],
            Self::Flat(branch) => std::slice::from_ref(branch),
            Self::Deep(root) => root.items(),
        }
    }
}

/// The positions from the floor of `keys.start` to that of `keys.end`.
fn around<T: Keyed>(nodes: &[T], keys: &Range<u64>) -> Range<usize> {
    let floor = |key| nodes.partition_point(|node| node.key() <= key).saturating_sub(1);
    floor(keys.start)..nodes.len().min(floor(keys.end) + 1)
}

fn children<T: Keyed + Clone>(nodes: &[Index<T>]) -> Vec<T> {
    nodes.iter().map(Index::items).collect::<Vec<_>>().concat()
}

/// As few nodes as hold `children`, of even sizes.
fn nodes<T: Keyed>(children: Vec<T>) -> impl Iterator<Item = Index<T>> {
    let size = children.len().div_ceil(children.len().div_ceil(FANOUT).max(1));
    let mut children = children.into_iter();
    std::iter::from_fn(move || Index::new(children.by_ref().take(size).collect()))
}
