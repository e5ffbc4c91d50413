//! The list of cells, and choosing from it.

use anyhow::{Result, bail};

use crate::{Cell, Lab, Options, groups};

type Build = Box<dyn Fn(&mut Lab) -> Result<Cell>>;

/// A cell that is not yet set up.
pub struct Plan {
    /// Parts separated by `/`, the group first: `read/4KiB/qd32`.
    pub name: String,
    /// It runs only if a filter names its group.
    pub is_extra: bool,
    pub(crate) build: Build,
}

impl Plan {
    fn matches(&self, filter: &str) -> bool {
        let has = |text: &str, part: &str| text.split('/').any(|p| p.eq_ignore_ascii_case(part));
        let group = self.group();
        let all_parts = filter.split('/').all(|part| part.is_empty() || has(&self.name, part));
        all_parts && (!self.is_extra || has(filter, group))
    }

    fn group(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }
}

/// Collects the cells that the groups declare.
#[derive(Default)]
pub struct Suite(Vec<Plan>);

impl Suite {
    /// Declares a cell. `build` is called only if the cell is selected; it returns
    /// [`Skip`](crate::Skip) if this machine cannot run it.
    pub fn add(
        &mut self,
        name: impl Into<String>,
        build: impl Fn(&mut Lab) -> Result<Cell> + 'static,
    ) {
        self.0.push(Plan { name: name.into(), is_extra: false, build: Box::new(build) });
    }

    /// Declares a cell that runs only if a filter names its group.
    pub fn add_extra(
        &mut self,
        name: impl Into<String>,
        build: impl Fn(&mut Lab) -> Result<Cell> + 'static,
    ) {
        self.0.push(Plan { name: name.into(), is_extra: true, build: Box::new(build) });
    }

    /// Every cell, in the order of running.
    pub fn all() -> Vec<Plan> {
        let mut suite = Self::default();
        groups::GROUPS.iter().for_each(|declare| declare(&mut suite));
        suite.0
    }

    /// The cells that the options' filters select. The filter `default` stands for no filter.
    pub fn select(options: &Options) -> Result<Vec<Plan>> {
        let mut plans = Self::all();
        let filters = options.filters.iter().map(|f| if f == "default" { "" } else { f });
        let mut filters: Vec<&str> = filters.collect();
        if let Some(unused) = filters.iter().find(|f| !plans.iter().any(|plan| plan.matches(f))) {
            bail!("no benchmark matches {unused:?}; `byway bench --list` names them");
        }
        if filters.is_empty() {
            filters.push("");
        }
        // A filter that starts with a group's name keeps to that group.
        let groups: Vec<String> = plans.iter().map(|plan| plan.group().to_owned()).collect();
        let keeps_to = |filter: &str, plan: &Plan| {
            let first = filter.split('/').next().unwrap_or_default();
            first.eq_ignore_ascii_case(plan.group())
                || !groups.iter().any(|group| first.eq_ignore_ascii_case(group))
        };
        plans.retain(|plan| {
            filters.iter().any(|filter| plan.matches(filter) && keeps_to(filter, plan))
        });
        Ok(plans)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(filters: &[&str]) -> Result<Vec<String>> {
        let filters = filters.iter().map(ToString::to_string).collect();
        let plans = Suite::select(&Options { filters, ..Options::default() })?;
        Ok(plans.into_iter().map(|plan| plan.name).collect())
    }

    #[test]
    fn a_filter_matches_whole_parts_in_any_case() {
        assert_eq!(names(&["read/4kib/qd1"]).unwrap(), ["read/4KiB/qd1"]);
        assert!(names(&["read/4KiB/qd3"]).is_err());
    }

    #[test]
    fn extra_groups_run_only_when_named() {
        let has_sweep = |filters| names(filters).unwrap().iter().any(|n| n.starts_with("sweep/"));
        assert!(!has_sweep(&[]) && !has_sweep(&["4KiB"]) && has_sweep(&["sweep/4KiB"]));
    }
}
