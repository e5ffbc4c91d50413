//! Two sides that do the same fixed work, and must read and write the same bytes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, ensure};

use crate::{Cell, Meter, Sample, SelfTimed, load};

/// Also an index into pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Byway,
    Baseline,
}

/// A checksum of a sequence of buffers. It costs what [`load::sum`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checksum(u64);

impl Checksum {
    #[inline]
    pub fn add(&mut self, bytes: &[u8]) {
        self.add_number(load::sum(bytes).wrapping_add(bytes.len() as u64));
    }

    #[inline]
    pub fn add_number(&mut self, number: u64) {
        self.0 = (self.0.rotate_left(5) ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    pub fn merge(&mut self, other: Self) {
        self.add_number(other.0);
    }
}

/// What came of one side's doing the work once.
pub struct Run {
    pub sample: Sample,
    /// Of what it read, and of what it left in its files.
    pub checksum: Checksum,
    /// The route of Byway's last file, just before it was closed.
    pub route: Option<String>,
}

type Runner = Box<dyn FnMut(Side, &Meter) -> Result<Run>>;

pub struct Comparison {
    runner: Runner,
    first: Option<(Side, Checksum)>,
    /// How many runs ended on each route.
    routes: BTreeMap<String, usize>,
}

impl Comparison {
    pub fn new(runner: impl FnMut(Side, &Meter) -> Result<Run> + 'static) -> Self {
        Self { runner: Box::new(runner), first: None, routes: BTreeMap::new() }
    }

    /// Runs one side, and fails if its checksum differs from that of any earlier run.
    pub fn run(&mut self, side: Side, meter: &Meter) -> Result<Sample> {
        let Run { sample, checksum, route } = (self.runner)(side, meter)?;
        let (first, expected) = *self.first.get_or_insert((side, checksum));
        ensure!(
            checksum == expected,
            "the {side:?} side read or wrote other bytes than the {first:?} side's first run"
        );
        if let Some(route) = route {
            *self.routes.entry(route).or_default() += 1;
        }
        Ok(sample)
    }

    /// The routes on which Byway's runs ended, as text.
    pub fn routes(&self) -> String {
        let counted = self.routes.iter().map(|(route, runs)| match self.routes.len() {
            1 => route.clone(),
            _ => format!("{route} ({runs} of the runs)"),
        });
        counted.collect::<Vec<_>>().join("; ")
    }

    /// Adds Byway's side and then the baseline to `cell`.
    pub fn add_to(self, cell: Cell, [ours, theirs]: [&str; 2]) -> Cell {
        let shared = Rc::new(RefCell::new(self));
        let contender = |side| {
            let shared = Rc::clone(&shared);
            SelfTimed(move |_, meter: &Meter| shared.borrow_mut().run(side, meter))
        };
        cell.byway(ours, contender(Side::Byway))
            .baseline(theirs, contender(Side::Baseline))
            .fixed_work()
            .note_afterwards(move || format!("route at the end: {}", shared.borrow().routes()))
    }
}
