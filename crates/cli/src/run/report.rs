//! The table that `byway run --report` prints.

use std::cmp::Reverse;

use byway_preload_setup::{Entry, Tally};

use crate::printable;

/// The reason for a file that was never a candidate.
const NO_GAIN: &str = "too few short, scattered reads or overwrites to gain from a move";

/// A line for each file that was read or written, the busiest first.
pub fn render(entries: impl Iterator<Item = Entry>) -> String {
    let calls = |entry: &Entry| entry.direct.calls + entry.kernel.calls;
    let mut entries: Vec<_> =
        entries.filter(|entry| calls(entry) > 0 || !entry.reason.is_empty()).collect();
    if entries.is_empty() {
        return "byway: no reads or writes of files on served volumes were seen\n".into();
    }
    entries.sort_by_cached_key(|entry| (Reverse(calls(entry)), entry.path.clone()));
    let row = |direct: [&str; 2], kernel: [&str; 2], file: &str| {
        format!("{:>12} {:>10} {:>12} {:>10}  {file}\n", direct[0], direct[1], kernel[0], kernel[1])
    };
    let cells = |tally: Tally| [tally.calls.to_string(), crate::size::show(tally.bytes)];
    let mut text =
        row(["direct calls", "bytes"], ["kernel calls", "bytes"], "file: why not direct");
    for entry in entries {
        let ([direct_calls, direct], [kernel_calls, kernel]) =
            (cells(entry.direct), cells(entry.kernel));
        let reason = if entry.reason.is_empty() { NO_GAIN } else { &entry.reason };
        let file = printable(&format!("{}: {reason}", entry.path.display()));
        text += &row([&direct_calls, &direct], [&kernel_calls, &kernel], &file);
    }
    text
}
