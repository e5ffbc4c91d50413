//! The table that `byway run --report` prints.

use std::cmp::Reverse;

use byway_preload_setup::{Counts, FileStatistics};

use crate::printable;

/// The reasons for local calls on a file that was free to move.
const NO_GAIN: &str = "the direct route would not have paid for this use";
const NOT_YET: &str = "it had not moved yet";
const RELAYED_READS: &str = "reads while it had no lease, or of blocks that had just changed";
const RELAYED_WRITES: &str = "writes that needed the file system, as for new blocks";
const UNCOUNTED: &str = "Not counted, and local: stdio's own calls, mappings, io_uring, copies inside \
    the kernel, and processes that are sandboxed or lack the library.\n";

/// Direct, relayed and local.
fn by_route(file: &FileStatistics) -> [Counts; 3] {
    let local = file.reasons.iter().fold(file.local, |sum, (_, counts)| sum + *counts);
    [file.direct, file.relayed_reads + file.relayed_writes, local]
}

fn calls(file: &FileStatistics) -> u64 {
    by_route(file).into_iter().fold(Counts::default(), |sum, counts| sum + counts).calls
}

/// Why the calls that were not direct took their routes, the commonest reason first.
fn reasons(file: &FileStatistics) -> String {
    let [direct, relayed, _] = by_route(file);
    // These calls came before a move or before one of the other reasons, if there was either.
    let stayed_free = direct.calls == 0
        && relayed.calls == 0
        && file.reasons.iter().all(|(_, counts)| counts.calls <= file.local.calls);
    let mut reasons = vec![
        (if stayed_free { NO_GAIN } else { NOT_YET }, file.local.calls, "local"),
        (RELAYED_READS, file.relayed_reads.calls, "relayed"),
        (RELAYED_WRITES, file.relayed_writes.calls, "relayed"),
    ];
    reasons.extend(file.reasons.iter().map(|(why, counts)| (why.as_str(), counts.calls, "local")));
    reasons.retain(|(_, calls, _)| *calls > 0);
    reasons.sort_by_key(|&(why, calls, _)| (Reverse(calls), why));
    let mut texts: Vec<_> =
        reasons.iter().map(|(why, calls, route)| format!("{why} ({calls} {route})")).collect();
    if calls(file) == 0 {
        // It may have been used in ways that are not counted.
        texts.extend(file.reasons.iter().map(|(why, _)| why.clone()));
    }
    texts.join("; ")
}

fn row(cells: [[String; 2]; 3], label: &str) -> String {
    cells.map(|[calls, bytes]| format!("{calls:>13} {bytes:>10} ")).concat() + " " + label + "\n"
}

/// A line for each file that was used, the busiest first, and their total.
pub fn render(mut files: Vec<FileStatistics>) -> String {
    files.retain(|file| calls(file) > 0 || !file.reasons.is_empty());
    if files.is_empty() {
        return format!("byway: no reads or writes on served volumes were seen.\n{UNCOUNTED}");
    }
    files.sort_by_cached_key(|file| (Reverse(calls(file)), file.path.clone()));
    let cells = |counts: Counts| [counts.calls.to_string(), crate::size::show(counts.bytes)];
    let headings = ["direct", "relayed", "local"].map(|it| [format!("{it} calls"), "bytes".into()]);
    let (mut text, mut total) = (row(headings, "file: why not direct"), [Counts::default(); 3]);
    for file in &files {
        let label = match &file.path {
            Some(path) => printable(&format!("{}: {}", path.display(), reasons(file))),
            None => "others, which the report has no room to name".into(),
        };
        text += &row(by_route(file).map(cells), &label);
        total = std::array::from_fn(|route| total[route] + by_route(file)[route]);
    }
    text + &row(total.map(cells), "total") + UNCOUNTED
}
