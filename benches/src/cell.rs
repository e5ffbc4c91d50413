//! One comparison: who takes part, and what is expected of Byway.

use std::any::Any;
use std::rc::Rc;
use std::time::Duration;

use serde::Serialize;

use crate::{Contender, Figure, Point, Site};

/// Why a contender is in a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// One of Byway's interfaces.
    Byway,
    /// What a user would use instead.
    Baseline,
    /// Shown for scale only: a limit that nothing with checks can reach, or a figure that is too
    /// easy to beat.
    Reference,
}

/// A contender and its part in a cell.
pub struct Entry {
    /// Its label in the table.
    pub name: String,
    /// Its part.
    pub role: Role,
    /// How many times as fast the Byway entry before this one should be.
    pub target: Option<f64>,
    /// The work to time.
    pub contender: Box<dyn Contender>,
}

/// One comparison, set up and ready to be timed. Each baseline and reference is compared with the
/// Byway entry that was added last before it.
#[derive(Default)]
pub struct Cell {
    /// The contenders, in the order of the table.
    pub entries: Vec<Entry>,
    /// What was measured while the cell was built.
    pub figures: Vec<Figure>,
    /// Processes whose CPU time counts beside this one's.
    pub charged: Vec<u32>,
    pub(crate) notes: Vec<String>,
    pub(crate) point: Option<Point>,
    pub(crate) is_modelled: bool,
    pub(crate) least_duration: Duration,
    pub(crate) is_fixed_work: bool,
    pub(crate) later_notes: Vec<Box<dyn Fn() -> String>>,
    /// Last, so that the contenders close their files first.
    kept: Vec<Box<dyn Any>>,
}

impl Cell {
    /// An empty cell that keeps `site` alive and is charged for its daemon.
    pub fn on(site: &Rc<Site>) -> Self {
        Self::default().and_on(site)
    }

    /// Adds a second site.
    pub fn and_on(self, site: &Rc<Site>) -> Self {
        self.charge(site.daemon_pid).keep(site.clone())
    }

    /// Counts the CPU time of process `pid` too.
    pub fn charge(mut self, pid: u32) -> Self {
        if !self.charged.contains(&pid) {
            self.charged.push(pid);
        }
        self
    }

    /// Keeps `value` until the contenders are gone, and drops it before what was kept earlier.
    pub fn keep(mut self, value: impl Any) -> Self {
        self.kept.insert(0, Box::new(value));
        self
    }

    /// Adds one of Byway's interfaces.
    pub fn byway(self, name: impl Into<String>, contender: impl Contender + 'static) -> Self {
        self.entry(name.into(), Role::Byway, Box::new(contender))
    }

    /// Adds a [`Role::Baseline`].
    pub fn baseline(self, name: impl Into<String>, contender: impl Contender + 'static) -> Self {
        self.entry(name.into(), Role::Baseline, Box::new(contender))
    }

    /// Adds a [`Role::Reference`].
    pub fn reference(self, name: impl Into<String>, contender: impl Contender + 'static) -> Self {
        self.entry(name.into(), Role::Reference, Box::new(contender))
    }

    fn entry(mut self, name: String, role: Role, contender: Box<dyn Contender>) -> Self {
        self.entries.push(Entry { name, role, target: None, contender });
        self
    }

    /// Byway should be `ratio` times as fast as the entry just added.
    pub fn target(mut self, ratio: impl Into<Option<f64>>) -> Self {
        self.entries.last_mut().expect("a target follows its baseline").target = ratio.into();
        self
    }

    /// Adds a quantity that has no baseline, with the most that it should be.
    pub fn figure(mut self, name: &str, value: f64, unit: &'static str, most: Option<f64>) -> Self {
        let pass = most.map(|most| value <= most);
        let name = name.into();
        self.figures.push(Figure { name, value, unit, published: false, at_most: most, pass });
        self
    }

    /// Adds a figure from a paper, to set beside ours.
    pub fn published(mut self, name: &str, value: f64, unit: &'static str) -> Self {
        let name = name.into();
        self.figures.push(Figure { name, value, unit, published: true, at_most: None, pass: None });
        self
    }

    /// Adds a line that a reader needs in order to judge the figures.
    pub fn note(mut self, text: impl Into<String>) -> Self {
        self.notes.push(text.into());
        self
    }

    /// Adds a note whose text is known only after the last round.
    pub fn note_afterwards(mut self, text: impl Fn() -> String + 'static) -> Self {
        self.later_notes.push(Box::new(text));
        self
    }

    /// Each contender does the same work whatever it is asked for. It runs once a round, with no
    /// warm-up, and the order is reversed in every other round.
    pub fn fixed_work(mut self) -> Self {
        self.is_fixed_work = true;
        self
    }

    /// Puts the cell at `x` in the report's plot of that title. An axis of `bytes` is labelled in
    /// binary units.
    pub fn point(mut self, plot: impl Into<String>, axis: &'static str, x: u64) -> Self {
        self.point = Some(Point { plot: plot.into(), axis, x });
        self
    }

    /// Labels the cell's figures as coming from the timing model.
    pub fn modelled(mut self) -> Self {
        self.is_modelled = true;
        self
    }

    /// Runs each contender for `duration` a round, even if the options ask for less.
    pub fn at_least(mut self, duration: Duration) -> Self {
        self.least_duration = duration;
        self
    }
}
