//! Parses durations that are written as text, and checks at compile time the limits that the
//! `distlock` crate enforces at run time.

use std::panic;
use std::time::Duration;

/// The shortest `ttl` or `max_hold`.
pub(crate) const MIN_LEASE: Duration = Duration::from_millis(10);

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Parses `text` as the value of `option`. The error is a message for the user.
pub(crate) fn parse(option: &str, text: &str, minimum: Duration) -> Result<Duration, String> {
    let text = text.trim();
    if is_bare_number(text) {
        return Err(missing_unit(option, text));
    }
    if text == "forever" {
        return Err(format!(
            "only `wait` can be \"forever\"; give `{option}` a length, such as \"30s\""
        ));
    }
    let too_long = || format!("`{option}` is too long; write \"365days\" or less");
    // humantime panics when a carry from the nanoseconds overflows the seconds.
    match panic::catch_unwind(|| humantime::parse_duration(text)) {
        Ok(Ok(duration)) if duration > MAX_DURATION => Err(too_long()),
        Ok(Ok(duration)) if duration < minimum => Err(format!(
            "`{option}` is too short; write \"{}\" or more",
            humantime::format_duration(minimum)
        )),
        Ok(Ok(duration)) => Ok(duration),
        Ok(Err(humantime::DurationError::NumberOverflow)) => Err(format!(
            "`{option}` is out of range; write a whole number of nanoseconds, up to \"365days\""
        )),
        Ok(Err(_)) => Err(format!(
            "{text:?} is not a duration; write `{option}` like \"500ms\", \"1.5s\" or \"1m 30s\""
        )),
        Err(_) => Err(too_long()),
    }
}

/// The message for a number that could mean seconds or milliseconds.
pub(crate) fn missing_unit(option: &str, number: &str) -> String {
    format!("`{option}` needs a unit; write \"{number}s\" or \"{number}ms\"")
}

fn is_bare_number(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || c == '.')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ttl(text: &str) -> Result<Duration, String> {
        parse("ttl", text, MIN_LEASE)
    }

    #[test]
    fn every_documented_notation_is_parsed() {
        for (text, millis) in [
            ("500ms", 500),
            ("1.5s", 1_500),
            ("1m 30s", 90_000),
            ("2 minutes", 120_000),
        ] {
            assert_eq!(ttl(text), Ok(Duration::from_millis(millis)));
        }
    }

    #[test]
    fn both_limits_are_inclusive() {
        assert_eq!(ttl("10ms"), Ok(MIN_LEASE));
        assert_eq!(ttl("365days"), Ok(MAX_DURATION));
        assert!(ttl("9999us").unwrap_err().contains("too short"));
        assert!(ttl("365days 1ns").unwrap_err().contains("too long"));
    }

    #[test]
    fn a_bare_number_needs_a_unit_even_if_it_is_zero() {
        for text in ["0", "30", "1.5"] {
            assert_eq!(ttl(text), Err(missing_unit("ttl", text)));
        }
    }

    #[test]
    fn nonsense_and_overflow_are_errors_that_name_the_option() {
        for text in [
            "",
            "-5s",
            "5 parsecs",
            "99999999999999999999999s",
            "18446744073709551615s 1000000000ns",
        ] {
            assert!(ttl(text).unwrap_err().contains("`ttl`"), "{text}");
        }
    }
}
