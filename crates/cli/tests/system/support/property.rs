//! Seeded, shrinking property tests.

use std::cell::Cell;
use std::env;

use anyhow::{Result, anyhow};
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use super::runner::Skip;

fn setting(name: &str) -> Option<u32> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name}: not a number")))
}

/// How much longer than usual a test may take, given the number of cases asked for.
pub(super) fn time_factor() -> u32 {
    setting("BYWAY_PROPTEST_CASES").map_or(1, |cases| cases / 10 + 1)
}

/// `BYWAY_PROPTEST_SEED`, from which a test draws whatever is random in it.
pub fn seed() -> u64 {
    setting("BYWAY_PROPTEST_SEED").unwrap_or(1).into()
}

/// Checks `property` on `cases` values, or on `BYWAY_PROPTEST_CASES`, drawn from the seed
/// `BYWAY_PROPTEST_SEED`. A failure reports the smallest value found that still fails.
pub fn check<S: Strategy>(
    cases: u32,
    strategy: S,
    property: impl FnMut(S::Value) -> Result<()>,
) -> Result<()> {
    let seed = seed();
    let mut runner = TestRunner::new(Config {
        cases: setting("BYWAY_PROPTEST_CASES").unwrap_or(cases),
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_time: 1000 * setting("BYWAY_PROPTEST_SHRINK_SECONDS").unwrap_or(30),
        max_shrink_iters: 10_000,
        failure_persistence: None,
        ..Config::default()
    });
    let property = std::cell::RefCell::new(property);
    let (has_failed, skipped) = (Cell::new(false), Cell::new(None));
    let result = runner.run(&strategy, |value| {
        property.borrow_mut()(value).or_else(|error| {
            if error.is::<Skip>() {
                skipped.set(Some(error));
                return Ok(());
            }
            // A race may not come back while shrinking, and shrinking may time out.
            if !has_failed.replace(true) {
                eprintln!("first failure: {error:#}");
            }
            Err(TestCaseError::fail(format!("{error:#}")))
        })
    });
    skipped.take().map_or(Ok(()), Err)?;
    result.map_err(|error| match error {
        TestError::Fail(reason, value) => anyhow!("seed {seed}: {reason}\nshrunk to {value:?}"),
        TestError::Abort(reason) => anyhow!("seed {seed}: {reason}"),
    })
}
