//! Byte counts, as people type and read them.

use byway_units::digits;

/// Parses `2G`, `2GiB`, `2 GB` or `1.5g`. Every unit is a power of 1024.
pub fn parse<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim());
    let bytes = bytes.map_err(|_| "write a size such as 512M or 2G")?;
    T::try_from(bytes).map_err(|_| "use a smaller size".into())
}

/// Such as `1.50 GiB`.
pub fn show(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let value = bytes as f64 / (1u64 << (10 * power)) as f64;
    let number = if value.fract() == 0.0 { value.to_string() } else { digits(value) };
    format!("{number} {}", ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_parse() {
        for text in ["2G", "2GiB", "2 GB", "2g", "2048M", "2147483648", "2.0G\r"] {
            assert_eq!(parse::<u64>(text), Ok(2 << 30), "{text}");
        }
        for text in ["", "G", "-1G", "2X", "99999999T"] {
            assert!(parse::<u64>(text).is_err(), "{text}");
        }
        assert_eq!([0, 2 << 30, 1536].map(show), ["0 B", "2 GiB", "1.50 KiB"]);
    }
}
