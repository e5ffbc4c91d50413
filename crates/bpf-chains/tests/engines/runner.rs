//! The test harness. Unlike Rust's own, it can report a test as ignored once that has started.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

/// Why a test cannot run on this machine.
pub struct Skip(pub String);

/// A test fails by panicking.
pub type Outcome<T = ()> = Result<T, Skip>;

pub struct Test {
    pub path: &'static str,
    pub run: fn() -> Outcome,
}
inventory::collect!(Test);

/// Registers tests. A test's arguments are literals, and become part of its name.
macro_rules! tests {
    ($($name:ident $(($($argument:literal),*))?),* $(,)?) => {$(
        inventory::submit!($crate::runner::Test {
            path: concat!(module_path!(), "::", stringify!($name) $($(, "::", $argument)*)?),
            run: || $name($($($argument),*)?),
        });
    )*};
}
pub(crate) use tests;

pub fn main() -> ExitCode {
    let trial = |test: &'static Test| {
        let (_crate, name) = test.path.split_once("::").expect("tests are in modules");
        Trial::ignorable_test(name, || match (test.run)() {
            Ok(()) => Ok(Completion::Completed),
            Err(Skip(reason)) => Ok(Completion::ignored_with(reason)),
        })
    };
    let mut trials: Vec<_> = inventory::iter::<Test>().map(trial).collect();
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
