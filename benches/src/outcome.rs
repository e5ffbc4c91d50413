//! Results, in the shape of `byway bench --json`.

use serde::Serialize;

use crate::{Role, Skip};

/// A whole run.
#[derive(Debug, Serialize)]
pub struct Results {
    /// The version of this format.
    pub version: u32,
    /// Where it ran.
    pub machine: Machine,
    /// The cells, in the order of running.
    pub cells: Vec<Outcome>,
}

/// The hardware and kernel of a run.
#[derive(Debug, Serialize)]
pub struct Machine {
    /// The processor's model.
    pub cpu: String,
    /// The cores that this process may use.
    pub cores: usize,
    /// The kernel's release.
    pub kernel: String,
}

impl Machine {
    /// The machine that this process runs on.
    pub fn this() -> Self {
        let system = rustix::system::uname();
        let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        Self {
            cpu: model.map_or(system.machine().to_string_lossy(), |m| m.1.trim().into()).into(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            kernel: system.release().to_string_lossy().into(),
        }
    }
}

/// What came of one cell.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    /// The cell's name.
    pub name: String,
    /// The figures come from the timing model.
    pub modelled: bool,
    /// One for each contender.
    pub rows: Vec<Row>,
    /// The time for a word to go to another core and back, in each round: the least that a device
    /// on another core can take. A virtual machine's host changes it by moving the cores.
    pub round_trips_ns: Vec<f64>,
    /// Quantities that have no baseline.
    pub figures: Vec<Figure>,
    /// What a reader needs in order to judge the figures.
    pub notes: Vec<String>,
    /// Its place in a series of cells.
    pub point: Option<Point>,
    /// Why this machine cannot run the cell.
    pub skipped: Option<String>,
    /// What went wrong.
    pub error: Option<String>,
}

impl Outcome {
    pub(crate) fn not_run(name: &str, error: &anyhow::Error) -> Self {
        let skipped = error.downcast_ref::<Skip>().map(Skip::to_string);
        let error = skipped.is_none().then(|| format!("{error:#}"));
        Self { name: name.into(), skipped, error, ..Self::default() }
    }

    /// Whether each of the cell's targets was met.
    pub fn verdicts(&self) -> impl Iterator<Item = bool> {
        let rows = self.rows.iter().map(|row| row.pass);
        rows.chain(self.figures.iter().map(|figure| figure.pass)).flatten()
    }

    /// The baseline against which Byway did worst, and its ratio.
    pub fn closest_baseline(&self) -> Option<(&Row, f64)> {
        let baselines = self.rows.iter().filter(|row| row.role == Role::Baseline);
        baselines.filter_map(|row| Some((row, row.ratio?))).min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// A cell's place in a plot of time per operation.
#[derive(Clone, Debug, Serialize)]
pub struct Point {
    /// The plot's title, which the cells of a series share.
    pub plot: String,
    /// What varies along the series.
    pub axis: &'static str,
    /// Its value here.
    pub x: u64,
}

/// One contender's result.
#[derive(Debug, Serialize)]
pub struct Row {
    /// The contender.
    pub name: String,
    /// Its part in the cell.
    pub role: Role,
    /// Elapsed time over operations: the median of the rounds.
    pub ns_per_op: f64,
    /// CPU time of client and daemon together, over operations.
    pub cpu_ns_per_op: f64,
    /// `ns_per_op` of each round.
    pub rounds_ns: Vec<f64>,
    /// How many times as fast the Byway row before this one is.
    pub ratio: Option<f64>,
    /// The least that `ratio` should be.
    pub target: Option<f64>,
    /// Whether it is.
    pub pass: Option<bool>,
}

/// A measured quantity, such as memory.
#[derive(Clone, Debug, Serialize)]
pub struct Figure {
    /// What was measured.
    pub name: String,
    /// How much it was.
    pub value: f64,
    /// The unit of `value` and `at_most`.
    pub unit: &'static str,
    /// The figure is a paper's, not ours.
    pub published: bool,
    /// The target.
    pub at_most: Option<f64>,
    /// Whether the target was met.
    pub pass: Option<bool>,
}
