//! The table that `byway run --report` prints.

use std::cmp::Reverse;

use byway_preload_setup::{Entry, Tally};

use crate::printable;

/// The reason for a file that the library never tried to move.
const NO_GAIN: &str = "it was used too little, or in a way that the page cache serves as fast";
const RELAYED_READS: &str = "reads while it had no lease, or of blocks that had just changed";
const RELAYED_WRITES: &str = "writes that needed the file system, as for new blocks";
const UNCOUNTED: &str = "I/O through stdio, mappings and io_uring is local, and is not counted.\n";

fn tallies(entry: &Entry) -> [Tally; 3] {
    [entry.direct, entry.relayed_reads + entry.relayed_writes, entry.local]
}

fn calls(entry: &Entry) -> u64 {
    tallies(entry).into_iter().fold(Tally::default(), |sum, tally| sum + tally).calls
}

/// Why the calls that were not direct took their routes.
fn reasons(entry: &Entry) -> String {
    let local = if entry.reason.is_empty() { NO_GAIN } else { &entry.reason };
    let reasons = [
        (entry.local.calls > 0 || calls(entry) == 0, "local", local),
        (entry.relayed_reads.calls > 0, "relayed", RELAYED_READS),
        (entry.relayed_writes.calls > 0, "relayed", RELAYED_WRITES),
    ];
    let reasons = reasons.iter().filter(|(applies, ..)| *applies);
    reasons.map(|(_, route, why)| format!("{why} ({route})")).collect::<Vec<_>>().join("; ")
}

fn row(cells: [[String; 2]; 3], label: &str) -> String {
    cells.map(|[calls, bytes]| format!("{calls:>13} {bytes:>10} ")).concat() + " " + label + "\n"
}

/// A line for each file that was used, the busiest first, and their total.
pub fn render(entries: impl Iterator<Item = Entry>) -> String {
    let mut entries: Vec<_> =
        entries.filter(|entry| calls(entry) > 0 || !entry.reason.is_empty()).collect();
    if entries.is_empty() {
        return format!("byway: no reads or writes on served volumes were seen. {UNCOUNTED}");
    }
    entries.sort_by_cached_key(|entry| (Reverse(calls(entry)), entry.path.clone()));
    let cells = |tally: Tally| [tally.calls.to_string(), crate::size::show(tally.bytes)];
    let headings = ["direct", "relayed", "local"].map(|it| [format!("{it} calls"), "bytes".into()]);
    let (mut text, mut total) = (row(headings, "file: why not direct"), [Tally::default(); 3]);
    for entry in &entries {
        let label = printable(&format!("{}: {}", entry.path.display(), reasons(entry)));
        text += &row(tallies(entry).map(cells), &label);
        total = std::array::from_fn(|route| total[route] + tallies(entry)[route]);
    }
    text + &row(total.map(cells), "total") + UNCOUNTED
}
