//! Figures and times as people read them, for the command and the benchmarks.

/// `value` to three significant digits, or as a whole number if it has more.
pub fn digits(value: f64) -> String {
    let decimals = [99.95, 9.995].iter().filter(|&&step| value.abs() < step).count();
    format!("{value:.decimals$}")
}

fn scaled(mut value: f64, units: [&str; 4]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit < 3 {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    format!("{} {}", digits(value), units[unit])
}

/// A time in the unit that suits it.
pub fn time(nanos: f64) -> String {
    scaled(nanos, ["ns", "µs", "ms", "s"])
}

/// Operations a second, from the time of one.
pub fn rate(nanos: f64) -> String {
    scaled(1e9 / nanos, ["", "k", "M", "G"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_moves_to_the_next_unit() {
        assert_eq!([9.994, 999.4, 999.6].map(time), ["9.99 ns", "999 ns", "1.00 µs"]);
        assert_eq!(rate(250.0), "4.00 M");
    }
}
