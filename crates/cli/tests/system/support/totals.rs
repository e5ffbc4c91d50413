//! What a test has done, for the soak to add up. Each process prints its counts as it ends.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

/// Results that were compared with what they should be.
pub const VERIFIED: &str = "verified operations";
/// Outsiders' opens of a file that had just been seen to be direct.
pub const REVOCATIONS: &str = "revocations";
/// Power cuts under a real file system, and real processes ended by `SIGKILL`.
pub const CUTS_AND_KILLS: &str = "cuts and kills";

/// Starts a line of output that holds a count. The tests of `byway-functions` print the same.
const PREFIX: &str = "counted: ";

static OWN: Mutex<Totals> = Mutex::new(Totals(BTreeMap::new()));

/// Adds to one `item` of a `group` of counts.
pub fn count(group: &str, item: &str, amount: u64) {
    OWN.lock().expect("no holder panics").add(group, item, amount);
}

pub(super) fn print_own() {
    for (group, items) in &OWN.lock().expect("no holder panics").0 {
        items.iter().for_each(|(item, amount)| println!("{PREFIX}{group}: {item}: {amount}"));
    }
}

#[derive(Default)]
pub struct Totals(BTreeMap<String, BTreeMap<String, u64>>);

impl Totals {
    fn add(&mut self, group: &str, item: &str, amount: u64) {
        *self.0.entry(group.into()).or_default().entry(item.into()).or_default() += amount;
    }

    /// Adds the counts that a test printed.
    pub fn add_from(&mut self, output: &str) {
        for line in output.lines().filter_map(|line| line.strip_prefix(PREFIX)) {
            if let [group, item, amount] = line.split(": ").collect::<Vec<_>>()[..] {
                self.add(group, item, amount.parse().expect("a count"));
            }
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_main = |group: &str| [VERIFIED, REVOCATIONS, CUTS_AND_KILLS].contains(&group);
        let mut groups: Vec<_> = self.0.iter().collect();
        groups.sort_by_key(|(group, _)| is_main(group));
        for (group, items) in groups {
            writeln!(out, "\n{:>14}  {group}", items.values().sum::<u64>())?;
            items.iter().try_for_each(|(item, amount)| writeln!(out, "{amount:>14}    {item}"))?;
        }
        Ok(())
    }
}
