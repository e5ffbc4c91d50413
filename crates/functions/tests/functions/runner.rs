//! A test harness that reports a test which cannot run as ignored, with the reason.

use std::panic::{catch_unwind, resume_unwind};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

pub struct Test {
    pub path: &'static str,
    pub run: fn(),
}
inventory::collect!(Test);

/// Registers tests, which fail by panicking.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {$(
        inventory::submit!($crate::runner::Test {
            path: concat!(module_path!(), "::", stringify!($name)),
            run: $name,
        });
    )*};
}
pub(crate) use tests;

struct Skip(String);

/// Ends the test as skipped.
pub fn skip(reason: &str) -> ! {
    resume_unwind(Box::new(Skip(reason.into())))
}

pub fn main() -> ExitCode {
    let trial = |test: &'static Test| {
        Trial::ignorable_test(test.path.trim_start_matches("functions::"), || {
            match catch_unwind(test.run).map_err(|panic| panic.downcast::<Skip>()) {
                Ok(()) => Ok(Completion::Completed),
                Err(Ok(skip)) => Ok(Completion::ignored_with(skip.0)),
                Err(Err(panic)) => resume_unwind(panic),
            }
        })
    };
    let mut trials: Vec<_> = inventory::iter::<Test>().map(trial).collect();
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
