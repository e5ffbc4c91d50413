//! Lengths of time, as people type them.

use std::time::Duration;

/// Parses `50ms`, `2s` or `1m 30s`. A bare number is of seconds.
pub fn parse(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.or_else(|| humantime::parse_duration(text).ok()).ok_or(ADVICE)
}

/// As [`parse`], and refuses zero.
pub fn positive(text: &str) -> Result<Duration, &'static str> {
    parse(text).ok().filter(|time| !time.is_zero()).ok_or(ADVICE)
}

const ADVICE: &str = "write a time such as 50ms or 2s";
